"""`vec` loops at each width, with both compilers."""

import numpy as np
import pytest
from differential import compare
from random_kernels import small_kernel
from support import assert_keeps_meaning, assert_same, random, require_tool

import kernelgen as kg

BODIES = {
    "selects": "y[i] = x[i] if x[i] > 0 and k[i] % 2 == 0 else -w*x[i]",
    "guarded neighbours": "y[i] = (x[i-1] if i > 0 else 0) + (x[i+1] if i < n-1 and x[i+1] > 0 else 1)",
    "guarded gather": "y[i] = x[k[i]] if 0 <= k[i] < n else x[n-1-i]",
    "mixed guards": "y[i] = x[i] if i == 0 or k[i] > 0 else (x[i-1] if w > 0 else (1 if x[i] > 0 else x[n-i]))",
    "strides": "y[n-1-i] = x[i//2] + i",
    "booleans": "<>p = x[i] > 0\nb[i] = p != (k[i] < 0) or i == 3\ny[i] = p*x[i]",
    "branches": "for i\n<>t = x[i]\nif t < 0\n t = -t*t\n y[i] = 1\nend\nz[i] = sqrt(abs(t)) + int8(k[i]*7)\nend",
    "inner loop": "y[i] = sum(j, x[j]*x[i]) + max(j, int8(k[j]))",
}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize(
    ("compiler", "width", "dtype"), [("gcc", 64, "f8"), ("gcc", 32, "f4"), ("clang", 64, "f4"), ("clang", 16, "f8")]
)
@pytest.mark.slow
def test_vector_code_equals_the_interpreter(monkeypatch, body, compiler, width, dtype):
    require_tool(compiler)
    monkeypatch.setenv("CC", compiler)
    knl = kg.make_kernel(
        "{[i,j]: 0<=i<n and 0<=j<=i}", BODIES[body], [kg.GlobalArg("x,k", shape="n"), kg.ValueArg("w"), ...]
    )
    calls = [{"x": random(n, dtype=dtype), "k": random(n, dtype=np.int32), "w": 0.5} for n in (0, 1, 16, 45)]
    for vectorized in (kg.tag_inames(knl, "i:vec"), kg.split_iname(knl, "i", 20, inner_tag="vec")):
        assert_keeps_meaning(knl, kg.set_options(vectorized, vector_bytes=width), "c", *calls)


def explained(text, dtype, **options):
    knl = kg.tag_inames(kg.make_kernel("{[i]: 0<=i<n}", text), "i:vec")
    return kg.explain(kg.set_options(kg.add_dtypes(knl, {"x": dtype}), vector_bytes=32, **options))


def test_code_grows_linearly_with_the_conditions():
    def length(count):
        test = " and ".join(f"x[k[i],{column}] > 0" for column in range(count))
        knl = kg.add_dtypes(kg.make_kernel("{[i]: 0<=i<n}", f"y[i] = {test}"), {"x": float, "k": int})
        return len(kg.emit(kg.tag_inames(knl, "i:vec")).code)

    assert length(16) < 2 * length(8)


def test_explain_says_what_is_not_a_vector():
    assert explained("y[i] = 2*x[i]", np.float32).endswith("i runs as vectors of 8 lanes")
    assert explained("y[i] = exp(x[9*i])", np.float64).endswith("4 lanes; lane by lane: loads of x")
    assert "scalar code, because" in explained("y[i] = tan(x[i])", np.complex64)


def test_lanes_that_walk_memory_side_by_side_are_vectors():
    knl = kg.add_dtypes(kg.make_kernel("{[i,k]: 0<=i,k<n}", "y[i] = sum(k, a[k,i])"), {"a": float})
    knl = kg.split_iname(knl, "i", 16, outer_tag="g.0", inner_tag="l.0")
    assert "i_inner runs as vectors" in kg.explain(knl)
    assert "runs as vectors" not in kg.explain(kg.tag_array_axes(knl, "a", "f,f"))


@pytest.mark.parametrize(("column", "is_marked"), [("j", True), ("j-1", False)])
def test_only_independent_inner_loops_are_marked_for_the_compiler(column, is_marked):
    knl = kg.add_dtypes(kg.make_kernel("{[i,j]: 1<=i,j<n}", f"a[i,j] = 2*a[i,{column}]"), {"a": float})
    assert ("KG_INDEPENDENT" in kg.emit(kg.tag_inames(knl, "i:g.0")).code) == is_marked


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 4), (np.float64, 2), (np.int8, 16)])
def test_devices_move_whole_vectors_at_any_alignment(compiled_target, dtype, width):
    text = "<>t = x[i,j] + x[i,j+1]; y[i,j] += t*w[i]; z[i,j] = t; z[i,j] = z[i,j] - x[i,j]"
    knl = kg.make_kernel(
        "{[i,j]: 0<=i<n and 0<=j<m}", text, [kg.GlobalArg("x", shape="n,m+16"), ...], seq_dependencies=True
    )
    knl = kg.split_iname(kg.tag_inames(knl, "i:g.0"), "j", width, outer_tag="l.0", inner_tag="vec")
    function = kg.compile(knl, compiled_target)
    for m in (0, 1, 32, 37):
        x, y, w = random(3, m + 16, dtype=dtype), random(3, m, dtype=dtype), random(3, dtype=dtype)
        t = x[:, :m] + x[:, 1 : m + 1]
        assert_same(np.array(function(x=x, y=y.copy(), w=w)), [y + t * w[:, None], t - x[:, :m]])
    assert ("loads and stores vectors" in kg.explain(function)) == (compiled_target != "c")


