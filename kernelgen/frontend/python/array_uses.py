"""What a function does with one of its arrays, and with the views and new arrays that take their dtype from it."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import numpy as np

from kernelgen.frontend.python.graph import Graph, GraphOp, Member, OpKind
from kernelgen.frontend.python.kinds import NumberKind, leaves_of
from kernelgen.frontend.python.operators import IN_PLACE_OPERATORS

_WRITE_FIRST_ARGUMENT = (operator.setitem, Member("fill", is_method=True), *IN_PLACE_OPERATORS.values())
_CLIPS = (np.clip, Member("clip", is_method=True))


def _written_arguments(op: GraphOp) -> tuple[str, ...]:
    """Return the arrays that an operation may store into."""
    if op.kind is not OpKind.CALL:
        return ()
    if op.detail in _WRITE_FIRST_ARGUMENT:
        return op.args[:1]
    positional = op.args[: len(op.args) - len(op.keywords)]
    if "out" in op.keywords:
        return (op.args[len(positional) + op.keywords.index("out")],)
    if isinstance(op.detail, np.ufunc):
        return positional[op.detail.nin :]
    return positional[3:] if op.detail in _CLIPS else ()


def _derived_from(graph: Graph, name: str) -> set[str]:
    """Return a value and all that is computed from it, other than by way of a number."""
    derived = {name}
    count = 0
    while count < len(derived):
        count = len(derived)
        for _, op in graph.all_ops():
            if op.result not in graph.types or derived.isdisjoint(op.args):
                continue
            if not all(isinstance(leaf, NumberKind) for _, leaf in leaves_of(graph.types[op.result])):
                derived.add(op.result)
    return derived


@dataclass(frozen=True)
class ArrayUses:
    may_be_written: bool
    may_be_returned: bool


def uses_of(graph: Graph, name: str) -> ArrayUses:
    """Return what the function may do with an array, or with one that is derived from it."""
    derived = _derived_from(graph, name)
    users = [op for _, op in graph.all_ops() if not derived.isdisjoint(op.args)]
    return ArrayUses(
        may_be_written=any(not derived.isdisjoint(_written_arguments(op)) for op in users),
        may_be_returned=any(op.kind is OpKind.RETURN for op in users),
    )
