"""Bugs planted in the rewrites that edit the written and the present kernel alike."""

from dataclasses import replace

import numpy as np
import pymbolic.primitives as p
import pytest

import kernelgen as kg
from kernelgen.analysis.liveness import Liveness
from kernelgen.ir.expr import Neutral
from kernelgen.ir.linear import add
from kernelgen.legality import calls, phases, plan, scans
from kernelgen.transform import assignments, layout, regrouping, simplification

LINE = "{[i,j]: 0<=i,j<n}"


def wrap(owner, name, wrapper):
    """A bug: `wrapper` gets the true function, and then its arguments."""

    def plant(monkeypatch):
        true = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: wrapper(true, *args, **kwargs))

    return plant


def on_result(owner, name, edit):
    return wrap(owner, name, lambda true, *args, **kwargs: edit(true(*args, **kwargs)))


def in_both(edit):
    """Edit the list of instructions of both forms."""
    return lambda knl: knl.edited(lambda form: form.with_instructions(edit(list(form.instructions))))


def at(position, **changes):
    def edit(listed):
        old = listed[position]
        listed[position] = replace(old, **{name: change(getattr(old, name)) for name, change in changes.items()})
        return listed

    return edit


def substituted(text="<>t[i] = 2*a[i]\nb[j] = t[j] + t[n-1-j]"):
    return kg.assignment_to_subst(kg.make_kernel(LINE, text, seq_dependencies=True), "t")


def trusting(monkeypatch):
    """The transform takes the first assignment for the one that a read sees, and asks nothing."""
    monkeypatch.setattr(assignments._Flow, "definition", lambda flow, read: flow.writes[0].instruction)


def inlined():
    callee = kg.make_function("{[j]: 0<=j<m}", "<>t = s*u[m-1-j]\nv[j] = t + j", ["u", "s", "v", "m"], name="turn")
    shapes = [kg.GlobalArg("x,y", np.float64, shape="n,8"), ...]
    caller = kg.make_kernel("{[i]: 0<=i<n}", "if x[i,0] > 0; y[i,0:8] = turn(x[i,0:8], x[i,1]); end", shapes)
    kg.check(kg.merge([caller, callee]))


def body_with(edit):
    return on_result(calls._Call, "body", lambda found: (edit(found[0]), found[1]))


def folded():
    kg.check(kg.make_kernel("{[i,k]: 0<=i,k<n}", "s[i], f[i] = reduce(segmented(sum), k, a[i,k], flag[k])"))


def scanned(tags="i:for"):
    knl = kg.make_kernel("{[i,k]: 0<=i<n and 0<=k<=i}", "y[i] = sum(k, a[k])")
    kg.check(kg.tag_inames(kg.split_iname(knl, "i", 8), tags.replace("i:", "i_inner:")))


def scanned_in_parallel():
    scanned("i_outer:g.0, i:l.0")


def regrouped(text="s[0] = s[0] + a[j] - b[j]"):
    knl = kg.make_kernel("{[j]: 0<=j<n}", text, seq_dependencies=True)
    return kg.make_reduction(kg.add_dtypes(knl, {"s,a,b": np.int64}), "j", "writes:s")


def regrouped_floats():
    knl = kg.make_kernel("{[j]: 0<=j<n}", "s[0] = s[0] + a[j]")
    return kg.make_reduction(kg.add_dtypes(knl, {"s,a": np.float64}), "j")


def factored():
    text = "<>t = 0.0\nfor j; t = t + w*v*a[j]; end\nout[0] = t\nout[1] = t"
    knl = kg.add_dtypes(kg.make_kernel("{[j]: 0<=j<n}", text, seq_dependencies=True), {"w,v,a,t": np.float64})
    return kg.collect_common_factors_on_increment(kg.set_options(knl, fastmath=True), "t")


def two_rows():
    return kg.make_kernel("{[i,j]: 0<=i,j<6}", "<>s[i] = a[i]\n<>t[i] = 2*a[i]\nb[j] = s[5-j] + t[j]")


def unprivatized(text="for i; <>t[i] = a[i]; b[i] = t[i]; end"):
    return kg.unprivatize_temporaries_with_inames(kg.make_kernel(LINE, text, seq_dependencies=True), "i")


