"""Ranges, iterators and tuples: what a `for` loop runs over, and the indexing and comparison of tuples."""

from __future__ import annotations

import enum
import types
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pymbolic.primitives as p

from kernelgen.errors import KernelgenError
from kernelgen.frontend.python.containers import NAN_IDENTITY, start_stop_step
from kernelgen.frontend.python.graph import Unsupported
from kernelgen.frontend.python.intervals import INDEX_RANGE, SIGNED, TOO_LARGE, Interval, apply
from kernelgen.frontend.python.kinds import INT64, UINT64, Kind, NumberKind, SequenceKind, TupleKind
from kernelgen.frontend.python.lowering import numbers
from kernelgen.frontend.python.lowering.results import container_class
from kernelgen.frontend.python.lowering.values import (
    ArrayValue,
    Items,
    Number,
    Value,
    as_number,
    at_position,
    expect,
    literal,
    map_exprs,
    parts_of,
    python_constant,
)
from kernelgen.frontend.python.lowering.views import checked_step, flat_position, range_length, size_of
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.ir.expr import Expr, Minus, Negative, TypeCast, constant, substitute
from kernelgen.ir.linear import add, compare, difference, multiply, simplify
from kernelgen.ir.numtype import BOOL, WEAK_FLOAT, WEAK_INT

# The placeholders for the iteration counts in an item. It may be an array, so the `axis` placeholders are taken.
_STEPS = tuple(p.Variable(f"'step{k}") for k in range(32))
# Objects that equal no number and no tuple, and that cannot change.
_PLAIN_CONSTANTS = (types.NoneType, types.EllipsisType, str, type, enum.Enum, np.dtype)


def item_at(writer: Writer, items: Items, positions: Sequence[Expr]) -> Value:
    """Return the item of a sequence after so many iterations of each of its loops."""
    values = {step.name: position for step, position in zip(_STEPS, positions, strict=False)}

    def edit(expr: Expr) -> Expr:
        expr = at_position(substitute(expr, values), ())
        return simplify(expr) if writer.sizes.is_index(expr) else expr

    return map_exprs(items.item, edit)


def _wide_count(start: Expr, stop: Expr, step: Expr, gap: Interval) -> Expr:
    """Return the length of a range whose ends may be further apart than an int64 holds, or else the largest int64."""

    def count_upwards(low: Expr, high: Expr, stride: Expr) -> Expr:
        count: Expr = p.Sum((TypeCast(UINT64, high), Minus(TypeCast(UINT64, low))))
        if stride != 1:
            count = p.Sum((p.FloorDiv(p.Sum((count, Minus(1))), TypeCast(UINT64, stride)), 1))
        count = p.Min((count, SIGNED.high)) if gap.magnitude > SIGNED.high else count
        return p.If(p.Comparison(low, "<", high), TypeCast(INT64, count), 0)

    if isinstance(step, int):
        return count_upwards(start, stop, step) if step > 0 else count_upwards(stop, start, -step)
    return p.If(
        p.Comparison(step, ">", 0), count_upwards(start, stop, step), count_upwards(stop, start, Negative(step))
    )


def _require_int64(writer: Writer, value: Number) -> None:
    if not value.bounds.within(SIGNED):
        writer.exits.check_arithmetic(numbers.is_outside(writer, value, SIGNED), OverflowError, TOO_LARGE)


def make_range(writer: Writer, *bounds: Value) -> Items:
    """Lower `range(*bounds)`. With a step of 1 and an affine start, the kernel's loop variable is the user's."""
    first, last, stride = start_stop_step([as_number(bound) for bound in bounds], Number(0), Number(1))
    for bound in (first, last, stride):
        _require_int64(writer, bound)
    start, stop, step = (
        writer.as_index(first, "start"),
        writer.as_index(last, "stop"),
        checked_step(writer, stride, "the step of a range"),
    )
    gap = apply("sub", last.bounds, first.bounds)
    is_narrow = gap.within(SIGNED if step == 1 else INDEX_RANGE) or writer.sizes.is_index(difference(stop, start))
    count = range_length(writer, start, stop, step) if is_narrow else _wide_count(start, stop, step, gap)
    length = writer.as_index(Number(count), "count")
    loop_start = start if step == 1 and writer.sizes.is_affine(start) else 0
    item = Number(add(start, multiply(step, _STEPS[0])))
    return Items(item, (length,), loop_start, may_saturate=not is_narrow and gap.magnitude > SIGNED.high)


