"""Overlapped tiles: a chain of nests runs tile by tile, and each tile recomputes the borders that it needs.

A stage is one nest of the chain. Its halo is how far beyond a tile it runs, so that later stages find their operands.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, refs_by_variable, refs_of
from kernelgen.analysis.conflicts import (
    FIRST,
    SECOND,
    carried_conflicts,
    conflict_region,
    conflicts_both_ways,
    precedes,
    same,
)
from kernelgen.errors import IllegalTransformError, KernelgenError
from kernelgen.ir.affine import between, extremes_of
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, difference, multiply
from kernelgen.ir.match import select
from kernelgen.legality.plan import expand_all_rules
from kernelgen.legality.privatize import privatize
from kernelgen.polyhedra.region import Region
from kernelgen.support.signatures import integer, name_list
from kernelgen.transform.common import Names, declaration, new_name
from kernelgen.transform.rebasing import rebased

# On each tiled axis, the offsets of a stage's first iteration from a tile's first, and of its last from the last.
Halo = list[tuple[int, int]]


class Chain:
    """The instructions `ids` of a kernel as stages, of which the first `rank` loops inside `outer` are tiled."""

    def __init__(self, kernel: KernelIR, ids: Sequence[str], outer: tuple[str, ...], rank: int) -> None:
        self.kernel, self.outer, self.rank = kernel, outer, rank
        self.analysed = privatize(expand_all_rules(kernel.with_meaning()), may_move=True)
        self.instructions = [self.analysed.id_to_insn[key] for key in ids]
        self._require_whole_nests()
        runs = groupby(self.instructions, lambda instruction: self.tiled_loops(instruction)[0])
        self.stage = {instruction.id: number for number, (_, run) in enumerate(runs) for instruction in run}
        self.refs = [ref for instruction in self.instructions for ref in refs_of(instruction, self.analysed)]
        self.passed = self._passed_temporaries()

    def refuse(self, reason: str) -> IllegalTransformError:
        return IllegalTransformError(f"overlap_tiles cannot tile kernel {self.kernel.name!r}: {reason}")

    def tiled_loops(self, instruction: Instruction) -> tuple[str, ...]:
        return instruction.loops[len(self.outer) :][: self.rank]

    def _require_whole_nests(self) -> None:
        listed = [instruction.id for instruction in self.kernel.instructions]
        places = [listed.index(instruction.id) for instruction in self.instructions]
        if places != list(range(places[0], places[-1] + 1)):
            raise self.refuse("the stages must follow each other with nothing in between")
        for instruction in self.instructions:
            loops = self.tiled_loops(instruction)
            if instruction.loops[: len(self.outer)] != self.outer or not loops or not instruction.target:
                raise self.refuse(f"{self.analysed.shown(instruction)} is no assignment in a loop of a stage")
            if any(loops[0] in other.loops for other in self.analysed.instructions if other not in self.instructions):
                raise self.refuse(f"loop {loops[0]!r} is partly outside the stages")
            if instruction.pieces or not all(instruction.domain.bounds_loop(n, instruction.loops) for n in loops):
                raise self.refuse(f"loop {loops[0]!r} must be undivided, and bounded by the parameters")

    def name_of(self, ref: Ref) -> str:
        return self.analysed.written_name(ref.name)

    def _passed_temporaries(self) -> set[str]:
        """Return the temporaries whose values never leave one run of the chain. Each tile gets its own."""
        names = {
            name
            for name, refs in refs_by_variable(self.kernel).items()
            if name in self.kernel.temporary_variables and name not in self.kernel.tables
            if all(ref.instruction.id in self.stage for ref in refs)
        }
        refs = [ref for ref in self.refs if self.name_of(ref) in names]
        carried = carried_conflicts(refs, self.outer, (), self.kernel.assumed) if self.outer else ()
        return names - {self.name_of(first) for first, _ in carried}

    def _distances(self, write: Ref, read: Ref) -> Halo | None:
        """Return how far on each axis a write is from the later reads of its element, or None if there are none."""
        writer, reader = write.instruction, read.instruction
        pairs = conflict_region(write, read) & same(self.outer) & self.kernel.assumed
        if self.stage[writer.id] == self.stage[reader.id]:
            shared = [loop for loop in writer.loops if loop in reader.loops]
            pairs &= precedes(shared, self.instructions.index(writer) < self.instructions.index(reader))
        if pairs.is_empty:
            return None
        ranges, readers = [], self.tiled_loops(reader)
        for axis, loop in enumerate(self.tiled_loops(writer)):
            low = high = None
            if axis < len(readers):
                low, high = extremes_of(difference(p.Variable(loop + FIRST), p.Variable(readers[axis] + SECOND)), pairs)
            if low is None or high is None or (self.stage[writer.id] == self.stage[reader.id] and (low or high)):
                raise self.refuse(f"a tile would need values of {self.name_of(write)!r} from all along {loop!r}")
            ranges.append((low, high))
        return ranges

    def halos(self) -> list[Halo]:
        """Return each stage's halo. It is never less than the tile, so that every iteration runs in some tile."""
        halos = [[(0, 0)] * self.rank for _ in set(self.stage.values())]
        refs = [ref for ref in self.refs if self.name_of(ref) in self.passed]
        flows = [(write, read) for write, read in conflicts_both_ways(refs) if write.is_write and not read.is_write]
        for write, read in sorted(flows, key=lambda flow: -self.stage[flow[0].instruction.id]):
            source, sink = self.stage[write.instruction.id], self.stage[read.instruction.id]
            for axis, (low, high) in enumerate((source <= sink and self._distances(write, read)) or ()):
                (before, after), (needed_before, needed_after) = halos[source][axis], halos[sink][axis]
                halos[source][axis] = min(before, needed_before + low), max(after, needed_after + high)
        return halos


