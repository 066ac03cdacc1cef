"""The dependence graph of a kernel, in which all rules find their parallel loops, bands and SCCs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, refs_of
from kernelgen.analysis.conflicts import (
    FIRST,
    SECOND,
    carried_conflicts,
    commute,
    conflict_region,
    conflicts_both_ways,
    precedes,
    same,
)
from kernelgen.ir.affine import extremes_of, region_of
from kernelgen.ir.expr import Expr
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import difference
from kernelgen.polyhedra.region import Region

# Instructions by id, and loops by name.
Ids = tuple[str, ...]
Loops = tuple[str, ...]


@dataclass(frozen=True)
class Dependence:
    """An edge of the graph: `source` accesses an element before `sink` does, at the pairs of iterations `region`.

    The region's names are the loops with the suffixes FIRST and SECOND.
    """

    source: Ref
    sink: Ref
    region: Region

    def runs_backwards(self, loops: Iterable[str]) -> bool:
        """Return whether the sink can be at an earlier iteration of one of these loops than the source."""
        cases = tuple(p.Comparison(p.Variable(loop + SECOND), "<", p.Variable(loop + FIRST)) for loop in loops)
        return bool(cases) and not (self.region & region_of(p.LogicalOr(cases))).is_empty


def least_distance(pairs: Region, start: Expr, end: Expr) -> int | None:
    """Return the least `end - start` over some pairs of iterations, or None if there is no lower bound."""
    return extremes_of(difference(end, start), pairs)[0]


def _may_swap(first: Ref, second: Ref) -> bool:
    """Return whether two references belong to atomic updates that commute, or to updates of one accumulator."""
    are_updates = first.instruction.accumulates and second.instruction.accumulates
    return commute(first, second) or bool(are_updates and first.name == first.instruction.target)


class DependenceGraph:
    """Its nodes are a kernel's instructions, and `loops_of` gives the loops of each as they nest.

    Edges are found when they are first asked for, within one iteration of some outer loops.
    """

    def __init__(self, kernel: KernelIR, position: Mapping[str, int], loops_of: Callable[[str], Loops]) -> None:
        self._kernel, self._position, self._loops_of = kernel, position, loops_of
        self.refs = functools.cache(self._refs)
        self.edges = functools.cache(self._edges)
        self.carried_conflict = functools.cache(self._carried_conflict)
        self._region = functools.cache(self._ordered_pairs)

    def _refs(self, key: str) -> list[Ref]:
        return refs_of(self._kernel.id_to_insn[key], self._kernel)

    def _refs_to_written_variables(self, ids: Iterable[str]) -> list[Ref]:
        return [ref for key in ids for ref in self.refs(key) if ref.name in self._kernel.written_variables]

    def conflict_pairs(self, ids: Iterable[str]) -> Iterator[tuple[Ref, Ref]]:
        """Yield the pairs of references that may conflict, each in both orders."""
        return (pair for pair in conflicts_both_ways(self._refs_to_written_variables(ids)) if not _may_swap(*pair))

    def _ordered_pairs(self, first: Ref, second: Ref, fixed: Loops) -> Region:
        one, other = first.instruction, second.instruction
        shared = [loop for loop in self._loops_of(one.id) if loop in one.loops and loop in other.loops]
        region = conflict_region(first, second) & same([loop for loop in shared if loop in fixed])
        if region.is_empty:
            return region
        is_earlier = (self._position[one.id], first.is_write) < (self._position[other.id], second.is_write)
        return region & precedes([loop for loop in shared if loop not in fixed], is_earlier) & self._kernel.assumed

    def edge(self, source: Ref, sink: Ref, fixed: Loops) -> Dependence | None:
        """Return the dependence from one reference to another within one iteration of `fixed`, if there is one."""
        region = self._region(source, sink, fixed)
        return None if region.is_empty else Dependence(source, sink, region)

    def _edges(self, ids: Ids, fixed: Loops) -> list[Dependence]:
        """Return the dependences among some instructions, within one iteration of `fixed`."""
        return [edge for pair in self.conflict_pairs(ids) if (edge := self.edge(*pair, fixed))]

    def carried_conflicts(self, ids: Ids, loop: str, outer: Loops) -> Iterator[tuple[Ref, Ref]]:
        """Yield the references that conflict across iterations of `loop`, within one iteration of `outer`."""
        refs = self._refs_to_written_variables(key for key in ids if loop in self._kernel.id_to_insn[key].loops)
        return carried_conflicts(refs, [loop], outer, self._kernel.assumed, _may_swap)

    def _carried_conflict(self, ids: Ids, loop: str, outer: Loops) -> tuple[Ref, Ref] | None:
        return next(self.carried_conflicts(ids, loop, outer), None)

    def is_parallel(self, ids: Ids, loop: str, outer: Loops) -> bool:
        """Return whether a loop carries no conflict within one iteration of `outer`."""
        return not self.carried_conflict(ids, loop, outer)

    def is_permutable(self, ids: Ids, band: Sequence[str], outer: Loops) -> bool:
        """Return whether some loops around all these instructions may nest in any order, and so be tiled."""
        carrying = [loop for loop in band if not self.is_parallel(ids, loop, outer)]
        return len(carrying) < 2 or not any(edge.runs_backwards(carrying) for edge in self.edges(ids, outer))
