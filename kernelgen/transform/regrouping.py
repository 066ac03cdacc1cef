"""Turning updates such as `s = s + x` into reductions, whose terms may be taken in any order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import pymbolic.primitives as p

from kernelgen.analysis.accesses import refs_of
from kernelgen.analysis.conflicts import conflict_region, same
from kernelgen.analysis.tree import order_as_listed
from kernelgen.analysis.types import TypeMismatch, infer_types, type_of
from kernelgen.errors import IllegalTransformError, KernelgenError, refusal_heading
from kernelgen.ir.data import Temporary
from kernelgen.ir.expr import (
    Expr,
    Minus,
    Negative,
    Neutral,
    TypeCast,
    access,
    children_of,
    expand_rules,
    mentioned,
    substitute,
)
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.match import select
from kernelgen.ir.numtype import NumType
from kernelgen.legality.equivalence.regrouping import validate_make_reduction
from kernelgen.transform.common import declaration

_OPERATIONS: Mapping[type, str] = {p.Sum: "sum", p.Product: "product", p.Min: "min", p.Max: "max"}


def is_update(instruction: Instruction) -> bool:
    """Return whether an instruction has the form `s = s + x` or the like. `make_reduction` may still refuse it."""
    is_plain = instruction.writes_in_full and not (instruction.accumulates or instruction.is_atomic)
    terms = children_of(instruction.expression) if type(instruction.expression) in _OPERATIONS else []
    # Two terms in front of the target would be combined first, in a type of their own.
    return is_plain and terms.count(instruction.assignee) == 1 and instruction.assignee in terms[:2]


def _terms(update: Instruction) -> list[Expr]:
    """Return the operands of an update other than its target."""
    return [child for child in children_of(update.expression) if child != update.assignee]


def _loop_body(kernel: KernelIR, update: Instruction, loop: str) -> Sequence[Instruction]:
    """Return the instructions that share `loop` with an update."""
    return order_as_listed(kernel).path[update.id][update.loops.index(loop)].instructions


def _changing_in(kernel: KernelIR, update: Instruction, loop: str) -> set[str]:
    """Return the names that change while one of an update's loops runs: the loops from there on, and all targets."""
    targets = (name for instruction in _loop_body(kernel, update, loop) for name in instruction.targets)
    return {*update.loops[update.loops.index(loop) :], *targets}


def _why_types_forbid(kernel: KernelIR, update: Instruction, types: Mapping[str, NumType]) -> str | None:
    """Return why an update's dtypes, under the kernel's options, forbid taking its terms in another order, or None."""
    expression = expand_rules(update.expression)
    try:
        target, value = types.get(update.target), type_of(expression, types)
    except TypeMismatch as mismatch:
        raise KernelgenError(str(mismatch), update.place) from mismatch
    if not (target and value and types.keys() >= mentioned(expression)):
        return "Its dtypes must be known. Declare them with add_dtypes."
    if target.dtype != value.dtype or target.kind not in "iufc":
        return f"Each step converts a {value.dtype} to {target.dtype}. Cast the terms to {target.dtype}."
    if target.kind in "fc" and not (kernel.options.fastmath or isinstance(expression, (p.Min, p.Max))):
        return "Floating-point numbers are regrouped only under fastmath. Set that option first."
    return None


def _fault(kernel: KernelIR, update: Instruction, loop: str, types: Mapping[str, NumType]) -> str | None:
    """Return why regrouping would change the written kernel's result by more than rounding, or None."""
    if reason := _why_types_forbid(kernel, update, types):
        return reason
    inside, depth = _loop_body(kernel, update, loop), update.loops.index(loop)
    write = refs_of(update, kernel)[-1]
    if write.is_indirect or not _changing_in(kernel, update, loop).isdisjoint(mentioned(*write.index)):
        return f"Its target is not one element all through {loop}. make_atomic takes such an update."
    terms = replace(update, expression=p.Sum(tuple(_terms(update))))
    others = [*refs_of(terms, kernel)[:-1], *(ref for i in inside if i is not update for ref in refs_of(i, kernel))]
    outer = same(update.loops[:depth]) & kernel.assumed
    for ref in others:
        if ref.name == update.target and not (conflict_region(write, ref) & outer).is_empty:
            user = kernel.quoted(kernel.id_to_insn[ref.instruction.id]).strip()
            return f"Inside {loop}, its target is also used by {user}. Move that use out of the loop."
    return None


@dataclass(frozen=True)
class _Rewriting:
    """Replaces an update by one of an accumulator, which is set before the loop and combined after it.

    It applies to the written kernel and to the present one, whose loops may have other names. `depth` is the
    loop's, and the update's first `invariant_predicates` do not change in the loop.
    """

    written: Instruction
    depth: int
    invariant_predicates: int
    accumulator: Temporary
    start_id: str
    total_id: str
    types: Mapping[str, NumType]

    def term(self, present: Expr, written: Expr) -> Expr:
        """Return a term cast to the target's type, to which the update promoted it."""
        if isinstance(present, Minus):
            assert isinstance(written, Minus)
            return Negative(self.term(present.child, written.child))
        actual, wanted = type_of(expand_rules(written), self.types), self.accumulator.type
        return present if actual == wanted or not wanted else TypeCast(wanted, present)

    def __call__(self, kernel: KernelIR) -> KernelIR:
        update = kernel.id_to_insn[self.written.id]
        assert isinstance(update.expression, (p.Sum, p.Product, p.Min, p.Max))
        outer, kind = update.loops[: self.depth], type(update.expression)
        accumulator = access(self.accumulator.name, map(p.Variable, outer))

        def outside_loop(key: str, assignee: Expr, expression: Expr, phase: int) -> Instruction:
            return replace(
                update,
                id=key,
                written_id=key,
                assignee=assignee,
                expression=expression,
                loops=outer,
                domain=update.domain.without(update.loops[self.depth :]).simplified(),
                predicates=update.predicates[: self.invariant_predicates],
                origin={loop: update.origin[loop] for loop in self.written.loops[: self.depth]},
                phase=phase,
                depends_on=frozenset(),
                independence=(),
            )

        first, *rest = terms = tuple(map(self.term, _terms(update), _terms(self.written)))
        step = replace(
            update,
            assignee=accumulator,
            expression=kind(terms) if rest else first,
            accumulates=_OPERATIONS[kind],
            phase=-1,
        )
        inside, listed = _loop_body(kernel, update, update.loops[self.depth]), list(kernel.instructions)
        low, high = listed.index(inside[0]), listed.index(inside[-1]) + 1
        listed[low:high] = [
            outside_loop(self.start_id, accumulator, Neutral(_OPERATIONS[kind]), -2),
            *(step if instruction is update else instruction for instruction in listed[low:high]),
            outside_loop(self.total_id, update.assignee, kind((update.assignee, accumulator)), 0),
        ]
        return kernel.with_instructions(listed).with_temporaries(self.accumulator)


