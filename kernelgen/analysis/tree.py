"""The loop tree: which instructions share which loops, and in what order they run."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TypeAlias

from kernelgen.analysis.graphs import components, graph_of, stable_order
from kernelgen.ir.instruction import Instruction, is_endless_in
from kernelgen.ir.kernel import KernelIR, remembered

Edge: TypeAlias = tuple[str, str]


@dataclass(frozen=True, eq=False)
class LoopNode:
    """One loop of the tree. Nodes compare by identity, since two loops may have one name."""

    name: str
    body: tuple[Node, ...]

    @functools.cached_property
    def instructions(self) -> tuple[Instruction, ...]:
        return tuple(instructions_in(self.body))


@dataclass(frozen=True)
class Barrier:
    """A point at which all lanes of a group wait. It `fences_global` if they exchange data in global memory."""

    fences_global: bool


@dataclass(frozen=True, eq=False)
class Launch:
    """One launch on a device. Its group loops stand first, one inside the other."""

    body: tuple[Node, ...]


Node: TypeAlias = LoopNode | Instruction | Barrier | Launch


def instructions_in(nodes: Iterable[Node]) -> Iterator[Instruction]:
    for node in nodes:
        if isinstance(node, Instruction):
            yield node
        elif isinstance(node, LoopNode):
            yield from node.instructions
        elif isinstance(node, Launch):
            yield from instructions_in(node.body)


def loops_in(nodes: Iterable[Node]) -> Iterator[LoopNode]:
    for node in nodes:
        if isinstance(node, LoopNode):
            yield node
        if isinstance(node, (LoopNode, Launch)):
            yield from loops_in(node.body)


def is_endless(loop: LoopNode) -> bool:
    """Return whether a loop is a `while` loop, which only its instructions' predicates end."""
    return any(is_endless_in(i.domain, loop.name) for i in loop.instructions if i.predicates)


def map_instructions(nodes: Iterable[Node], edit: Callable[[Instruction], Instruction | None]) -> tuple[Node, ...]:
    """Apply `edit` to a tree's instructions. Drop those that become None, and loops left empty.

    Barriers and launches are dropped too, so the tree should have none.
    """
    edited: list[Node] = []
    for node in nodes:
        if isinstance(node, LoopNode) and (body := map_instructions(node.body, edit)):
            edited.append(LoopNode(node.name, body))
        elif isinstance(node, Instruction) and (instruction := edit(node)):
            edited.append(instruction)
    return tuple(edited)


class Order:
    """The place of each instruction in a tree, by id.

    `path` has the loops around it, outermost first, `rank` its position in the text, and `launch` its launch, if any.
    """

    def __init__(self, tree: Sequence[Node]) -> None:
        self.tree = tuple(tree)
        self.path: dict[str, tuple[LoopNode, ...]] = {}
        self.launch: dict[str, Launch] = {}
        self._shared: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._visit(tree, ())
        self.rank = {key: rank for rank, key in enumerate(self.path)}

    def _visit(self, nodes: Iterable[Node], path: tuple[LoopNode, ...]) -> None:
        for node in nodes:
            if isinstance(node, Instruction):
                self.path[node.id] = path
            elif isinstance(node, LoopNode):
                self._visit(node.body, (*path, node))
            elif isinstance(node, Launch):
                self._visit(node.body, path)
                self.launch |= {instruction.id: node for instruction in instructions_in(node.body)}

    def shared_path(self, ids: Iterable[str]) -> tuple[LoopNode, ...]:
        """Return the loops around all these instructions, outermost first."""
        first, *others = map(self.path.__getitem__, ids)
        # The instructions of one loop have the same tuple.
        for path in others:
            if path is not first:
                first = tuple([loop for loop, other in zip(first, path, strict=False) if loop is other])
        return first

    def shared(self, *ids: str) -> tuple[str, ...]:
        """Return the names of the loops around all these instructions, outermost first."""
        if (names := self._shared.get(ids)) is None:
            names = self._shared[ids] = tuple([loop.name for loop in self.shared_path(ids)])
        return names


def _loop_at(instruction: Instruction, depth: int) -> tuple[str, str] | Instruction:
    """Return a key that instructions have in common if they may share their loop at this depth."""
    if depth == len(instruction.loops):
        return instruction
    loop = instruction.loops[depth]
    return loop, instruction.pieces.get(loop, "")


