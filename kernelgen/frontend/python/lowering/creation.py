"""The lowerings of the functions that make arrays. Their `dtype` is not looked at: the result's kind has it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import pymbolic.primitives as p

from kernelgen.frontend.python.containers import start_stop_step
from kernelgen.frontend.python.graph import Unsupported
from kernelgen.frontend.python.kinds import INT64, ArrayKind
from kernelgen.frontend.python.lowering import numbers
from kernelgen.frontend.python.lowering.arrays import as_array, broadcast, elementwise, layout_of_copy
from kernelgen.frontend.python.lowering.layouts import Layout, c_layout, with_all_axes
from kernelgen.frontend.python.lowering.sequences import item_at, make_range
from kernelgen.frontend.python.lowering.values import (
    ArrayValue,
    Number,
    Numeric,
    NumericKind,
    Value,
    as_number,
    axis,
    parts_of,
    python_constant,
)
from kernelgen.frontend.python.lowering.views import at_least
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.ir.expr import Expr, Minus, TypeCast
from kernelgen.ir.linear import add, compare
from kernelgen.ir.numtype import BOOL, WEAK_FLOAT, WEAK_INT, NumType


def _checked_shape(writer: Writer, value: Value) -> tuple[Expr, ...]:
    """Return the extents of a `shape` argument, and check that none is negative."""
    shape = tuple(writer.as_index(as_number(extent), "extent") for extent in parts_of(value))
    for extent in shape:
        # One that has a limit is the extent of an existing array.
        if extent not in writer.extent_limits:
            writer.exits.check(compare(extent, "<", 0), ValueError, "negative dimensions are not allowed")
    return shape


def _layout(rank: int, order: Value, model: ArrayValue | None = None) -> Layout:
    """Return the layout that `order=` asks for. "K", the default where there is a `model`, is that array's."""
    if order == "F":
        return c_layout(rank)[::-1]
    if order == "C" or (order is None and not model):
        return c_layout(rank)
    if not model or order not in (None, "K"):
        raise Unsupported(f"the order {order!r} is not supported here; use 'C', 'F' or 'K'")
    return with_all_axes(layout_of_copy(model), rank)


def _filled(writer: Writer, result: NumericKind, shape: tuple[Expr, ...], value: Value, layout: Layout) -> ArrayValue:
    """Return a new, lazy array of a value that is broadcast to `shape`. None gives one that is only allocated."""
    if value is None:
        return writer.allocate(shape, result.type, writer.stem, layout)
    is_int = isinstance(value, Number) and value.type == WEAK_INT
    source = broadcast(writer, as_array(writer, value, result.type if is_int else None), shape)
    element = numbers.convert(writer, result.type, Number(source.element, source.type))
    return ArrayValue(element, shape, result.type).with_layout(layout)


def _filled_like(writer: Writer, result: NumericKind, model: ArrayValue, value: Value, order: Value) -> ArrayValue:
    return _filled(writer, result, model.shape, value, _layout(len(model.shape), order, model))


def constant_array(value: Number | None) -> Callable[..., ArrayValue]:
    """Return the lowering of `np.zeros` or `np.ones`, or for None that of `np.empty`."""

    def lower(writer: Writer, result: ArrayKind, shape: Value, dtype: Value = None, order: Value = None) -> ArrayValue:
        return _filled(writer, result, _checked_shape(writer, shape), value, _layout(result.rank, order))

    return lower


def constant_like(value: Number | None) -> Callable[..., ArrayValue]:
    """Return the lowering of `np.zeros_like` or `np.ones_like`, or for None that of `np.empty_like`."""

    def lower(writer: Writer, result: ArrayKind, a: Value, /, dtype: Value = None, order: Value = None) -> ArrayValue:
        return _filled_like(writer, result, as_array(writer, a), value, order)

    return lower


def full(
    writer: Writer, result: ArrayKind, shape: Value, fill_value: Value, dtype: Value = None, order: Value = None
) -> ArrayValue:
    return _filled(writer, result, _checked_shape(writer, shape), fill_value, _layout(result.rank, order))


def full_like(
    writer: Writer, result: ArrayKind, a: Value, fill_value: Value, dtype: Value = None, order: Value = None
) -> ArrayValue:
    return _filled_like(writer, result, as_array(writer, a), fill_value, order)


def array(writer: Writer, result: NumericKind, a: Value, /, dtype: Value = None, *, order: Value = None) -> ArrayValue:
    source = as_array(writer, a, result.type)
    is_new = isinstance(a, tuple) and source.type == result.type and order is None
    return source if is_new else _filled_like(writer, result, source, source, order)