def with_barrier():
    text = "for i; b[i] = a[i] {id=w}; ... gbarrier {id=bar, dep=w}; c[i] = b[n-1-i] {dep=bar}; end"
    kg.check(kg.tag_inames(kg.make_kernel("{[i]: 0<=i<n}", text), "i:g.0"))


def no_fault(monkeypatch):
    monkeypatch.setattr(regrouping, "_fault", lambda *args: None)


def all_private(monkeypatch):
    webs = Liveness.webs
    monkeypatch.setattr(
        Liveness,
        "webs",
        lambda *args, **kwargs: [replace(web, private=("i",)) for web in webs(*args, **kwargs)],
    )


def first_doubled(expr):
    return p.Sum((expr, expr))


# name -> (what makes the rewrite run, the bug, words of the refusal)
WRONG_OUTPUTS = {
    "substitution of another value": (substituted, on_result(assignments, "_body", first_doubled), "right side"),
    "substitution at another index": (
        substituted,
        wrap(
            assignments,
            "_body",
            lambda true, definition, formals: true(definition, {loop: formal + 1 for loop, formal in formals.items()}),
        ),
        "right side",
    ),
    "substitution without the conversion": (
        lambda: substituted("<int8>t[i] = 2*a[i]\nb[j] = t[j]"),
        lambda monkeypatch: monkeypatch.setattr(assignments, "TypeCast", lambda _, value: value),
        "right side",
    ),
    "substitution that drops a bystander": (
        lambda: substituted("<>t[i] = 2*a[i]\nc[i] = 1 {id=c}\nb[j] = t[j]"),
        wrap(assignments, "without_instructions", lambda true, knl, ids: true(knl, {*ids, "c"})),
        "lost or added",
    ),
    "inlining on other elements": (
        inlined,
        wrap(calls._Call, "element", lambda true, call, name, index, faults: true(call, name, (0,), faults)),
        "side",
    ),
    "inlining with too small a size": (
        inlined,
        on_result(calls._Call, "_sizes", lambda sizes: {n: add(size, -1) for n, size in sizes.items()}),
        "other sizes",
    ),
    "inlining without the call's condition": (inlined, body_with(at(2, predicates=lambda _: ())), "iterations"),
    "inlining that loses an instruction": (inlined, body_with(lambda listed: listed[:2] + listed[3:]), "in the place"),
    "inlining of another number": (inlined, body_with(at(0, expression=first_doubled)), "right side"),
    "inlining that distributes a loop": (
        inlined,
        body_with(at(2, pieces=lambda _: {"turn_j": "apart"})),
        "do not share the loops",
    ),
    "fold with another start": (
        folded,
        on_result(plan, "expand_folds", in_both(at(0, expression=lambda _: 1))),
        "right side",
    ),
    "fold of other terms": (
        folded,
        on_result(plan, "expand_folds", in_both(at(2, expression=first_doubled))),
        "right side",
    ),
    "fold that overwrites a total early": (
        folded,
        on_result(plan, "expand_folds", in_both(lambda listed: [*listed[:5], listed[6], listed[5], *listed[7:]])),
        "right side",
    ),
    "fold of fewer terms": (
        folded,
        on_result(
            plan,
            "expand_folds",
            in_both(
                lambda listed: [
                    replace(i, domain=i.domain & scans.between(1, "k", p.Variable("n"))) if "k" in i.loops else i
                    for i in listed
                ]
            ),
        ),
        "right side",
    ),
    "scan that is one term short": (
        scanned,
        on_result(scans, "prefixes_of", lambda found: found and replace(found, last=add(found.last, -1))),
        "right side",
    ),
    "scan of shifted terms": (
        scanned,
        on_result(scans, "prefixes_of", lambda found: found and replace(found, term=add(found.term, 1))),
        "terms",
    ),
    "scan by another operation": (
        scanned,
        lambda monkeypatch: monkeypatch.setitem(scans.OPERATORS, "sum", p.Max),
        "terms",
    ),
    "scan without its start": (
        scanned,
        wrap(
            scans._Steps,
            "assign",
            lambda true, steps, targets, values, loops, domain: loops and true(steps, targets, values, loops, domain),
        ),
        "not been computed",
    ),
    "parallel scan that crosses blocks": (
        scanned_in_parallel,
        wrap(
            scans._Steps,
            "choose",
            lambda true, steps, condition, *values: true(
                steps, replace(condition, right=max(0, condition.right - 1)), *values
            ),
        ),
        "terms",
    ),
    "make_reduction that loses a sign": (
        regrouped,
        lambda monkeypatch: monkeypatch.setattr(regrouping, "Negative", lambda term: term),
        "do not add up",
    ),
    "make_reduction from another start": (
        regrouped,
        lambda monkeypatch: monkeypatch.setattr(regrouping, "Neutral", lambda _: Neutral("product")),
        "do not add up",
    ),
    "factors that one read lacks": (
        factored,
        on_result(simplification, "_collected", in_both(at(3, expression=lambda old: old.children[-1]))),
        "restore",
    ),
    "one factor too few": (
        factored,
        on_result(simplification, "_collected", in_both(at(2, expression=lambda old: p.Product(old.children[1:])))),
        "restore",
    ),
    "split axis with its halves swapped": (
        lambda: kg.split_array_axis(two_rows(), "s", 0, 4),
        wrap(layout, "with_accesses", lambda true, form, name, edit: true(form, name, lambda index: edit(index)[::-1])),
        "side",
    ),
    "split axis with too few blocks": (
        lambda: kg.split_array_axis(two_rows(), "a", 0, 4),
        wrap(layout, "with_array", lambda true, form, array: true(form, replace(array, shape=(1, 4)))),
        "too short",
    ),
    "concatenation that overlaps": (
        lambda: kg.concatenate_arrays(kg.add_dtypes(two_rows(), {"a": np.float64}), "s,t"),
        wrap(layout, "_shifted", lambda true, array, axis, start, form: true(array, axis, max(0, start - 1), form)),
        "side",
    ),
    "barrier that loses an instruction": (
        with_barrier,
        on_result(phases, "flatten", lambda listed: listed[:-1]),
        "stands for no|never runs",
    ),
}

