"""The lowerings of reductions of arrays, and of searches for their extremes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pymbolic.primitives as p
from numpy.lib.array_utils import normalize_axis_tuple

from kernelgen.analysis.types import reduction_type
from kernelgen.frontend.python.graph import Unsupported
from kernelgen.frontend.python.kinds import INT64, ArrayKind
from kernelgen.frontend.python.lowering import numbers
from kernelgen.frontend.python.lowering.arrays import as_array, elementwise
from kernelgen.frontend.python.lowering.layouts import Layout, with_all_axes
from kernelgen.frontend.python.lowering.values import (
    ArrayValue,
    Number,
    Numeric,
    NumericKind,
    Value,
    axes,
    constant_axes,
    expect,
    python_constant,
)
from kernelgen.frontend.python.lowering.views import flat_position, size_of
from kernelgen.frontend.python.lowering.writer import Nest, NestKind, Writer
from kernelgen.ir.expr import Expr, Reduction
from kernelgen.ir.linear import all_of, compare
from kernelgen.ir.numtype import BOOL, WEAK_FLOAT, NumType, promote
from kernelgen.polyhedra.region import Region


def reduce_over(
    writer: Writer,
    operation: str,
    lengths: Sequence[Expr],
    term: Callable[[Sequence[Expr]], Expr],
    is_ordered: bool = False,
) -> Expr:
    """Return the reduction of `term(index)` over new loops with the given trip counts."""
    loops = writer.loop_names(operation, len(lengths))
    declared = [writer.declare_loop(loop, 0, length) for loop, length in zip(loops, lengths, strict=True)]
    value = term(tuple(map(p.Variable, loops)))
    if not loops:
        return value
    writer.nests.append(Nest(loops, writer.place, NestKind.REDUCTION, is_ordered=is_ordered))
    domain = Region.intersection(region for region, _ in declared)
    return Reduction(operation, loops, value, domain, tuple(bound for _, bounds in declared for bound in bounds))


def as_result(
    writer: Writer, result: NumericKind, element: Number, shape: Sequence[Expr], layout: Layout = ()
) -> Numeric:
    """Return a lazy array of some element, or if the result is a number, that number evaluated."""
    expr = writer.cast(element, result.type)
    if isinstance(result, ArrayKind):
        return ArrayValue(expr, tuple(shape), result.type).with_layout(with_all_axes(layout, len(shape)))
    return writer.evaluate(Number(expr, result.type), "total")


class _ReducedAxes:
    """An array's axes, divided into those that are reduced and those that the result has."""

    def __init__(self, writer: Writer, a: Value, along: Value, keepdims: Value) -> None:
        self.array = array = as_array(writer, a)
        rank = len(array.shape)
        reduces_all = along is None or not rank
        self.reduced = list(range(rank)) if reduces_all else sorted(normalize_axis_tuple(constant_axes(along), rank))
        self.remaining = [k for k in range(rank) if python_constant(keepdims) or k not in self.reduced]
        # The extents of the reduced axes, and the shape and the layout of the result.
        self.lengths = [array.shape[k] for k in self.reduced]
        self.shape = [1 if k in self.reduced else array.shape[k] for k in self.remaining]
        self.layout = tuple(self.remaining.index(k) for k in array.layout if k not in self.reduced)

    def term(self, inner: Sequence[Expr], outer: Sequence[Expr] | None = None) -> Number:
        """Return the element at `inner` on the reduced axes, and at `outer` or the placeholders on the others."""
        index = dict(zip(self.remaining, axes(len(self.remaining)) if outer is None else outer, strict=True))
        index |= dict(zip(self.reduced, inner, strict=True))
        return self.array.at([index[k] for k in sorted(index)])

    def require_elements(self, writer: Writer, name: str) -> None:
        """Check that no reduced axis is empty."""
        for length in self.lengths:
            writer.exits.check(compare(length, "<=", 0), ValueError, f"{name} of an empty array")


def reduction(operation: str, is_mean: bool = False) -> Callable[..., Value]:
    """Return the lowering of `np.sum`, `np.min` or the like, for an operation of the IR's reductions."""

    def lower(
        writer: Writer,
        result: NumericKind,
        a: Value,
        axis: Value = None,
        dtype: Value = None,
        *,
        keepdims: Value = False,
    ) -> Value:
        # The functions that take no dtype have `out` in its place.
        if isinstance(dtype, ArrayValue):
            raise Unsupported(f"{operation} is not supported with `out`; assign its result")
        along, result_type = _ReducedAxes(writer, a, axis, keepdims), result.type
        if operation in ("min", "max"):
            along.require_elements(writer, operation)
        working_type = reduction_type("sum", result_type) if result_type.kind in "iu" else result_type
        if operation == "sum" and result_type.kind in "fc":
            # NumPy adds in pairs, which is far more accurate than a plain float32 sum.
            working_type = promote(result_type, NumType(np.dtype(np.float64)))

        def term(index: Sequence[Expr]) -> Expr:
            return writer.cast(
                Number(numbers.convert(writer, result_type, along.term(index)), result_type), working_type
            )

        total = Number(reduce_over(writer, operation, along.lengths, term), working_type)
        if is_mean:
            total = Number(
                p.Quotient(total.expr, writer.cast(Number(size_of(writer, along.lengths)), working_type)), working_type
            )
        return as_result(writer, result, total, along.shape, along.layout)

    return lower


