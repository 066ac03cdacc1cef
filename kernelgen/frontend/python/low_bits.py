"""Demanded-bits analysis: which Python ints are used only for their low bits, as in `(h * 31 + c) & 0xFFFFFFFF`.

Those may wrap at 64 bits without changing any result. The analysis runs backwards from the uses of each value.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from kernelgen.frontend.python.graph import Graph, GraphOp, OpKind
from kernelgen.frontend.python.intervals import UNSIGNED, Interval, operator_name, power_of_two
from kernelgen.frontend.python.kinds import Kind, NumberKind, TupleKind, cases_of, is_always_integer, leaves_of
from kernelgen.frontend.python.ranges import Fact, Leaf, holds_python_int

_WORD = 64
# The demand for a number's whole value, however many bits that has.
_ALL_BITS = _WORD + 1
# The low k bits of the result of these follow from the low k bits of their operands.
_MODULAR = ("add", "sub", "mul", "neg", "pos", "invert", "and", "or", "xor")


def paths_in(kind: Kind | None) -> Iterator[tuple[int, ...]]:
    """Return the position of each Python int in a value."""
    return (path for path, leaf in leaves_of(kind) if holds_python_int(leaf))


def _operand_bits(name: str, bits: int, operands: list[Fact]) -> list[int]:
    """Return how many low bits of each operand of the operator `name` decide the low `bits` bits of its result."""
    right = operands[-1]
    if name == "and" and bits == _ALL_BITS:
        masks = [
            (fact.high, k) for k, fact in enumerate(operands) if isinstance(fact, Interval) and fact.within(UNSIGNED)
        ]
        if masks:
            # The smaller mask is needed whole, and limits the demand on the other operand.
            mask, position = min(masks)
            return [bits if k == position else mask.bit_length() for k in range(2)]
    if name in _MODULAR:
        return [bits] * len(operands)
    if name in ("lshift", "pow"):
        return [bits, _ALL_BITS]
    shift = power_of_two(right) if isinstance(right, Interval) else None
    if name == "mod" and shift is not None:
        return [min(bits, shift), _ALL_BITS]
    if name == "rshift" and isinstance(right, Interval):
        return [bits + max(right.high, 0), _ALL_BITS]
    if name == "floordiv" and shift is not None:
        return [bits + shift, _ALL_BITS]
    return [_ALL_BITS] * len(operands)


def _only_python_operands(kinds: Sequence[Kind | None]) -> bool:
    """Return whether no variable Python int here is combined with a NumPy scalar, which would need all its bits."""
    numbers = [kind for kind in kinds if isinstance(kind, NumberKind)]
    variables = [kind for kind in numbers if holds_python_int(kind) and kind.value is None]
    partners = [other for variable in variables for other in numbers if other is not variable]
    return all(case.type.weak for partner in partners for case in cases_of(partner))


def _constant_item(op: GraphOp, kinds: Sequence[Kind | None]) -> int | None:
    """Return the position, from the front, of the item that an operation reads from a tuple by a constant index."""
    if op.detail is operator.getitem:
        match kinds:
            case [TupleKind(items), NumberKind(value=int() | np.integer() | np.bool_() as index)] if items:
                return int(index) % len(items)
    return None


def _demands(
    graph: Graph, op: GraphOp, facts: Mapping[str, Fact], demanded: Mapping[Leaf, int]
) -> Iterator[tuple[Leaf, int]]:
    """Yield how many bits an operation needs of each Python int in its operands, given the demand on its result."""
    result, kinds = op.result or "", [graph.types.get(arg) for arg in op.args]
    name = operator_name(op.detail, len(op.args)) if op.kind is OpKind.CALL else None
    is_on_integers = all(map(is_always_integer, kinds))
    if name and is_on_integers and holds_python_int(graph.types.get(result)) and _only_python_operands(kinds):
        needs = _operand_bits(name, demanded[result, ()], [facts.get(arg) for arg in op.args])
        for arg, bits in zip(op.args, needs, strict=True):
            yield (arg, ()), min(bits, _ALL_BITS)
        return

    item = _constant_item(op, kinds)
    for position, (arg, kind) in enumerate(zip(op.args, kinds, strict=True)):
        for path in paths_in(kind):
            if op.kind in (OpKind.COPY, OpKind.PHI, OpKind.UNPACK):
                bits = demanded[result, path]
            elif op.kind is OpKind.TUPLE:
                bits = demanded[result, (position, *path)]
            elif item is not None and position == 0:
                bits = demanded[result, path[1:]] if path[0] == item else 0
            else:
                bits = _ALL_BITS
            yield (arg, path), bits


def wrapping_numbers(graph: Graph, facts: Mapping[str, Fact]) -> frozenset[Leaf]:
    """Return the Python ints of which no more than the low 64 bits are used. `facts` are for unlimited integers."""
    definitions = graph.definitions()
    demanded: dict[Leaf, int] = defaultdict(int)
    pending = [op for _, op in graph.all_ops()]
    while pending:
        for (name, path), bits in list(_demands(graph, pending.pop(), facts, demanded)):
            if bits > demanded[name, path]:
                demanded[name, path] = bits
                if name in definitions:
                    pending.append(definitions[name])
    leaves = ((name, path) for name, kind in graph.types.items() for path in paths_in(kind))
    return frozenset(leaf for leaf in leaves if demanded[leaf] <= _WORD)
