"""Full tiles: where the short loops inside a body are sure to run their whole length."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from kernelgen.analysis.tree import Loop, Node, Order, instructions_in
from kernelgen.ir.instruction import Instruction
from kernelgen.polyhedra.region import Constraint, Region


@dataclass(frozen=True)
class FullTile:
    """The nodes `start:stop` of a body deserve a second version for the iterations in `region`."""

    start: int
    stop: int
    region: Region
    instructions: frozenset[Instruction]


@functools.lru_cache(maxsize=4096)
def constant_span(domain: Region, loop: str) -> tuple[int, int] | None:
    low, high = domain.extremes(loop)
    return None if low is None or high is None else (low, high)


class TileFinder:
    """`wants_full` says which loops gain from constant bounds."""

    def __init__(self, order: Order, assumed: Region, wants_full: Callable[[Loop], bool]) -> None:
        self.order = order
        self.assumed = assumed
        self.wants_full = wants_full
        self.condition = functools.cache(self._condition)

    def _condition(self, domain: Region, path: tuple[Loop, ...], depth: int) -> Region:
        """The domain's constraints on the short loops below `depth`, at the worst end of each."""
        spans = {
            loop.name: span
            for loop in path[depth:]
            if self.wants_full(loop) and (span := constant_span(domain & self.assumed, loop.name))
        }
        if not spans or len(domain.pieces()) > 1:
            return Region.everything()
        outer = {loop.name for loop in path[:depth]}
        unknown = {loop.name for loop in path[depth:]} - spans.keys()
        found = []
        for constraint in domain.constraints:
            names = constraint.coefficients.keys()
            if names & spans.keys() and names & outer and not names & unknown and not constraint.is_equality:
                worst = sum(min(c * end for end in spans[n]) for n, c in constraint.coefficients.items() if n in spans)
                rest = {n: c for n, c in constraint.coefficients.items() if n not in spans}
                found.append(Constraint(rest, constraint.constant + worst, False).region())
        return Region.intersection(found)

    def find(
        self, body: Sequence[Node], depth: int, context: Region, settled: Container[Instruction]
    ) -> FullTile | None:
        conditions = {
            instruction: self.condition(instruction.domain, self.order.path[instruction.id], depth)
            for instruction in instructions_in(body)
            if instruction not in settled
        }
        open_ones = {region for region in set(conditions.values()) if not context <= region}
        involved = frozenset(instruction for instruction, region in conditions.items() if region in open_ones)
        places = [k for k, node in enumerate(body) if not involved.isdisjoint(instructions_in([node]))]
        if not places:
            return None
        # If one loop holds them all, and more besides, testing inside it copies less code.
        holder = body[places[0]]
        is_long = isinstance(holder, Loop) and not self.wants_full(holder)
        if len(places) == 1 and is_long and not involved.issuperset(instructions_in([holder])):
            return None
        region = Region.intersection(dict.fromkeys(r for r in conditions.values() if r in open_ones))
        if (region & context).is_empty:
            return None
        is_whole = not any(instructions_in([*body[: places[0]], *body[places[-1] + 1 :]]))
        start, stop = (0, len(body)) if is_whole else (places[0], places[-1] + 1)
        return FullTile(start, stop, region.given(context), involved)