def python_sum(writer: Writer, result: NumericKind, a: Value, start: Value = None, /) -> Value:
    """Lower Python's `sum`, which adds from left to right."""
    if isinstance(a, tuple):
        total: Value = start or Number(0)
        for item in a:
            total = elementwise(writer, result, numbers.add, total, item)
        return total
    if start is not None or not isinstance(a, ArrayValue):
        raise Unsupported("sum takes an array alone, or a tuple")
    along = _ReducedAxes(writer, a, Number(0), False)
    expr = reduce_over(
        writer, "sum", along.lengths, lambda index: writer.cast(along.term(index), result.type), is_ordered=True
    )
    sum_type = INT64 if result.type.kind in "iu" else result.type
    return as_result(writer, result, Number(expr, sum_type), along.shape, along.layout)


def _search(
    writer: Writer, along: _ReducedAxes, outer: Sequence[Expr], relation: str, prefers_nan: bool
) -> tuple[Expr, Expr]:
    """Emit a search for the first extreme element. Return the variables that hold it and its flat position."""
    element_type = along.array.type
    best = writer.new_variable("best", element_type, is_mutable=True)
    where = writer.new_variable("where", INT64, is_mutable=True)
    writer.emit(best, writer.cast(Number(0), element_type))
    writer.emit(where, 0)
    loops = writer.loop_names("search", len(along.lengths))
    index = tuple(map(p.Variable, loops))
    with writer.within(writer.loop_scope(loops, along.lengths)):
        item = writer.variable_for(along.term(index, outer), "item")
        reasons = [all_of(compare(position, "==", 0) for position in index), p.Comparison(item, relation, best)]
        if prefers_nan and element_type.kind == "f":
            reasons.append(p.LogicalAnd((p.Comparison(item, "!=", item), p.Comparison(best, "==", best))))
        is_better = writer.variable_for(Number(p.LogicalOr(tuple(reasons)), BOOL), "is_better")
        with writer.where(is_better):
            writer.emit(best, item)
            writer.emit(where, flat_position(index, along.lengths))
    return best, where


def position_of_extreme(relation: str) -> Callable[..., Value]:
    """Return the lowering of `np.argmin` for "<", and of `np.argmax` for ">"."""

    def lower(writer: Writer, result: NumericKind, a: Value, axis: Value = None, *, keepdims: Value = False) -> Value:
        array = as_array(writer, a)
        if array.type.kind == "c":
            raise Unsupported("complex numbers have no order")
        along = _ReducedAxes(writer, array, axis, keepdims)
        along.require_elements(writer, "argmin" if relation == "<" else "argmax")

        def position_at(outer: Sequence[Expr]) -> Number:
            _, position = _search(writer, along, outer, relation, prefers_nan=True)
            return Number(position, result.type)

        if not isinstance(result, ArrayKind):
            return writer.evaluate(position_at(()))
        positions = writer.allocate(along.shape, result.type, "positions")
        writer.fill(positions, position_at)
        return positions

    return lower


def python_extreme(relation: str) -> Callable[..., Value]:
    """Return the lowering of Python's `min` for "<", and of its `max` for ">"."""

    def lower(writer: Writer, result: NumericKind, first: Value, /, *others: Value) -> Value:
        if others:
            candidates = (first, *others)
        elif isinstance(first, tuple):
            candidates = first
        elif isinstance(first, ArrayValue):
            along = _ReducedAxes(writer, first, None, False)
            along.require_elements(writer, "min" if relation == "<" else "max")
            extreme, _ = _search(writer, along, (), relation, prefers_nan=False)
            return writer.evaluate(Number(extreme, result.type))
        else:
            raise Unsupported("min and max take numbers, a tuple or an array")
        best, *rest = candidates
        for other in rest:
            best = elementwise(writer, result, numbers.python_extreme(relation), best, other)
        return Number(writer.cast(expect(Number, best), result.type), result.type)

    return lower


def norm(writer: Writer, result: NumericKind, x: Value, *, axis: Value = None, keepdims: Value = False) -> Value:
    along = _ReducedAxes(writer, x, axis, keepdims)

    def term(index: Sequence[Expr]) -> Expr:
        value = along.term(index)
        size = Number(numbers.absolute(writer, result.type, value), result.type) if value.type.kind == "c" else value
        return p.Power(writer.cast(size, WEAK_FLOAT), 2)

    length = Number(numbers.call("sqrt", reduce_over(writer, "sum", along.lengths, term)), WEAK_FLOAT)
    return as_result(writer, result, length, along.shape, along.layout)
