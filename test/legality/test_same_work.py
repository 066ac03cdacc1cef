"""Bugs planted in the present kernel, through internals: the check proves the work as well as its order."""

from dataclasses import replace

import numpy as np
import pymbolic.primitives as p
import pytest
from support import assert_keeps_meaning, assert_refused, random

import kernelgen as kg
from kernelgen.ir.affine import between
from kernelgen.ir.expr import Neutral, Reduction, access, parts, rewrite, substitute
from kernelgen.ir.instruction import Role
from kernelgen.legality import nesting, plan
from kernelgen.polyhedra.region import parse_region

I_INNER, N = p.Variable("i_inner"), p.Variable("n")
POSITIVE = p.Comparison(access("x", [0]), ">", 0)


def where(formula, *names):
    return parse_region(formula, names)


def with_instructions(knl, instructions):
    return replace(knl, ir=knl.ir.with_instructions(instructions))


def edited(knl, key, **changes):
    """Change one present instruction, but not the written kernel. A change may be a function of the old value."""

    def edit(old):
        return replace(old, **{k: new(getattr(old, k)) if is_function(new) else new for k, new in changes.items()})

    assert key in knl.id_to_insn
    return with_instructions(knl, [edit(i) if i.id == key else i for i in knl.instructions])


def is_function(new):
    return callable(new) and not isinstance(new, p.ExpressionNode)


def without(knl, key):
    return with_instructions(knl, [i for i in knl.instructions if i.id != key])


def shifted(loop):
    return lambda expr: substitute(expr, {loop: p.Variable(loop) + 1})


def in_reductions(**changes):
    def edit(node):
        if isinstance(node, Reduction):
            return replace(node, **{name: change(getattr(node, name)) for name, change in changes.items()})
        return None

    return lambda expr: rewrite(expr, edit)


def split():
    text = "if x[i] > 0; y[i] = y[i] + 2*x[i] {id=a}; end; z[i] = x[i] + 1 {id=b}"
    return kg.split_iname(kg.make_kernel("{[i]: 0<=i<n}", text, assumptions="n >= 1"), "i", 4)


