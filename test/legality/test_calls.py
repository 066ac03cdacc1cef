"""Kernels that call kernels."""

import numpy as np
import pytest
from support import assert_refused, assert_same, error_of, random, run

import kernelgen as kg


def smooth():
    return kg.make_function("{[j]: 0<=j<m}", "g(k) := x[k]**2\ny[j] = g(j) + g(j+1)", ["x", "y", "m"], name="smooth")


def caller(text, callee=None):
    arrays = [kg.GlobalArg("a", shape="n,p+1"), kg.GlobalArg("out", shape="n,p"), ...]
    return kg.merge([kg.make_kernel("{[e,i]: 0<=e<n and 0<=i<p}", text, arrays), callee or smooth()])


def expected(a):
    return a[:, :-1] ** 2 + a[:, 1:] ** 2


@pytest.mark.parametrize(
    "text", ["out[e,:] = smooth(a[e,:])", "[i]: out[e,i] = smooth(a[e,0:p+1], p)", "out[e,::-1] = smooth(a[e,::-1])"]
)
def test_sizes_follow_from_the_sub_arrays(target, text):
    function = kg.compile(kg.tag_inames(caller(text), "e:g.0"), target)
    for n, p in ((0, 0), (1, 1), (5, 7)):
        assert_same(function(a=random(n, p + 1)), expected(random(n, p + 1)))


def test_schedules_of_caller_and_callee_compose(compiled_target):
    callee = kg.split_iname(smooth(), "j", 4, inner_tag="l.0")
    knl = kg.tag_inames(caller("out[e,:] = smooth(a[e,:])", callee), "e:g.0")
    knl = kg.precompute(kg.inline_callable_kernel(knl, "smooth"), "g", "smoo_j_inner", default_tag="l.auto")
    assert_same(run(knl, compiled_target, a=random(3, 11)), expected(random(3, 11)))


def test_a_transform_finds_the_callee(compiled_target):
    knl = kg.split_iname(caller("out[e,:] = smooth(a[e,:])"), "j", 4, inner_tag="vec")
    assert "j_inner" in knl["smooth"].all_inames()
    assert_same(run(knl, compiled_target, a=random(3, 11)), expected(random(3, 11)))


def test_a_prefetch_of_a_sub_array(compiled_target):
    knl = kg.add_prefetch(caller("out[e,:] = smooth(a[e,:])"), "a")
    assert_same(run(knl, compiled_target, a=random(3, 11)), expected(random(3, 11)))


def test_the_check_sees_through_a_call():
    text = "a[e,1:] = smooth(a[e,:])"
    kg.check(kg.tag_inames(caller(text), "e:g.0"))
    assert_refused(caller(text, kg.tag_inames(smooth(), "j:vec")))


def test_numbers_pass_by_value(target):
    callee = kg.make_function("{:}", "low = x - d; high = x + d", ["low", "high", "x", "d"], name="around")
    knl = kg.merge([kg.make_kernel("{[i]: 0<=i<n}", "a[i], b[i] = around(a[i], 0.5*i)"), callee])
    assert_same(np.array(run(knl, target, a=random(4))), random(4) + np.outer([-0.5, 0.5], np.arange(4)))


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("out[e,:] = smoth(a[e,:])", "Did you mean 'smooth'"),
        ("out[e,:] = smooth(a[e,:], p, 1)", "it takes (x, m) and gives (y)"),
        ("out[e,:] = smooth(a[e,1:], p)", "needs the shape"),
        ("out[e,0] = 1 + smooth(a[e,:])", "whole right side"),
    ],
)
def test_mistakes(text, phrase):
    assert phrase in error_of(kg.check, caller(text))


def test_recursion_is_refused():
    callee = kg.make_function("{:}", "y = again(x)", name="again")
    assert "calls itself" in error_of(kg.check, kg.merge([kg.make_kernel("{:}", "b = again(a)"), callee]))


