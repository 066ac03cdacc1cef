"""Basic indexing, slicing and transposing, none of which moves an element."""

from __future__ import annotations

from collections.abc import Sequence

import pymbolic.primitives as p
from numpy.lib.array_utils import normalize_axis_tuple

from kernelgen.frontend.python.lowering.indices import checked_position, from_the_start
from kernelgen.frontend.python.lowering.values import ArrayValue, Number, Slice, Value, as_number, axis
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.ir.expr import Expr, Negative, constant, substitute, variables
from kernelgen.ir.linear import FALSE, TRUE, add, compare, difference, multiply, simplify, terms
from kernelgen.ir.numtype import WEAK_FLOAT
from kernelgen.support.config import LARGEST_SIZE


def at_least(writer: Writer, value: Expr, bound: Expr) -> Expr:
    """Return `max(value, bound)`, or just one of them if the sizes decide which."""
    if writer.holds(value, ">=", bound):
        return value
    return bound if writer.holds(value, "<=", bound) else simplify(p.Max((value, bound)))


def at_most(writer: Writer, value: Expr, bound: Expr) -> Expr:
    """Return `min(value, bound)`, or just one of them if the sizes decide which."""
    if writer.holds(value, "<=", bound):
        return value
    return bound if writer.holds(value, ">=", bound) else simplify(p.Min((value, bound)))


def checked_step(writer: Writer, value: Number, what: str) -> Expr:
    """Return the checked step of a range or a slice, as a constant if possible: only that keeps a loop affine."""
    step = writer.as_index(value, "step")
    if writer.settings.pins_steps and writer.sizes.is_affine(step) and variables(step) <= writer.sizes.values.keys():
        step = writer.sizes.pinned(step)
    may_defer = writer.exits.may_defer_errors and not writer.sizes.is_index(step)
    writer.exits.check(compare(step, "==", 0), ValueError, f"{what} must not be zero", may_defer=may_defer)
    if may_defer:
        # The loops around it run on after the error.
        return writer.as_index(Number(p.If(compare(step, "==", 0), 1, step)), "step")
    return 1 if step == 0 else step


def range_length(writer: Writer, start: Expr, stop: Expr, step: Expr) -> Expr:
    """Return the length of `range(start, stop, step)`. That of an empty range may come out negative."""
    gap = difference(stop, start)
    if isinstance(step, int):
        return simplify(p.FloorDiv(add(gap if step > 0 else Negative(gap), abs(step) - 1), abs(step)))
    return simplify(Negative(p.FloorDiv(simplify(Negative(gap)), step)))


def _with_pinned_factors(writer: Writer, bound: Number) -> Number:
    """Return a slice's bound in a prange loop with the sizes in its products taken for constants.

    That makes `a[i*m : (i+1)*m]` affine, so that the iterations can be shown not to conflict.
    """
    if not writer.parallel_loops or not writer.sizes.is_index(bound.expr):
        return bound
    expr = writer.as_index(bound)
    products = [term for term in terms(expr) if isinstance(term, p.Product)]
    names = sorted(variables(*products) & writer.sizes.values.keys())
    return Number(simplify(substitute(expr, {name: writer.sizes.pinned(p.Variable(name)) for name in names})))


def _resolve_slice(writer: Writer, bounds: Slice, extent: Expr) -> tuple[Expr, Expr, Expr]:
    """Return the start, the step and the length of a slice of an axis."""
    first, stop, stride = bounds.parts
    step = checked_step(writer, stride, "the step of a slice") if stride else 1

    def by_direction(forwards: Expr, backwards: Expr) -> Expr:
        return simplify(p.If(compare(step, ">", 0), forwards, backwards))

    low, high = by_direction(0, -1), by_direction(extent, add(extent, -1))

    def clipped(value: Number | None, default: Expr) -> Expr:
        if value is None:
            return writer.as_index(Number(default))
        position = from_the_start(writer, writer.as_index(_with_pinned_factors(writer, value)), extent)
        return writer.as_index(Number(at_most(writer, at_least(writer, position, low), high)))

    start, end = clipped(first, by_direction(low, high)), clipped(stop, by_direction(high, low))
    if first is None and stop is None and step in (1, -1):
        return start, step, extent
    return start, step, writer.as_extent(at_least(writer, range_length(writer, start, end, step), 0), limit=extent)


def indexed(writer: Writer, array: ArrayValue, key: Value) -> ArrayValue:
    """Return the view `array[key]`, for a key of integers, slices, None and `...`. An element has rank 0."""
    items: list[Value] = list(key) if isinstance(key, tuple) else [key]
    missing = len(array.shape) - sum(item is not None and item is not ... for item in items)
    ellipsis = next((k for k, item in enumerate(items) if item is ...), len(items))
    items[ellipsis : ellipsis + 1] = [Slice((None, None, None))] * missing
    index: list[Expr] = []
    shape: list[Expr] = []
    for item in items:
        if item is None:
            shape.append(1)
        elif isinstance(item, Slice):
            start, step, length = _resolve_slice(writer, item, array.shape[len(index)])
            index.append(add(start, multiply(step, axis(len(shape)))))
            shape.append(length)
        else:
            index.append(checked_position(writer, as_number(item), array, len(index)))
    return array.reindexed(index, shape)


def transposed(array: ArrayValue, order: Sequence[int] | None = None) -> ArrayValue:
    """Return an array with its axes in another order, which is the reverse by default."""
    rank = len(array.shape)
    order = normalize_axis_tuple(order, rank) if order else range(rank)[::-1]
    return array.reindexed([axis(order.index(k)) for k in range(rank)], [array.shape[k] for k in order])


def with_new_axes(array: ArrayValue, where: int | tuple[int, ...]) -> ArrayValue:
    """Return an array with axes of one element inserted, as `np.expand_dims` does."""
    rank = len(array.shape) + (len(where) if isinstance(where, tuple) else 1)
    new_axes = normalize_axis_tuple(where, rank)
    extents = dict(zip((k for k in range(rank) if k not in new_axes), array.shape, strict=True))
    return array.reindexed([axis(k) for k in extents], [extents.get(k, 1) for k in range(rank)])


def size_of(writer: Writer, shape: Sequence[Expr]) -> Expr:
    """Return the number of elements of a shape."""
    return writer.as_extent(multiply(1, *shape))


def size_overflows(writer: Writer, shape: Sequence[Expr]) -> Expr:
    """Return the condition that a shape of extents that are not negative has too many elements for an int64."""
    if sum(extent != 1 for extent in shape) < 2:
        return FALSE
    size = size_of(writer, shape)
    if isinstance(size, int):
        return TRUE if size >= 2**63 else FALSE
    if writer.sizes.is_affine(size):
        is_small = sum(map(abs, terms(size).values())) * LARGEST_SIZE < 2**63
        if is_small or writer.holds(size, "<", 2**62):
            return FALSE
    estimate = p.Product(tuple(writer.cast(Number(extent), WEAK_FLOAT) for extent in shape))
    return p.Comparison(estimate, ">=", constant(2.0**63))


def checked_size(writer: Writer, shape: Sequence[Expr]) -> Expr:
    """Return the number of elements of an array. One that is never allocated may have more than NumPy allows."""
    writer.exits.check_arithmetic(size_overflows(writer, shape), ValueError, "array is too big")
    return size_of(writer, shape)


def flat_position(index: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """Return the position of an element in C order."""
    flat: Expr = 0
    for position, extent in zip(index, shape, strict=True):
        flat = add(multiply(flat, extent), position)
    return flat
