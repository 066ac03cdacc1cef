"""The pass that records what constant folding is about to assume, so that calls can be checked against it."""

from __future__ import annotations

import enum
import operator

import numpy as np

from kernelgen.frontend.python.graph import Graph, Member, OpKind
from kernelgen.frontend.python.kinds import Kind, ObjectKind, leaves_of
from kernelgen.frontend.python.operators import IDENTITY_TESTS

_EQUALITY_TESTS = (operator.eq, operator.ne, operator.contains, *IDENTITY_TESTS)
_BYTE_ORDER_ATTRIBUTES = ("byteorder", "isnative", "str", "descr")


def _holds_dtype(kind: Kind | None) -> bool:
    return any(isinstance(leaf, ObjectKind) and isinstance(leaf.value, np.dtype) for _, leaf in leaves_of(kind))


def note_assumptions(graph: Graph) -> None:
    """Record the attributes that are read from classes in variables, and where a dtype's byte order would show."""
    for _, op in graph.all_ops():
        kinds = [graph.types.get(name) for name in op.args]
        attribute = op.detail.name if op.kind is OpKind.CALL and isinstance(op.detail, Member) else None
        if attribute and isinstance(kinds[0], ObjectKind) and isinstance(kinds[0].value, (type, enum.Enum)):
            graph.class_attributes.append((kinds[0].value, attribute))
        is_comparison = op.kind is OpKind.CALL and op.detail in _EQUALITY_TESTS
        shows_byte_order = is_comparison or op.kind is OpKind.RETURN or attribute in _BYTE_ORDER_ATTRIBUTES
        if shows_byte_order and any(map(_holds_dtype, kinds)):
            graph.dtype_tests.append(op.place)
