"""The intrinsic functions that take whole arrays: reductions, products and rearrangements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import pymbolic.primitives as p

from kernelgen.frontend.fortran.arithmetic import Arithmetic, call, choice, require
from kernelgen.frontend.fortran.elementals import kind_from
from kernelgen.frontend.fortran.folding import folded
from kernelgen.frontend.fortran.syntax import Category, OutsideSubset
from kernelgen.frontend.fortran.values import INTEGER, LOGICAL, Index, Type, Value, in_element_order, literal, scalar
from kernelgen.frontend.fortran.writer import Writer
from kernelgen.ir.data import Temporary
from kernelgen.ir.expr import Expr, Neutral, Reduction, TypeCast, access, mentioned
from kernelgen.ir.linear import FALSE, TRUE, add, all_of, compare, multiply, simplify
from kernelgen.ir.numtype import NumType

_NUMBERS = (Category.INTEGER, Category.REAL, Category.COMPLEX)
_MOST_WRITTEN_OUT = 27


def accumulator(writer: Writer, stem: str, type_: NumType, operation: str) -> Expr:
    """Start a reduction whose terms may be taken in any order, and return the variable that they go into."""
    name, loops = writer.fresh_name(f"acc_{stem}"), writer.nest.loops
    writer.temporaries[name] = Temporary(
        name, type_, (), is_vouched_for=True, instance_axes=len(loops), is_accumulator=True
    )
    variable = access(name, map(p.Variable, loops))
    writer.emit(variable, Neutral(operation), phase=-2)
    return variable


def _reduced(arithmetic: Arithmetic, operation: str, terms: Value) -> Value:
    """Return the reduction of all elements. Short constant arrays are written out, so that constants can use it."""
    writer, type_ = arithmetic.writer, terms.type
    extents = [extent for extent in terms.shape if isinstance(extent, int) and extent > 0]
    if len(extents) == len(terms.shape) and math.prod(extents) <= _MOST_WRITTEN_OUT:
        elements = list(map(terms.element, in_element_order(extents)))
        if operation in ("min", "max"):
            node = p.Min if operation == "min" else p.Max
            return arithmetic.integer(type_, node(tuple(e.expr for e in elements))) if elements[1:] else elements[0]
        operator = {"sum": "+", "product": "*", "any": ".or.", "all": ".and."}[operation]
        return functools.reduce(functools.partial(arithmetic.operation, operator), elements)
    outer = writer.nest
    with writer.attempt() as steps, writer.over(terms.shape) as index:
        term = terms.at(index) if type_.is_floating else TypeCast(type_.computed, terms.at(index))
        inner = writer.nest
    if inner.domain.is_empty:
        return scalar(type_, literal({"product": 1, "all": 1}.get(operation, 0), type_))
    if not steps and inner.predicates == outer.predicates:
        total: Expr = Reduction(operation, inner.loops[len(outer.loops) :], term, inner.domain)
        return scalar(type_, TypeCast(type_.computed, total) if type_.category is Category.INTEGER else total)
    total = accumulator(writer, operation, type_.computed, operation)
    writer.keep(steps)
    with writer.inside(inner):
        writer.emit(total, term, accumulates=operation, phase=-1)
    return scalar(type_, writer.captured(operation, type_.computed, total))


def _axis(array: Value, dim: Value, rank: int | None = None) -> int:
    axis = int(folded(dim.expr)) - 1
    if not 0 <= axis < (rank or len(array.shape)):
        raise OutsideSubset(f"an array of rank {len(array.shape)} has no dimension {axis + 1}")
    return axis


def _along(array: Value, dim: Value | None, type_: Type, function: Callable[[Value], Value]) -> Value:
    """Apply a function from an array to a scalar, to all of `array` or to each of its lines along `dim`."""
    if not array.shape:
        raise OutsideSubset("a function of an array is given a scalar")
    if dim is None:
        return function(array)
    axis = _axis(array, dim)

    def at(index: Index) -> Expr:
        line = Value(array.type, lambda k: array.at((*index[:axis], *k, *index[axis:])), (array.shape[axis],))
        return function(line).expr

    rest = (*array.shape[:axis], *array.shape[axis + 1 :])
    return Value(type_, at, rest) if rest else scalar(type_, at(()))


def _masked(arithmetic: Arithmetic, array: Value, mask: Value | None, neutral: object) -> Value:
    if mask is None:
        return array
    require(mask, "a mask", Category.LOGICAL)
    other = literal(neutral, array.type)
    return arithmetic.elementwise(lambda x, test: scalar(x.type, choice(test.expr, x.expr, other)), array, mask)


def _sorted_arguments(dim: Value | None, mask: Value | None) -> tuple[Value | None, Value | None]:
    """In `sum(a, a > 0)`, the mask stands in the place of `dim`."""
    return (None, dim) if dim and dim.type.category is Category.LOGICAL else (dim, mask)


def _total(
    operation: str, arithmetic: Arithmetic, array: Value, dim: Value | None = None, mask: Value | None = None
) -> Value:
    require(array, operation, *_NUMBERS)
    dim, mask = _sorted_arguments(dim, mask)
    terms = _masked(arithmetic, array, mask, int(operation == "product"))
    return _along(terms, dim, array.type, functools.partial(_reduced, arithmetic, operation))


def _extreme(
    operation: str, arithmetic: Arithmetic, array: Value, dim: Value | None = None, mask: Value | None = None
) -> Value:
    require(array, f"{operation}val", Category.INTEGER, Category.REAL)
    dim, mask = _sorted_arguments(dim, mask)
    limits = np.finfo(array.type.computed.dtype) if array.type.is_floating else np.iinfo(array.type.computed.dtype)
    of_none = limits.max if operation == "min" else limits.min

    def of_line(line: Value) -> Value:
        has_terms = all_of(
            compare(extent, ">", 0) for extent in line.shape if not arithmetic.writer.knows(extent, ">", 0)
        )
        return scalar(
            line.type, choice(has_terms, _reduced(arithmetic, operation, line).expr, literal(of_none, line.type))
        )

    if mask is None or not array.type.is_floating:
        return _along(_masked(arithmetic, array, mask, of_none), dim, array.type, of_line)
    # The result for no elements is no neutral value, since an infinity lies beyond it.
    found = _along(_masked(arithmetic, array, mask, math.copysign(math.inf, of_none)), dim, array.type, of_line)
    has_terms = _quantified("any", arithmetic, arithmetic.elementwise(lambda _, test: test, array, mask), dim)
    return _masked(arithmetic, found, has_terms, of_none)


def _quantified(operation: str, arithmetic: Arithmetic, mask: Value, dim: Value | None = None) -> Value:
    require(mask, operation, Category.LOGICAL)
    return _along(mask, dim, LOGICAL, functools.partial(_reduced, arithmetic, operation))


def _count(arithmetic: Arithmetic, mask: Value, dim: Value | None = None, kind: Value | None = None) -> Value:
    require(mask, "count", Category.LOGICAL)
    type_ = Type(Category.INTEGER, kind_from(kind, 4))
    return _total("sum", arithmetic, Value(type_, lambda k: TypeCast(type_.computed, mask.at(k)), mask.shape), dim)


def _location(
    relation: str, arithmetic: Arithmetic, array: Value, dim: Value | None = None, mask: Value | None = None
) -> Value:
    """Return where the first extreme is. As in gfortran, a NaN is chosen only if there is nothing else."""
    require(array, "minloc or maxloc", Category.INTEGER, Category.REAL)
    dim, mask = _sorted_arguments(dim, mask)
    writer = arithmetic.writer
    if not array.shape or (dim and len(array.shape) > 1):
        raise OutsideSubset("minloc and maxloc take dim only for a vector")
    best = writer.captured("best", array.type.computed, literal(0, array.type))
    found = [writer.captured("location", INTEGER.computed, 0) for _ in array.shape]
    with writer.over(array.shape) as index, writer.inside(writer.where(writer.test(mask.at(index) if mask else TRUE))):
        x = arithmetic.held(array.element(index)).expr
        ends_nans = (
            p.LogicalAnd((p.Comparison(best, "!=", best), p.Comparison(x, "==", x)))
            if array.type.is_floating
            else FALSE
        )
        is_better = p.LogicalOr((p.Comparison(found[0], "==", 0), p.Comparison(x, relation, best), ends_nans))
        with writer.inside(writer.where(writer.test(is_better))):
            writer.emit(best, x)
            for variable, position in zip(found, index, strict=True):
                writer.emit(variable, add(position, 1))
    return scalar(INTEGER, found[0]) if dim else listed(INTEGER, found)


def listed(type_: Type, elements: list[Expr]) -> Value:
    """Return the vector of some expressions."""

    def between(low: int, high: int, position: Expr) -> Expr:
        middle = (low + high) // 2
        if high - low == 1:
            return elements[low]
        return choice(compare(position, "<", middle), between(low, middle, position), between(middle, high, position))

    return Value(
        type_, lambda index: between(0, len(elements), index[0]) if elements else literal(0, type_), (len(elements),)
    )


def _dot_product(arithmetic: Arithmetic, vector_a: Value, vector_b: Value) -> Value:
    def term(x: Value, y: Value) -> Value:
        return arithmetic.operation(
            "*", scalar(x.type, call("conj", x.expr)) if x.type.category is Category.COMPLEX else x, y
        )

    return _total("sum", arithmetic, arithmetic.elementwise(term, vector_a, vector_b))


def _matmul(arithmetic: Arithmetic, a: Value, b: Value) -> Value:
    if {len(a.shape), len(b.shape)} not in ({2}, {1, 2}):
        raise OutsideSubset("matmul needs two matrices, or a matrix and a vector")
    rows, columns = a.shape[:-1], b.shape[1:]
    multiplied = functools.partial(arithmetic.operation, "*")

    def at(index: Index) -> Expr:
        row = Value(a.type, lambda k: a.at((*index[: len(rows)], *k)), a.shape[-1:])
        column = Value(b.type, lambda k: b.at((*k, *index[len(rows) :])), b.shape[:1])
        return _total("sum", arithmetic, arithmetic.elementwise(multiplied, row, column)).expr

    types = (Value(each.type, each.at, (1,)) for each in (a, b))
    return Value(arithmetic.elementwise(multiplied, *types).type, at, (*rows, *columns))


def _transpose(_: Arithmetic, matrix: Value) -> Value:
    if len(matrix.shape) != 2:
        raise OutsideSubset("transpose needs a matrix")
    return Value(matrix.type, lambda index: matrix.at(index[::-1]), matrix.shape[::-1])


def _spread(arithmetic: Arithmetic, source: Value, dim: Value, ncopies: Value) -> Value:
    axis, source = _axis(source, dim, len(source.shape) + 1), source if source.shape else arithmetic.held(source)
    shape = (*source.shape[:axis], arithmetic.writer.linear(ncopies.expr, None), *source.shape[axis:])
    return Value(source.type, lambda index: source.at((*index[:axis], *index[axis + 1 :])), shape)


def _cshift(arithmetic: Arithmetic, array: Value, shift: Value, dim: Value | None = None) -> Value:
    if shift.shape:
        raise OutsideSubset("cshift is supported for one shift, and not for an array of them")
    axis, offset = _axis(array, dim or scalar(INTEGER, 1)), arithmetic.writer.linear(shift.expr, None)

    def at(index: Index) -> Expr:
        wrapped = arithmetic.modulo(scalar(INTEGER, add(index[axis], offset)), scalar(INTEGER, array.shape[axis]))
        return array.at((*index[:axis], arithmetic.writer.linear(wrapped.expr), *index[axis + 1 :]))

    return Value(array.type, at, array.shape)


def _reshape(arithmetic: Arithmetic, source: Value, shape: Value) -> Value:
    if len(shape.shape) != 1 or not source.shape:
        raise OutsideSubset("reshape needs an array and a vector of extents")
    extents = tuple(arithmetic.writer.linear(shape.at((k,)), None) for k in range(int(folded(shape.shape[0]))))

    def at(index: Index) -> Expr:
        rest, position = add(*(multiply(k, *extents[:axis]) for axis, k in enumerate(index))), []
        for extent in source.shape[:-1]:
            position.append(simplify(p.Remainder(rest, extent)))
            rest = simplify(p.FloorDiv(rest, extent))
        return source.at((*position, rest))

    if not arithmetic.writer.parameters >= mentioned(*extents, *source.shape):
        raise OutsideSubset("reshape is supported only for extents that stay the same")
    return Value(source.type, at, extents)


def _norm2(arithmetic: Arithmetic, x: Value, dim: Value | None = None) -> Value:
    """Scale the squares by the largest, since the norm must not overflow where they would."""
    require(x, "norm2", Category.REAL)

    def of_line(line: Value) -> Value:
        sizes = Value(x.type, lambda index: call("abs", line.at(index)), line.shape)
        limits = np.finfo(x.type.computed.dtype)
        largest = p.Max((_reduced(arithmetic, "max", sizes).expr, literal(limits.tiny, x.type)))
        scale = arithmetic.held(scalar(x.type, p.Min((largest, literal(limits.max, x.type)))), "scale").expr
        squares = Value(x.type, lambda index: p.Power(p.Quotient(line.at(index), scale), 2), line.shape)
        return scalar(x.type, p.Product((scale, call("sqrt", _reduced(arithmetic, "sum", squares).expr))))

    return _along(x, dim, x.type, of_line)


_partial = functools.partial
# Each function with its keywords, and how many of those it needs.
TRANSFORMATIONALS: dict[str, tuple[Callable[..., Value], str, int]] = {
    "sum": (_partial(_total, "sum"), "array dim mask", 1),
    "product": (_partial(_total, "product"), "array dim mask", 1),
    "minval": (_partial(_extreme, "min"), "array dim mask", 1),
    "maxval": (_partial(_extreme, "max"), "array dim mask", 1),
    "minloc": (_partial(_location, "<"), "array dim mask", 1),
    "maxloc": (_partial(_location, ">"), "array dim mask", 1),
    "any": (_partial(_quantified, "any"), "mask dim", 1),
    "all": (_partial(_quantified, "all"), "mask dim", 1),
    "count": (_count, "mask dim kind", 1),
    "dot_product": (_dot_product, "vector_a vector_b", 2),
    "matmul": (_matmul, "matrix_a matrix_b", 2),
    "norm2": (_norm2, "x dim", 1),
    "transpose": (_transpose, "matrix", 1),
    "spread": (_spread, "source dim ncopies", 3),
    "cshift": (_cshift, "array shift dim", 2),
    "reshape": (_reshape, "source shape", 2),
}