def chunked():
    return kg.chunk_iname(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = y[i] + x[i] {id=b}"), "i", 3)


def summed():
    return kg.split_iname(kg.make_kernel("{[i,k]: 0<=i,k<n}", "y[i] = sum(k, x[k]) {id=s}"), "k", 4)


def realized():
    return kg.realize_reduction(summed())


def ragged():
    knl = kg.make_kernel(["{[i]: 0<=i<n}", "{[k]: e[i]<=k<e[i+1] and 0<=k<m}"], "y[i] = sum(k, x[k]) {id=s}")
    return kg.split_iname(knl, "k", 4)


def sums_in_ragged_rows():
    domains = ["{[i]: 0<=i<n}", "{[j]: 0<=j<e[i]}", "{[k]: 0<=k<3}"]
    return kg.realize_reduction(kg.make_kernel(domains, "y[i] += sum(k, j*x[k]) {id=s, inames=i:j}"))


def calling():
    double = kg.make_function("{[j]: 0<=j<3}", "v[j] = 2*u[j]", name="double_row")
    knl = kg.make_kernel("{[i,k]: 0<=i<n and 0<=k<3}", "[k]: y[i,k] = double_row([k]: x[i,k]) {id=a}")
    return kg.split_iname(kg.merge([knl, double]), "i", 4)


def prefetched():
    knl = kg.split_iname(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] + x[i+1] + w[i] {id=a}"), "i", 4)
    return kg.add_prefetch(knl, "x", "i_inner", prefetch_insn_id="load")


def precomputed():
    knl = kg.make_kernel("{[i]: 0<=i<n}", "f(j) := 2*x[j]\ny[i] = f(i) + f(i+1) {id=a}")
    return kg.precompute(kg.split_iname(knl, "i", 4), "f", "i_inner", compute_insn_id="load", precompute_inames="c")


def buffered(text="y[i] = y[i] + x[k] {id=a}"):
    knl = kg.split_iname(kg.make_kernel("{[k,i]: 0<=i,k<n}", text), "i", 4)
    return kg.buffer_array(kg.prioritize_loops(knl, "i_outer,k,i_inner"), "y", "k,i_inner", default_tag=None)


def with_twin(knl, key, **changes):
    return with_instructions(knl, (*knl.instructions, replace(knl.id_to_insn[key], id="twin", **changes)))


def with_other_argument(knl, name, **changes):
    args = tuple(replace(arg, **changes) if arg.name == name else arg for arg in knl.args)
    return replace(knl, ir=replace(knl.ir, args=args))


START, UPDATE = "s_k_outer_k_inner_init", "s_k_outer_k_inner_update"
NOT_LAST_LANE = where("$0 < 3", "i_inner")
# name -> (a legal kernel, the bug, words of the refusal)
BUGS = {
    "lost iteration": (split, lambda k: edited(k, "b", domain=NOT_LAST_LANE.__and__), "iteration (i=3) never runs"),
    "lost remainder": (
        split,
        lambda k: edited(k, "b", domain=where("4*$0 + 3 < $1", "i_outer", "n").__and__),
        "never runs (with n=1)",
    ),
    "lost for one size": (split, lambda k: edited(k, "b", domain=where("$0 != 1000", "n").__and__), "n=1000"),
    "overlapping tiles": (
        split,
        lambda k: edited(
            k, "b", domain=where("$0 >= 0 and 0 <= $1 <= 4 and 4*$0 + $1 < $2", "i_outer", "i_inner", "n")
        ),
        "iteration (i=4) runs more than once",
    ),
    "repeated in a new loop": (
        split,
        lambda k: edited(k, "b", loops=lambda old: (*old, "r"), domain=between(0, "r", 2).__and__),
        "more than once",
    ),
    "added iteration": (
        split,
        lambda k: edited(k, "b", domain=where("$0 >= 0 and 0 <= $1 < 4 and 4*$0 < $2", "i_outer", "i_inner", "n")),
        "no such iteration",
    ),
    "false origin": (split, lambda k: edited(k, "b", origin={"i": I_INNER}), "does not have the left side"),
    "no origin": (split, lambda k: edited(k, "b", origin={}), "which written iterations"),
    "lost instruction": (split, lambda k: without(k, "b"), "never runs"),
    "repeated instruction": (split, lambda k: with_twin(k, "b"), "more than once"),
    "added instruction": (split, lambda k: with_twin(k, "b", written_id="twin"), "stands for no instruction"),
    "changed constant": (
        split,
        lambda k: edited(k, "b", expression=lambda old: p.Sum((old.children[0], 2))),
        "right side",
    ),
    "changed operator": (split, lambda k: edited(k, "b", expression=lambda old: p.Product(old.children)), "right side"),
    "changed index": (split, lambda k: edited(k, "b", expression=shifted("i_inner")), "right side"),
    "widened literal": (
        split,
        lambda k: edited(k, "b", expression=lambda old: p.Sum((old.children[0], N - N + 1))),
        "right side",
    ),
    "changed target": (split, lambda k: edited(k, "b", assignee=lambda old: access("y", parts(old)[1])), "left side"),
    "changed element": (split, lambda k: edited(k, "b", assignee=shifted("i_inner")), "left side"),
    "made atomic": (split, lambda k: edited(k, "a", is_atomic=True), "left side"),
    "lost predicate": (split, lambda k: edited(k, "a", predicates=()), "conditions"),
    "added predicate": (split, lambda k: edited(k, "b", predicates=(POSITIVE,)), "conditions"),
    "changed layout": (split, lambda k: with_other_argument(k, "x", strides=(2,)), "arguments differ"),
    "unbounded chunks": (chunked, lambda k: edited(k, "b", predicates=()), "more than once"),
    "lost chunk": (chunked, lambda k: edited(k, "b", domain=where("$0 < 2", "i_outer").__and__), "never runs"),
    "chunks that overlap": (
        chunked,
        lambda k: edited(k, "b", predicates=lambda old: (old[0], shifted("i_outer")(old[1]))),
        "conditions",
    ),
    "lost term": (
        summed,
        lambda k: edited(k, "s", expression=in_reductions(domain=where("$0 < 3", "k_inner").__and__)),
        "term (k=3) of its sum never runs",
    ),
    "repeated term": (
        summed,
        lambda k: edited(
            k,
            "s",
            expression=in_reductions(
                domain=lambda _: where("$0 >= 0 and 0 <= $1 <= 4 and 4*$0 + $1 < $2", "k_outer", "k_inner", "n")
            ),
        ),
        "term (k=4) of its sum runs more than once",
    ),
    "changed term": (
        summed,
        lambda k: edited(k, "s", expression=in_reductions(child=shifted("k_inner"))),
        "not the terms",
    ),
    "changed reduction": (
        summed,
        lambda k: edited(k, "s", expression=in_reductions(operation=lambda _: "max")),
        "no step of the written sum",
    ),
    "lost data bound": (
        ragged,
        lambda k: edited(k, "s", expression=in_reductions(bounds=lambda old: old[:1])),
        "other conditions or bounds",
    ),
    "start without its data bound": (
        sums_in_ragged_rows,
        lambda k: edited(k, "s_k_init", predicates=()),
        "lost the bound",
    ),
    "lost call": (calling, lambda k: edited(k, "a", domain=NOT_LAST_LANE.__and__), "never runs"),
    "repeated call": (calling, lambda k: with_twin(k, "a"), "more than once"),
    "lost user of a copy": (prefetched, lambda k: without(k, "a"), "never runs"),
    "lost start": (realized, lambda k: without(k, START), "not always started"),
    "wrong start": (realized, lambda k: edited(k, START, expression=Neutral("product")), "no step"),
    "late start": (realized, lambda k: edited(k, START, phase=-1), "no step"),
    "lost update": (realized, lambda k: without(k, UPDATE), "never runs"),
    "repeated update": (realized, lambda k: with_twin(k, UPDATE), "more than once"),
    "update of another iteration": (
        realized,
        lambda k: edited(k, UPDATE, origin={"i": p.Variable("i") + 1}),
        "another iteration",
    ),
    "load of the neighbour": (prefetched, lambda k: edited(k, "load", expression=shifted("x_dim_0")), "right side"),
    "load of another array": (
        prefetched,
        lambda k: edited(k, "load", expression=lambda old: access("w", parts(old)[1])),
        "right side",
    ),
    "load without the halo": (
        prefetched,
        lambda k: edited(k, "load", domain=where("$0 < 4", "x_dim_0").__and__),
        "not always loaded",
    ),
    "load under a condition": (
        prefetched,
        lambda k: edited(k, "load", predicates=(p.Comparison(access("w", [0]), ">", 0),)),
        "not always loaded",
    ),
    "load past the end": (
        prefetched,
        lambda k: edited(k, "load", domain=where("0 <= 4*$0 < $2 and 0 <= $1 < 5", "i_outer", "x_dim_0", "n")),
        "may be out of bounds",
    ),
    "load that claims to be a fill": (prefetched, lambda k: edited(k, "load", role=Role.FILL), "before it holds"),
    "other precomputed value": (precomputed, lambda k: edited(k, "load", expression=lambda old: old + 1), "right side"),
    "shifted precomputed value": (precomputed, lambda k: edited(k, "load", expression=shifted("c")), "right side"),
    "lost store": (buffered, lambda k: without(k, "store_y"), "not always stored"),
    "partial store": (
        buffered,
        lambda k: edited(k, "store_y", domain=where("$0 < 3", "y_store_0").__and__),
        "not always stored",
    ),
    "store to the neighbour": (buffered, lambda k: edited(k, "store_y", assignee=shifted("y_store_0")), "left side"),
    "store of too much": (
        buffered,
        lambda k: edited(k, "store_y", domain=where("0 <= 4*$0 < $2 and 0 <= $1 < 4", "i_outer", "y_store_0", "n")),
        "does not write",
    ),
    "store of what a condition left unwritten": (
        lambda: buffered("if x[k] > 0; y[i] = x[k]; end"),
        lambda k: without(k, "init_y"),
        "not always loaded",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_refused(bug):
    make, plant, words = BUGS[bug]
    kg.check(make())
    assert_refused(plant(make()), words)


def test_every_way_to_code_runs_the_proof(target):
    broken = edited(kg.add_dtypes(split(), {"x,y": np.float64}), "b", domain=NOT_LAST_LANE.__and__)
    ways = [kg.compile, kg.check, *[kg.emit, kg.explain] * (target != "reference")]
    for way in ways:
        with pytest.raises(kg.IllegalTransformError, match="never runs"):
            way(broken, target)


@pytest.mark.parametrize(
    "adopt", [kg.redefine, lambda knl: kg.map_instructions(knl, "id:b", lambda i: i.copy(expression=0))]
)
def test_a_bug_cannot_become_the_meaning(adopt):
    with pytest.raises(kg.IllegalTransformError, match="never runs"):
        adopt(edited(split(), "b", domain=NOT_LAST_LANE.__and__))


def test_a_bug_in_a_pass_of_the_compiler_is_refused(monkeypatch):
    def losing_terms(kernel, ids, realize=nesting.realize):
        parts = realize(kernel, ids)
        if UPDATE not in parts.id_to_insn:
            return parts
        return edited(kg.Kernel(parts), UPDATE, domain=where("$0 > 0", "k_inner").__and__).ir

    monkeypatch.setattr(nesting, "realize", losing_terms)
    assert_refused(summed(), "term (k=0) of its sum never runs")
    monkeypatch.setattr(plan, "check_same_work", lambda kernel: None)
    kg.check(summed())


def narrow_sum(text):
    return kg.make_kernel("{[i,j]: 0<=i<n and j = 100}", text, [kg.GlobalArg("x", np.uint8, shape="n"), ...])


# Each of these put a value of 64 bits in the place of a literal, or the reverse, and so changed what wraps.
@pytest.mark.parametrize(
    ("text", "transform"),
    [
        ("y[i] = int64(x[i] + 100)", lambda k: kg.extract_subst(k, "f", "u + v", "u,v")),
        (
            "y[i] = int64(x[i] + 100) + int64(x[i] + 101)",
            lambda k: kg.precompute(kg.extract_subst(k, "f", "x[i] + v", "v"), "f", ""),
        ),
        ("y[i,j-100] = int64(x[i] + j)", lambda k: kg.join_inames(k, "i,j")),
        ("<>t[j] = j\ny[i] = int64(x[i] + t[99 + 1])", lambda k: kg.assignment_to_subst(k, "t")),
    ],
)
def test_transforms_keep_the_types_of_literals_and_loops(text, transform):
    written = narrow_sum(text)
    assert_keeps_meaning(written, transform(written), "c", {"x": np.array([3, 200], np.uint8)})


@pytest.mark.parametrize("loop", ["i", "j"])
def test_a_scan_is_made_once_for_all_chunks(loop):
    written = kg.make_kernel("{[i,j,k]: 0<=i,j<n and 0<=k<=j}", "y[i,j] = sum(k, x[i,k])")
    knl = kg.chunk_iname(written, loop, 3, outer_tag="g.0")
    assert "k_scan" in kg.explain(knl)
    assert_keeps_meaning(written, knl, "c", *({"x": random(n, n, dtype=np.int64)} for n in (0, 1, 11)))


def test_a_reduction_whose_loop_the_front_end_has_renamed():
    written = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]; s = sum(i, x[i]) {dup=i}")
    knl = kg.split_iname(written, "i_0", 4)
    assert_keeps_meaning(written, knl, "c", {"x": random(11, dtype=np.int64)})


@pytest.mark.parametrize(
    "transform",
    [
        lambda knl: kg.split_iname(knl, "k", 4),
        lambda knl: kg.chunk_iname(knl, "k", 3),
        lambda knl: kg.split_reduction_inward(kg.split_iname(knl, "k", 4), "k_inner"),
    ],
)
@pytest.mark.parametrize("text", ["y[i] = sum(k, x[i,k]) {id=s}", "f(j) := sum(k, x[j,k])\ny[i] = f(i) {id=s}"])
def test_a_transformed_reduction_that_an_edit_makes_the_written_one(transform, text):
    written = kg.make_kernel("{[i,k]: 0<=i,k<n}", text)
    knl = kg.map_instructions(transform(written), "id:s", lambda i: i.copy(predicates=["x[i,i] == x[i,i]"]))
    knl = kg.split_iname(knl, "i", 2)
    assert_keeps_meaning(written, knl, "c", *({"x": random(n, n, dtype=np.int64)} for n in (0, 1, 11)))


def test_a_condition_may_be_tested_twice():
    knl = kg.split_iname(kg.make_kernel("{[i]: 0<=i<n}", "if x[i] > 0\ny[i] = x[i] {id=copy}\nend"), "i", 4)
    twice = edited(knl, "copy", predicates=lambda predicates: 2 * predicates)
    kg.compile(twice)(x=np.array([-1.0, 2.0]), y=(y := np.zeros(2)))
    assert y.tolist() == [0, 2]


def test_a_call_whose_sub_arrays_have_lost_their_affine_length_is_refused():
    callee = kg.make_function("{[j]: 0<=j<m}", "y[j] = x[j]", ["x", "y", "m"], name="same")
    knl = kg.make_kernel(
        "{[e]: 0<=e<n}", "out[e,:] = same(a[e,:]) {id=call}", [kg.GlobalArg("a,out", shape="n,n"), ...]
    )
    knl = kg.merge([knl, callee])
    call = knl.ir.id_to_insn["call"].map_expressions(lambda e: substitute(e, {"n": p.Variable("n") * p.Variable("n")}))
    with pytest.raises(kg.KernelgenError, match=r"the size 'm' must be affine, but is n\*n"):
        kg.check(with_instructions(knl, [call]))


def test_terms_whose_origin_is_not_affine_are_refused():
    knl = kg.realize_reduction(kg.make_kernel("{[k]: 0<=k<n}", "y[0] = sum(k, x[k])"))
    (update,) = (instruction for instruction in knl.instructions if instruction.term_origin)
    broken = edited(knl, update.id, term_origin=lambda origin: {loop: k * k for loop, k in origin.items()})
    with pytest.raises(kg.KernelgenError, match="which terms of the written reduction"):
        kg.check(broken)


@pytest.mark.parametrize(
    "wrong, message", [(0, "uses the t of another iteration"), (p.Variable("i") ** 2, "which written iterations")]
)
def test_a_copy_of_another_iterations_temporary_is_refused(wrong, message):
    knl = kg.make_kernel("{[i,j]: 0<=i,j<n}", "for i\n<> t = x[i]\nfor j\ny[i,j] = t\nend\nend")
    knl = kg.add_prefetch(knl, "t", ["j"], temporary_name="t_fetch", default_tag=None)
    kg.check(knl)
    (load,) = (instruction for instruction in knl.instructions if instruction.role is Role.LOAD)
    with pytest.raises(kg.KernelgenError, match=message):
        kg.check(edited(knl, load.id, origin={"i": wrong}))


def test_a_buffer_must_be_loaded_if_data_bounds_the_loop_that_writes_it():
    knl = kg.make_kernel(["{[i]: 0<=i<n}", "{[j]: 0<=j<8 and j<ends[i]}"], "y[j] = x[i] {id=write}")
    knl = kg.buffer_array(knl, "y", "i,j", default_tag=None)
    kg.check(knl)
    with pytest.raises(kg.KernelgenError, match="not always loaded"):
        kg.check(without(edited(knl, "write", depends_on=frozenset()), "init_y"))


@pytest.mark.parametrize("piece", [0, 1])
def test_a_buffer_must_be_loaded_if_only_some_chunks_write_it(piece):
    knl = kg.chunk_iname(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]"), "i", 3)
    knl = kg.cut_iname(knl, "i_outer", "i_outer < 1", "head")
    write = knl.instructions[piece]
    knl = kg.buffer_array(knl, "y", list(write.loops), within=f"id:{write.id}", default_tag=None)
    kg.check(knl)
    with pytest.raises(kg.KernelgenError, match="stores elements of y_buf that may be neither loaded nor written"):
        kg.check(without(edited(knl, write.id, depends_on=frozenset()), "init_y"))


def test_a_copy_in_one_branch_does_not_hide_a_change_to_the_other():
    knl = kg.make_kernel("{[i]: 0<=i<n}", "f(u) := 2*u - 1\ny[i] = f(i) if i > 1 else 2 {id=write}")
    knl = kg.precompute(knl, "f", "i", default_tag=None)
    kg.check(knl)
    with pytest.raises(kg.KernelgenError, match="does not have the right side"):
        kg.check(edited(knl, "write", expression=lambda choice: replace(choice, else_=3)))
