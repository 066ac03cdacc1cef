"""Forms that hand-written loopy scripts use: options, empty things, open shapes, strides and assumptions."""

import ctypes
import subprocess

import numpy as np
import pytest
from pymbolic import var
from support import SIZES, assert_same, error_of, random, run

import kernelgen as kg

LINE = "{[i]: 0<=i<n}"
GRID = "{[i,j]: 0<=i<n and 0<=j<m}"


def test_sizes_that_only_several_extents_give(target):
    compiled = kg.compile(kg.make_kernel("{[i,j]: 0<=i<n+m and 0<=j<n-m}", "y[i,j] = x[i,j] + 10*n + m"), target)
    for n, m in ((0, 0), (1, 0), (5, 2), (2, -1)):
        x = random(n + m, n - m)
        assert_same(compiled(x=x), x + 10 * n + m)
    assert "no values of m, n fit: argument 'x' has shape (7, 4)" in error_of(compiled, x=random(7, 4))


def test_a_size_that_is_a_factor_of_an_extent():
    knl = kg.make_kernel(GRID, "y[i] = w[i]*sum(j, x[i*m + j])", [kg.GlobalArg("x", shape="n*m"), ...])
    assert_same(run(knl, x=random(12), w=random(3)), random(3) * random(12).reshape(3, 4).sum(1))
    assert "no values of m fit" in error_of(run, knl, x=random(13), w=random(3))
    assert "'m' follows from no shape" in error_of(run, knl, x=random(0), w=random(0))


def test_sizes_that_stay_open_are_not_guessed():
    knl = kg.make_kernel("{[i]: 0<=i<n+m}", "y[i] = n*x[i]")
    assert "follows from no shape" in error_of(run, knl, x=random(7))
    assert_same(run(kg.assume(knl, "n = 2*m"), x=random(6)), 4 * random(6))


def test_a_callee_solves_for_its_sizes_together():
    callee = kg.make_function("{[p,q]: 0<=p<a+b and 0<=q<a-b}", "v[p,q] = a*u[p,q] + b", name="f")
    caller = kg.make_kernel("{:}", "y[:,:] = f(x[:,:])", [kg.GlobalArg("x,y", shape="7, 3")])
    assert_same(run(kg.merge([caller, callee]), x=random(7, 3)), 5 * random(7, 3) + 2)


@pytest.mark.parametrize("blocks", ["i, j", "j, i"])
@pytest.mark.parametrize(
    "body",
    [
        "<>w = x[i,j]; y[i] = simul_reduce(sum, j, w) {inames=i}",
        "<>s = 0.0 {inames=i, id=a}; s = s + x[i,j] {id=b, dep=a}; y[i] = s {inames=i, dep=b}",
        "with {inames=i}; y[i] = y[i] + sum(j, x[i,j]); end",
    ],
)
def test_inames_replaces_the_loops_of_blocks(target, blocks, body):
    knl = kg.split_iname(kg.make_kernel(GRID, f"for {blocks}; {body}; end"), "i", 2, outer_tag="g.0")
    compiled = kg.compile(knl, target)
    for shape in ((0, 2), (1, 1), (5, 3)):
        assert_same(compiled(x=random(*shape), y=np.zeros(shape[0])), random(*shape).sum(1))


@pytest.mark.parametrize(("option", "count"), [("j", 3), ("+j", 6), ("", 1), ("i:j", 6)])
def test_how_often_an_instruction_with_inames_runs(option, count):
    knl = kg.make_kernel("{[i,j]: 0<=i<2 and 0<=j<3}", f"for i; c[0] = c[0] + 1 {{inames={option}}}; end")
    assert run(knl, c=np.zeros(1, int)) == [count]


def test_an_extent_of_none_takes_a_longer_array(target):
    declared = [kg.GlobalArg("x", shape=(None, 3)), kg.GlobalArg("y", shape=(None,)), ...]
    compiled = kg.compile(kg.make_kernel(LINE, "y[i] = x[i,2] + z[i]", declared), target)
    for n in (0, 1, 5):
        y = compiled(x=random(9, 3), z=random(n), y=np.ones(7))
        assert_same(y, np.r_[random(9, 3)[:n, 2] + random(n), np.ones(7 - n)])
    assert "out of bounds on axis 0 of 'x'" in error_of(compiled, x=random(2, 3), z=random(5))
    assert "'x' has shape (9, 4)" in error_of(compiled, x=random(9, 4), z=random(5))


@pytest.mark.parametrize("instructions", [[], ""])
def test_a_kernel_without_instructions(target, instructions):
    assert run(kg.make_kernel("{:}", instructions), target) is None
    knl = kg.make_kernel(LINE, instructions, [kg.GlobalArg("y", float, shape="n", is_output=True), ...])
    assert_same(run(kg.auto_schedule(knl), target, n=3), np.zeros(3))
    assert "loopy_kernel" in kg.emit(knl).code + kg.explain(knl)


def test_removing_every_instruction():
    knl = kg.remove_instructions(kg.split_iname(kg.make_kernel(LINE, "y[i] = 1 {id=a}"), "i", 2), "id:a")
    run(knl, y=(y := np.zeros(3)))
    assert not y.any()


@pytest.mark.parametrize(
    "instruction",
    [
        "y[i] = sum([], x[i])",
        "y[i] = reduce(product, (), x[i])",
        "y[i], <>at = argmax([], x[i], i)",
        "y[(i,)] = x[(i,)]",
        kg.Assignment("y[i]", kg.Reduction("max", (), var("x")[var("i")])),
    ],
)
def test_a_reduction_over_no_loops_is_its_term(instruction):
    assert_same(run(kg.make_kernel(LINE + "}", [instruction], [..., "x", "..."]), x=random(5)), random(5))


