"""Liveness of temporaries: which writes reach a read, and how many iterations a value lives across."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, element, refs_by_variable
from kernelgen.analysis.conflicts import FIRST, SECOND, conflict_region, precedes, same
from kernelgen.analysis.flattened import unflattened
from kernelgen.analysis.tree import LoopNode, Order, order_as_listed
from kernelgen.analysis.witness import element_text, sizes_text, values_text
from kernelgen.errors import KernelgenError
from kernelgen.ir.affine import between, is_affine, try_region
from kernelgen.ir.expr import Anything, Expr, children_of, mentioned, variables, walk
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR, remembered
from kernelgen.polyhedra.region import Region, parse_region

_CONNECTIVES = (p.LogicalAnd, p.LogicalOr, p.LogicalNot)
# An array with more references stays one web, since each possible cut takes a pass over them.
_MOST_REFS_SPLIT = 64


@dataclass(frozen=True)
class Web:
    """A group of references that pass values only to each other, and only within one iteration of `private`.

    It can have a variable of its own, privatised along those loops.
    """

    refs: tuple[Ref, ...]
    private: tuple[str, ...]


@dataclass(frozen=True)
class UnwrittenRead:
    """A read of a temporary. `cells` is the part of its map iteration -> element that no write precedes."""

    ref: Ref
    cells: Region

    def error(
        self, kernel: KernelIR, sizes: Region | None = None, kind: type[KernelgenError] = KernelgenError
    ) -> KernelgenError:
        loops = self.ref.scope.loops
        point = (self.cells & (sizes or Region.everything())).sample(loops)
        when = f"at ({values_text(loops, point)}) " if loops else ""
        return kind(
            f"kernel {kernel.name!r} reads a temporary before it is written\n  {kernel.shown(self.ref.instruction)}\n"
            f"{when}this reads {element_text(kernel, self.ref, point)}, which nothing has written"
            f"{sizes_text(kernel, point)}.",
            self.ref.place,
        )


def _without_flags(region: Region) -> Region:
    """Project out the flags by which `Liveness._condition_region` stands in for conditions on data."""
    return region.without([name for name in region.names if name.startswith("?")])


def _differ_in_a_constant(one: Ref, other: Ref) -> bool:
    pairs = zip(one.index, other.index, strict=True)
    return any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)


class Liveness:
    """Answers questions about the references to one temporary, under one order of the instructions.

    A `depth` is a number of outer loops: a write counts for a read only if both are in the same iteration of those.
    """

    def __init__(self, kernel: KernelIR, order: Order, refs: Sequence[Ref]) -> None:
        self.kernel = kernel
        self.order = order
        self.refs = sorted(refs, key=self._rank)
        # The number of the flag that stands for each condition on data.
        self._flags: dict[Expr, int] = {}
        self._known_webs = functools.cache(self._find_webs)
        self._is_covered_textually = functools.cache(self._find_if_covered_textually)

    def _rank(self, ref: Ref) -> tuple[int, bool]:
        """Return a reference's place in the order. An instruction reads before it writes."""
        return self.order.rank[ref.instruction.id], ref.is_write

    def _plainly_covers(self, write: Ref, read: Ref, depth: int) -> bool:
        """Return whether a write with the same index precedes a read in each of its iterations, if it happens.

        This is a shortcut, which saves computing `_covered_by`.
        """
        return (
            write.index == read.index
            and self._rank(write) < self._rank(read)
            and depth <= len(self.order.shared(write.instruction.id, read.instruction.id)) == len(write.scope.loops)
            and read.scope.domain <= write.scope.domain
        )

    def _covered_by(self, write: Ref, read: Ref, depth: int) -> Region:
        """Return the part of a read's map iteration -> element that `write` may have written earlier."""
        shared = self.order.shared(write.instruction.id, read.instruction.id)
        earlier = same(shared[:depth]) & precedes(shared[depth:], self._rank(write) < self._rank(read))
        covered = (conflict_region(write, read) & earlier).without([loop + FIRST for loop in write.scope.loops])
        return covered.renamed({loop + SECOND: loop for loop in read.scope.loops})

    @functools.cached_property
    def unwritten(self) -> list[UnwrittenRead]:
        """Return the reads that, in some iterations, no write precedes. A write that may happen counts."""
        writes = [ref for ref in self.refs if ref.is_write]
        found = []
        for read in self.refs:
            if read.is_write or any(self._plainly_covers(write, read, 0) for write in writes):
                continue
            # A read outside the array fails its bounds check first.
            cells = read.cells & self.kernel.assumed & self._inside_shape(read)
            is_unknown = not all(read.is_known[self.kernel.temporary_variables[read.name].instance_axes :])
            if is_unknown:
                # The element is unknown, so all that can be asked is that some write came first.
                cells = cells.without([element(k) for k in range(len(read.index))])
            for write in writes:
                covered = self._covered_by(write, read, 0)
                cells -= covered.onto(self.kernel.integers) if is_unknown else covered
                if cells.is_empty:
                    break
            if not cells.is_empty:
                found.append(UnwrittenRead(read, cells))
        return found

    @functools.cached_property
    def _nonempty_sizes(self) -> Region:
        """Return the sizes at which every write runs at least once, or all sizes if there are none."""
        sizes = Region.intersection(ref.scope.domain.without(ref.scope.loops) for ref in self.refs if ref.is_write)
        return Region.everything() if (sizes & self.kernel.assumed).is_empty else sizes

    @functools.cached_property
    def open_reads(self) -> list[UnwrittenRead]:
        """Return the unwritten reads, less those that occur only at sizes that make a loop empty."""
        restricted = (UnwrittenRead(read.ref, read.cells & self._nonempty_sizes) for read in self.unwritten)
        return [read for read in restricted if not read.cells.is_empty]

    @functools.cached_property
    def _tests(self) -> dict[Ref, set[Expr]]:
        """Return the conditions of each reference, with all their parts."""
        parts = functools.cache(lambda conditions: {node for whole in conditions for node in walk(whole)})
        return {ref: parts(ref.scope.conditions) for ref in self.refs}

    def _condition_region(self, condition: Expr, refs: Sequence[Ref], depth: int) -> Region | None:
        """Return where a condition holds, with a flag `?k` for each part that isl cannot describe.

        Return None if a part may change between its uses by `refs`, within one iteration of `depth` outer loops.
        """
        if isinstance(condition, _CONNECTIVES):
            parts = [self._condition_region(child, refs, depth) for child in children_of(condition)]
            known = [part for part in parts if part is not None]
            if len(known) < len(parts):
                return None
            if isinstance(condition, p.LogicalNot):
                return Region.everything() - known[0]
            return Region.intersection(known) if isinstance(condition, p.LogicalAnd) else Region.union(known)
        users = [ref.instruction.id for ref in refs if condition in self._tests[ref]]
        if not self._is_invariant(condition, users, depth):
            return None
        number = self._flags.setdefault(condition, len(self._flags))
        return try_region(condition, self.kernel.integers) or parse_region("$0 > 0", (f"?{number}",))

    def _is_invariant(self, condition: Expr, users: Sequence[str], depth: int) -> bool:
        """Return whether a condition has one value for all `users` in an iteration of `depth` loops."""
        order = self.order
        if not variables(condition) & self.kernel.all_inames() <= set(order.shared(*users)[:depth]):
            return False
        writers = (
            ref.instruction.id
            for name in mentioned(condition)
            for ref in refs_by_variable(self.kernel).get(name, ())
            if ref.is_write
        )
        return not any(
            order.rank[users[0]] <= order.rank[writer] < order.rank[users[-1]]
            or any(len(order.shared(writer, user)) > depth for user in users)
            for writer in writers
        )

    def is_self_contained(self, refs: Sequence[Ref], depth: int) -> bool:
        """Return whether each read is sure to see a write from its own iteration of `depth` loops.

        `refs` must be in the order of `_rank`.
        """
        earlier: list[Ref] = []
        for position, current in enumerate(refs):
            if current.is_write:
                if not current.is_indirect:
                    earlier.append(current)
                continue
            read = current
            plain = (write for write in reversed(earlier) if self._plainly_covers(write, read, depth))
            if any(write.is_certain or self._is_covered_textually(write, read) for write in plain):
                continue
            # A write further down comes first only by way of a loop further in.
            later = refs[position:] if len(self.order.path[read.instruction.id]) > depth else ()
            writes = [*earlier, *(ref for ref in later if ref.is_write and not ref.is_indirect)]
            writes = [write for write in writes if not _differ_in_a_constant(write, read)]
            cells = read.cells & self._usable_sizes & self._inside_shape(read)
            if writes:
                cells = self._left_uncovered(cells, read, writes, refs, depth)
            if not cells.is_empty:
                return False
        return True

    def _left_uncovered(
        self, cells: Region, read: Ref, writes: Sequence[Ref], refs: Sequence[Ref], depth: int
    ) -> Region:
        """Return the part of a read's `cells` in which its conditions hold and none of `writes` is sure to precede it.

        The result has the flags of `_condition_region`, for the conditions that are invariant among `refs`.
        """
        for condition in read.scope.conditions:
            cells &= self._condition_region(condition, refs, depth) or Region.everything()
        for write in writes:
            if happens := self._condition_region(p.LogicalAnd(write.scope.conditions), refs, depth):
                cells -= self._covered_by(write, read, depth) & happens
                if cells.is_empty:
                    break
        return cells

    @functools.cached_property
    def unproven_reads(self) -> list[Ref]:
        """Return the reads that some data may leave without a value. For sizes, see `unwritten`."""
        writes = [ref for ref in self.refs if ref.is_write]
        reads = [ref for ref in self.refs if not ref.is_write]
        if all(write.is_certain for write in writes) and all(all(read.is_known) for read in reads):
            return []
        reads = [read for read in reads if not any(self._is_covered_textually(write, read) for write in writes)]
        if reads:
            sizes = self.kernel.assumed if self.open_reads else self._usable_sizes
            reads = [read for read in reads if not self.is_sure_to_be_written(read, sizes & self._inside_shape(read))]
        if reads and any(ref.is_indirect for ref in self.refs):
            split = unflattened(self.refs)
            by_stride = Liveness(self.kernel, self.order, list(split.values()))
            assumed = self.kernel.assumed
            reads = [r for r in reads if not (r in split and by_stride.is_sure_to_be_written(split[r], assumed))]
        return reads

    def _find_if_covered_textually(self, write: Ref, read: Ref) -> bool:
        """Return whether a read repeats the index and conditions of an earlier write.

        The write must be in the same iteration, and nothing between the two may change what those mention.
        """
        order, first, second = self.order, write.instruction.id, read.instruction.id
        depth = len(write.scope.loops)
        if not (
            write.index == read.index
            and self._rank(write) < self._rank(read)
            and len(order.shared(first, second)) == depth
            and set(write.scope.conditions) <= set(read.scope.conditions)
            and not any(Anything() in walk(index) for index in write.index)
            and read.scope.domain <= write.scope.domain
        ):
            return False
        refs, names = refs_by_variable(self.kernel), mentioned(*write.index, *write.scope.conditions)
        return not any(
            order.rank[first] <= order.rank[writer] < order.rank[second] or len(order.shared(writer, second)) > depth
            for writer in {ref.instruction.id for name in names for ref in refs.get(name, ()) if ref.is_write}
        )

    @functools.cached_property
    def _certain_writes(self) -> list[Ref]:
        writes = [ref for ref in self.refs if ref.is_write]
        return [*(write for write in writes if write.is_certain), *self._writes_in_all_branches(writes)]

    def _writes_in_all_branches(self, writes: Sequence[Ref]) -> list[Ref]:
        """Return a certain write for each group of conditional ones of which one must happen.

        An example is the assignment to one element in both branches of an `if`.
        """
        alternatives = defaultdict(list)
        for write in (write for write in writes if write.scope.conditions and not write.is_indirect):
            alternatives[self.order.path[write.instruction.id], write.scope.loops, write.index].append(write)
        merged = []
        for (path, _, _), group in alternatives.items():
            guarded = ((w, self._condition_region(p.LogicalAnd(w.scope.conditions), group, len(path))) for w in group)
            happens = Region.union(write.scope.domain & guard for write, guard in guarded if guard)
            reached = Region.union(write.scope.domain for write in group)
            always = reached - _without_flags(reached - happens)
            if not always.is_empty:
                merged.append(replace(group[-1], scope=replace(group[-1].scope, domain=always, conditions=())))
        return merged

    def is_sure_to_be_written(self, read: Ref, possible: Region) -> bool:
        """Return whether a write is sure to precede a read, everywhere in the set `possible`.

        A conditional write counts where its conditions follow from the read's.
        """
        cells = read.cells & possible
        for write in self._certain_writes:
            cells -= self._covered_by(write, read, 0)
        for depth in reversed(range(len(self.order.path[read.instruction.id]) + 1)):
            if cells.is_empty:
                break
            near = [
                ref for ref in self.refs if len(self.order.shared(ref.instruction.id, read.instruction.id)) >= depth
            ]
            conditional = [ref for ref in near if ref.is_write and ref.scope.conditions and not ref.is_indirect]
            cells = _without_flags(self._left_uncovered(cells, read, conditional, near, depth))
        return cells.is_empty

    def _inside_shape(self, read: Ref) -> Region:
        """Return the elements within the temporary's shape, on the axes where a check holds the index to it."""
        array = self.kernel.arrays[read.name]
        shape = array.shape or ()
        return Region.intersection(
            between(0, element(axis), extent)
            for axis, extent in enumerate(shape, len(read.index) - len(shape))
            if extent is not None and is_affine(extent, self.kernel.integers)
            if not read.is_known[axis] or (array.has_binding_shape and is_affine(extent, self.kernel.parameters))
        )

    @functools.cached_property
    def _usable_sizes(self) -> Region:
        """Return the sizes at which no read is unwritten. Calls are refused for the others."""
        refused = (read.cells.onto(self.kernel.parameters) for read in self.unwritten)
        return self.kernel.assumed - Region.union(refused)

    def webs(self, may_split: bool) -> list[Web]:
        """Partition the references into webs. Without `may_split`, return a single one."""
        return self._known_webs(may_split)

    def _find_webs(self, may_split: bool) -> list[Web]:
        if self.open_reads:
            # There is no value to keep, so take the temporary as fresh in the loops that do not index it.
            indexing = variables(*(index for ref in self.refs if ref.is_write for index in ref.index))
            shared = self.order.shared(*(ref.instruction.id for ref in self.refs))
            return [Web(tuple(self.refs), tuple(loop for loop in shared if loop not in indexing))]
        return self._webs(self.refs, may_split)

    def _webs(self, refs: Sequence[Ref], may_split: bool = True) -> list[Web]:
        """Find the loops that `refs` are private to, and cut the body of those wherever no value is live."""
        shared = self.order.shared(*(ref.instruction.id for ref in refs))
        depth = next((d for d in range(len(shared), 0, -1) if self.is_self_contained(refs, d)), 0)
        may_split &= not refs[0].index or len(refs) <= _MOST_REFS_SPLIT
        if may_split and depth == len(shared) and (depth or self.is_self_contained(refs, 0)):

            def child(ref: Ref) -> LoopNode | Instruction:
                path = self.order.path[ref.instruction.id]
                return path[depth] if depth < len(path) else ref.instruction

            groups: list[list[Ref]] = [[]]
            for run in reversed([list(run) for _, run in groupby(refs, child)]):
                groups[-1][:0] = run
                if any(ref.is_write for ref in run) and self.is_self_contained(groups[-1], depth):
                    groups.append([])
            if not groups[-1] and len(groups) > 2:
                return [web for group in reversed(groups[:-1]) for web in self._webs(group)]
        return [Web(tuple(refs), shared[:depth])]


@remembered(8, lambda kernel: (kernel.instructions, kernel.assumed, *kernel.arrays.values()))
def liveness_as_listed(kernel: KernelIR) -> Callable[[str], Liveness]:
    """Return a function for the liveness of each temporary, with the instructions in the order of the kernel.

    Its results are shared, since many passes and all steps of a schedule ask about the same written kernel.
    """
    order = order_as_listed(kernel)
    return functools.cache(lambda name: Liveness(kernel, order, refs_by_variable(kernel).get(name, [])))
