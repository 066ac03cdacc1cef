"""What a call takes, returns and refuses, on every target."""

import gc
import sys

import numpy as np
import pytest
from support import assert_same, error_of, random, run

import kernelgen as kg


def increment(target):
    return kg.compile(kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = x[i,j] + 1"), target)


VIEWS = {
    "reversed": lambda x: x[::-1, ::-1],
    "stepped": lambda x: x[::2, 1::3],
    "fortran": np.asfortranarray,
    "empty": lambda x: x[:0],
    "swapped": lambda x: x.astype(">f8"),
    "unaligned": lambda x: np.frombuffer(bytearray(x.nbytes + 1), offset=1).reshape(x.shape),
    "subclass": lambda x: x.view(np.recarray),
}


def test_any_layout_in_and_out(target):
    function = increment(target)
    for view in VIEWS.values():
        x, y = view(random(6, 7)), view(np.zeros((6, 7)))
        assert_same(function(x=x), np.asarray(x) + 1)
        assert function(x=x, y=y) is y
        np.testing.assert_array_equal(y, x + 1)
    assert function(x=[[1, 2]]).tolist() == [[2, 3]]
    assert_same(function(x=np.broadcast_to(1.0, (2, 2))), np.full((2, 2), 2.0))


def test_arrays_that_only_numpy_takes_for_aligned(target):
    function = kg.compile(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*z[i] + s[i].b"), target)
    y, z = (np.arange(5, dtype=np.float32)[1:].view(np.complex64) for _ in range(2))
    s = np.frombuffer(bytearray(17), [("a", np.float32), ("b", np.float32)], offset=1)
    s["b"] = 1
    assert function(y=y, z=z, s=s) is y
    assert_same(y, 2 * z + 1)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_an_output_from_broadcast_arrays():
    row = np.zeros(3)
    y, x = np.broadcast_arrays(row, np.ones((1, 3)))
    increment("c")(x=x, y=y)
    assert row.tolist() == [2, 2, 2]


def test_misplaced_arguments_get_the_order(target):
    function, x = increment(target), np.ones((2, 3))
    assert_same(function(None, None, x), x + 1)
    for args, keywords, phrase in [
        ([x], {}, "'m' must be one number, but an array is in its place"),
        ([3, [2]], {}, "'n' must be one number"),
        ([3, 2, 1.5], {}, "'x' must be an array, but 1.5 is in its place"),
        ([3], {"m": 3, "x": x}, "'m' was passed twice"),
        ([3, 2, x, x, x], {}, "5 were passed"),
    ]:
        message = error_of(function, *args, **keywords)
        assert phrase in message and "By position, the order is (m, n, x, y)" in message


def test_versions_do_not_mix_up_their_dtypes(target):
    function = increment(target)
    for _ in range(2):
        assert function(x=np.ones((1, 1)), y=np.zeros((1, 1), np.int16)).dtype == np.int16
        for dtype in (np.float64, np.float32, np.longlong):
            assert_same(function(x=np.ones((1, 1), dtype)), np.full((1, 1), 2, dtype))


def test_an_allocated_output_is_zero_where_it_is_not_written(target):
    function = kg.compile(kg.make_kernel("{[i]: 0<=i<n}", "y[2*i] = x[i]"), target)
    for _ in range(3):
        np.full(5, 7.0)
        assert function(x=np.ones(3)).tolist() == [1, 0, 1, 0, 1]


def test_parameters_are_solved_from_shapes(target):
    knl = kg.make_kernel("{[i,k]: 0<=i<n and 0<=k<m}", "y[i] = sum(k, x[i+k]*w[2*k])")
    x, w = random(9), random(5)
    assert_same(run(knl, target, x=x, w=w), np.correlate(x, w[::2]))


def test_a_stencil_takes_arrays_of_one_size(target):
    function = kg.compile(kg.make_kernel("{[i]: 1<=i<n-1}", "v[i] = u[i-1] + u[i+1]"), target)
    for _ in range(2):
        assert function(u=np.ones(4), v=np.full(4, 9.0)).tolist() == [9, 2, 2, 9]
    assert "'v' has shape (5,)" in error_of(function, u=np.ones(4), v=np.ones(5))


def test_declared_strides_and_offsets_describe_views(target):
    knl = kg.make_kernel(
        "{[i]: 0<=i<n}", "y[i] = x[i]", [kg.GlobalArg("x", shape="n", strides="step", offset=kg.auto), ...]
    )
    assert run(knl, target, x=np.arange(9)[2::3]).tolist() == [2, 5, 8]


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ({"a": np.ones((2, 3)), "b": np.ones(4)}, ["'a' has shape (2, 3)", "m=4 from the shape of 'b'"]),
        ({"a": np.ones(3), "b": np.ones(3)}, ["'a' has shape (3,)", "2 indices"]),
        ({"a": np.ones((2, 3))}, ["'b' is missing"]),
        ({"a": np.ones((2, 3)), "b": np.ones(3), "n": 1}, ["n=1 as passed"]),
        ({"a": np.ones((2, 3)), "b": np.ones(3), "n": 2.0}, ["'n'", "2.0"]),
        ({"a": np.ones((2, 3)), "b": np.ones(3), "n": 2**70}, ["'n'"]),
        ({"a": np.ones((2, 3)), "b": np.ones(3, np.float32)}, ["float32", "declared float64"]),
        ({"a": np.ones((2, 3), np.float16), "b": np.ones(3)}, ["float16"]),
        ({"a": [[1], [2, 3]], "b": np.ones(3)}, ["'a' is not an array"]),
        ({"a": "text", "b": np.ones(3)}, ["'a'"]),
        ({"a": np.ones((2, 3)), "b": [1j, 2, 3]}, ["'b'", "cannot hold"]),
        ({"a": np.ones((2, 3)), "b": np.ones(3), "y": np.broadcast_to(0.0, 2)}, ["'y'", "read-only"]),
    ],
)
def test_wrong_arguments(target, arguments, phrases):
    knl = kg.make_kernel("{[i,k]: 0<=i<n and 0<=k<m}", "y[i] = sum(k, a[i,k]*b[k])", [kg.GlobalArg("b", float), ...])
    function = kg.compile(knl, target)
    function(a=np.ones((2, 3)), b=np.ones(3), y=np.ones(2))
    message = error_of(function, **arguments)
    for phrase in phrases:
        assert phrase in message