def test_arrays_without_axes_in_calls(target):
    callee = kg.make_function("{:}", "v[()] = s*u[()]", [kg.GlobalArg("u,v", shape=()), kg.ValueArg("s")], name="f")
    caller = kg.make_kernel(LINE, "[]: y[i] = f([]: x[i], 2); []: out[()] = f([]: x[0], 3)", assumptions="n > 0")
    out, y = run(kg.merge([caller, callee]), target, x=random(5))
    assert_same(y, 2 * random(5))
    assert_same(out, 3 * random(5)[0])


@pytest.mark.parametrize(("text", "value"), [("2jf", np.complex64(2j)), (".5fj", np.complex64(0.5j)), ("1e1jd", 10j)])
def test_imaginary_literals_with_a_precision(text, value):
    assert_same(run(kg.make_kernel(LINE, f"y[i] = {text}*x[i]"), x=np.ones(1, np.float32)), [value])


@pytest.mark.parametrize("arguments", ["", "4, "])
@pytest.mark.parametrize("layout", [{"offset": kg.auto}, {"dim_tags": "stride:auto"}])
def test_a_callee_with_an_automatic_layout(arguments, layout):
    data = [kg.ValueArg("m", np.int32), kg.GlobalArg("u,v", shape="m", **layout)]
    callee = kg.make_function("{[p]: 0<=p<m}", "v[p] = 2*u[p]", data, name="f")
    caller = kg.make_kernel("{[i,k]: 0<=i<n and 0<=k<4}", f"[k]: y[k,i] = f({arguments}[k]: x[i,k]) {{dup=k}}")
    assert_same(run(kg.merge([caller, callee]), x=random(3, 4)), 2 * random(3, 4).T)


def doubling(**layout):
    return kg.make_kernel(GRID, "y[i,j] = 2*x[i,j]", [kg.GlobalArg("x", float, shape="n, m", **layout), "y", "n", "m"])


STRIDED = {
    "declared": lambda: doubling(dim_tags="stride:auto,stride:2"),
    "by keyword": lambda: doubling(strides=(kg.auto, 2)),
    "tagged": lambda: kg.tag_array_axes(kg.split_iname(doubling(), "i", 2), "x", "N1:stride:auto,N0:stride:2"),
}


@pytest.mark.parametrize("way", STRIDED)
def test_strides_from_the_call(target, way):
    compiled = kg.compile(STRIDED[way](), target)
    for x in (random(0, 3), random(9, 11)[1::3, ::2], random(4, 5).T):
        assert_same(compiled(x=x), 2 * x)


@pytest.mark.parametrize("way", STRIDED)
def test_emitted_code_takes_an_automatic_stride(tmp_path, way):
    knl = STRIDED[way]()
    assert [arg.name for arg in knl.args] == ["x", "y", "n", "m", "x_stride0"]
    (tmp_path / "k.c").write_text(kg.emit(knl).code)
    subprocess.run(["cc", "-shared", "-fPIC", "k.c", "-o", "k.so"], cwd=tmp_path, check=True)
    x, y = random(9, 11)[1::3, ::2], np.zeros((3, 6))
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (x, y))
    assert ctypes.CDLL(str(tmp_path / "k.so")).loopy_kernel(*pointers, *map(ctypes.c_int64, (3, 6, 33))) == 0
    assert_same(y, 2 * x)


def test_optional_and_mistaken_axis_tags():
    assert kg.tag_array_axes(doubling(), "x", "c?,f,f").arg_dict["x"].order == (1, 0)
    assert "all like 'stride:n'" in error_of(kg.tag_array_axes, doubling(), "x", "stride:auto,c")
    assert "'y' is in use already" in error_of(kg.tag_array_axes, doubling(), "x", "stride:y,stride:1")


def test_an_assumption_on_a_bound_from_data_is_not_relied_on(target):
    domains, text = [LINE, "{[j]: 0<=j<length}"], "for i; <>length = lengths[i]; y[i] = sum(j, x[j]); end"
    knl = kg.make_kernel(domains, text, assumptions="n >= 1 and length >= 1")
    compiled = kg.compile(kg.assume(kg.split_iname(knl, "j", 2), "length mod 2 = 0"), target)
    assert_same(compiled(lengths=np.array([2, 0, 3]), x=np.array([1.0, 2, 4])), [3.0, 0, 7])
    assert "does not hold for n=0" in error_of(compiled, lengths=np.zeros(0, int), x=np.ones(1))


@pytest.mark.parametrize("dtype", [None, np.int32])
def test_an_assumption_on_an_integer_that_is_no_size(target, dtype):
    knl = kg.make_kernel(LINE, "y[i] = x[i]*k {if=k > 1}", [kg.ValueArg("k", dtype), ...])
    compiled = kg.compile(kg.assume(kg.split_iname(knl, "i", 4, inner_tag="l.0"), "k >= 1"), target)
    for n in SIZES:
        assert_same(compiled(x=random(n), k=3), 3 * random(n))
    assert_same(compiled(x=random(2), k=1), np.zeros(2))
    assert "does not hold for k=0" in error_of(compiled, x=random(2), k=0)


def test_an_assumption_on_a_float_is_refused():
    knl = kg.make_kernel(LINE, "y[i] = k", [kg.ValueArg("k", float), ...])
    assert "'k' must be an integer" in error_of(kg.assume, knl, "k >= 1")
