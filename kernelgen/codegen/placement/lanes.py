"""Find the conflicts between the lanes of one launch, and separate them with barriers."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, refs_by_variable
from kernelgen.analysis.conflicts import FIRST, SECOND, Uses, commute, conflict_region, kind_of, same
from kernelgen.analysis.equal_stores import without_equal_stores
from kernelgen.analysis.tree import Barrier, LoopNode, Node
from kernelgen.codegen.placement.storage import Storage
from kernelgen.errors import Limit
from kernelgen.ir.affine import region_of
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.tags import Tag, TagKind
from kernelgen.legality.check import position
from kernelgen.legality.distribution import RefIndex
from kernelgen.legality.tagged import LoopExtent


@dataclass(frozen=True)
class Lanes:
    """Says which lanes of a launch run an instruction, and which of them conflict.

    An instruction outside the loops of a lane axis runs on that axis's first lane. Each lane has its own copy of the
    `private` temporaries.
    """

    kernel: KernelIR
    extents: Mapping[str, LoopExtent]
    axes: tuple[Tag, ...]
    private: Collection[str] = ()

    def loop_on(self, instruction: Instruction, axis: Tag) -> str | None:
        """Return the loop of an instruction that is tagged with an axis, if it has one."""
        return next((loop for loop in instruction.loops if self.kernel.tag(loop) == axis), None)

    @functools.cached_property
    def repeated(self) -> set[str]:
        """The private temporaries that are read on more lanes than write them, so that their writers run on all."""
        refs = refs_by_variable(self.kernel)

        def axes_of(instruction: Instruction) -> set[Tag]:
            return {axis for axis in self.axes if self.loop_on(instruction, axis)}

        def reaches_other_lanes(name: str) -> bool:
            used = set[Tag]().union(*(axes_of(ref.instruction) for ref in refs[name]))
            return any(used - axes_of(ref.instruction) for ref in refs[name] if ref.is_write)

        # What goes into a repeated one is needed on all lanes too.
        sources = defaultdict(set)
        for name in self.private:
            for ref in refs[name]:
                sources[ref.instruction.target].add(name)
        repeated: set[str] = set()
        added = set(filter(reaches_other_lanes, self.private))
        while added:
            repeated |= added
            added = set[str]().union(*(sources[name] for name in added)) - repeated
        return repeated

    def conflict_across_lanes(self, first: Ref, second: Ref, outer: Sequence[str]) -> bool:
        """Return whether two references may access one element on different lanes, in one iteration of `outer`."""
        if first.name in self.private or not self.axes:
            return False
        conflicts = conflict_region(first, second) & same(outer) & self.kernel.assumed
        lanes_differ = []
        for axis in self.axes:
            one, other = (self.loop_on(ref.instruction, axis) for ref in (first, second))
            is_first_on_all_lanes = not one and first.instruction.target in self.repeated
            is_second_on_all_lanes = not other and second.instruction.target in self.repeated
            if is_first_on_all_lanes or is_second_on_all_lanes:
                return not conflicts.is_empty
            lanes_differ.append(
                p.Comparison(position(one, FIRST, self.extents), "!=", position(other, SECOND, self.extents))
            )
        return not (conflicts & region_of(p.LogicalOr(tuple(lanes_differ)))).is_empty

    def distinct(self, refs: Iterable[Ref]) -> dict[object, Ref]:
        """Return one reference of each kind that `conflict_across_lanes` can tell apart, keyed by its kind."""
        return {(kind_of(ref), ref.instruction.loops, ref.instruction.target in self.repeated): ref for ref in refs}

    def can_privatise(self, refs: Sequence[Ref]) -> bool:
        """Return whether each lane could have its own copy of the temporary with these references."""
        for axis in self.axes:
            writers = {self.loop_on(ref.instruction, axis) for ref in refs if ref.is_write}
            # Only a plain assignment can be repeated on all lanes.
            if writers == {None} and all(ref.instruction.target for ref in refs if ref.is_write):
                continue
            loop, *others = {self.loop_on(ref.instruction, axis) for ref in refs}
            if others or loop is None:
                return False
            one_axis = replace(self, axes=(axis,))
            kinds = one_axis.distinct(refs).values()
            if any(one_axis.conflict_across_lanes(a, b, ()) for a, b in Uses(kinds).conflicts(kinds)):
                return False
        return True


def insert_barriers(
    body: Sequence[Node], lanes: Lanes, refs: RefIndex, on_chip: Mapping[str, Storage], outer: tuple[str, ...]
) -> tuple[Node, ...]:
    """Insert a barrier between any two nodes that conflict across lanes. `refs` index the storage itself.

    No barrier stands in a lane loop, so none is in a branch that lanes take differently.
    """
    # For each temporary that reuses memory, the first temporary in that memory.
    owners = {name: storage.successor_of for name, storage in on_chip.items() if storage.successor_of}

    def needs_barrier(
        earlier: Collection[Ref],
        later: Collection[Ref],
        outer: tuple[str, ...],
        uses: Uses | None = None,
        loop: LoopNode | None = None,
    ) -> bool:
        """Return whether a barrier must separate two sets of references.

        `uses`, if given, holds the earlier ones, and `loop` holds both sets.
        """
        pairs = (uses or Uses(earlier)).conflicts(later)
        if loop:
            pairs = without_equal_stores(lanes.kernel, pairs, refs.under(loop), outer)
        if any(not commute(a, b) and lanes.conflict_across_lanes(a, b, outer) for a, b in pairs):
            return True
        if not owners:
            return False
        # One is needed too where memory passes from one temporary to another.
        occupants = {(owners.get(ref.name, ref.name), ref.name) for ref in earlier}
        return any(
            owner == owners.get(ref.name, ref.name) and name != ref.name for ref in later for owner, name in occupants
        )

    # A barrier that fenced local memory alone would not stand in for a later one that needs more.
    in_global = [ref for ref in lanes.distinct(refs.under(*body)).values() if ref.name not in on_chip]
    barrier = Barrier(fences_global=needs_barrier(in_global, in_global, outer))

    def visit(nodes: Sequence[Node], outer: tuple[str, ...], is_loop: bool) -> tuple[Node, ...]:
        placed: list[Node] = []
        # The references in front of the first barrier, once there is one, and those since the last barrier.
        head: dict[object, Ref] | None = None
        tail: dict[object, Ref] = {}
        tail_uses = Uses()
        for node in nodes:
            node_refs = lanes.distinct(refs.under(node))
            if needs_barrier(tail.values(), node_refs.values(), outer, tail_uses):
                placed.append(barrier)
                if head is None:
                    head = tail
                tail, tail_uses = {}, Uses()
            tail_uses.extend(ref for kind, ref in node_refs.items() if kind not in tail)
            tail |= node_refs
            if isinstance(node, LoopNode) and lanes.kernel.tag(node.name).kind is not TagKind.LANE:
                node = LoopNode(node.name, visit(node.body, (*outer, node.name), is_loop=True))
            elif isinstance(node, LoopNode) and needs_barrier(node_refs.values(), node_refs.values(), outer, loop=node):
                raise Limit(
                    f"{lanes.kernel.quoted(node.instructions[0])}The lanes of loop {node.name!r} reuse each other's "
                    "storage where no barrier can stand. Make the temporary global with set_temporary_address_space."
                )
            placed.append(node)
        # The end of one iteration runs beside the start of the next.
        if is_loop and needs_barrier(tail.values(), (tail if head is None else head).values(), outer[:-1]):
            placed.append(barrier)
        return tuple(placed)

    return visit(body, outer, is_loop=False)
