"""The two forms of a number between operations, and the conversions between them.

In its *stored* form, in a variable, a Python int is the bits of an int64 and a mixed number has exactly the parts of
the variable's kind. As an *operand*, an integer has the interval that range analysis found for it, and a Python int
is unsigned if it needs to be.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pymbolic.primitives as p

from kernelgen.frontend.python.graph import Graph, OpKind, Unsupported
from kernelgen.frontend.python.integer_plan import Goal, IntegerPlan, plan_integers
from kernelgen.frontend.python.intervals import SIGNED, UNSIGNED, Interval, range_of
from kernelgen.frontend.python.kinds import WEAK_UINT, Kind, NumberKind, ObjectKind, SequenceKind, TupleKind, is_mixed
from kernelgen.frontend.python.lowering import integers, mixed, uint64_cases
from kernelgen.frontend.python.lowering.values import (
    UNDEFINED,
    ArrayValue,
    Mixed,
    Number,
    Packed,
    Value,
    constant_value,
    expect,
    literal,
    numbers_in,
    packed,
)
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.frontend.python.ranges import ANY_EXTENT, Extents, Fact, fact_at
from kernelgen.ir.affine import region_of
from kernelgen.ir.expr import Expr
from kernelgen.ir.numtype import WEAK_INT, NumType
from kernelgen.support.config import LARGEST_SIZE

_ANY_SIZE = Interval(1 - LARGEST_SIZE, LARGEST_SIZE - 1)


def _name_of(input_expr: Expr) -> str:
    """Return the name of the parameter that a scalar input, or an extent of an input, is."""
    return expect(p.Variable, input_expr).name


def _input_fact(writer: Writer, assumed: Mapping[str, Interval], value: Value) -> Fact:
    """Return what range analysis starts from for an input, given the intervals that are assumed of sizes."""

    def size(name: str, limits: Interval) -> Interval:
        return replace(assumed.get(name, limits).clipped(limits), sizes=frozenset([name]))

    if isinstance(value, tuple):
        return tuple(_input_fact(writer, assumed, item) for item in value)
    if isinstance(value, ArrayValue):
        return Extents(
            tuple(Interval(n, n) if isinstance(n, int) else size(_name_of(n), ANY_EXTENT) for n in value.shape)
        )
    if not (isinstance(value, Number) and value.type.kind in "biu"):
        return None
    if isinstance(value.expr, int):
        return Interval(value.expr, value.expr)
    name, limits = _name_of(value.expr), range_of(value.type)
    return size(name, _ANY_SIZE.clipped(limits)) if name in writer.sizes.values else limits


def plan_for_call(
    writer: Writer, graph: Graph, arguments: Sequence[Value], captured: Mapping[int, Value]
) -> IntegerPlan:
    """Plan the integers for the call at hand, and make the assumptions about its sizes that the plan needs."""
    inputs = {op.result or "": arguments[op.detail] for _, op in graph.all_ops() if op.kind is OpKind.ARGUMENT}
    for _, op in graph.all_ops():
        if op.kind is OpKind.CONSTANT and isinstance(op.detail, np.ndarray):
            inputs[op.result or ""] = captured[id(op.detail)]
    scalars = numbers_in(tuple(arguments)) if writer.settings.is_emitted else []
    plan = plan_integers(
        graph,
        lambda assumed: {name: _input_fact(writer, assumed, value) for name, value in inputs.items()},
        writer.sizes.values if writer.sizes.may_assume else {},
        frozenset(_name_of(each.expr) for each in scalars if not each.type.weak and each.type.dtype.itemsize == 8),
    )
    for name, bounds in plan.assumed.items():
        for relation, bound in ((">=", bounds.low), ("<=", bounds.high)):
            if writer.settings.is_emitted or abs(bound) < _ANY_SIZE.high:
                writer.sizes.assume(region_of(p.Comparison(p.Variable(name), relation, bound)))
    return plan


def map_numbers(
    value: Value, edit: Callable[[Number | Mixed, tuple[int, ...]], Value], path: tuple[int, ...] = ()
) -> Value:
    """Apply `edit` to each number in a value, and to its path: its position in each tuple around it."""
    if not isinstance(value, tuple):
        return edit(value, path) if isinstance(value, (Number, Mixed)) else value
    items = tuple(map_numbers(item, edit, (*path, k)) for k, item in enumerate(value))
    return packed(items, value.container) if isinstance(value, Packed) else items


def as_operand(value: Value, fact: Fact) -> Value:
    """Return a stored value as an operand. `fact` is what range analysis knows of it."""

    def restore(number: Number | Mixed, path: tuple[int, ...]) -> Number | Mixed:
        interval = fact_at(fact, path)
        if not isinstance(interval, Interval):
            return number
        if isinstance(number, Number) and number.type == WEAK_INT:
            return integers.with_interval(number, interval)
        return replace(number, interval=interval)

    return map_numbers(value, restore)


def with_signed_bits(value: Value) -> Value:
    """Return a value with each unsigned Python int as the bits of an int64, which is its stored form."""

    def hold(number: Number | Mixed, _: tuple[int, ...]) -> Value:
        return Number(integers.low_bits(number)) if isinstance(number, Number) and number.type == WEAK_UINT else number

    return map_numbers(value, hold)


def as_stored(
    writer: Writer, value: Value, kind: Kind | None, goal: Callable[[tuple[int, ...]], Goal], path: tuple[int, ...] = ()
) -> Value:
    """Return an operand in its stored form for a variable of some kind, and check that its Python ints fit.

    `goal` says for the path of each Python int which of its bits are needed. An undefined number becomes zero.
    """
    if isinstance(kind, TupleKind) and (value is UNDEFINED or isinstance(value, tuple)):
        items = value if isinstance(value, tuple) else (value,) * len(kind.items)
        return tuple(as_stored(writer, item, kind.items[k], goal, (*path, k)) for k, item in enumerate(items))
    if isinstance(kind, ObjectKind):
        return constant_value(kind.value)
    if not isinstance(kind, NumberKind) or not (value is UNDEFINED or isinstance(value, (Number, Mixed))):
        return value
    scalar: Number | Mixed
    if kind.value is not None:
        scalar = literal(kind.value, kind.type)
    elif isinstance(value, (Number, Mixed)):
        scalar = value
    else:
        zero_type = kind.cases[-1].type if kind.cases else kind.type
        scalar = Number(writer.cast(Number(0), zero_type), zero_type)
    if NumberKind(WEAK_INT) in (kind, *kind.cases) and goal(path) is not Goal.LOW_BITS:
        _require_fit(writer, scalar, UNSIGNED if goal(path) is Goal.UNSIGNED else SIGNED)
    return mixed.as_kind(writer, scalar, kind)


def _is_python_int(value: Number) -> bool:
    return value.type.weak and value.type.kind in "iu"


def _require_fit(writer: Writer, value: Number | Mixed, limits: Interval) -> None:
    """Raise OverflowError where a number is a Python int outside some limits."""
    if isinstance(value, Mixed):
        for case in value.kind.cases:
            if case.type == WEAK_INT:
                integers.require_within(
                    writer, mixed.case_value(writer, value, case), limits, mixed.is_case(writer, value, case)
                )
    elif _is_python_int(value):
        integers.require_within(writer, value, limits)


def as_int64(writer: Writer, value: Value) -> Value:
    """Return an operand for a function that takes each Python int as an int64."""

    def fit(number: Number | Mixed, _: tuple[int, ...]) -> Value:
        return (
            integers.checked_low_bits(writer, number)
            if isinstance(number, Number) and _is_python_int(number)
            else number
        )

    return map_numbers(value, fit)


def _refuse_overflowing_cases(kind: NumberKind) -> None:
    """Refuse a mixed float with a constant case that is finite, but infinite in the common type."""
    for case in kind.cases:
        if not case.value:
            continue
        with np.errstate(over="ignore"):
            rounded = float(kind.type.dtype.type(case.value))
        if math.isinf(rounded) != math.isinf(case.value.real):
            raise Unsupported(f"this is {kind}, and {kind.type} cannot hold that; convert one of them")


def unmixed(writer: Writer, value: Value, is_converted: bool = True, element_type: NumType | None = None) -> Value:
    """Return an operand with each mixed number in one type.

    That is the common type if the consumer converts to it anyway, as `is_converted` says, and else `mixed.widest`.
    `element_type` is that of the array whose elements the numbers become, if they do.
    """

    def unmix(number: Number | Mixed, _: tuple[int, ...]) -> Number:
        if isinstance(number, Number):
            return number
        if uint64_cases.has_both_signs(number):
            return uint64_cases.converted(writer, number, element_type)
        if number.kind.type.kind == "i" and NumberKind(WEAK_INT) in number.kind.cases:
            _require_fit(writer, number, SIGNED)
        if not is_converted:
            return mixed.widest(writer, number)
        if number.kind.type.kind == "f":
            _refuse_overflowing_cases(number.kind)
        return number.common

    return map_numbers(value, unmix)


def spread_kind(kind: Kind) -> Kind:
    """Return a kind in which each mixed number is the tuple of its parts."""
    if isinstance(kind, NumberKind) and is_mixed(kind):
        part_types = (kind.type, mixed.TAG, *(case.type for case in mixed.payload_cases(kind)))
        return TupleKind(tuple(map(NumberKind, part_types)))
    if isinstance(kind, TupleKind):
        return replace(kind, items=tuple(map(spread_kind, kind.items)))
    return replace(kind, item=spread_kind(kind.item)) if isinstance(kind, SequenceKind) else kind


def spread(value: Value) -> Value:
    """Return a value in which each mixed number is the tuple of its parts, for code that knows no mixed numbers."""
    return map_numbers(value, lambda number, _: number.parts if isinstance(number, Mixed) else number)


def gathered(value: Value, kind: Kind | None) -> Value:
    """Undo `spread`, for a value of some kind."""
    if isinstance(kind, NumberKind) and is_mixed(kind):
        return Mixed.from_parts(kind, expect(tuple, value))
    return tuple(map(gathered, expect(tuple, value), kind.items)) if isinstance(kind, TupleKind) else value
