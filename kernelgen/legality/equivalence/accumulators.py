"""Prove that an accumulator holds a written reduction: it starts neutral, and takes each term exactly once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pymbolic.primitives as p

from kernelgen.analysis.witness import sizes_text, values_text
from kernelgen.ir.affine import region_of, substitute_region
from kernelgen.ir.expr import Expr, Neutral, Reduction, is_access, parts
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.equivalence.copies import Copies
from kernelgen.legality.equivalence.coverage import Piece, find_fault, restricted
from kernelgen.legality.equivalence.expressions import (
    Comparer,
    EvaluationContext,
    instantiate,
    is_affine_origin,
    split_affine,
)
from kernelgen.legality.equivalence.links import Link, link_to, open_predicates, runs_throughout
from kernelgen.legality.violations import WRITTEN, Mismatch
from kernelgen.polyhedra.region import Region


@dataclass(frozen=True)
class _Terms:
    """The terms that one update adds. If the reduction is split, `loops` and `predicates` are of all its levels."""

    update: Link
    loops: tuple[str, ...]
    predicates: tuple[Expr, ...]


class Accumulators:
    """Compares reads of accumulators with the written reductions that they replace."""

    def __init__(self, kernel: KernelIR, comparer: Comparer, copies: Copies) -> None:
        self.kernel, self.comparer, self.copies = kernel, comparer, copies
        # an accumulator that the written kernel lacks -> the instructions that start and update it
        self.writers: dict[str, list[Instruction]] = defaultdict(list)
        for instruction in kernel.instructions:
            temporary = kernel.temporary_variables.get(instruction.target)
            if temporary and temporary.is_accumulator and temporary.name not in kernel.written.temporary_variables:
                self.writers[temporary.name].append(instruction)

    def holds(self, node: Expr) -> bool:
        """Return whether a node is an access to one of these accumulators."""
        return is_access(node) and parts(node)[0] in self.writers

    def _refuse(self, instruction: Instruction, reason: str) -> Mismatch:
        return Mismatch(self.kernel.quoted(instruction) + reason)

    def reads(self, expected: Expr, actual: Expr, context: EvaluationContext) -> bool:
        """Return whether an accumulator has the value of a written reduction."""
        if not isinstance(expected, Reduction) or expected.combiner:
            return False
        all_terms = self._terms(expected.operation, actual, context)
        pieces = tuple(self._piece(expected, terms, context) for terms in all_terms)
        wanted = context.region & expected.domain & split_affine(expected.bounds, context.integers)[0]
        if fault := find_fault(pieces, wanted):
            kind, where = fault
            point = where.sample(expected.loops)
            term = values_text((loop.removeprefix(WRITTEN) for loop in expected.loops), point, WRITTEN)
            raise self._refuse(
                self.kernel.written.id_to_insn.get(context.instruction.written_id, context.instruction),
                f"The term ({term}) of its {expected.operation} {kind.value}{sizes_text(self.kernel, point)}.",
            )
        return True

    def _terms(self, operation: str, actual: Expr, context: EvaluationContext) -> Iterator[_Terms]:
        """Yield the terms of each update of the accumulator `actual`. Raise unless it is properly started."""
        name = parts(actual)[0]
        index, context = self.copies.affine_index(actual, context)
        links = [link_to(self.kernel, writer, writer.assignee, index, context) for writer in self.writers[name]]
        starts = [link for link in links if not link.instruction.accumulates]
        updates = [link for link in links if link.instruction.accumulates]
        for link in links:
            self._check_part(link, operation, starts, context)
        if not runs_throughout(self.kernel, self.comparer, starts, context):
            raise self._refuse(context.instruction, f"This reads {name}, which is not always started.")
        for update in updates:
            if update.instruction.term_origin:
                yield _Terms(update, update.loops, tuple(update.predicates))
            else:
                yield from self._inner_terms(operation, update)

    def _inner_terms(self, operation: str, outer: Link) -> Iterator[_Terms]:
        """Follow the outer level of a split reduction to the inner one, which may have been precomputed."""
        inner, context = outer.bound(outer.instruction.expression), outer.context.where(*outer.predicates)
        loops = outer.loops
        while self.copies.is_only_loaded(inner):
            load = self.copies.load_of(inner, context)
            inner, context = load.bound(load.instruction.expression), load.context.where(*load.predicates)
            loops += load.loops
        if not self.holds(inner):
            raise self._refuse(outer.instruction, "This adds terms that stand for none of the written reduction.")
        for terms in self._terms(operation, inner, context):
            yield _Terms(terms.update, (*loops, *terms.loops), (*terms.predicates, *outer.predicates))

    def _check_part(self, link: Link, operation: str, starts: list[Link], reader: EvaluationContext) -> None:
        """Raise unless a start or an update has the right operation, phase and written position.

        The check of order relies on these: it orders the parts of a reduction by their phases.
        """
        part, whole = link.instruction, reader.instruction
        if part.accumulates:
            is_right = part.accumulates == operation and all(s.instruction.phase < part.phase for s in starts)
        else:
            is_right = part.expression == Neutral(operation)
        if not is_right or part.fields or part.phase >= whole.phase:
            raise self._refuse(part, f"This is no step of the written {operation}.")
        is_in_place = (part.role, part.written_id) == (whole.role, whole.written_id)
        if is_in_place and part.role is Role.WRITTEN:
            is_in_place = self._has_origin(link, reader.origin)
        if not is_in_place:
            raise self._refuse(part, "This runs for another iteration than the one that reads its result.")

    def _has_origin(self, link: Link, origin: Mapping[str, Expr]) -> bool:
        """Return whether a part stands for the written iteration `origin`, and runs only where that does."""
        part, part_origin = link.instruction, link.context.origin
        written = self.kernel.written.id_to_insn[part.written_id]
        guards = [instantiate(predicate, part_origin) for predicate in written.predicates if part.accumulates]
        return (
            part_origin.keys() == origin.keys()
            and all(link.context.proves_equal(part_origin[loop], origin[loop]) for loop in part_origin)
            and part.domain & self.kernel.assumed <= substitute_region(written.domain, part.origin)
            and self._are_tested(guards, link.predicates, link.context)
        )

    def _piece(self, expected: Reduction, terms: _Terms, reader: EvaluationContext) -> Piece:
        """Compare the terms of one update with the written ones, and return the iterations that add them."""
        update, comparer = terms.update, self.comparer
        written = {loop.removeprefix(WRITTEN): p.Variable(loop) for loop in expected.loops}
        origin = update.instruction.term_origin
        if origin.keys() != written.keys():
            raise self._refuse(update.instruction, "This runs over other loops than the written reduction.")
        if not is_affine_origin(origin, update.instruction, self.kernel):
            raise self._refuse(update.instruction, "Its loops do not say which terms of the written reduction it adds.")
        limits, predicates = split_affine(dict.fromkeys(terms.predicates), reader.integers)
        same_term = (region_of(p.Comparison(written[loop], "==", update.bound(origin[loop]))) for loop in origin)
        linked = update.context.within(Region.intersection((limits, *same_term)))
        given = replace(linked, conditions=reader.conditions).where(*expected.bounds)
        extra = open_predicates(comparer, predicates, given)
        piece = restricted(Piece(linked.region, terms.loops), extra, linked, self.kernel.parameters)
        bounds = split_affine(expected.bounds, reader.integers)[1]
        if piece is None or not self._are_tested(bounds, predicates, given):
            raise self._refuse(update.instruction, "This has other conditions or bounds than the written reduction.")
        if not comparer.same(expected.child, update.bound(update.instruction.expression), given.where(*extra)):
            raise self._refuse(update.instruction, f"These are not the terms of the written {expected.operation}.")
        return piece

    def _are_tested(self, conditions: Iterable[Expr], predicates: Sequence[Expr], context: EvaluationContext) -> bool:
        """Return whether each of the conditions is among the predicates."""
        return all(any(self.comparer.same(wanted, tested, context) for tested in predicates) for wanted in conditions)