def test_an_index_past_a_declared_shape(target):
    function = kg.compile(
        kg.make_kernel("{[i]: 0<=i<6}", "y[i] = 1", [kg.GlobalArg("y", float, shape=("m",)), ...]), target
    )
    assert function(m=7).tolist() == [1] * 6 + [0]
    y = np.zeros(2)
    assert "At (i=2) the index i is 2, but the extent is m = 2" in error_of(function, y=y)
    assert not y.any()


def test_an_assumption_is_checked(target):
    function = kg.compile(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = i", assumptions="n mod 4 = 0"), target)
    assert function(n=4).tolist() == [0, 1, 2, 3]
    assert "'n mod 4 = 0', which does not hold for n=6" in error_of(function, n=6)


def test_a_temporary_that_an_empty_loop_leaves_unwritten(target):
    function = kg.compile(kg.make_kernel("{[i]: 0<=i<n}", "for i\n <>t = x[i]\nend\nlast = t"), target)
    assert function(x=np.arange(3.0)) == 2
    assert "nothing has written (with n=0)" in error_of(function, x=np.zeros(0))


def test_overlap(target):
    function = kg.compile(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] + 1"), target)
    a = np.arange(6.0)
    function(x=a, y=np.zeros(6))
    assert function(x=a, y=a).tolist() == [1, 2, 3, 4, 5, 6]
    function(x=a[::2], y=a[1::2])
    assert "'y' and 'x' overlap" in error_of(function, x=a[:-1], y=a[1:])
    mirror = kg.compile(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[n-1-i]"), target)
    assert "'y' and 'x' overlap" in error_of(mirror, x=a, y=a)
    assert "overlap each other" in error_of(function, x=a, y=np.lib.stride_tricks.as_strided(np.zeros(1), (6,), (0,)))
    assert a.tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("bad", [3, -1])
def test_check_bounds_guards_indirect_indices(target, bad):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "h[bin[i]] += 1")
    function = kg.compile(knl, target, check_bounds=True)
    h = np.zeros(3)
    assert function(h=h, bin=np.array([2, 2], np.int32)).tolist() == [0, 0, 2]
    assert "h[bin[i]] is out of bounds" in error_of(function, h=h, bin=np.array([0, bad], np.int32))
    assert h.tolist() == [0, 0, 2]
    assert "out of bounds" in error_of(function, h=np.zeros(0), bin=np.array([0], np.int32))


def test_a_large_temporary_is_not_on_the_stack(compiled_target):
    knl = kg.make_kernel("{[i,j]: 0<=i,j<2000000}", "<>w[i] = 2*x[i]\ns = sum(j, w[j])")
    assert run(knl, compiled_target, x=np.ones(2_000_000)) == 4_000_000


def test_calls_keep_no_references(compiled_target):
    function = kg.compile(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = w*x[i]\nz[i] = x[i]"), compiled_target)
    x, y, w = np.ones(3), np.ones(3), np.float32(2)
    function(x=x, y=y, w=w)
    before = [sys.getrefcount(value) for value in (x, y, w)]
    for _ in range(10):
        z = function(x=x, y=y, w=w).z
        error_of(function, x=x, y=y, w=w, n=2)
    gc.collect()
    assert [sys.getrefcount(value) for value in (x, y, w)] == before
    assert sys.getrefcount(z) == sys.getrefcount(y)


def test_a_staggered_stencil_takes_arrays_of_one_size(target):
    knl = kg.make_kernel("{[i]: 1<=i<n-1}", "v[i] = u[i+1] - u[i] + w[i] - w[i-1]")
    x = np.arange(5) ** 2
    assert run(knl, target, u=x, w=x, v=0 * x).tolist() == [0, 4, 8, 12, 0]


def test_a_size_follows_from_a_periodic_index_and_past_a_gap(target):
    assert run(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[(i+1) % n]"), target, x=[1, 2, 3]).tolist() == [2, 3, 1]
    assert run(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] {if=i != 1}"), target, x=[1, 2, 3]).tolist() == [1, 0, 3]


def test_a_flattened_index_is_checked_at_the_call(target):
    function = kg.compile(kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = x[i*m + j]"), target)
    x = np.arange(6)
    for _ in range(2):
        assert function(x=x, n=2, m=3).tolist() == [[0, 1, 2], [3, 4, 5]]
        assert "runs from 0 to 8999999, but the extent is 6" in error_of(function, x=x, n=3000, m=3000)


@pytest.mark.parametrize(("text", "b"), [("a//b", 0), ("a << b", -1)])
def test_python_integers_that_have_no_result(target, text, b):
    function = kg.compile(kg.make_kernel("{[i]: 0<=i<n}", f"y[i] = x[i] + ({text})"), target)
    assert f"{text} has no value" in error_of(function, x=np.int8([1]), a=1, b=b)