def exact_length(writer: Writer, items: Items) -> Expr:
    """Return the length of a sequence, for a use that does not only count up to it."""
    if items.may_saturate:
        fails = p.Comparison(items.lengths[0], "==", SIGNED.high)
        writer.exits.check_arithmetic(fails, OverflowError, "the length of this range does not fit in 64 bits")
    return items.lengths[0]


def select_item(writer: Writer, kind: Kind, items: Sequence[Value], position: Expr) -> Value:
    """Return the item of a tuple at a position that is not constant. `kind` is that of the result."""
    if isinstance(kind, TupleKind):
        return tuple(
            select_item(writer, part, [expect(tuple, item)[k] for item in items], position)
            for k, part in enumerate(kind.items)
        )
    if not isinstance(kind, NumberKind):
        raise Unsupported("only numbers can be taken from a tuple at a position that is no constant")
    selected = Number(writer.cast(expect(Number, items[-1]), kind.type) if items else 0, kind.type)
    for k in reversed(range(len(items) - 1)):
        is_here = Number(compare(position, "==", k), BOOL)
        selected = Number(numbers.select(writer, kind.type, is_here, expect(Number, items[k]), selected), kind.type)
    return selected


def items_of(writer: Writer, item_kind: Kind, value: Value) -> Items:
    """Return an iterator over an array, a tuple, a range or an iterator."""
    if isinstance(value, ArrayValue):
        array = writer.materialise(value)
        return Items(array.item(_STEPS[0]), array.shape[:1])
    if isinstance(value, tuple):
        return Items(
            select_item(writer, item_kind, expect(tuple, writer.evaluate_all(value)), _STEPS[0]), (len(value),)
        )
    return expect(Items, value)


def _items_in_one_loop(writer: Writer, item_kind: Kind, value: Value) -> Items:
    items = items_of(writer, item_kind, value)
    if len(items.lengths) != 1:
        raise Unsupported("np.ndindex of several axes cannot be zipped or reversed")
    return items


def reverse(writer: Writer, result: SequenceKind, sequence: Value, /) -> Items:
    items = _items_in_one_loop(writer, result.item, sequence)
    last = add(exact_length(writer, items), -1)
    return Items(item_at(writer, items, [difference(last, _STEPS[0])]), items.lengths, is_parallel=items.is_parallel)


def enumerate_items(writer: Writer, result: SequenceKind, iterable: Value, start: Value = None) -> Items:
    items = items_of(writer, expect(TupleKind, result.item).items[1], iterable)
    first = as_number(start or Number(0))
    _require_int64(writer, first)
    offset = writer.as_index(first)
    if first.bounds.high > INDEX_RANGE.high:
        last = add(offset, size_of(writer, items.lengths), -1)
        fails = p.LogicalAnd((p.Comparison(offset, ">", INDEX_RANGE.high), p.Comparison(TypeCast(INT64, last), "<", 0)))
        writer.exits.check_arithmetic(fails, OverflowError, TOO_LARGE)
    count = add(flat_position(_STEPS[: len(items.lengths)], items.lengths), offset)
    return replace(items, item=(Number(count), items.item), first=0)


def zip_items(writer: Writer, result: SequenceKind, *iterables: Value, strict: Value = None) -> Items:
    kinds = expect(TupleKind, result.item).items
    iterators = [_items_in_one_loop(writer, kind, value) for kind, value in zip(kinds, iterables, strict=True)]
    lengths = tuple(items.lengths[0] for items in iterators)
    if python_constant(strict):
        for length in lengths[1:]:
            one, other = (simplify(p.Max((n, 0))) for n in (length, lengths[0]))
            writer.exits.check(compare(one, "!=", other), ValueError, "the arguments of zip have different lengths")
    shortest = writer.as_index(Number(simplify(p.Min(lengths))), "count")
    return Items(tuple(items.item for items in iterators), (shortest,))


