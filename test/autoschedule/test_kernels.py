"""Automatic schedules of kernels in the DSL, made for large sizes and run at small and awkward ones."""

import re

import numpy as np
import pytest
from differential import compare
from random_kernels import small_kernel
from support import assert_keeps_meaning, assert_same, error_of, random

import kernelgen as kg

CUBE = "{[i,j,k]: 0<=i<n and 0<=j<m and 0<=k<p}"


def product(text="c[i,j] = sum(k, a[i,k]*b[k,j])", dtype=np.float64):
    return kg.add_dtypes(kg.make_kernel(CUBE, text), {"a,b": dtype})


@pytest.mark.parametrize(
    ("text", "expected", "shapes"),
    [
        ("c[i,j] = sum(k, a[i,k]*b[k,j])", lambda a, b: a @ b, ("np", "pm")),
        ("c[j,i] = 2*sum(k, a[k,i]*b[j,k])", lambda a, b: 2 * b @ a, ("pn", "mp")),
        ("c[i,j] = max(k, a[i,k] + b[k,j])", lambda a, b: (a[:, :, None] + b).max(1, initial=-np.inf), ("np", "pm")),
    ],
)
def test_contractions(compiled_target, text, expected, shapes):
    knl = kg.auto_schedule(product(text), compiled_target)
    assert "registers over k" in kg.explain(knl, compiled_target)
    function = kg.compile(knl, compiled_target)
    for sizes in ({"n": 67, "m": 29, "p": 19}, {"n": 1, "m": 1, "p": 0}, {"n": 0, "m": 3, "p": 1}):
        a, b = (random(*map(sizes.get, shape)) for shape in shapes)
        assert_same(function(a=a, b=b), expected(a, b))


def test_a_product_of_several_panels_and_blocks():
    a, b = random(203, 2131, dtype=np.float32), random(2131, 101, dtype=np.float32)
    np.testing.assert_allclose(kg.compile(kg.auto_schedule(product(dtype=np.float32)))(a=a, b=b), a @ b, atol=1e-3)


@pytest.mark.parametrize(
    ("text", "on_the_cpu", "on_a_device"),
    [
        ("y[i,j] = exp(x[i,j]) + x[i,0]", "j  [vec", "j_inner  [l.0"),
        ("y[j,i] = x[i,j]", "tiled 32 by 32", "x is walked across"),
        ("y[i] = sum(j, x[i,j])", "j_inner  [vec", "j_inner  [l.0"),
        ("y[j] = sum(i, x[i,j])", "j_inner  [vec", "i_inner  [l.1"),
        ("x[i+1,j+1] = x[i,j+1]/2 + x[i+1,j]/4", "in wavefronts", "in wavefronts"),
        ("x[i+1,j+1] = x[i,j+2]/2 + x[i+1,j]/4", "in wavefronts", "in wavefronts"),
        ("<>t[i,j] = x[i,j]**2\ny[l,k] = t[l,k] + t[l,m-1-k]", *["t is computed where it is read"] * 2),
        ("y = sum((i,j), x[i,j])", "[g.0", "two stages"),
        ("x[i+1,j] = x[i,j] + x[i+1,j]", "i runs in order: one iteration writes x[i+1,j]", "j_inner  [l.0"),
        ("x[i,j+1] = x[i,j] + x[i,j+1]", "i_inner  [ilp", "i_inner  [l.0"),
        ("for i\n<>s = sum(j, x[i,j])\nfor k\ny[i,k] = x[i,k] - s\nend\nend", "i  [g.0", "k_inner  [l.0"),
    ],
)
def test_plain_nests(compiled_target, text, on_the_cpu, on_a_device):
    written = kg.make_kernel("{[i,j,l,k]: 0<=i,l<n and 0<=j,k<m}", text)
    knl = kg.auto_schedule(kg.add_dtypes(written, {"x": float}), compiled_target, {"n": 2000, "m": 2000})
    assert (on_the_cpu if compiled_target == "c" else on_a_device) in kg.explain(knl, compiled_target)
    assert_keeps_meaning(written, knl, compiled_target, {"x": random(5, 37)}, {"x": random(2, 2)})


