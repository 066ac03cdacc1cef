"""Prove that the present kernel runs each written iteration exactly once, with the same operands and predicates."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.conflicts import is_loop_itself
from kernelgen.analysis.witness import sizes_text, values_text
from kernelgen.ir.affine import is_affine
from kernelgen.ir.data import ArrayArgument, Variable
from kernelgen.ir.expr import Expr, Values, access, as_index, is_access, parts
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.equivalence.accumulators import Accumulators
from kernelgen.legality.equivalence.copies import Copies
from kernelgen.legality.equivalence.coverage import Piece, find_fault, restricted
from kernelgen.legality.equivalence.expressions import (
    Comparer,
    EvaluationContext,
    Integers,
    context_of,
    instantiate,
    is_affine_origin,
)
from kernelgen.legality.violations import WRITTEN, Mismatch, origin_region

_NO_ORIGIN = "Its loops do not say which written iterations it stands for."


def _essentials(variable: Variable) -> Variable:
    """Return an argument without the attributes that have no bearing on the result."""
    if isinstance(variable, ArrayArgument):
        return replace(variable, axis_names=(), is_read=False, is_written=False)
    return variable


def _has_not_moved(present: Instruction, written: Instruction) -> bool:
    """Return whether an instruction has its written loops and domain. That saves the proof of coverage."""
    origin = present.origin
    return (
        len(present.loops) == len(written.loops) == len(origin)
        and all(
            loop in present.loops and loop in origin and is_loop_itself(origin[loop], loop) for loop in written.loops
        )
        and present.domain == written.domain
    )


class _WorkComparison:
    """Compares the present form of a kernel with the written one."""

    def __init__(self, kernel: KernelIR) -> None:
        self.kernel, self.written = kernel, kernel.written
        self.integers = Integers(kernel)
        self.comparer = Comparer(self._compare_variables, lambda expr, context: self.copies.expand(expr, context))
        self.copies: Copies = Copies(kernel, self.comparer)
        self.accumulators = Accumulators(kernel, self.comparer, self.copies)

    def _refuse(self, instruction: Instruction, reason: str) -> Mismatch:
        return Mismatch(self.kernel.quoted(instruction) + reason)

    def _compare_variables(self, expected: Expr, actual: Expr, context: EvaluationContext) -> bool | None:
        """Compare an access to a temporary that the written kernel lacks, or has with fewer axes.

        Return None for any other node.
        """
        if not is_access(actual):
            return None
        name, index = parts(actual)
        temporary = self.kernel.temporary_variables.get(name)
        if not temporary:
            return None
        expected_name, expected_index = parts(expected) if is_access(expected) else ("", ())
        if expected_name == name and len(expected_index) == len(index):
            return None
        if self.copies.holds(actual):
            return self.copies.reads(expected, actual, context)
        if self.accumulators.holds(actual):
            return self.accumulators.reads(expected, actual, context)
        source = self.written.temporary_variables.get(expected_name)
        if not source or expected_name not in (name, temporary.alias_of):
            return False
        # This is a privatised temporary. The check of order sees to its instance axes.
        own_index = index[temporary.instance_axes - source.instance_axes :]
        return self.comparer.same_structure(expected, access(expected_name, own_index), context)

    def check_declarations(self) -> None:
        """Raise unless both forms agree in their arguments, assumptions and temporaries."""
        kernel, written = self.kernel, self.written
        if list(map(_essentials, kernel.args)) != list(map(_essentials, written.args)):
            raise Mismatch("Its arguments differ from the written ones in name, dtype or layout.")
        if kernel.assumptions != written.assumptions and not written.assumed <= kernel.assumed:
            raise Mismatch("It assumes more of its parameters than a call checks.")
        for name, temporary in kernel.temporary_variables.items():
            source = written.temporary_variables.get(temporary.alias_of or name)
            if source and (source.type, source.table) != (temporary.type, temporary.table):
                raise Mismatch(f"The temporary {source.name} has another dtype or other contents than the written one.")
        if overwritten := self.copies.of.keys() & written.arrays.keys():
            raise Mismatch(f"A copy overwrites {min(overwritten)}.")

    def check_instructions(self) -> None:
        """Raise unless the present instructions, other than copies and accumulators' parts, do the written work."""
        present: dict[str, list[Instruction]] = defaultdict(list)
        for instruction in self.kernel.instructions:
            if instruction.marker or instruction.staged or instruction.target in self.accumulators.writers:
                continue
            source = self.written.id_to_insn.get(instruction.written_id)
            if instruction.role is not Role.WRITTEN or not source or source.marker:
                raise self._refuse(instruction, "This stands for no instruction of the written kernel.")
            present[source.id].append(instruction)
        for written in self.written.instructions:
            if not written.marker:
                self._check_counterparts(written, present[written.id])

    def _check_counterparts(self, written: Instruction, present: list[Instruction]) -> None:
        """Raise unless the `present` instructions together run each iteration of a written one exactly once."""
        is_unmoved = len(present) == 1 and _has_not_moved(present[0], written)
        if is_unmoved and len(present[0].predicates) == len(written.predicates):
            self._compare(written, present[0], is_unmoved)
            return
        for instruction in present:
            self._check_origin(written, instruction)
        pieces = tuple(self._piece(written, instruction) for instruction in present)
        wanted = written.domain.renamed({loop: WRITTEN + loop for loop in written.loops}) & self.written.assumed
        if fault := find_fault(pieces, wanted):
            kind, where = fault
            point = where.sample([WRITTEN + loop for loop in written.loops])
            subject = f"Its iteration ({values_text(written.loops, point, WRITTEN)})" if written.loops else "This"
            raise Mismatch(f"  {written}\n{subject} {kind.value}{sizes_text(self.kernel, point)}.")

    def _check_origin(self, written: Instruction, present: Instruction) -> None:
        """Raise unless an instruction's origin gives every written loop as an affine function of its own loops."""
        known = {*present.loops, *self.kernel.parameters}
        is_complete = present.origin.keys() == set(written.loops) and present.domain.names <= known
        if not (is_complete and is_affine_origin(present.origin, present, self.kernel)):
            raise self._refuse(present, _NO_ORIGIN)

    def _piece(self, written: Instruction, present: Instruction) -> Piece:
        """Compare a present instruction with the written one, and return the written iterations that it runs."""
        extra = self._compare(written, present, is_unmoved=False)
        whole = Piece(present.domain & origin_region(present) & self.written.assumed, present.loops)
        piece = restricted(whole, extra, context_of(present, self.written, self.integers), self.kernel.parameters)
        if piece is None:
            raise self._differs(written, present, "conditions")
        return piece

    def _differs(self, written: Instruction, present: Instruction, part: str) -> Mismatch:
        return Mismatch(
            f"  {written}\n  {self.kernel.shown(present)}\nThe second does not have the {part} of the first."
        )

    def _compare(self, written: Instruction, present: Instruction, is_unmoved: bool) -> list[Expr]:
        """Compare everything but the iterations. Return the predicates that the written instruction does not have."""
        if present is written:
            return []
        values = {} if is_unmoved else {loop: as_index(value) for loop, value in present.origin.items()}
        for loop in written.all_loops[len(written.loops) :]:
            values[loop] = p.Variable(self.integers.add(WRITTEN + loop))
        context = context_of(present, self.written, self.integers)
        pending, extra = [instantiate(predicate, values) for predicate in written.predicates], []
        for position, predicate in enumerate(present.predicates):
            if pending and self.comparer.same(pending[0], predicate, context):
                context = context.where(pending.pop(0))
            elif predicate not in present.predicates[:position]:
                context = context.where(predicate)
                extra.append(predicate)
        if pending:
            raise self._differs(written, present, "conditions")
        kinds = [(i.accumulates, i.fields, i.is_atomic, i.phase) for i in (written, present)]
        if kinds[0] != kinds[1] or not self._writes_to(instantiate(written.assignee, values), present, context):
            raise self._differs(written, present, "left side")
        if not self.comparer.same(instantiate(written.expression, values), present.expression, context):
            raise self._differs(written, present, "right side")
        return extra

    def _writes_to(self, expected: Expr, present: Instruction, context: EvaluationContext) -> bool:
        """Return whether an instruction's result ends up in `expected`, directly or through a buffer."""
        if isinstance(present.assignee, Values) and any(map(self.copies.holds, present.assignees)):
            return False
        is_partial = bool(present.accumulates) or self.copies.is_stored_regardless(present)
        return self.copies.writes(expected, present.assignee, context, is_partial)


def check_affine_origins(kernel: KernelIR) -> None:
    """Raise a Mismatch if an origin is not affine. The passes hand origins to isl before the proof gets to them."""
    for instruction in kernel.instructions:
        if not all(is_affine(value, kernel.integers) for value in instruction.origin.values()):
            raise Mismatch(kernel.quoted(instruction) + _NO_ORIGIN)


def check_same_work(kernel: KernelIR) -> None:
    """Raise a Mismatch unless the kernel does the work of its written form, in whatever order.

    Its rules must be expanded, and so must the reductions of the present form.
    """
    comparison = _WorkComparison(kernel)
    comparison.check_declarations()
    comparison.check_instructions()
    comparison.copies.check_extents()