def tree_as_listed(instructions: Iterable[Instruction], depth: int = 0) -> tuple[Node, ...]:
    """Build the tree that keeps the given order, in which only adjacent instructions share a loop."""
    return tuple(
        key if isinstance(key, Instruction) else LoopNode(key[0], tree_as_listed(run, depth + 1))
        for key, run in groupby(instructions, lambda instruction: _loop_at(instruction, depth))
    )


@remembered(16)
def order_as_listed(kernel: KernelIR) -> Order:
    """Return the place of each of a kernel's instructions in its `tree_as_listed`."""
    return Order(tree_as_listed(kernel.instructions))


def flatten(nodes: Iterable[Node]) -> list[Instruction]:
    """Return a tree's instructions in order, with `loops` and `pieces` that describe that tree."""

    def visit(nodes: Iterable[Node], pieces: Mapping[str, str]) -> Iterator[Instruction]:
        seen: dict[str, int] = defaultdict(int)
        for node in nodes:
            if isinstance(node, Instruction):
                nonempty = {loop: piece for loop, piece in pieces.items() if piece}
                is_same = (node.loops, node.pieces) == (tuple(pieces), nonempty)
                yield node if is_same else replace(node, loops=tuple(pieces), pieces=nonempty)
            elif isinstance(node, LoopNode):
                yield from visit(node.body, {**pieces, node.name: str(seen[node.name] or "")})
                seen[node.name] += 1

    return list(visit(nodes, {}))


def build_tree(
    instructions: Sequence[Instruction], required: Sequence[Edge], preferred: Sequence[Edge] = (), depth: int = 0
) -> tuple[Node, ...]:
    """Build a tree in which instructions share as many loops as the `required` edges allow.

    Those edges must agree with the given order. A `preferred` edge is honoured unless it lies on a cycle.
    """
    group = _groups(instructions, required, depth)
    members: dict[object, list[Instruction]] = defaultdict(list)
    for instruction in instructions:
        members[group[instruction.id]].append(instruction)

    def divide(edges: Sequence[Edge]) -> tuple[list[tuple[object, object]], dict[object, list[Edge]]]:
        """Return the edges as edges between groups, and those within each group."""
        inside = defaultdict(list)
        for source, sink in edges:
            if group[source] == group[sink]:
                inside[group[source]].append((source, sink))
        return [(group[source], group[sink]) for source, sink in edges], inside

    required_between, required_inside = divide(required)
    preferred_between, preferred_inside = divide(preferred)
    nodes: list[Node] = []
    for key in stable_order(list(members), required_between, preferred_between):
        first = members[key][0]
        if depth == len(first.loops):
            nodes.append(first)
        else:
            body = build_tree(members[key], required_inside[key], preferred_inside[key], depth + 1)
            nodes.append(LoopNode(first.loops[depth], body))
    return tuple(nodes)


def _cyclic_sets(group: Mapping[str, object], edges: Sequence[Edge]) -> list[list[str]]:
    """Return the ids in each SCC of the graph of groups that has more than one group."""
    component = components(graph_of(group.values(), ((group[source], group[sink]) for source, sink in edges)))
    members = defaultdict(list)
    for key, loop in group.items():
        members[component[loop]].append(key)
    return [keys for keys in members.values() if len({group[key] for key in keys}) > 1]


def _groups(instructions: Sequence[Instruction], edges: Sequence[Edge], depth: int) -> dict[str, object]:
    """Map each id to a key for its loop at this depth.

    A loop is distributed where an instruction outside it must run between two of its own.
    """
    group: dict[str, object] = {instruction.id: _loop_at(instruction, depth) for instruction in instructions}
    if all(group[source] == group[sink] for source, sink in edges):
        return group
    cycles = _cyclic_sets(group, edges)
    if not cycles:
        return group
    predecessors = graph_of(group, ((sink, source) for source, sink in edges))
    for keys in cycles:
        loops = {key: group[key] for key in keys}
        for loop in {loop for loop in loops.values() if isinstance(loop, tuple)}:
            # The most times that a path to each instruction leaves this loop.
            exits = dict.fromkeys(keys, 0)
            for key in keys:
                for source in predecessors[key]:
                    if source in loops:
                        leaves_loop = loops[source] == loop != loops[key]
                        exits[key] = max(exits[key], exits[source] + int(leaves_loop))
            group |= {key: (loop, exits[key]) for key in keys if loops[key] == loop}
    # Where loops still depend on each other, only adjacent instructions share one.
    for keys in _cyclic_sets(group, edges):
        for run in [list(neighbours) for _, neighbours in groupby(keys, group.get)]:
            group |= dict.fromkeys(run, ("run from", run[0]))
    return group
