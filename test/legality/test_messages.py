"""A refusal says "changes the result" only with a witness. A limit says so, and its advice works."""

import numpy as np
import pytest
from support import error_of

import kernelgen as kg
from kernelgen.ir.numtype import VECTOR_DTYPES
from kernelgen.polyhedra import budget

LOOP = "{[i]: 0<=i<n}"
ROWS = [LOOP, "{[k]: start[i]<=k<start[i+1]}"]
LANES = 'split_iname("i", 4, inner_tag="l.0")'


def in_lanes(knl):
    """The kernel with a step to blame, and a harmless one after it."""
    return kg.prioritize_loops(kg.split_iname(knl, "i", 4, inner_tag="l.0"), "i_outer,i_inner")


def assert_limit(message, step, statement, *phrases):
    heading, *lines = message.splitlines()
    assert step in heading and "changes the result" not in message and "a limit of" in message
    assert f"  {statement}" in lines
    assert all(phrase in message for phrase in phrases), message


def test_a_proven_change_quotes_the_statement_as_it_was_typed():
    knl = kg.make_kernel(LOOP, "for i\n if i > 2\n  a[ i+1 ], b[i] = b[i], (a[i])  {id=swap}\n end\nend", name="f")
    assert error_of(kg.check, in_lanes(knl)).splitlines()[:3] == [
        f"{LANES} changes the result of kernel 'f'",
        "  a[ i+1 ], b[i] = b[i], (a[i])  {id=swap}",
        "At (i=5) this reads a[5], which (i=4) has written by then.",
    ]


@pytest.mark.parametrize(
    ("domain", "text", "cause", "loops"),
    [
        (LOOP, "h[bin[i]] = h[bin[i]] + 1", "an index of h that is read from data", "i"),
        (LOOP, "h[i*i] = i", "an index of h that is not affine", "i"),
        (ROWS, "h[k] = 2*h[k] + i", "a loop bound that is read from data", "i,k"),
    ],
)
def test_indices_and_bounds_that_the_check_cannot_follow(domain, text, cause, loops):
    knl = kg.make_kernel(domain, text)
    advice = f'assume_independent(knl, "{loops}", "h")'
    assert_limit(error_of(kg.check, in_lanes(knl)), LANES, text, cause, advice)
    kg.check(in_lanes(kg.assume_independent(knl, loops, "h")))


def test_a_condition_on_data():
    knl = kg.make_kernel(LOOP, "for i\n if x[i] > 0\n  x[i] = 0\n  last = i\n end\nend")
    message = error_of(kg.check, in_lanes(knl))
    assert_limit(message, LANES, "last = i", "a condition that is not affine")
    assert "if " not in message.splitlines()[1]


def test_an_update_races_but_is_only_regrouped_by_a_new_order():
    knl = kg.add_dtypes(kg.make_kernel(LOOP, "s = s + x[i]"), {"s,x": np.int64})
    assert error_of(kg.check, in_lanes(knl)).startswith(f"{LANES} changes the result")
    assert_limit(error_of(kg.check, kg.reverse(knl, "i")), 'reverse("i")', "s = s + x[i]", "make_reduction")
    kg.check(kg.reverse(kg.make_reduction(knl, "i"), "i"))
    kg.check(in_lanes(kg.make_atomic(knl, "writes:s")))


def test_c_text_is_not_read():
    declared = [kg.GlobalArg("a", float, shape="n"), ...]
    vague, exact = (kg.CInstruction("i", "a[i] = i;", assignees=written) for written in ("a", "a[i]"))
    assert_limit(error_of(kg.check, in_lanes(kg.make_kernel(LOOP, [vague], declared))), LANES, "a[i] = i;", '"a[i]"')
    kg.check(in_lanes(kg.make_kernel(LOOP, [exact], declared)))