# Here the transform's own test of whether it applies is switched off.
WRONG_DECISIONS = {
    "operand overwritten": (lambda: substituted("<>t[i] = a[i]\na[0] = 0\nb[j] = t[j]"), trusting, "a changes"),
    "operand overwritten by the reader": (lambda: substituted("<>t[i] = a[n-1-i]\na[j] = t[j]"), trusting, "a changes"),
    "later assignment": (lambda: substituted("<int64>t[i] = a[i]\nt[0] = 0\nb[j] = t[j]"), trusting, "right side"),
    "conditional assignment": (
        lambda: substituted("if a[i] > 0; <>t[i] = a[i]; end\nb[j] = t[j]"),
        trusting,
        "right side",
    ),
    "read ahead of the assignment": (
        lambda: substituted("for i; t[i] = a[i]; b[i] = t[n-1-i]; end"),
        trusting,
        "nothing has assigned",
    ),
    "running total is read": (lambda: regrouped("s[0] = s[0] + a[j]\nb[j] = s[0]"), no_fault, "updates later"),
    "target moves": (lambda: regrouped("s[j] = s[j] + a[j] + b[j]"), no_fault, "changes in loop j"),
    "floats without fastmath": (regrouped_floats, no_fault, "fastmath"),
    "value outlives its iteration": (
        lambda: unprivatized("for j; for i; if j == 0; <>t[i] = a[i]; end; b[j,i] = t[i]; end; end"),
        all_private,
        "outlived",
    ),
}


@pytest.mark.parametrize("bug", WRONG_OUTPUTS)
def test_a_wrong_rewrite_is_refused(monkeypatch, bug):
    rewrite, plant, words = WRONG_OUTPUTS[bug]
    rewrite()
    plant(monkeypatch)
    with pytest.raises(kg.IllegalTransformError, match=words):
        rewrite()


@pytest.mark.parametrize("bug", WRONG_DECISIONS)
def test_a_rewrite_that_does_not_apply_is_refused_without_its_own_test(monkeypatch, bug):
    rewrite, plant, words = WRONG_DECISIONS[bug]
    plant(monkeypatch)
    with pytest.raises(kg.IllegalTransformError, match=f"(?s)cannot prove that.*{words}"):
        rewrite()


def test_axes_are_dropped_under_conditions():
    text = "for j; for i; if a[i] > 0; <>t[i] = a[i]; else; t[i] = j; end; b[j,i] = t[i]; end; end"
    assert unprivatized(text).temporary_variables["t"].shape == ()
