"""Construction of static single assignment form, and checks for variables that may be read before they are assigned."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict

from kernelgen.frontend.python.graph import HIDDEN, BasicBlock, Graph, GraphOp, OpKind, spelling
from kernelgen.frontend.python.liveness import live_at_entries


def _common_dominator(one: BasicBlock, other: BasicBlock) -> BasicBlock:
    while one is not other:
        if one.number < other.number:
            one, other = other, one
        assert one.dominator
        one = one.dominator
    return one


def find_dominators(graph: Graph) -> None:
    """Set the immediate dominator of each block.

    One sweep is enough, since a back edge only leads to a block that dominates its source.
    """
    for block in graph.blocks[1:]:
        earlier = [predecessor for predecessor in block.predecessors if predecessor.number < block.number]
        block.dominator = functools.reduce(_common_dominator, earlier)


def _dominance_frontiers(graph: Graph) -> dict[BasicBlock, set[BasicBlock]]:
    frontiers = defaultdict(set)
    for block in graph.blocks:
        if len(block.predecessors) < 2:
            continue
        for runner in block.predecessors:
            while runner is not block.dominator and runner.dominator:
                frontiers[runner].add(block)
                runner = runner.dominator
    return frontiers


def _unassigned_reads(graph: Graph) -> dict[GraphOp, list[str]]:
    """Return, for each operation, the variables that it may read before they are assigned."""
    unassigned_at_end: dict[BasicBlock, set[str]] = defaultdict(set)
    reads: dict[GraphOp, list[str]] = {}
    is_changed = True
    while is_changed:
        is_changed = False
        for block in graph.blocks:
            unassigned = set[str]().union(*(unassigned_at_end[predecessor] for predecessor in block.predecessors))
            for op in block.steps():
                if names := [name for name in dict.fromkeys(op.args) if name in unassigned]:
                    reads[op] = names
                # Control passes a read only if the variable has a value.
                unassigned.difference_update(op.args)
                if op.result and op.kind is OpKind.UNDEFINE:
                    unassigned.add(op.result)
                elif op.result:
                    unassigned.discard(op.result)
            is_changed |= unassigned != unassigned_at_end[block]
            unassigned_at_end[block] = unassigned
    return reads


def guard_unassigned(graph: Graph) -> None:
    """Give each variable that may be read unassigned a flag that says whether it has a value, and test that first."""
    reads = _unassigned_reads(graph)
    flags = {name: f"{HIDDEN}has {name}" for names in reads.values() for name in names}
    for block in graph.blocks:
        ops = []
        for op in block.steps():
            for name in reads.get(op, ()):
                ops.append(GraphOp(OpKind.REQUIRE, None, (flags[name],), op.place, spelling(name)))
            if op is not block.test and op.kind is not OpKind.READ:
                ops.append(op)
            if op.result in flags:
                ops.append(GraphOp(OpKind.CONSTANT, flags[op.result], (), op.place, op.kind is not OpKind.UNDEFINE))
        block.ops = ops


def _place_phis(graph: Graph) -> None:
    """Put a phi for each variable on the iterated dominance frontier of its definitions, wherever it is live."""
    frontiers, live_in = _dominance_frontiers(graph), live_at_entries(graph)
    definitions: dict[str, dict[BasicBlock, GraphOp]] = defaultdict(dict)
    for block, op in graph.all_ops():
        if op.result:
            definitions[op.result][block] = op

    for name, sites in definitions.items():
        pending, iterated_frontier = list(sites), set[BasicBlock]()
        while pending:
            added = frontiers[pending.pop()] - iterated_frontier
            iterated_frontier |= added
            pending += added
        place = next(iter(sites.values())).place
        for block in iterated_frontier:
            if name in live_in[block]:
                block.phis.append(GraphOp(OpKind.PHI, name, (name,) * len(block.predecessors), place))


def to_ssa(graph: Graph) -> None:
    """Place the phis, and rename the results so that each name has one definition: `x`, `x.1`, `x.2` and so on."""
    _place_phis(graph)
    counts: Counter[str] = Counter()
    names_at_end: dict[BasicBlock | None, dict[str, str]] = {None: {}}
    for block in graph.blocks:
        current = names_at_end[block] = dict(names_at_end[block.dominator])
        for op in (*block.phis, *block.steps()):
            if op.kind is not OpKind.PHI:
                op.args = tuple(current.get(name, name) for name in op.args)
            if name := op.result:
                op.result = current[name] = f"{name}.{counts[name]}" if counts[name] else name
                counts[name] += 1
    for block in graph.blocks:
        for phi in block.phis:
            edges = zip(block.predecessors, phi.args, strict=True)
            phi.args = tuple(names_at_end[source].get(name, name) for source, name in edges)