@pytest.mark.parametrize(
    ("text", "on_the_cpu", "on_a_device"),
    [
        ("y[i] = y[i] - x[i,j]*z[j]", "acc_y", "acc_y"),
        ("for i, j\ny[i] = y[i] + x[i,j]\nz[j] = z[j] + x[i,j] {dep=*}\nend", "acc_y", "duplicate_inames"),
        ("for i\ny[i] = y[i]/2 + z[0]\nfor j\nz[j] = z[j]/2 + y[i] {dep=*}\nend\nend", "[vec", "j_inner  [l.0"),
    ],
)
def test_updates_under_fastmath(compiled_target, text, on_the_cpu, on_a_device):
    arguments = [kg.GlobalArg("x", float, "n,m"), kg.GlobalArg("y", float, "n"), kg.GlobalArg("z", float, "m"), ...]
    written = kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", text, arguments, assumptions="m > 0", seq_dependencies=True)
    assert "make_reduction" not in kg.schedule_script(kg.auto_schedule(written, compiled_target))
    knl = kg.auto_schedule(kg.set_options(written, fastmath=True), compiled_target)
    assert (on_the_cpu if compiled_target == "c" else on_a_device) in kg.explain(knl, compiled_target)
    calls = ({"x": random(n, m), "y": random(n), "z": random(m)} for n, m in [(3, 301), (1, 1), (0, 2)])
    assert_keeps_meaning(written, knl, compiled_target, *calls)


def test_a_product_that_updates_its_result(compiled_target):
    written = kg.make_kernel(CUBE, "c[i,j] = c[i,j] + a[i,k]*b[k,j]")
    knl = kg.auto_schedule(kg.add_dtypes(written, {"a,b,c": np.float32}), compiled_target, dict.fromkeys("nmp", 4096))
    assert compiled_target == "c" or "c_buf[2, 4, 2, 4]: private" in kg.explain(knl, compiled_target)
    a, b, c = (random(*shape, dtype=np.float32) for shape in [(131, 37), (37, 19), (131, 19)])
    assert_same(kg.compile(knl, compiled_target)(a=a, b=b, c=c.copy()), c + a @ b)


def test_the_loops_of_a_callee_are_scheduled():
    callee = kg.make_function("{[j]: 0<=j<64}", "y[j] = 2*x[j]", name="twice")
    arguments = [kg.GlobalArg("a,b", float, "n,64"), ...]
    caller = kg.make_kernel("{[e,k]: 0<=e<n and 0<=k<64}", "[k]: b[e,k] = twice([k]: a[e,k])", arguments)
    knl = kg.auto_schedule(kg.merge([caller, callee]))
    assert "[vec" in kg.explain(knl)
    assert_same(kg.compile(knl)(a=(a := random(3, 64))), 2 * a)


def test_sweeps_in_time(compiled_target):
    written = kg.make_kernel(
        "{[t,i,j,k,l]: 0<=t<steps and 1<=i,j,k,l<n-1}",
        """
        for t
            v[i,j] = (u[i-1,j] + u[i+1,j] + u[i,j-1] + u[i,j+1])/4
            u[k,l] = (v[k-1,l] + v[k+1,l] + v[k,l])/3
        end
        """,
        [kg.GlobalArg("u,v", float, "n,n"), ...],
    )
    knl = kg.auto_schedule(written, compiled_target, sizes={"n": 4000, "steps": 16})
    assert compiled_target != "c" or "in wavefronts" in kg.explain(knl)
    arguments = [{"u": random(n, n), "v": random(n, n, seed=1), "steps": steps} for n, steps in [(29, 7), (2, 1)]]
    assert_keeps_meaning(written, knl, compiled_target, *arguments)


def test_neighbours_fuse_and_their_temporary_shrinks():
    written = kg.make_kernel("{[i,j]: 0<=i,j<n}", ["<>t[i] = 2*x[i]", "y[j] = t[j]*t[j]"])
    knl = kg.auto_schedule(written, sizes={"n": 20_000})
    assert "j is fused with i" in kg.explain(knl)
    assert "  t: one for each iteration" in kg.explain(knl)
    assert_keeps_meaning(written, knl, "c", {"x": random(37)})


