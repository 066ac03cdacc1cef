"""Arrays whose indices start elsewhere than at 0."""

import numpy as np
import pytest
from support import assert_refused, error_of, random

import kernelgen as kg


def smooth(shape="-1:nx+2, lo:ny"):
    arrays = [kg.GlobalArg("u", np.float64, shape=shape), kg.GlobalArg("v", np.float64, shape="1:nx, lo:ny"), ...]
    return kg.make_kernel("{[i,j]: 1<=i<=nx and lo<=j<=ny}", "v[i,j] = u[i-2,j] + 2*u[i+2,j] + j", arrays)


def assert_smooths(knl, target="c", factor=1, name="u", **sizes):
    for nx in (0, 1, 11):
        u = random(nx + 4, 7)
        v = np.zeros((nx, 7))
        kg.compile(knl, target)(**{name: u}, v=v, **sizes)
        np.testing.assert_allclose(v, factor * (u[:-4] + 2 * u[4:] + np.arange(-3, 4)))


def test_indices_start_at_the_lower_bounds(target):
    assert_smooths(smooth(), target, lo=-3)


@pytest.mark.parametrize(
    "shape",
    ["(-1:nx+2, lo:ny)", ("-1:nx+2", "lo:ny"), [(-1, "nx+2"), ("lo", "ny")], (slice(-1, "nx+2"), slice("lo", "ny"))],
)
def test_spellings(shape):
    assert smooth(shape) == smooth()


def test_an_open_end_is_inferred():
    knl = kg.make_kernel(
        "{[i]: 1<=i<=n}", "y[i] = x[i-2]", [kg.GlobalArg("x", shape="-1:"), kg.GlobalArg("y", shape="1:n")]
    )
    assert list(kg.compile(knl)(x=[4, 5, 6, 7], n=3)) == [4, 5, 6]


@pytest.mark.parametrize("shape", [":n", "1:n:2", "5:2", [(1, 2, 3)], "1.5:n", slice(1, 5, 2), [(1.5, 3)], "1:n]"])
def test_bad_ranges(shape):
    assert "shape of 'u'" in error_of(kg.GlobalArg, "u", shape=shape)


def test_temporaries_rules_tables_and_data_bounds(target):
    knl = kg.make_kernel(
        ["{[i]: 1<=i<=n}", "{[k]: -1<=k<=1}", "{[j]: start[i] <= j < start[i+1]}", "{[l]: -1<=l<=1}"],
        "at(e) := x[e]; t[k] = w[k]*i; y[i] = sum(j, at(column[j])) + sum(l, l*t[l])",
        [
            kg.GlobalArg("start", np.int32, shape="1:n+1"),
            kg.GlobalArg("column", np.uint8, shape="1:m"),
            kg.GlobalArg("x", np.int64, shape="-1:255"),
            kg.GlobalArg("y", np.int64, shape="1:n"),
            kg.TemporaryVariable("t", shape="-1:1"),
            kg.TemporaryVariable("w", shape="-1:1", initializer=np.array([10, 20, 1000])),
        ],
    )
    given = {"start": np.int32([1, 3, 4]), "column": np.uint8([255, 0, 7]), "x": np.arange(-1, 256)}
    assert list(kg.compile(knl, target)(**given)) == [255 + 990, 7 + 1980]
    assert "at(e) := x[e]" in str(knl) and "temporary t: auto[-1:1]" in str(knl)
    assert list(kg.compile(knl.copy(instructions=knl.instructions), target)(**given)) == [255 + 990, 7 + 1980]


def test_layout_functions_count_from_the_first_element():
    arrays = [kg.GlobalArg("a", shape="1:2, -1:1"), ...]
    knl = kg.make_kernel("{[k]: 0<=k<6}", "y[k] = a[[k]] + 100*indexof(a[2,0])", arrays)
    assert list(kg.compile(knl)(a=np.arange(6).reshape(2, 3))) == list(range(400, 406))


def test_users_see_their_own_indices():
    knl = kg.split_iname(smooth(), "j", 4)
    assert "argument u: float64[-1:nx + 2, lo:ny]" in str(knl)
    assert "v[i,j] = u[i-2,j] + 2*u[i+2,j] + j" in str(smooth())
    assert "u[i-2," in kg.explain(knl) and "u[i-2," in str(knl.instructions[0])
    assert "needs shape (1:nx, lo:ny)" in error_of(kg.compile(knl), u=random(6, 3), v=random(3, 3), lo=0)


