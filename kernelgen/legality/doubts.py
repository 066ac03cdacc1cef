"""Tell a conflict that proves a change of the result from one that the check only cannot rule out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from kernelgen.analysis.accesses import Ref, refs_by_variable
from kernelgen.ir.expr import Anything, Code, Expr, data_in, mentioned, variables
from kernelgen.ir.instruction import Role, is_endless_in
from kernelgen.ir.kernel import KernelIR


class Doubt(NamedTuple):
    """Why a conflict may be harmless, and what would let the check accept the schedule if it is."""

    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"This is a limit of the check: {self.cause}.\n{self.remedy}"


_KEEP_ORDER = "leave these accesses in their written order"
REGROUPING = "Write it as a reduction such as sum(k, ...), or call make_reduction or make_atomic first."


def _guards(ref: Ref) -> list[Expr]:
    """Return the conditions of a reference that are no bounds of its loops."""
    return [condition for condition in ref.scope.conditions if not data_in(condition)]


def is_regrouping(first: Ref, second: Ref) -> bool:
    """Return whether two references are to the target of one update such as `s = s + x`."""
    update = first.instruction
    is_own = update is second.instruction and update.role is Role.WRITTEN and first.name == update.target
    return is_own and update.commutative_update is not None


def _promise(kernel: KernelIR, first: Ref, second: Ref) -> str:
    """Return the advice for two references that data, or arithmetic that isl cannot follow, may keep apart."""
    name = kernel.written_name(first.name)
    if any(ref.instruction.role is not Role.WRITTEN for ref in (first, second)):
        return f"Sweep only loops that do not write {name}, or leave {name} where it is."
    one, other = (kernel.written.id_to_insn[ref.instruction.written_id] for ref in (first, second))
    shared = [loop for loop in one.loops if loop in other.loops and not is_endless_in(one.domain, loop)]
    if not shared:
        return f"Give each statement an array of its own, or {_KEEP_ORDER}."
    refs = [ref for ref in refs_by_variable(kernel.written).get(name, ()) if ref.instruction in (one, other)]
    indexing = variables(*(index for ref in refs for index in ref.index))
    indexing |= variables(*data_in(*one.predicates, *other.predicates))
    loops = shared if indexing - kernel.written.integers else [loop for loop in shared if loop in indexing] or shared
    advice = (
        f"If no two iterations of {', '.join(loops)} share an element of {name}, "
        f'say so first, with assume_independent(knl, "{",".join(loops)}", "{name}").'
    )
    return advice + " If they do, mark the update {atomic}." * is_regrouping(first, second)


def _doubts(kernel: KernelIR, first: Ref, second: Ref) -> Iterator[Doubt]:
    """Yield the doubts about a conflict, the most specific first."""
    pair, name = (first, second), kernel.written_name(first.name)
    for ref in pair:
        if isinstance(ref.instruction.expression, Code) and Anything() in ref.index:
            yield Doubt(
                f"it does not read C text, which may touch any element of {name}",
                f'Name the element that the text writes, as in assignees="{name}[i]", and let it read through scalars.',
            )
    # Whatever bounds a loop, its iterations share an element whose index is fixed.
    for ref in (ref for ref in pair if ref.depends_on_data and mentioned(*ref.index) - kernel.parameters):
        indirect = [index for index, is_affine in zip(ref.index, ref.is_affine, strict=True) if not is_affine]
        if not indirect:
            unknown = "a loop bound that is read from data"
        elif mentioned(*indirect).isdisjoint(kernel.arrays):
            unknown = f"an index of {name} that is not affine"
        else:
            unknown = f"an index of {name} that is read from data"
        yield Doubt(f"{unknown} may have any value", _promise(kernel, first, second))
    if any(condition != Anything() for ref in pair for condition in _guards(ref)):
        yield Doubt(
            "a condition that is not affine may hold in any iteration",
            f"Write it in the loops and sizes alone, give each iteration its own element, or {_KEEP_ORDER}.",
        )
    if any(ref.is_write and ref.instruction.fields for ref in pair):
        yield Doubt(
            f"it does not tell the fields of {name} apart", "Assign whole values, or keep each field in its own array."
        )
    refs = refs_by_variable(kernel)[first.name]
    is_unsure = any(ref.is_indirect or (ref.is_write and _guards(ref)) for ref in refs)
    if first.name in kernel.temporary_variables and is_unsure and not is_regrouping(first, second):
        yield Doubt(
            f"each iteration gets its own {name} only if it is sure to write all that it reads of it",
            f"If it does, assign all of {name} at the start of the iteration, without a condition.",
        )


def doubt_about(kernel: KernelIR, first: Ref, second: Ref) -> Doubt | None:
    """Return why two references that the analysis takes to conflict might not, or None if they are sure to."""
    return next(_doubts(kernel, first, second), None)