def test_math_functions_are_vectors():
    knl = kg.auto_schedule(kg.add_dtypes(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = exp(x[i])*sin(x[i])"), {"x": float}))
    assert "runs as vectors" in kg.explain(knl) and "lane by lane" not in kg.explain(knl)
    assert_same(kg.compile(knl)(x=(x := random(37))), np.exp(x) * np.sin(x))


def test_threads_are_decided_at_the_call():
    assert re.search(r"omp parallel for .* if\(.*\bn\b.* > 40000\)", kg.emit(kg.auto_schedule(product())).code)
    assert "omp parallel" not in kg.emit(kg.auto_schedule(product(), sizes={"n": 4, "m": 4, "p": 4})).code


def test_the_schedule_is_a_script_of_public_transforms():
    knl, names = kg.auto_schedule(product()), {"kg": kg}
    exec(kg.schedule_script(knl), names)
    assert kg.emit(names["schedule"](kg.make_kernel(CUBE, "c[i,j] = sum(k, a[i,k]*b[k,j])"))).code == kg.emit(knl).code


def test_without_time_the_schedule_is_simpler_and_says_so():
    knl = kg.auto_schedule(product(), budget=0)
    assert "the budget of 0 seconds ran out" in kg.explain(knl)
    assert "[g.0" in kg.explain(knl)
    assert_keeps_meaning(product(), knl, "c", {"a": random(3, 4), "b": random(4, 5)})


def test_a_schedule_by_hand_is_left_alone():
    knl = kg.tag_inames(product(), "i:g.0")
    assert kg.auto_schedule(knl).history == knl.history
    assert "has parallel loops already" in kg.explain(kg.auto_schedule(knl))


def test_mistakes():
    assert "unknown parameter 'nn'" in error_of(kg.auto_schedule, product(), sizes={"nn": 3})
    assert "unknown target" in error_of(kg.auto_schedule, product(), "gpu")
    assert "number of seconds" in error_of(kg.auto_schedule, product(), budget="long")


@pytest.mark.parametrize("value", ["100 if a[i] > 0 else 0", "2*w"])
def test_a_temporary_that_is_computed_again_keeps_its_type(target, value):
    written = kg.make_kernel("{[i,j]: 0<=i,j<n}", f"<>t[i] = {value}\nb[j] = t[j] + a[j] + 0*w")
    knl = kg.auto_schedule(written)
    assert "t is computed where it is read" in map(str, knl.decisions)
    assert_keeps_meaning(written, knl, target, {"a": np.int8([100, 100]), "w": 50})


def test_an_automatic_schedule_has_no_groups_inside_a_loop_that_data_bounds(compiled_target):
    text = "for i, h; <>t = sum(k, y[k]); a[n-h+5,i//2] += t; end"
    knl = small_kernel(["i: 0<=i<n", "h: 0<=h<ends[i]", "k: h<k<n"], text)
    assert compare(knl, kg.auto_schedule(knl, compiled_target, {"n": 40}), compiled_target)


def test_a_large_temporary_that_links_nests_which_write_only_scalars():
    text = """
        for i
            <>t[i] = a[i]
            t[i] = t[i] + 1
            <>s = 0.0
            for j
                s = s + t[i]*b[j]
            end
            for k
                s = s*t[i] + b[k]
            end
            y[i] = s
        end
    """
    knl = kg.add_dtypes(kg.make_kernel("{[i,j,k]: 0<=i<n and 0<=j,k<4}", text), {"a,b": float})
    assert_keeps_meaning(knl, kg.auto_schedule(knl, sizes={"n": 10**7}), "c", {"a": random(37), "b": random(4)})


def tags_for(domain, instruction, sizes):
    written = kg.make_kernel(domain, instruction)
    written = kg.add_dtypes(written, dict.fromkeys(written.ir.arrays, np.float64))
    return {str(tag) for tag in kg.auto_schedule(written, "c", sizes).iname_tags.values()}


def test_a_recurrence_through_a_math_function_gets_lanes():
    tags = tags_for("{[j,k]: 0<=j<m and 1<=k<n}", "p[j,k] = exp(-p[j,k-1])", {"m": 100_000, "n": 70})
    assert "ilp" not in tags
    assert tags & {"simd", "vec"}


def test_threads_do_not_share_short_rows():
    flat = tags_for("{[i,j]: 1<=i<m and 1<=j<n}", "a[i,j] = a[i-1,j] + a[i,j-1]", {"m": 150_000, "n": 33})
    cube = tags_for("{[i,j,k]: 1<=i,j,k<n}", "a[i,j,k] = a[i-1,j,k] + a[i,j-1,k]", {"n": 100})
    assert "g.0" not in flat | cube