def _as_reduction(kernel: KernelIR, update: Instruction, loop: str) -> KernelIR:
    """Check that an update may be regrouped along `loop`, and give it an accumulator."""
    form = kernel.written
    written = form.id_to_insn.get(update.id)
    is_only_renamed = (
        written
        and [update.origin.get(name) for name in written.loops] == list(map(p.Variable, update.loops))
        and [substitute(expr, update.origin) for expr in (written.expression, *written.predicates)]
        == [update.expression, *update.predicates]
    )
    is_whole = sum(i.written_id == update.id for i in kernel.instructions) == 1
    if not (written and is_only_renamed and is_whole and is_update(written) and update.role is Role.WRITTEN):
        raise KernelgenError(f"make_reduction must come before the transforms that split or rewrite {update.id!r}")
    depth, types = update.loops.index(loop), infer_types(form, {}, partial=True)
    if fault := _fault(form, written, written.loops[depth], types):
        raise IllegalTransformError(
            refusal_heading(f'make_reduction("{loop}")', kernel.name, is_proven=False)
            + f"\n{kernel.quoted(update)}{fault}"
        )
    changing = _changing_in(form, written, written.loops[depth])
    invariant = takewhile(lambda predicate: changing.isdisjoint(mentioned(predicate)), written.predicates)
    fresh_name, fresh_id = kernel.name_generator(), kernel.id_generator()
    fresh_name.add_names(form.temporary_variables.keys() | form.all_inames(), conflicting_ok=True)
    name, dtype = fresh_name(f"acc_{update.target}"), NumType(types[update.target].dtype)
    accumulator = Temporary(name, dtype, (), is_vouched_for=True, instance_axes=depth, is_accumulator=True)
    start_id, total_id = fresh_id(f"{update.id}_start"), fresh_id(f"{update.id}_total")
    regrouped = kernel.edited(_Rewriting(written, depth, len(list(invariant)), accumulator, start_id, total_id, types))
    validate_make_reduction(kernel, regrouped, written.id)
    return regrouped


@declaration
def make_reduction(kernel: KernelIR, iname: str, within: str | None = None) -> KernelIR:
    """Turn the updates that a loop makes to one element into a reduction, so that the loop can be parallel.

                               acc_s = 0
    for j: s = s + a[j]   ->   for j: acc_s += a[j]
                               s = s + acc_s

    The updates are by `+`, `-`, `*`, `min` or `max`, and nothing else in the loop may use the element.
    It needs dtypes, and `fastmath` for sums and products of floating-point numbers.
    """
    kernel.require_loops([iname])
    ids = select(kernel, within)
    chosen = [i.id for i in kernel.instructions if i.id in ids and iname in i.loops and is_update(i)]
    if not chosen:
        raise KernelgenError(f"no selected instruction in loop {iname!r} is an update such as s = s + x")
    for key in chosen:
        kernel = _as_reduction(kernel, kernel.id_to_insn[key], iname)
    return kernel


def why_not_to_commute(kernel: KernelIR, update: Instruction, types: Mapping[str, NumType]) -> str | None:
    """Return why the order of an update's runs matters by more than the options allow, or None."""
    if not update.commutative_update or update.accumulates or update.role is not Role.WRITTEN:
        return "It is no update such as h[k] = h[k] + x."
    target = types.get(update.target)
    if target and target.kind == "c" and not isinstance(update.expression, p.Sum):
        return "Only sums of complex numbers can be regrouped."
    return _why_types_forbid(kernel, update, types)


@declaration
def make_atomic(kernel: KernelIR, within: str) -> KernelIR:
    """Let the selected updates of array elements run in any order, as if they had been written with `{atomic}`.

    for i: h[ix[i]] = h[ix[i]] + w[i]   ->   for i: h[ix[i]] += w[i] {atomic}

    Their loops can then be parallel. It needs dtypes, and `fastmath` for sums and products of floating-point numbers.
    """
    form, chosen = kernel.written, {kernel.id_to_insn[key].written_id for key in select(kernel, within)}
    types = infer_types(form, {}, partial=True)
    for key in sorted(chosen):
        update = form.id_to_insn.get(key) or kernel.id_to_insn[key]
        if reason := why_not_to_commute(kernel, update, types):
            raise IllegalTransformError(
                f"{refusal_heading('make_atomic', kernel.name, is_proven=False)}\n{kernel.quoted(update)}{reason}"
            )

    def marked(each: KernelIR) -> KernelIR:
        return each.with_instructions(
            replace(i, is_atomic=True) if i.written_id in chosen else i for i in each.instructions
        )

    return kernel.edited(marked)
