"""`t_unit_to_python` writes a script that makes the kernel again."""

import numpy as np
import pytest
from pytools.tag import UniqueTag
from support import error_of

import kernelgen as lp

SQUARE = "{[i,k]: 0<=i<n and 0<=k<=i}"


def again(knl):
    namespace = {}
    exec(lp.t_unit_to_python(knl, var_name="made"), namespace)
    return namespace["made"]


def triangle(**keywords):
    return lp.make_kernel(SQUARE, "y[i] = sum(k, a[i]*a[k])", [lp.GlobalArg("a", shape="n"), ...], **keywords)


def edited():
    knl = lp.split_iname(triangle(), "i", 3, outer_tag="g.0")
    return lp.map_instructions(knl, None, lambda i: i.copy(expression=i.expression * -0.5))


def with_callee():
    callee = lp.make_function("{[j]: 0<=j<2}", "y[j] = 3*x[1-j]", name="swap")
    caller = lp.make_kernel("{[i]: 0<=i<n-1}", "b[i,:] = swap(a[i:i+2])", [lp.GlobalArg("b", shape="n,2"), ...])
    caller = caller.copy(args=[lp.GlobalArg("a", shape="n"), *(arg for arg in caller.args if arg.name != "a")])
    return lp.merge([caller, lp.split_iname(callee, "j", 2)])


def branches():
    text = """
    f(x) := x*m
    for i
        if a[i] > 2 and i % 2 == 0
            y[i] = minimum(i, f(a[i])) - table[i % 2]
        else
            y[i] = -1 {tags=odd}
        end
        <>count = a[i] % 3
        z[i] = sum(k, k + 1)
    end
    """
    data = [lp.TemporaryVariable("table", initializer=np.array([0.5, np.inf])), lp.ValueArg("m", np.int16), ...]
    domains = ["{[i]: 0<=i<n}", "{[k]: 0<=k<count and k<p}"]
    return lp.make_kernel(domains, text, data, fixed_parameters={"m": 3, "p": 2}, index_dtype=np.int32)


KERNELS = {
    "plain": triangle,
    "prefetch": lambda: lp.add_prefetch(lp.split_iname(triangle(), "k", 3), "a", "k_inner"),
    "edited": edited,
    "fused": lambda: lp.fuse_kernels([triangle(), lp.make_kernel("{[i]: 0<=i<n}", "z[i] = y[i] + 1")]),
    "callee": with_callee,
    "branches": branches,
    "fixed size": lambda: lp.make_kernel("{[i]: 0<=i<n}", "y[i] = a[i]*m", fixed_parameters={"m": 100}),
}


@pytest.mark.parametrize("name", KERNELS)
def test_the_script_computes_the_same(name):
    knl = KERNELS[name]()
    made = again(knl)
    for n in (0, 1, 7):
        arguments = {"a": np.arange(n, dtype=np.int8)}
        for actual, expected in zip(made(**arguments)[1], knl(**arguments)[1], strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_tags_options_and_layouts_are_kept():
    data = [lp.GlobalArg("a", np.float32, "n,3,n", dim_tags="N0,sep,N1", tags=UniqueTag()), ...]
    knl = lp.make_kernel(SQUARE, "y[i] = sum(k, a[i,1,k])", data, assumptions="n mod 2 = 0", target=lp.CTarget())
    knl = lp.tag_instructions(lp.tag_inames(knl, {"i": ["g.0", UniqueTag()]}), "two words")
    knl = lp.set_options(knl.tagged(UniqueTag()), fastmath=True)
    made = again(knl)
    assert (made.args, made.inames, made.tags, made.target) == (knl.args, knl.inames, knl.tags, knl.target)
    assert (made.options, made.instructions[0].tags) == (knl.options, {"two words"})
    assert lp.emit(made).code == lp.emit(knl).code


def test_the_preamble_is_the_imports():
    preamble, body = lp.t_unit_to_python(triangle(), return_preamble_and_body_separately=True)
    assert preamble.splitlines() == ["import kernelgen as lp", "import numpy as np"]
    assert body.startswith("t_unit = lp.make_kernel(")


def test_what_it_cannot_write():
    code = lp.make_kernel("{[i]: 0<=i<n}", [lp.CInstruction("i", "y[i] = 1;", assignees="y[i]")])
    assert "it has a CInstruction" in error_of(lp.t_unit_to_python, code)
    assert "cannot be the name" in error_of(lp.t_unit_to_python, triangle(), var_name="lp")


def test_complex_numbers_keep_their_bits():
    table = np.array([complex(0, -1), complex(1e308, 1.7e308), complex(np.inf, 1), complex(-0.0, -np.inf)])
    knl = lp.make_kernel("{[i]: 0<=i<4}", "y[i] = t[i]", [lp.TemporaryVariable("t", initializer=table), ...])
    assert lp.compile(again(knl))().tobytes() == table.tobytes()
