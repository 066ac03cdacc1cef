"""Directed graphs: SCCs, stable topological orders, and the partial order in which loops nest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TypeVar

from pytools.graph import compute_sccs, compute_topological_order

from kernelgen.ir.instruction import Instruction

Node = TypeVar("Node", bound=Hashable)


def graph_of(nodes: Iterable[Node], edges: Iterable[tuple[Node, Node]]) -> dict[Node, list[Node]]:
    """Return each node's successors, without repeated edges and self-edges."""
    graph: dict[Node, list[Node]] = {node: [] for node in nodes}
    for source, sink in dict.fromkeys(edges):
        if source != sink:
            graph[source].append(sink)
    return graph


def components(graph: Mapping[Node, Sequence[Node]]) -> dict[Node, int]:
    """Return the number of each node's strongly connected component (SCC)."""
    return {node: number for number, members in enumerate(compute_sccs(graph)) for node in members}


def stable_order(
    nodes: Sequence[Node], required: Sequence[tuple[Node, Node]], preferred: Sequence[tuple[Node, Node]] = ()
) -> list[Node]:
    """Sort nodes topologically, and keep the given order wherever the edges leave a choice.

    All `required` edges are honoured. A `preferred` edge is honoured unless it lies on a cycle.
    """
    position = {node: k for k, node in enumerate(nodes)}
    if all(position[source] <= position[sink] for source, sink in (*required, *preferred)):
        return list(nodes)
    component = components(graph_of(nodes, (*required, *preferred)))
    acyclic = [(source, sink) for source, sink in preferred if component[source] != component[sink]]
    return list(compute_topological_order(graph_of(nodes, (*required, *acyclic)), key=position.__getitem__))


def declared_edges(instructions: Sequence[Instruction]) -> list[tuple[str, str]]:
    """Return the edges of `depends_on` that agree with the given order."""
    rank = {instruction.id: k for k, instruction in enumerate(instructions)}
    edges = ((source, instruction.id) for instruction in instructions for source in sorted(instruction.depends_on))
    return [(source, sink) for source, sink in edges if source in rank and rank[source] < rank[sink]]


def conflict_edges(instructions: Iterable[Instruction]) -> Iterator[tuple[str, str]]:
    """Yield edges that keep two instructions in the given order wherever one writes what the other uses.

    The test is by variable, not by element. Two such instructions may be joined by a path rather than by one edge.
    """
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
    """Return edges that put all of one set of nodes before all of the other, or None if that makes a cycle.

    The set that starts earlier goes first if it can.
    """
    position = {node: k for k, node in enumerate(nodes)}
    sets = sorted((sorted(one), sorted(other)), key=lambda members: min(map(position.__getitem__, members)))
    for first, second in (sets, sets[::-1]):
        added = [(a, b) for a in first for b in second]
        if set(first).isdisjoint(second) and len(compute_sccs(graph_of(nodes, (*edges, *added)))) == len(nodes):
            return added
    return None


class NestingRules:
    """A partial order that says which loops go outside which. A rule that contradicts earlier ones is dropped."""

    def __init__(self) -> None:
        self._outside: dict[str, set[str]] = defaultdict(set)

    def outside(self, loop: str) -> set[str]:
        """Return all the loops that must be outside `loop`, directly or by transitivity."""
        ancestors: set[str] = set()
        pending = [loop]
        while pending:
            fresh = self._outside[pending.pop()] - ancestors
            ancestors |= fresh
            pending += fresh
        return ancestors

    def add(self, outer: str, inner: str) -> None:
        if outer != inner and outer not in self._outside[inner] and inner not in self.outside(outer):
            self._outside[inner].add(outer)

    def add_chain(self, loops: Sequence[str]) -> None:
        """Add the rules that `loops` nest as listed, outermost first. Rules for nearer pairs come first."""
        for distance in range(1, len(loops)):
            for start in range(distance):
                for outer, inner in pairwise(loops[start::distance]):
                    self.add(outer, inner)

    def sort(self, loops: Sequence[str]) -> tuple[str, ...]:
        """Return the loops in the given order, but with those that must be outside a loop moved before it."""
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
