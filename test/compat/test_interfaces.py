"""loopy's modules, mappers and queries, and `index_dtype`."""

import importlib
import inspect
import pkgutil

import islpy as isl
import numpy as np
import pymbolic
import pytest
from kernelgen.kernel.instruction import make_assignment
from kernelgen.symbolic import CombineMapper, SubstitutionMapper, parse
from pymbolic.mapper.substitutor import make_subst_func
from support import error_of, run_python

import kernelgen as lp
from kernelgen.compat import shared_packages, submodules
from kernelgen.compat.missing import MISSING

LINE = "{[i]: 0<=i<n}"


@pytest.mark.parametrize("path", shared_packages.MODULES)
def test_loopys_modules_have_the_public_names(path):
    module = importlib.import_module(f"kernelgen.{path}")
    for name in shared_packages.MODULES[path].split():
        if name in MISSING:
            assert "is not supported" in error_of(getattr(module, name))
        else:
            assert getattr(module, name) is getattr(lp, name)


def test_loopys_modules_hide_none_of_kernelgens():
    for package in (lp.codegen, lp.target, lp.tools, lp.transform):
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            if found.name.removeprefix("kernelgen.") in shared_packages.MODULES:
                assert inspect.getsourcefile(importlib.import_module(found.name))


def test_the_modules_load_only_when_they_are_used():
    script = f"""
    import sys
    print([name for name in sys.modules if "to_python" in name or "counts" in name or name == "kernelgen.options"])
    print(kg.target.c.CTarget(), kg.transform.iname.split_iname is kg.split_iname)
    import kernelgen.target.c.c_execution
    from kernelgen.transform.precompute import precompute
    print(precompute is kg.precompute, all(getattr(kg, name) for name in {submodules.NAMES}))
    """
    assert run_python(script).splitlines() == ["[]", "CTarget() True", "True True"]


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        ("i*n + 1", np.int32, lambda i, n: i * n + 1),
        ("i + a[i]", np.int32, lambda i, n: 2 * i),
        ("t", np.int32, lambda i, n: i),
        ("i*100000*100000 // 10000000000", np.int64, lambda i, n: i),
        ("i*100000*100000 // 100000 // 100000", np.int32, lambda i, n: i),
        ("f(3000000000) + i", np.int64, lambda i, n: i + 3000000000),
        ("int64(i)", np.int64, lambda i, n: i),
        ("i*float32(0.5)", np.float32, lambda i, n: i / 2),
    ],
)
def test_outputs_have_the_index_dtype(value, dtype, expected):
    text = f"f(x) := x\n<>t = i + 0*a[i]\ny[i] = {value}"
    knl = lp.split_iname(lp.make_kernel(LINE, text, index_dtype=np.int32), "i", 4)
    assert knl.index_dtype == knl.arg_dict["n"].dtype == np.int32
    for target in ("reference", "c"):
        function = lp.compile(knl, target)
        for n in (0, 1, 7):
            wanted = np.asarray(expected(np.arange(n), n), dtype)
            np.testing.assert_array_equal(function(a=np.arange(n, dtype=np.int32)), wanted, strict=True)


def test_the_index_dtype_of_sizes():
    knl = lp.make_kernel(LINE, "y[i] = i*a[i]")
    assert knl.index_dtype == np.int64
    narrow = lp.to_batched(knl.copy(index_dtype=np.int8), "m", "a,y")
    assert "int8_t m, " in lp.emit(lp.add_dtypes(narrow, {"a": float})).header
    function = lp.compile(narrow)
    assert function(a=np.ones((1, 127)))[0, -1] == 126
    assert "n=128 does not fit its index_dtype, int8" in error_of(function, a=np.ones((1, 128)))
    assert "signed integer" in error_of(lp.make_kernel, LINE, "y[i] = i", index_dtype=np.uint32)