def test_a_callee_stays_inside_what_it_is_given():
    arrays = [kg.GlobalArg("x,y", float, shape=3)]
    outer = kg.make_kernel("{:}", "b[1,:] = f(a[1,:])", [kg.GlobalArg("a,b", float, (3, 3))])
    for body, phrase in [
        ("y[j] = x[j+1]", "out of bounds"),
        (kg.CInstruction("j", "y[j] = x[j];", (), "y[j]"), "CInstruction"),
    ]:
        assert phrase in error_of(
            kg.check, kg.merge([outer, kg.make_function("{[j]: 0<=j<3}", [body], arrays, name="f")])
        )
    assert "on which the place" in error_of(kg.check, caller("out[int(out[0,0]),:] = smooth(a[e,:])"))


def test_what_is_vouched_for_in_a_callee_holds_within_one_call():
    arrays = [kg.GlobalArg("a", float, shape=4), kg.GlobalArg("p", np.int64, shape=4)]
    callee = kg.make_function("{[i]: 0<=i<4}", "a[p[i]] = 2*a[p[i]] + i", arrays, name="f")
    caller = kg.make_kernel("{[e,k]: 0<=e<2 and 0<=k<4}", "[k]: a[k] = f([k]: a[k], [k]: p[e,k])")
    knl = kg.inline_callable_kernel(kg.merge([caller, kg.assume_independent(callee, "i", "a")]), "f")
    parallel = kg.tag_inames(knl, "f_i:g.0")
    assert list(run(parallel, a=np.ones(4), p=np.array([[0, 1, 2, 3], [3, 2, 1, 0]]))) == [7, 8, 9, 10]
    assert "cannot prove" in error_of(kg.check, kg.prioritize_loops(knl, "f_i,e"))


def call_on_a_slice(body, shape, domain="{[j]: 0<=j<2}", passed="2:5"):
    arguments = [kg.GlobalArg("o", float, shape=shape), kg.GlobalArg("q", np.int8, shape=2), kg.ValueArg("m", np.int64)]
    callee = kg.make_function(domain, body, arguments, name="f")
    given = ", ".join(name for name, text in (("q[:]", "q["), ("s", "m")) if text in body + domain)
    callee = kg.remove_unused_arguments(callee)
    arrays = [kg.GlobalArg("y", float, shape=8), kg.GlobalArg("q", np.int8, shape=2), kg.ValueArg("s", np.int64)]
    return kg.merge([kg.make_kernel("[s] -> {: s >= 0}", f"y[{passed}] = f({given})", arrays), callee])


@pytest.mark.parametrize(
    ("body", "shape", "options", "good", "bad"),
    [
        ("o[q[j]] = 1", 3, {}, {"q": [0, 1]}, {"q": [0, 4]}),
        ("o[q[j]] = 1", (None,), {}, {"q": [0, 1]}, {"q": [-2, 0]}),
        ("o[0,q[j]] = 1", (2, 2), {"passed": "2:6"}, {"q": [0, 1]}, {"q": [0, 2]}),
        ("o[j*m] = 1", 3, {}, {"s": 1}, {"s": 4}),
        ("o[j] = 1", 3, {"domain": "{[j]: 0<=j<m}"}, {"s": 2}, {"s": 4}),
        ("o[j] = 1", 3, {"domain": "{[j]: q[0]<=j<q[1]}"}, {"q": [0, 2]}, {"q": [0, 4]}),
    ],
)
def test_a_callee_stays_inside_what_it_is_passed(target, body, shape, options, good, bad):
    function = kg.compile(call_on_a_slice(body, shape, **options), target)

    def call(y, s=0, q=(0, 0)):
        return function(y=y, s=s, q=np.array(q, np.int8))

    assert call(np.zeros(8), **good).tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    y = np.zeros(8)
    with pytest.raises(kg.ArgumentError):
        call(y, **bad)
    assert not y.any()
