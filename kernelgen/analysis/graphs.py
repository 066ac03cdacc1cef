"""Orders that honour constraints and otherwise disturb as little as they can."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TypeVar

from pytools.graph import compute_sccs, compute_topological_order

from kernelgen.ir.instruction import Instruction

Node = TypeVar("Node", bound=Hashable)


def graph_of(nodes: Iterable[Node], edges: Iterable[tuple[Node, Node]]) -> dict[Node, list[Node]]:
    graph: dict[Node, list[Node]] = {node: [] for node in nodes}
    for source, sink in dict.fromkeys(edges):
        if source != sink:
            graph[source].append(sink)
    return graph


def components(graph: Mapping[Node, Sequence[Node]]) -> dict[Node, int]:
    """Each node's strongly connected component, as a number."""
    return {node: number for number, members in enumerate(compute_sccs(graph)) for node in members}


def stable_order(
    nodes: Sequence[Node], binding: Sequence[tuple[Node, Node]], wished: Sequence[tuple[Node, Node]] = ()
) -> list[Node]:
    """`nodes` after the binding edges, then the wished ones that lie on no cycle, then as given."""
    position = {node: k for k, node in enumerate(nodes)}
    if all(position[source] <= position[sink] for source, sink in (*binding, *wished)):
        return list(nodes)
    component = components(graph_of(nodes, (*binding, *wished)))
    granted = [(source, sink) for source, sink in wished if component[source] != component[sink]]
    return list(compute_topological_order(graph_of(nodes, (*binding, *granted)), key=position.__getitem__))


def conflict_edges(instructions: Iterable[Instruction]) -> Iterator[tuple[str, str]]:
    """Edges whose paths join, in the given order, all instructions where one writes what another uses."""
    last_writer: dict[str, str] = {}
    readers: dict[str, list[str]] = defaultdict(list)
    for instruction in instructions:
        for name in sorted(instruction.reads.union(instruction.targets)):
            if name in last_writer:
                yield last_writer[name], instruction.id
        for name in instruction.targets:
            yield from ((reader, instruction.id) for reader in readers.pop(name, ()))
            last_writer[name] = instruction.id
        for name in instruction.reads.difference(instruction.targets):
            readers[name].append(instruction.id)


def exclusive_edges(
    nodes: Sequence[str], edges: Sequence[tuple[str, str]], one: Collection[str], other: Collection[str]
) -> list[tuple[str, str]] | None:
    """Edges that put all of one set before all of the other, the earlier first if it can be. None if neither can."""
    position = {node: k for k, node in enumerate(nodes)}
    sets = sorted((sorted(one), sorted(other)), key=lambda members: min(map(position.__getitem__, members)))
    for first, second in (sets, sets[::-1]):
        added = [(a, b) for a in first for b in second]
        if set(first).isdisjoint(second) and len(compute_sccs(graph_of(nodes, (*edges, *added)))) == len(nodes):
            return added
    return None


class NestingRules:
    """Which loops go outside which. A rule that contradicts the earlier ones is dropped."""

    def __init__(self) -> None:
        self._outside: dict[str, set[str]] = defaultdict(set)

    def outside(self, loop: str) -> set[str]:
        found: set[str] = set()
        pending = [loop]
        while pending:
            fresh = self._outside[pending.pop()] - found
            found |= fresh
            pending += fresh
        return found

    def add(self, outer: str, inner: str) -> None:
        if outer != inner and outer not in self._outside[inner] and inner not in self.outside(outer):
            self._outside[inner].add(outer)

    def add_chain(self, loops: Sequence[str]) -> None:
        for distance in range(1, len(loops)):
            for start in range(distance):
                for outer, inner in pairwise(loops[start::distance]):
                    self.add(outer, inner)

    def sort(self, loops: Sequence[str]) -> tuple[str, ...]:
        """The loops as given, except that each pulls in front of it those that must be outside it."""
        nest: dict[str, None] = {}

        def place(loop: str) -> None:
            if loop not in nest:
                outside = self.outside(loop)
                for other in loops:
                    if other in outside:
                        place(other)
                nest[loop] = None

        for loop in loops:
            place(loop)
        return tuple(nest)
