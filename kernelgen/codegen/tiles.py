"""Find full tiles: the iterations of a loop in which the short loops inside it run their whole length."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from kernelgen.analysis.tree import Barrier, Launch, LoopNode, Node, Order, instructions_in
from kernelgen.ir.instruction import Instruction
from kernelgen.polyhedra.region import Constraint, Region


@dataclass(frozen=True)
class FullTile:
    """The nodes `start:stop` of a loop's body, which get a second version for the iterations in `region`.

    In that version, the short loops around `instructions` have constant bounds.
    """

    start: int
    stop: int
    region: Region
    instructions: frozenset[Instruction]


@functools.lru_cache(maxsize=4096)
def constant_span(domain: Region, loop: str) -> tuple[int, int] | None:
    """Return the least and the greatest value of a loop in a domain, if both are constants."""
    low, high = domain.extremes(loop)
    return None if low is None or high is None else (low, high)


class TileFinder:
    """Finds the full tiles of one loop tree. `wants_full` says which loops gain from constant bounds."""

    def __init__(
        self,
        order: Order,
        assumed: Region,
        wants_full: Callable[[LoopNode], bool],
        domain_of: Callable[[Instruction], Region],
    ) -> None:
        self.domain_of = domain_of
        self.order = order
        self.assumed = assumed
        self.wants_full = wants_full
        self.full_region = functools.cache(self._full_region)

    def _full_region(self, domain: Region, path: tuple[LoopNode, ...], depth: int) -> Region:
        """Return the values of the first `depth` loops of `path` at which a domain's short loops run in full.

        Those are the domain's constraints on the short loops, each taken at the worst end of their spans.
        """
        spans = {
            loop.name: span
            for loop in path[depth:]
            if self.wants_full(loop) and (span := constant_span(domain & self.assumed, loop.name))
        }
        if not spans:
            return Region.everything()
        if len(domain.pieces()) > 1:
            domain = domain.hull()
        outer = {loop.name for loop in path[:depth]}
        unknown = {loop.name for loop in path[depth:]} - spans.keys()
        if not unknown and not domain.relaxed() <= domain:
            # Single constraints leave out divisions, such as those of joined loops.
            ideal = domain.without(domain.names - spans.keys())
            full = (Region.everything() - (ideal - domain).without(spans)).simplified()
            if not full.is_empty and len(full.pieces()) == 1:
                return full
        conditions = []
        for constraint in domain.constraints:
            names = constraint.coefficients.keys()
            if names & spans.keys() and names & outer and not names & unknown and not constraint.is_equality:
                worst = sum(min(c * end for end in spans[n]) for n, c in constraint.coefficients.items() if n in spans)
                rest = {n: c for n, c in constraint.coefficients.items() if n not in spans}
                conditions.append(Constraint(rest, constraint.constant + worst, False).region())
        return Region.intersection(conditions)

    def find(
        self, body: Sequence[Node], depth: int, context: Region, at_edge: Container[Instruction]
    ) -> list[FullTile]:
        """Return at most one tile for each run of `body` between barriers, which PoCL miscompiles in branches.

        `body` is inside `depth` loops, and `context` holds there. The instructions `at_edge` are not considered.
        """
        runs = groupby(enumerate(body), lambda item: has_barrier(item[1]))
        tiles = (self._find_in_run(dict(run), depth, context, at_edge) for is_barrier, run in runs if not is_barrier)
        return [tile for tile in tiles if tile]

    def _find_in_run(
        self, nodes: Mapping[int, Node], depth: int, context: Region, at_edge: Container[Instruction]
    ) -> FullTile | None:
        """Return the tile for some neighbouring nodes, given by their positions in the body, if one pays."""
        conditions = {
            instruction: self.full_region(self.domain_of(instruction), self.order.path[instruction.id], depth)
            for instruction in instructions_in(nodes.values())
            if instruction not in at_edge
        }
        unproven = [region for region in dict.fromkeys(conditions.values()) if not context <= region]
        involved = frozenset(instruction for instruction, region in conditions.items() if region in unproven)
        positions = [k for k, node in nodes.items() if not involved.isdisjoint(instructions_in([node]))]
        if not positions:
            return None
        # If one long loop holds them all, and more besides, testing inside it copies less code.
        holder = nodes[positions[0]]
        is_long = isinstance(holder, LoopNode) and not self.wants_full(holder)
        if len(positions) == 1 and is_long and not involved.issuperset(instructions_in([holder])):
            return None
        region = Region.intersection(unproven)
        if (region & context).is_empty:
            return None
        return FullTile(positions[0], positions[-1] + 1, region.given(context), involved)


def has_barrier(node: Node) -> bool:
    return isinstance(node, Barrier) or (isinstance(node, (LoopNode, Launch)) and any(map(has_barrier, node.body)))
