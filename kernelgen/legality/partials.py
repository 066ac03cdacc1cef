"""Split parallel reductions into a partial result for each parallel iteration, and a fixed tree that combines them.

The tree depends on the loop bounds alone, so the result is the same on every run and for any number of threads.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

import pymbolic.primitives as p

from kernelgen.ir.affine import between
from kernelgen.ir.expr import Expr, Neutral, access, parts, through_last_bound, variables
from kernelgen.ir.instruction import REDUCTION_PIECE, Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, multiply
from kernelgen.ir.reindex import Reindexing, reindex_instruction
from kernelgen.ir.tags import Tag, TagKind
from kernelgen.legality.nesting import sunk
from kernelgen.legality.tagged import STRIP_LENGTH, LoopExtent, reduction_loops, updates_across
from kernelgen.polyhedra.region import Region


class _Splitter:
    """Splits updates of accumulators, and collects the new temporaries and loops in `kernel` and `extents`."""

    def __init__(self, kernel: KernelIR, extents: Mapping[str, LoopExtent]) -> None:
        self.kernel = kernel
        self.extents = dict(extents)
        self.fresh_name = kernel.name_generator()
        self.fresh_id = kernel.id_generator()

    def add_partials(self, accumulator: str, suffix: str, rank: int) -> str:
        """Declare a temporary for the partial results of an accumulator, and return its name."""
        model = self.kernel.temporary_variables[accumulator]
        name = self.fresh_name(f"{accumulator}_{suffix}")
        self.kernel = self.kernel.with_temporaries(
            replace(
                model,
                name=name,
                instance_axes=rank,
                typed_like=accumulator,
                is_accumulator=False,
                is_partial_result=True,
                address_space=None,
            )
        )
        return name

    def split(self, update: Instruction) -> list[Instruction]:
        """Return the instructions that replace an update over parallel loops. The last one updates the accumulator."""
        reduced = reduction_loops(self.kernel, update)
        parallel = [loop for loop in reduced if self.kernel.tag(loop).is_parallel]
        parallel = [loop for loop in parallel if not updates_across(self.kernel, update, loop)]
        if not parallel:
            return [update]
        assert update.accumulates
        # Lanes are the loops of constant length, which a tree can fold in place.
        lanes = [loop for loop in parallel if loop in self.extents and self.extents[loop].size]
        groups = [loop for loop in parallel if loop not in lanes]
        accumulator, key = parts(update.assignee)
        key += tuple(map(p.Variable, groups))
        outside = update.domain.shadow(set(reduced).difference(groups))
        invariant = takewhile(lambda predicate: variables(predicate).isdisjoint(reduced), update.predicates)
        bounds = through_last_bound(list(invariant))

        def part(label: str, assignee: Expr, value: Expr, inside: Sequence[str], limit: Region) -> Instruction:
            """Return an update that runs in the group loops and the lane loops `inside`, within `limit`."""
            kept = {*inside, *groups}
            return replace(
                update,
                id=self.fresh_id(f"{update.id}_{label}"),
                assignee=assignee,
                expression=value,
                loops=tuple(loop for loop in update.loops if loop in kept or loop not in reduced),
                domain=Region.intersection((outside, limit, *map(self.lane_range, inside))),
                predicates=bounds,
                independence=(),
            )

        name = self.add_partials(accumulator, "lanes" if lanes else "groups", len(key) + len(lanes))
        index: list[Expr] = [p.Variable(loop) for loop in lanes]
        partial, everywhere = access(name, (*key, *index)), Region.everything()
        start = part("start", partial, Neutral(update.accumulates), lanes, everywhere)
        steps = [replace(start, accumulates=None), replace(update, assignee=partial)]
        # Along each lane axis, fold the upper half onto the lower half until one partial result is left.
        for axis, loop in reversed(list(enumerate(lanes))):
            first, size = self.extents[loop].first, self.extents[loop].size or 1
            while size > 1:
                half = (size + 1) // 2
                upper = access(name, (*key, *index[:axis], add(index[axis], half), *index[axis + 1 :]))
                lower_half = between(first, loop, first + size - half)
                pieces = {**update.pieces, loop: f"{name}{size}"}
                fold = part("fold", access(name, (*key, *index)), upper, lanes[: axis + 1], lower_half)
                steps.append(replace(fold, pieces=pieces))
                size = half
            index[axis] = first
        result = access(name, (*key, *index))
        if groups and lanes:
            stored = access(self.add_partials(accumulator, "groups", len(key)), key)
            steps.append(replace(part("store", stored, result, (), everywhere), accumulates=None))
            result = stored
        total = part("total", update.assignee, result, (), everywhere)
        return steps + self.combine_groups(total, groups)

    def lane_range(self, loop: str) -> Region:
        """Return the values that a loop of constant length can take."""
        extent = self.extents[loop]
        return between(extent.first, loop, extent.first + (extent.size or 0))

    def combine_groups(self, total: Instruction, groups: list[str]) -> list[Instruction]:
        """Return the second stage of a reduction, which combines the partial results of the group loops.

        It gets a lane loop of its own if the kernel has lanes, and `total` is in no lane loop yet.
        """
        for loop in groups:
            name = self.fresh_name(f"{loop}_total")
            total = reindex_instruction(total, Reindexing.renaming(loop, name), ())
        over = reduction_loops(self.kernel, total)
        kernel_has_lanes = any(tag.kind is TagKind.LANE for tag in self.kernel.iname_tags.values())
        if over and kernel_has_lanes and not any(self.kernel.tag(loop).kind is TagKind.LANE for loop in total.loops):
            lane, step = self.fresh_name(f"{over[-1]}_lane"), self.fresh_name(f"{over[-1]}_step")
            length = STRIP_LENGTH[TagKind.LANE]
            value = add(multiply(length, p.Variable(step)), p.Variable(lane))
            total = reindex_instruction(
                total, Reindexing({over[-1]: value}, (lane, step), between(0, lane, length)), ()
            )
            self.kernel = replace(self.kernel, iname_tags={**self.kernel.iname_tags, lane: Tag(TagKind.LANE, 0)})
            self.extents[lane] = LoopExtent(0, length)
        over = reduction_loops(self.kernel, total)
        loops = sunk(self.kernel, sorted(total.loops, key=over.__contains__))
        return self.split(replace(total, loops=loops, pieces={**total.pieces, **dict.fromkeys(over, REDUCTION_PIECE)}))


def split_parallel_reductions(
    kernel: KernelIR, extents: Mapping[str, LoopExtent]
) -> tuple[KernelIR, dict[str, LoopExtent]]:
    """Split all reductions over parallel loops. Return the kernel, and `extents` with those of the new loops."""
    splitter = _Splitter(kernel, extents)
    instructions: list[Instruction] = []
    for instruction in kernel.instructions:
        *steps, total = splitter.split(instruction)
        if steps:
            # The accumulator is first needed for the total. Starting it just before that can save a launch.
            writers = [i for i in instructions if i.target == total.target]
            starts = writers if len(writers) == 1 and set(writers[0].loops) <= set(total.loops) else []
            instructions = [i for i in instructions if i not in starts]
            instructions += [*steps, *starts]
        instructions.append(total)
    if len(instructions) == len(kernel.instructions):
        return kernel, splitter.extents
    return splitter.kernel.with_instructions(instructions), splitter.extents