def test_a_temporary_that_may_stay_unwritten_is_shared():
    code = kg.CInstruction("i", "if (i) t = 1; else t = 2;", assignees="t", id="pick", depends_on="clear*")
    declared = [kg.TemporaryVariable("t", float, ()), ...]
    knl = kg.make_kernel(LOOP, ["... nop {id=clear}", code, "y[i] = t {dep=pick}"], declared)
    assert_limit(error_of(kg.check, in_lanes(knl)), LANES, "if (i) t = 1; else t = 2;", "assign all of t")
    kg.check(in_lanes(kg.make_kernel(LOOP, ["t = 0 {id=clear, inames=i}", code, "y[i] = t {dep=pick}"], declared)))


def test_fields_are_not_told_apart():
    declared = [kg.GlobalArg("v", VECTOR_DTYPES["float2"], shape="n+1"), ...]
    knl = kg.make_kernel(LOOP, "v[i+1].x = v[i].y", declared)
    assert_limit(error_of(kg.check, in_lanes(knl)), LANES, "v[i+1].x = v[i].y", "fields of v")


def test_a_copy_beside_an_indirect_write():
    knl = kg.add_prefetch(kg.split_iname(kg.make_kernel(LOOP, "a[p[i]] = a[i]"), "i", 4), "a", "i_inner")
    assert_limit(error_of(kg.check, knl), "add_prefetch", "a[p[i]] = a[i]", "Sweep only loops that do not write a")


def test_shapes_of_loops_that_have_no_code():
    plain = kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = 1")
    unrolled = kg.split_iname(kg.tag_inames(plain, "i:unr"), "j", 2)
    assert_limit(error_of(kg.check, unrolled), 'tag_inames("i:unr")', "y[i,j] = 1", "fix_parameters")
    assert_limit(error_of(kg.check, kg.tag_inames(plain, "i:g.0,j:g.0")), "tag_inames", "y[i,j] = 1", "join_inames")
    rows = kg.prioritize_loops(kg.make_kernel(ROWS, "y[i,k] = 1", [kg.GlobalArg("y", shape="n,m"), ...]), "k,i")
    assert_limit(error_of(kg.check, rows), 'prioritize_loops("k,i")', "y[i,k] = 1", "Keep it inside")


@pytest.mark.parametrize("call", [lambda knl, x: kg.compile(knl)(x=x), lambda knl, x: knl(x=x)])
def test_a_limit_that_only_a_call_meets_names_its_step(call):
    knl = kg.tag_inames(kg.make_kernel("{[i,j]: 0<=i<100000 and 0<=j<n}", "y[i,j] = x[j]"), "i:unr")
    message = error_of(call, kg.split_iname(knl, "j", 2), np.ones(1))
    assert message.startswith('tag_inames("i:unr") meets a limit') and "unr_hint" in message


def test_a_device_that_cannot_inspect():
    text = "h[p[i,j]] = 2*h[p[i,j]] + 1"
    knl = kg.tag_inames(kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", text), "i:g.0,j:g.1")
    assert_limit(error_of(kg.check, knl, "cuda"), "tag_inames", text, 'assume_independent(knl, "i,j", "h")')


def test_a_budget_that_runs_out(monkeypatch):
    knl = kg.split_iname(kg.make_kernel(LOOP, "a[i+2] = a[i]"), "i", 3)
    monkeypatch.setattr(budget, "OPERATIONS_PER_QUERY", 30)
    message = error_of(kg.check, knl)
    assert message.startswith('its schedule up to split_iname("i", 3) meets a limit') and "fix_parameters" in message


def test_a_transform_that_lacks_a_proof_does_not_claim_a_change():
    message = error_of(kg.make_atomic, kg.make_kernel(LOOP, "h[p[i]] = h[p[i]]+1", name="f"), "writes:h")
    assert message.splitlines() == [
        "kernelgen cannot prove that make_atomic keeps the result of kernel 'f'",
        "  h[p[i]] = h[p[i]]+1",
        "Its dtypes must be known. Declare them with add_dtypes.",
    ]


def test_a_python_function_is_quoted_without_its_guards():
    def shift(a):
        for i in range(len(a) - 1):
            if a[i] > 0:
                a[i + 1] = a[i] / 2

    message = error_of(kg.jit(shift, schedule=lambda knl: kg.reverse(knl, "i")), np.ones(4))
    assert_limit(message, 'reverse("i")', "a[i + 1] = a[i] / 2")