def copy(writer: Writer, result: ArrayKind, a: Value, /, order: Value = None) -> ArrayValue:
    return array(writer, result, a, order=order)


def copy_method(writer: Writer, result: NumericKind, a: Value, /, order: Value = None) -> Value:
    """Lower `a.copy()`. Unlike `np.copy`, it gives C order by default, and leaves a number a number."""
    return a if isinstance(a, Number) else array(writer, result, a, order=order or "C")


def asarray(writer: Writer, result: NumericKind, a: Value, /, dtype: Value = None) -> ArrayValue:
    return a if isinstance(a, ArrayValue) and a.type == result.type else array(writer, result, a)


def eye(
    writer: Writer, result: ArrayKind, n: Value, m: Value = None, /, k: Value = None, dtype: Value = None
) -> ArrayValue:
    offset = writer.as_index(as_number(k)) if k else 0
    is_on_diagonal = Number(p.Comparison(add(axis(0), offset), "==", axis(1)), BOOL)
    return ArrayValue(writer.cast(is_on_diagonal, result.type), _checked_shape(writer, (n, m or n)), result.type)


def identity(writer: Writer, result: ArrayKind, n: Value, dtype: Value = None) -> ArrayValue:
    return eye(writer, result, n)


def astype(writer: Writer, result: NumericKind, a: Numeric, /, dtype: Value, *, copy: Value = True) -> Value:
    if a.type == result.type and not python_constant(copy):
        return a
    return array(writer, result, a) if isinstance(a, ArrayValue) else elementwise(writer, result, numbers.convert, a)


def _float_range(writer: Writer, target_type: NumType, bounds: Sequence[Number]) -> ArrayValue:
    """Lower `np.arange` where a bound is a float."""
    start, stop, step = (writer.cast(bound, WEAK_FLOAT) for bound in start_stop_step(bounds, Number(0), Number(1)))
    writer.exits.check(p.Comparison(step, "==", 0), ZeroDivisionError, "division by zero")
    count = TypeCast(INT64, numbers.call("ceil", p.Quotient(p.Sum((stop, Minus(start))), step)))
    length = writer.as_index(Number(p.Max((count, 0))), "extent")
    # NumPy steps by the difference of its first two elements.
    first, second = (writer.cast(Number(x, WEAK_FLOAT), target_type) for x in (start, p.Sum((start, step))))
    gap = writer.evaluate(Number(p.Sum((second, Minus(first))), target_type), "step").expr
    return ArrayValue(
        p.Sum((first, p.Product((writer.cast(Number(axis(0)), target_type), gap)))), (length,), target_type
    )


def arange(
    writer: Writer,
    result: ArrayKind,
    *bounds: Value,
    dtype: Value = None,
    start: Value = None,
    stop: Value = None,
    step: Value = None,
) -> ArrayValue:
    arguments: list[Value] = [bound for bound in (start, *bounds[:3], stop) if bound is not None]
    if step is not None:
        arguments = [Number(0), *arguments, step] if len(arguments) == 1 else [*arguments, step]
    given = [writer.evaluate(as_number(bound)) for bound in arguments]
    if not all(bound.type.kind in "biu" for bound in given):
        return _float_range(writer, result.type, given)
    items = make_range(writer, *given)
    element = writer.cast(as_number(item_at(writer, items, [axis(0)])), result.type)
    return ArrayValue(element, (writer.as_extent(at_least(writer, items.lengths[0], 0)),), result.type)


def linspace(
    writer: Writer,
    result: ArrayKind,
    start: Value,
    stop: Value,
    num: Value = None,
    endpoint: Value = True,
    *,
    dtype: Value = None,
) -> ArrayValue:
    (count,) = _checked_shape(writer, num or Number(50))
    working_type = result.type if result.type.kind == "c" else WEAK_FLOAT
    first, last = (writer.cast(writer.evaluate(as_number(bound)), working_type) for bound in (start, stop))
    gaps = add(count, -1) if python_constant(endpoint) else count
    quotient = p.Quotient(p.Sum((last, Minus(first))), writer.cast(Number(p.Max((gaps, 1))), working_type))
    step = writer.evaluate(Number(quotient, working_type), "step").expr
    element: Expr = p.Sum((p.Product((writer.cast(Number(axis(0)), working_type), step)), first))
    is_endpoint = p.LogicalAnd((compare(axis(0), "==", gaps), compare(axis(0), ">", 0)))
    element = p.If(is_endpoint, last, element)
    if result.type.kind in "iu":
        element = numbers.call("floor", element)
    return ArrayValue(writer.cast(Number(element, working_type), result.type), (count,), result.type)
