"""The passes that leave SSA form: values that phis connect share a variable, and some of those are reductions."""

from __future__ import annotations

import operator
from collections.abc import Hashable

import numpy as np

from kernelgen.frontend.python.graph import BasicBlock, Graph, GraphOp, OpKind, SourceLoop, ValueWeb, spelling
from kernelgen.frontend.python.kinds import NumberKind, is_mixed, plain
from kernelgen.frontend.python.operators import SUBTRACTIONS

# The reduction that each function of two operands is a step of.
_REDUCTIONS: dict[object, str] = {
    **dict.fromkeys((operator.add, operator.iadd, operator.sub, operator.isub), "sum"),
    **dict.fromkeys((operator.mul, operator.imul), "product"),
    **dict.fromkeys((operator.or_, operator.ior), "any"),
    **dict.fromkeys((operator.and_, operator.iand), "all"),
    min: "min", max: "max", np.minimum: "min", np.maximum: "max",
}  # fmt: skip


def _enclosing_loops(block: BasicBlock, op: GraphOp) -> list[SourceLoop]:
    """Return the loops around an operation, outermost first. A phi in a loop's header counts as outside that loop."""
    loops = list(block.loops())[::-1]
    return loops[:-1] if op.kind is OpKind.PHI and block.is_header else loops


def _connected_by_phis(graph: Graph) -> dict[str, set[str]]:
    """Return, for each result and argument of a phi, all the values that phis connect it with."""
    groups: dict[str, set[str]] = {}
    for block in graph.blocks:
        for phi in block.phis:
            group = set[str]().union(*(groups.get(name, {name}) for name in (phi.result or "", *phi.args)))
            groups |= dict.fromkeys(group, group)
    return groups


def leave_ssa(graph: Graph) -> None:
    """Fill `graph.webs`: give the values that phis connect one variable."""
    groups = _connected_by_phis(graph)
    for block, op in graph.all_ops():
        if op.result not in groups:
            continue
        loops = _enclosing_loops(block, op)
        if op.result not in graph.webs:
            graph.webs |= dict.fromkeys(groups[op.result], ValueWeb(spelling(op.result) or "chosen", loops))
        web = graph.webs[op.result]
        if op.kind is not OpKind.UNDEFINE:
            web.loops = [loop for loop in web.loops if loop in loops]
        if op.kind is OpKind.PHI and op.result in graph.types:
            web.kinds.append(plain(graph.types[op.result]))


def _reduction_of_step(op: GraphOp, accumulator: str) -> str | None:
    """Return the reduction of which `op` is one step on the value `accumulator`, or None."""
    if op.kind is not OpKind.CALL or not isinstance(op.detail, Hashable) or len(op.args) != 2:
        return None
    if op.detail in SUBTRACTIONS and op.args[0] != accumulator:
        return None
    return _REDUCTIONS.get(op.detail)


def _reduction(graph: Graph, loop: SourceLoop, phi: GraphOp) -> tuple[str, set[str]] | None:
    """Return the operation and the accumulator's values, if a phi in the header of `loop` is a reduction.

    It is one if the loop only accumulates into it, always with the same operation, and reads it for nothing else.
    """
    kind = graph.types.get(phi.result or "")
    if not isinstance(kind, NumberKind):
        return None
    members = [phi.result or ""]
    operations: set[str] = set()
    # The values that phis pass on as the accumulator.
    merged = [arg for source, arg in zip(loop.header.predecessors, phi.args, strict=True) if loop.holds(source)]

    # The list grows while the loop follows the accumulator from use to use.
    for name in members:
        for block, op in graph.uses[name]:
            if op is phi or not loop.holds(block):
                continue
            if operation := _reduction_of_step(op, name):
                operations.add(operation)
            elif op.kind not in (OpKind.COPY, OpKind.PHI):
                return None
            if graph.types.get(op.result or "") != kind and not is_mixed(kind):
                return None
            if op.kind is OpKind.PHI:
                merged += op.args
            elif name not in graph.dying[op] or op.result in members:
                return None
            if op.result not in members:
                members.append(op.result or "")

    if len(operations) != 1 or not set(members).issuperset(merged):
        return None
    (operation,) = operations
    if operation in ("any", "all") and kind.type.kind != "b":
        return None
    return operation, set(members)


def find_reductions(graph: Graph) -> None:
    """Fill `graph.reductions` with the phis of loop headers that are accumulators."""
    for block in graph.blocks:
        if not (block.loop and block.is_header):
            continue
        for phi in block.phis:
            if reduction := _reduction(graph, block.loop, phi):
                graph.reductions[phi.result or ""] = reduction
