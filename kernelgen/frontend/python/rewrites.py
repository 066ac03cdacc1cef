"""Constant folding and dead code elimination on the typed graph."""

from __future__ import annotations

import operator
from dataclasses import replace

from kernelgen.frontend.python.graph import BasicBlock, Graph, OpKind
from kernelgen.frontend.python.kinds import NumberKind, example, is_known, kind_of

_PURE = (OpKind.CONSTANT, OpKind.COPY, OpKind.TUPLE, OpKind.PHI, OpKind.UNDEFINE, OpKind.ARGUMENT, OpKind.ITEM)


def fold_constants(graph: Graph) -> None:
    """Replace each operation whose result is known by that constant, and make calls through variables direct."""
    for _, op in graph.all_ops():
        kind = graph.types.get(op.result or "")
        if op.kind is OpKind.CALL and op.detail is operator.call:
            op.detail, op.args = example(graph.types[op.args[0]]), op.args[1:]
        is_for_its_effect = op.kind is OpKind.CALL and kind == kind_of(None)
        if kind and is_known(kind) and op.kind is not OpKind.PHI and not is_for_its_effect:
            op.kind, op.detail, op.args, op.keywords = OpKind.CONSTANT, example(kind, is_exact=True), (), ()


def _forward_items(graph: Graph, block: BasicBlock) -> None:
    """Take the numbers that a block computes, packs and unpacks again straight from where they are computed."""
    definitions = {op.result: op for op in block.ops}
    for op in block.ops:
        whole = definitions.get(op.args[0]) if op.args else None
        if whole is None or whole.kind is not OpKind.TUPLE:
            continue
        items = [definitions.get(name) for name in whole.args]
        are_numbers = all(isinstance(graph.types.get(name), NumberKind) for name in whole.args)
        if op.kind is OpKind.UNPACK and op.detail == len(items) and are_numbers and all(items):
            op.kind, op.detail, op.args = whole.kind, whole.detail, whole.args
        elif op.kind is OpKind.CALL and op.detail is operator.getitem and are_numbers and all(items):
            position = definitions.get(op.args[1])
            if position and position.kind is OpKind.CONSTANT and position.detail in range(len(items)):
                op.kind, op.detail, op.args = OpKind.COPY, None, (whole.args[position.detail],)


def _pair_operands(graph: Graph, block: BasicBlock) -> None:
    """Write `min(x, a, b)` as `min(min(x, a), b)`, where `x` or `a` has the kind of the result."""
    for op in list(block.ops):
        kind = graph.types.get(op.result or "")
        is_extreme = op.kind is OpKind.CALL and (op.detail is min or op.detail is max) and not op.keywords
        while (
            is_extreme
            and isinstance(kind, NumberKind)
            and len(op.args) > 2
            and kind in map(graph.types.get, op.args[:2])
        ):
            pair = replace(op, result=f"{op.result}.{len(op.args)}", args=op.args[:2])
            graph.types[pair.result or ""] = kind
            block.ops.insert(block.ops.index(op), pair)
            op.args = (pair.result or "", *op.args[2:])


def expose_updates(graph: Graph) -> None:
    """Rewrite the spellings in loops that would hide a reduction: `x, y = x + a, y + b`, and `min(x, a, b)`."""
    for block in graph.blocks:
        if block.loop:
            _forward_items(graph, block)
            _pair_operands(graph, block)


def remove_dead_code(graph: Graph) -> None:
    """Remove the operations whose results are not needed, unless they may raise or have another effect."""
    definitions = graph.definitions()
    pending = [op for _, op in graph.all_ops() if op.kind not in _PURE]
    needed = set(pending)
    while pending:
        newly_needed = {definitions[name] for name in pending.pop().args if name in definitions} - needed
        needed |= newly_needed
        pending += newly_needed
    for block in graph.blocks:
        block.phis = [op for op in block.phis if op in needed]
        block.ops = [op for op in block.ops if op in needed]