def ndindex(writer: Writer, result: SequenceKind, *shape: Value) -> Items:
    lengths = tuple(writer.as_index(as_number(extent), "count") for extent in parts_of(shape))
    for length in lengths:
        writer.exits.check(compare(length, "<", 0), ValueError, "negative dimensions are not allowed")
    return Items(tuple(map(Number, _STEPS[: len(lengths)])), lengths)


def _enum_as_number(value: Value) -> Value:
    """Return a member of an IntEnum, or of an enum of floats, as the number that it compares as."""
    if isinstance(value, enum.Enum) and isinstance(value, (int, float)):
        return literal(int(value), WEAK_INT) if isinstance(value, int) else literal(float(value), WEAK_FLOAT)
    return value


def tuples_equal(writer: Writer, one: Value, other: Value) -> Expr:
    """Return the condition for `one == other`, for tuples, constants and numbers. No list equals a tuple."""
    one, other = _enum_as_number(one), _enum_as_number(other)
    if isinstance(one, ArrayValue) or isinstance(other, ArrayValue):
        raise Unsupported("arrays cannot be compared inside tuples, or with them")
    if isinstance(one, tuple) and isinstance(other, tuple):
        if len(one) != len(other) or (container_class(one) is list) != (container_class(other) is list):
            return constant(False)
        tests = [_items_equal(writer, a, b) for a, b in zip(one, other, strict=True)]
        return numbers.simplify_index(writer, p.LogicalAnd((constant(True), *tests)))
    if isinstance(one, Number) and isinstance(other, Number):
        return numbers.comparison("==")(writer, BOOL, one, other)
    for container, item in ((one, other), (other, one)):
        if isinstance(container, tuple) and isinstance(item, Number) and not item.type.weak:
            raise Unsupported("a NumPy number cannot be compared with a list or a tuple inside another")
    for side in (one, other):
        if not isinstance(side, (tuple, Number, *_PLAIN_CONSTANTS)):
            what = "a range" if isinstance(side, Items) else f"a {type(side).__name__.lower()}"
            raise Unsupported(f"{what} cannot be compared with == or `in`")
    return constant(not isinstance(one, (tuple, Number)) and not isinstance(other, (tuple, Number)) and one == other)


def _items_equal(writer: Writer, one: Value, other: Value) -> Expr:
    """Return the condition that two items of containers are equal, and raise where both are NaNs.

    Inside a container, Python takes a NaN for equal to the same object, and compiled numbers have no identity.
    An element of an array is always a new object.
    """
    if isinstance(one, Number) and isinstance(other, Number) and one.type == other.type and one.type.kind in "fc":
        is_element = any(isinstance(side.expr, p.Subscript) for side in (one, other))
        if not is_element and all(side.known is None or side.known != side.known for side in (one, other)):
            one, other = writer.evaluate(one), writer.evaluate(other)
            both = p.LogicalAnd(tuple(p.Comparison(side.expr, "!=", side.expr) for side in (one, other)))
            writer.exits.check_arithmetic(both, KernelgenError, NAN_IDENTITY)
    return tuples_equal(writer, one, other)


def contains(writer: Writer, result: NumberKind, whole: Value, item: Value) -> Value:
    """Lower `item in whole`."""
    if not isinstance(whole, tuple):
        raise Unsupported("`in` needs a tuple or a list on its right")
    is_element = isinstance(item, Number) and isinstance(item.expr, p.Subscript)
    equal = tuples_equal if is_element else _items_equal
    if isinstance(item, Number):
        item = writer.evaluate(item)
    tests = [equal(writer, item, other) for other in whole]
    return Number(numbers.simplify_index(writer, p.LogicalOr((constant(False), *tests))), result.type)