def test_errors_have_the_users_indices(target):
    def kernel(text):
        return kg.make_kernel("{[i]: 5<=i<=8}", text, [kg.GlobalArg("a,b", np.int64, shape="5:8"), ...])

    def failure(text, **arrays):
        return error_of(lambda: kg.compile(kernel(text), target)(a=np.arange(4), **arrays))

    assert "index i + 1 is 9, above the upper bound 8" in failure("b[i] = a[i+1]")
    assert "index i - 1 is 4, below the lower bound 5" in failure("b[i] = a[i-1]")
    assert "the index a[i] of a[a[i]] is out of bounds. It is 0," in failure("b[i] = a[a[i]]")
    assert_refused(kg.tag_inames(kernel("a[i] = a[5] + 1"), "i:g.0"), "a[5]")


def test_transforms():
    knl = smooth()
    assert_smooths(kg.add_prefetch(kg.split_iname(knl, "i", 4), "u", ["i_inner"], fetch_bounding_box=True), lo=-3)
    assert_smooths(kg.precompute(kg.extract_subst(knl, "f", "u[x,y]", "x,y"), "f", "j"), lo=-3)
    assert_smooths(kg.auto_schedule(knl), lo=-3)
    assert_smooths(kg.tag_array_axes(knl, "u", "f,f"), lo=-3)
    fixed = kg.fix_parameters(knl, lo=-3)
    assert "u: float64[-1:nx + 2, -3:ny]" in str(fixed)
    assert_smooths(fixed)
    renamed = kg.rename_argument(kg.rename_argument(knl, "lo", "first"), "u", "w")
    assert "w[i-2,j]" in str(renamed)
    assert_smooths(renamed, name="w", first=-3)
    assert "u[b,i-2,j]" in str(kg.to_batched(knl, "count", ["u", "v"], "b"))


@pytest.mark.parametrize(("element", "shape"), [("a[i,k]", "1:n, 1:n"), ("a[(i-1)*n + k]", "1:n*n")])
def test_a_product_is_tiled_as_without_bounds(element, shape):
    arrays = [kg.GlobalArg("a", np.float64, shape), kg.GlobalArg("b,c", np.float64, "1:n, 1:n"), ...]
    knl = kg.auto_schedule(kg.make_kernel("{[i,j,k]: 1<=i,j,k<=n}", f"c[i,j] = sum(k, 2*{element}*b[k,j])", arrays))
    assert "in registers" in kg.explain(knl)
    a, b = random(13, 13), random(13, 13, seed=1)
    np.testing.assert_allclose(kg.compile(knl)(a=a if "," in shape else a.ravel(), b=b), 2 * a @ b)


def test_edits_take_the_users_indices():
    knl = kg.split_iname(smooth(), "j", 4)
    assert_smooths(kg.map_instructions(knl, None, lambda i: i.copy(expression=3 * i.expression)), factor=3, lo=-3)
    assert_smooths(kg.map_instructions(knl, None, lambda i: i.copy(priority=2)), lo=-3)
    plain = smooth()
    assert_smooths(plain.copy(instructions=[*plain.instructions, "v[i,j] = 2*v[i,j] {dep=insn}"]), factor=2, lo=-3)
    wider = knl.copy(args=[a.copy(shape="-2:nx+2, lo:ny") if a.name == "u" else a for a in knl.args])
    u = random(9, 2)
    np.testing.assert_allclose(kg.compile(wider)(u=u, lo=0), u[1:-4] + 2 * u[5:] + np.arange(2))


def test_splitting_an_axis_numbers_its_parts_from_zero():
    knl = kg.make_kernel("{[i]: 1<=i<=8}", "y[i] = i", [kg.GlobalArg("y", np.int64, shape="1:8")])
    assert kg.compile(kg.split_array_axis(knl, "y", 0, 4))().tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]


def test_calls_pass_elements_by_position():
    arrays = [kg.GlobalArg("x,y", np.float64, shape="1:m"), kg.TemporaryVariable("t", shape="m:2*m-1")]
    callee = kg.make_function("{[k]: 1<=k<=m}", "t[k+m-1] = k*x[k]; y[k] = t[k+m-1]", arrays, name="weigh")
    arrays = [kg.GlobalArg("a", np.float64, shape="1:n, -1:2"), kg.GlobalArg("b", np.float64, shape="1:n, 5:7")]
    knl = kg.merge([kg.make_kernel("{[e]: 1<=e<=n}", "b[e,:] = weigh(a[e,0:])", arrays), callee])
    a = random(3, 4)
    for form in (knl, kg.inline_callable_kernel(knl, "weigh")):
        np.testing.assert_allclose(kg.compile(form)(a=a), a[:, 1:] * [1, 2, 3])


def test_a_script_rebuilds_the_kernel():
    variables = {}
    exec(kg.t_unit_to_python(kg.split_iname(smooth(), "i", 4)), variables)
    assert_smooths(variables["t_unit"], lo=-3)


def test_c_text_is_refused():
    code = kg.CInstruction("i", "u[i] = 0;", assignees="u[i]")
    assert "lower bounds" in error_of(kg.make_kernel, "{[i]: 1<=i<=n}", [code], [kg.GlobalArg("u", shape="1:n"), ...])