def test_grid_sizes():
    knl = lp.make_kernel("{[i,j,k]: 0<=i<n and 2<=j<m and 0<=k<5}", "y[i,j] = 1; z[k] = 2")
    assert knl.get_grid_size_upper_bounds(knl.callables_table) == ((), ())
    knl = lp.tag_inames(lp.split_iname(knl, "i", 16, outer_tag="g.0", inner_tag="l.0"), "j:g.1, k:g.1")
    functions, exprs = knl.get_grid_size_upper_bounds(knl.callables_table), knl.get_grid_size_upper_bounds_as_exprs()
    for n, m, groups in [(1, 3, [1, 5]), (16, 7, [1, 5]), (17, 20, [2, 18])]:
        sizes = {"n": n, "m": m}
        point = isl.Set(f"[m, n] -> {{ : n = {n} and m = {m} }}").sample_point()
        assert [[size.eval(point).to_python() for size in part] for part in functions] == [groups, [16]]
        assert [[pymbolic.evaluate(size, sizes) for size in part] for part in exprs] == [groups, [16]]
    assert knl.get_grid_size_upper_bounds_as_exprs(return_dict=True)[1] == {0: 16}
    ragged = lp.make_kernel("{[i]: 0<=i<count[0]}", "y[i] = 1", [lp.GlobalArg("y", shape=9), ...])
    assert "read from an array" in error_of(lp.tag_inames(ragged, "i:g.0").get_grid_size_upper_bounds)


def test_make_assignment():
    instructions = [
        make_assignment((parse("top"), parse("at")), parse("argmax(i, a[i], i)"), (None, np.int32)),
        make_assignment((parse("y"),), parse("top + at"), (lp.Optional(),), id="sum"),
    ]
    assert [isinstance(each, lp.Assignment) for each in instructions] == [False, True]
    knl = lp.make_kernel(LINE, instructions)
    assert knl.temporary_variables["at"].dtype == np.int32
    assert knl(a=np.array([1.0, 5.5, 2.0]))[1] == (6.5,)
    assert "1 assignees, but 2 types" in error_of(make_assignment, ("y",), 1, (None, None))


def test_substitution():
    knl = lp.make_kernel("{[i,j,k]: 0<=i,k<n and 0<=j<2}", "f(x) := x + w\ny[i] = f(w) - 0.5*sum(k, a[k]*w) - a[i]")
    mapper = SubstitutionMapper(make_subst_func({"w": 0, "k": parse("j"), parse("a[i]"): parse("-a[0]")}))
    a = np.arange(1.0, 6.0)
    changed = lp.map_instructions(knl, None, lambda i: i.with_transformed_expressions(mapper))
    # The rule's own `w` stays.
    np.testing.assert_array_equal(changed(a=a, w=10.0, n=5)[1][0], np.full(5, 11.0))
    mapper = SubstitutionMapper(make_subst_func({"k": parse("j")}))
    changed = lp.map_instructions(knl, None, lambda i: i.with_transformed_expressions(mapper))
    np.testing.assert_array_equal(changed(a=a, w=10.0)[1][0], 20 - 15 - a)


def test_combination():
    class Leaves(CombineMapper):
        def combine(self, values):
            return [leaf for value in values for leaf in value]

        def map_constant(self, expr):
            return [expr]

        def map_variable(self, expr):
            return [expr.name]

    knl = lp.make_kernel("{[i,k]: 0<=i,k<n}", "f(x) := x + w\ny[i] = -f(2) - 0.5*sum(k, float32(a[k]))")
    assert Leaves()(knl.instructions[0].expression) == ["f", 2, 0.5, "a", "k"]


def test_an_executor_has_its_kernel():
    knl = lp.make_kernel(LINE, "y[i] = 1 {id=fill}\ny[i] = 2*y[i] {id=double, dep=fill}")
    assert knl.executor().t_unit == knl
    assert knl.stringify(with_dependencies=True) == f"{knl}\n  double depends on fill"
