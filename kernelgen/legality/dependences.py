"""Compute the dependences that a loop tree must respect.

Two accesses to one element, one of them a write, must keep their written order. A load or store that a transform
added has no written position of its own: it takes that of each access that it serves. So a prefetch is stale exactly
when a write falls between it and a read that it serves.

In a set of pairs of iterations, the loops of the two sides have the suffixes FIRST and SECOND. Written loops have the
prefix WRITTEN.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kernelgen.analysis.accesses import Ref, refs_by_variable
from kernelgen.analysis.conflicts import FIRST, SECOND, agree, conflict_region, precedes
from kernelgen.analysis.liveness import liveness_as_listed
from kernelgen.analysis.tree import Node, Order, order_as_listed
from kernelgen.ir.expr import Expr, parts
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.doubts import REGROUPING, Doubt, doubt_about, is_regrouping
from kernelgen.legality.violations import (
    WRITTEN,
    Violation,
    conflict_violation,
    origin_region,
    with_side,
)
from kernelgen.polyhedra.region import Region


@dataclass(frozen=True)
class WrittenPosition:
    """A position in the written order that an instruction of the present kernel takes."""

    written: Instruction
    phase: int
    # present iteration -> the iterations of `written` that it stands for or serves
    region: Region
    # False for a copy that serves an access whose condition or index depends on data.
    is_certain: bool = True


@dataclass(frozen=True)
class Dependence:
    """The access `first` must run before `second` at the pairs of iterations in `region`."""

    first: Ref
    second: Ref
    region: Region
    # The written instructions whose order demands it. None if it comes from how an accumulator or a copy works.
    written: tuple[Instruction, Instruction] | None = None
    is_certain: bool = True

    def violation(self, kernel: KernelIR, broken: Region, reason: str, is_race: bool = False) -> Violation:
        """Return the error for a tree that breaks this dependence on `broken`, a subset of its region."""
        doubt = None
        if is_regrouping(self.first, self.second):
            if not is_race:
                doubt = Doubt(
                    "it keeps the terms of an update in order, since that can decide the rounding", REGROUPING
                )
            elif not doubt_about(kernel, self.first, self.second):
                reason += f"\n{REGROUPING}"
        elif not self.is_certain:
            doubt = Doubt(
                "the copy serves an access whose index or condition may have any value",
                "Keep that access out of the copy with `within`, or sweep only loops that do not write the array.",
            )
        return conflict_violation(kernel, self.first, self.second, broken, reason, self.written, doubt)


def _staging_rank(ref: Ref) -> int:
    """Order the references to a staged temporary: -1 for its load, 1 for its store, and 0 for any other."""
    if ref.instruction.staged != ref.name:
        return 0
    return 1 if ref.instruction.role is Role.STORE else -1


def _buffer_index(copy: Instruction) -> tuple[Expr, ...]:
    """Return the index at which a load or a store accesses its temporary."""
    return parts(copy.expression if copy.role is Role.STORE else copy.assignee)[1]


class DependenceAnalysis:
    """The dependences between a kernel's references, with the order of a loop tree and the written order."""

    def __init__(self, kernel: KernelIR, tree: Sequence[Node]) -> None:
        self.kernel = kernel
        self.refs = refs_by_variable(kernel)
        self.order = Order(tree)
        self.written_order = order_as_listed(kernel.written)
        self.written_positions = functools.cache(self._written_positions)
        self.reads_without_value = functools.cache(self._reads_without_value)

    def between(self, first: Ref, second: Ref) -> Iterator[Dependence]:
        """Yield the dependences from one reference to another of the same variable. Their regions may be empty."""
        conflict = conflict_region(first, second) & self.kernel.assumed
        if conflict.is_empty:
            return
        temporary = self.kernel.temporary_variables.get(first.name)
        if temporary and temporary.is_accumulator:
            # An accumulator is started, then updated, then read. The updates may come in any order.
            if first.instruction.phase < second.instruction.phase:
                yield Dependence(first, second, conflict)
        elif _staging_rank(first) or _staging_rank(second):
            if _staging_rank(first) < _staging_rank(second):
                yield Dependence(first, second, conflict)
        else:
            yield from self._from_written_order(first, second, conflict)

    def written_earlier(self, first: WrittenPosition, second: WrittenPosition) -> Region:
        """Return the pairs of written iterations at which `first` comes before `second`."""
        rank = self.written_order.rank
        loops = [WRITTEN + loop for loop in self.written_order.shared(first.written.id, second.written.id)]
        return precedes(loops, (rank[first.written.id], first.phase) < (rank[second.written.id], second.phase))

    def reordered(self, first: Instruction, second: Instruction) -> Region:
        """Return the pairs of iterations at which the tree runs `second` before `first`, if no loop is parallel."""
        is_listed_earlier = self.order.rank[second.id] < self.order.rank[first.id]
        return precedes(self.order.shared(first.id, second.id), is_listed_earlier, (SECOND, FIRST))

    def _from_written_order(self, first: Ref, second: Ref, conflict: Region) -> Iterator[Dependence]:
        """Yield the parts of a conflict at which the written kernel has `first` before `second`."""
        conflict -= self._same_buffer(first, second)
        if not first.is_write and self.reads_without_value(first.name):
            conflict &= self._follows_a_write(first)
        for source in self.written_positions(first.instruction.id):
            for sink in self.written_positions(second.instruction.id):
                earlier = self.written_earlier(source, sink)
                region = conflict & with_side(source.region, first.instruction, source.written, FIRST)
                region &= with_side(sink.region, second.instruction, sink.written, SECOND)
                is_certain = source.is_certain and sink.is_certain
                yield Dependence(first, second, region & earlier, (source.written, sink.written), is_certain)

    def _written_positions(self, key: str) -> list[WrittenPosition]:
        """Return the written position of an instruction, or for a copy those of all the accesses that it serves."""
        instruction = self.kernel.id_to_insn[key]
        if instruction.role is Role.WRITTEN:
            written = self.kernel.written.id_to_insn[instruction.written_id]
            return [WrittenPosition(written, instruction.phase, origin_region(instruction))]
        if instruction.written_id != key:
            # This is a part of a reduction inside a copy.
            return self.written_positions(instruction.written_id)

        refs = self.refs[instruction.staged or ""]
        copy = next(ref for ref in refs if ref.instruction is instruction)
        positions = []
        for use in refs:
            # A write that may not happen needs the load too, since it leaves the loaded value to be stored.
            is_served = use.is_write if instruction.role is Role.STORE else not (use.is_write and use.is_certain)
            if not is_served or use.instruction.staged == instruction.staged:
                continue
            for served in self.written_positions(use.instruction.id):
                link = conflict_region(copy, use) & served.region.renamed({n: n + SECOND for n in use.scope.loops})
                # Project out the iteration of the use, and the element.
                link = link.without([n for n in link.names if n.endswith(SECOND) or n.startswith("#")])
                link = link.renamed({loop + FIRST: loop for loop in instruction.loops})
                is_certain = served.is_certain and use.is_certain
                positions.append(WrittenPosition(served.written, served.phase, link, is_certain))
        return positions

    def _reads_without_value(self, name: str) -> Mapping[str, Region]:
        """Map the id of a written instruction to where it reads a temporary that the written order has not written."""
        temporary = self.kernel.temporary_variables.get(name)
        if not temporary or not temporary.alias_of:
            return {}
        written = self.kernel.written
        liveness = liveness_as_listed(written)(temporary.alias_of)
        return {read.ref.instruction.id: read.cells for read in liveness.open_reads}

    def _same_buffer(self, first: Ref, second: Ref) -> Region:
        """Return the pairs of iterations at which the two are the load and the store of one instance of a buffer."""
        name = first.instruction.staged
        if not name or name != second.instruction.staged or first.instruction is second.instruction:
            return Region.nothing()
        count = self.kernel.temporary_variables[name].instance_axes
        first_instance, second_instance = (_buffer_index(ref.instruction)[:count] for ref in (first, second))
        return agree(first, first_instance, second, second_instance)

    def _follows_a_write(self, read: Ref) -> Region:
        """Return the iterations, on the side FIRST, at which a read of a temporary follows a write in written order.

        Only there does it have a value that a later write could destroy.
        """
        reached = []
        for write in (ref for ref in self.refs[read.name] if ref.is_write):
            for dependence in self.between(write, read):
                region = dependence.region
                reached.append(region.without([n for n in region.names if n.endswith(FIRST) or n.startswith(WRITTEN)]))
        return Region.union(reached).renamed({loop + SECOND: loop + FIRST for loop in read.scope.loops})