def test_accumulators_past_an_edge_add_nothing_to_the_others(compiled_target):
    knl = kg.make_kernel("{[i,k]: 0<=i<n and 0<=k<i}", "y[i] = sum(k, a[i,k])")
    knl = kg.split_iname(kg.split_iname(knl, "i", 8, outer_tag="g.0", inner_tag="l.0"), "k", 4)
    knl = kg.add_prefetch(knl, "a", "i_inner,k_inner", default_tag="l.auto")
    assert_same(kg.compile(knl, compiled_target)(a=random(13, 13)), np.tril(random(13, 13), -1).sum(1))


@pytest.mark.parametrize(("compiler", "width"), [("gcc", 16), ("gcc", None), ("clang", None)])
@pytest.mark.parametrize("rows", ["g.0", "for"])
def test_streams_and_prefetches_at_each_alignment(monkeypatch, compiler, width, rows):
    require_tool(compiler)
    monkeypatch.setenv("CC", compiler)
    written = kg.make_kernel("{[i,j,k]: 0<=i<n and 0<=j,k<m}", ["y[i,j] = x[i,j] + x[i+1,j]", "z[i,m-1-k] = x[0,k]"])
    knl = kg.tag_inames(kg.add_dtypes(written, {"x": np.float32}), {"i": rows, "j,k": "vec"})
    knl = kg.set_options(knl, stream_threshold=1, prefetch_distance=64, vector_bytes=width)
    assert all(f"past the caches when large: {name}" in kg.explain(knl) for name in "yz")
    # The second row's line was asked for one row earlier.
    assert (
        kg.emit(knl).code.count("kg_prefetch_l2(&x[(i + 1)*m + j]") == kg.emit(knl).code.count("kg_prefetch_l2(&") == 1
    )
    assert_keeps_meaning(written, knl, "c", *({"x": random(18, m, dtype=np.float32)} for m in (0, 1, 77, 401)))


def test_an_array_that_is_read_stays_in_the_caches():
    assert "past the caches" not in explained("x[i] = 2*x[i]", float, stream_threshold=1)


@pytest.mark.parametrize(("dtype", "width"), [("f8", 64), ("f4", 16), ("i1", 32)])
def test_loads_with_short_steps_are_shuffles(dtype, width):
    written = kg.make_kernel(
        "{[i]: 0<=i<n}", "y[i] = x[2*i+1] - x[3*i]*x[4*i+2]", [kg.GlobalArg("x", dtype, "4*n"), ...]
    )
    knl = kg.set_options(kg.tag_inames(written, "i:vec"), vector_bytes=width)
    assert "lane by lane" not in kg.explain(knl)
    assert_keeps_meaning(written, knl, "c", *({"x": random(4 * n, dtype=dtype)} for n in (0, 1, 77)))


@pytest.mark.parametrize("index", ["(i*i*i*i)//2", "max(i*i*i*i, 0)"])
def test_a_load_at_an_unproven_index_waits_for_its_condition(index):
    knl = kg.make_kernel("{[i]: 0<=i<n}", f"y[i] = a[{index}] if c[i] else 0", [kg.GlobalArg("a", shape=3), ...])
    assert_keeps_meaning(knl, kg.tag_inames(knl, "i:vec"), "c", {"a": random(3), "c": np.arange(2000) < 2})


def test_a_variable_may_be_named_like_a_vector_load(compiled_target):
    knl = kg.make_kernel("{[i]: 0<=i<4}", "vstore4[i] = vload4[i]")
    assert_keeps_meaning(knl, kg.tag_inames(knl, "i:vec"), compiled_target, {"vload4": random(4)})


def test_unrolled_copies_declare_only_what_they_use():
    text = "for i; <>t = y[i]; if i % 3 == 0; p[i] = x[0,i] + max(k, t); end; end"
    knl = small_kernel(["i: 0<=i<n", "k: 0<=k<n"], text)
    assert compare(knl, kg.split_iname(knl, "i", 3, inner_tag="unr"), "sanitized")


def test_a_masked_vector_may_start_in_front_of_its_array():
    text = "for i; <>t = p[i+5] if i > 0 or i < n-2 else q[n-i+5]*q[i+4]; a[4,i+5] += p[i+5] + t; end"
    written = small_kernel(["i: 0<=i<n"], text)
    knl = kg.add_prefetch(kg.tag_inames(written, "i:vec"), "q", ["i"], fetch_bounding_box=True)
    assert compare(written, knl, "sanitized")


def test_a_vector_does_not_load_by_an_unchecked_index_where_its_condition_fails():
    arguments = [kg.GlobalArg("a", float, shape=3), ...]
    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = a[int64(60000*i)] if c[i] else 0", arguments)
    y = kg.compile(kg.tag_inames(knl, "i:vec"))(a=np.ones(3), c=np.arange(20000) < 1)
    assert (y[0], y[1:].any()) == (1, False)


def test_checks_of_an_index_and_of_a_guarded_float_in_one_vector_loop():
    arrays = [kg.GlobalArg("x", np.float32, shape="n"), kg.GlobalArg("at,to", np.int64, shape="n"), ...]
    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[at[i]]*(x[to[i]] if x[i] > 0 else 1)", arrays)
    function = kg.compile(kg.tag_inames(knl, "i:simd"), "c")
    x, at, y = np.arange(-18, 19, dtype=np.float32), np.arange(37)[::-1].copy(), np.zeros(37, np.float32)
    function(x=x, at=at, to=np.where(x > 0, at, 99), y=y)
    np.testing.assert_array_equal(y, x[at] * np.where(x > 0, x[at], 1))
    with pytest.raises(kg.ArgumentError, match=r"x\[to\[i\]\] is out of bounds"):
        function(x=x, at=at, to=np.full(37, 99), y=y)