def _tiled(chain: Chain, tiles: Sequence[str], lengths: Sequence[int]) -> KernelIR:
    """Return the kernel with the loops `tiles` around the chain, and an instance of its temporaries for each tile."""
    kernel, halos, depth = chain.kernel, chain.halos(), len(chain.outer)

    def box(instruction: Instruction, halo: Halo) -> Region:
        sides = []
        for loop, tile, length, (low, high) in zip(chain.tiled_loops(instruction), tiles, lengths, halo, strict=False):
            start = multiply(length, p.Variable(tile))
            sides.append(between(add(start, low), loop, add(start, length + high)))
        return Region.intersection(sides)

    deepest = [each for each in chain.instructions if len(chain.tiled_loops(each)) == chain.rank]
    if not {chain.stage[each.id] for each in deepest} >= set(chain.stage.values()):
        raise chain.refuse(f"each stage needs {chain.rank} loops")
    owned = ((each.domain & box(each, [(0, 0)] * chain.rank)).shadow(each.loops[depth:]) for each in deepest)
    grid = Region.union(owned).relaxed().simplified()
    if all(grid.hull().bounds_loop(tile, tiles) for tile in tiles):
        grid = grid.hull()

    def in_tiles(instruction: Instruction) -> Instruction:
        if instruction.id not in chain.stage:
            return instruction
        if not instruction.domain & kernel.assumed <= (grid & box(instruction, [(0, 0)] * chain.rank)).without(tiles):
            raise chain.refuse(f"{kernel.shown(instruction)} also runs where the loops beside it do not")
        loops = (*chain.outer, *tiles, *instruction.loops[depth:])
        domain = (instruction.domain & grid & box(instruction, halos[chain.stage[instruction.id]])).simplified()
        return replace(instruction, loops=loops, domain=domain, origin={loop: p.Variable(loop) for loop in loops})

    tiled = kernel.with_instructions(map(in_tiles, kernel.instructions))
    for name in sorted(chain.passed):
        old = kernel.temporary_variables[name]
        # An inferred shape lets code generation store no more than a tile uses.
        is_known = all(all(ref.is_known) for ref in refs_by_variable(kernel)[name])
        new = replace(
            old, instance_axes=old.instance_axes + chain.rank, shape_is_inferred=old.shape_is_inferred or is_known
        )
        tiled = tiled.map_indices(name, lambda index: (*map(p.Variable, tiles), *index)).with_temporaries(new)
    return tiled


@declaration
def overlap_tiles(
    kernel: KernelIR, inames: Names, lengths: int | Sequence[int], within: str | None = None, tile_inames: Names = None
) -> KernelIR:
    """Run a chain of nests tile by tile, so that the temporaries between them are small. The tiles are independent.

    for j: t[j] = a[j]**2                  for i_tile:
    for i: b[i] = t[i-1] + t[i+1]    ->        for j in the tile, and one further each way: t[j] = a[j]**2
                                               for i in the tile: b[i] = t[i-1] + t[i+1]

    `inames` are the first loops of the last nest, with one length for all or one for each. `within` selects the
    nests. It is refused unless each tile can compute all that it needs from within a constant distance.
    """
    loops = name_list(inames)
    kernel.require_loops(loops)
    lengths = lengths if isinstance(lengths, (tuple, list)) else [integer(lengths, "a tile's length")] * len(loops)
    if not loops or len(lengths) != len(loops) or min(integer(length, "a tile's length") for length in lengths) < 1:
        raise KernelgenError("overlap_tiles takes some loops, and a positive length for each")
    kernel = rebased(kernel, "overlap_tiles")
    selected = select(kernel, within)
    last = next((i for i in kernel.instructions if i.id in selected and set(loops) <= set(i.loops)), None)
    if last is None or last.loops[last.loops.index(loops[0]) :][: len(loops)] != loops:
        raise KernelgenError(
            f"overlap_tiles: no selected instruction is in the loops {', '.join(loops)}, in this order"
        )
    outer = last.loops[: last.loops.index(loops[0])]
    chain = Chain(kernel, [i.id for i in kernel.instructions if i.id in selected], outer, len(loops))
    wanted = [*name_list(tile_inames), *[None] * len(loops)]
    tiles = [new_name(kernel, name, f"{loop}_tile") for loop, name in zip(loops, wanted, strict=False)]
    tiled = _tiled(chain, tiles, lengths)

    shared = kernel.written_variables - chain.passed
    expanded = expand_all_rules(tiled)
    refs = [ref for key in chain.stage for ref in refs_of(expanded.id_to_insn[key], expanded) if ref.name in shared]
    for first, _ in carried_conflicts(refs, tiles, outer, kernel.assumed):
        raise chain.refuse(f"one tile would write an element of {first.name!r} that another uses too")
    return tiled
