"""A cheap analysis of signs and magnitudes, which lets checks of arithmetic be left out.

All answers are conservative. A NaN passes every test here, since it fails no check.
"""

from __future__ import annotations

import math

import pymbolic.primitives as p

from kernelgen.analysis.types import type_of
from kernelgen.frontend.python.lowering.values import Number, constant_in
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.ir.expr import Expr, Minus, Negative, TypeCast, is_access, mentioned, parts, walk
from kernelgen.ir.linear import from_terms, terms
from kernelgen.ir.numtype import INDEX, NumType

# How deep into an expression the analysis looks.
_MOST_STEPS = 8
_CONDITIONS = (p.Comparison, p.LogicalAnd, p.LogicalOr, p.LogicalNot)


def _definition_of(writer: Writer, expr: Expr) -> Expr:
    """Return the value of a variable that is assigned once, and any other expression as it is."""
    buffer = writer.buffers.get(expr.name) if isinstance(expr, p.Variable) else None
    return expr if not buffer or buffer.is_mutable or buffer.definition is None else buffer.definition


def type_in(writer: Writer, expr: Expr) -> NumType:
    """Return an expression's type. A name that is no buffer and no scalar argument is a loop or a size."""
    types = {
        name: writer.buffers[name].type if name in writer.buffers else writer.scalar_arguments.get(name, INDEX)
        for name in mentioned(expr)
    }
    return type_of(expr, types) or INDEX


def _may_wrap(writer: Writer, expr: Expr) -> bool:
    """Return whether an expression is signed arithmetic on data, in which `x*x` and `abs(x)` can be negative."""
    is_abs = isinstance(expr, p.Call) and expr.function == p.Variable("abs")
    grows = is_abs or isinstance(expr, (p.Sum, p.Product, p.Power))
    return grows and not writer.sizes.is_index(expr) and type_in(writer, expr).kind == "i"


def _cast_keeps_sign(writer: Writer, cast: TypeCast) -> bool:
    return cast.type.kind == "f" or (cast.type.dtype == "int64" and type_in(writer, cast.child).dtype != "uint64")


def is_nonnegative(writer: Writer, expr: Expr, steps: int = _MOST_STEPS) -> bool:
    """Return whether an expression is sure not to be negative."""

    def holds_of(child: Expr) -> bool:
        return not isinstance(child, Minus) and is_nonnegative(writer, child, steps - 1)

    def each(*children: Expr) -> list[bool]:
        """Ask about every child, since each question may add an assumption on the sizes."""
        return [holds_of(child) for child in children]

    expr = _definition_of(writer, expr)
    if (known := constant_in(expr)) is not None:
        return isinstance(known, (int, float)) and known >= 0
    if writer.sizes.is_affine(expr):
        return isinstance(expr, _CONDITIONS) or writer.holds(expr, ">=", 0)
    if not steps or _may_wrap(writer, expr):
        return False
    match expr:
        case p.Sum() if writer.sizes.is_index(expr):
            coefficients = terms(expr)
            affine = from_terms({term: c for term, c in coefficients.items() if writer.sizes.is_affine(term)})
            rest = {term: c for term, c in coefficients.items() if not writer.sizes.is_affine(term)}
            return all(c > 0 for c in rest.values()) and all(each(*rest, affine))
        case p.Product((left, right)) if left == right:
            return True
        case p.Sum(children) | p.Product(children) | p.Min(children):
            return all(each(*children))
        case p.Max(children) | p.BitwiseAnd(children):
            return any(each(*children))
        case p.Quotient(left, right) | p.FloorDiv(left, right) | p.If(_, left, right):
            return all(each(left, right))
        case p.Remainder(_, operand) | p.RightShift(operand, _):
            return holds_of(operand)
        case p.Power(base, exponent):
            power = constant_in(exponent)
            return (isinstance(power, (int, float)) and power % 2 == 0) or holds_of(base)
        case p.Call(p.Variable(name)):
            return name in ("abs", "fabs", "sqrt", "exp", "cosh", "hypot")
        case TypeCast(target, child):
            return target.kind in "bu" or (_cast_keeps_sign(writer, expr) and holds_of(child))
    buffer = writer.buffers.get(parts(expr)[0]) if is_access(expr) else None
    return buffer is not None and buffer.type.kind in "bu"


def is_positive(writer: Writer, expr: Expr, steps: int = _MOST_STEPS) -> bool:
    """Return whether an expression is sure to be greater than zero."""
    expr = _definition_of(writer, expr)
    if (known := constant_in(expr)) is not None:
        return isinstance(known, (int, float)) and known > 0
    if writer.sizes.is_affine(expr):
        return not isinstance(expr, _CONDITIONS) and writer.holds(expr, ">", 0)
    if not steps:
        return False
    match expr:
        case p.Sum(children) if is_nonnegative(writer, expr):
            return any(is_positive(writer, child, steps - 1) for child in children)
        case p.Call(p.Variable("sqrt"), (child,)):
            return is_positive(writer, child, steps - 1)
        case TypeCast(target, child):
            return target.dtype == "float64" and is_positive(writer, child, steps - 1)
    return False


def magnitude_bound(writer: Writer, value: Number) -> float:
    """Return a bound on a number's magnitude, or infinity."""
    if value.type.kind in "biu":
        return float(value.bounds.magnitude)
    return _magnitude_bound(writer, value.expr, _MOST_STEPS)


def _magnitude_bound(writer: Writer, expr: Expr, steps: int) -> float:
    def bound(child: Expr) -> float:
        return _magnitude_bound(writer, child, steps - 1) if steps else math.inf

    if is_access(expr) and (buffer := writer.buffers.get(parts(expr)[0])) and buffer.type.kind in "biu":
        return 2.0**64
    expr = _definition_of(writer, expr)
    if (known := constant_in(expr)) is not None:
        return math.hypot(known.real, known.imag) if known == known else 0.0
    if writer.sizes.is_index(expr):
        return 2.0**64
    match expr:
        case TypeCast(target, _) if target.kind in "biu":
            return 2.0**64
        case TypeCast(target, child):
            magnitude = bound(child)
            is_double = target.dtype.itemsize > 8 or target.dtype == "f8"
            return magnitude if is_double or magnitude < 2.0**127 else math.inf
        case Minus(child) | Negative(child) | p.Call(p.Variable("abs" | "fabs"), (child,)):
            return bound(child)
        case p.Sum(children):
            return sum(map(bound, children))
        case p.Product(children):
            return math.prod(max(bound(child), 1.0) for child in children)
        case p.Quotient(left, right):
            divisor = _definition_of(writer, right)
            is_integer = (
                isinstance(divisor, TypeCast) and writer.sizes.is_index(divisor.child) and is_positive(writer, divisor)
            )
            size = abs(constant_in(divisor) or 0) or float(is_integer)
            return bound(left) / size if size else math.inf
        case p.Call(p.Variable("sin" | "cos" | "tanh" | "erf" | "atan" | "atan2" | "asin" | "acos"), operands):
            return math.pi if all(_is_real(writer, operand) for operand in operands) else math.inf
    return math.inf


def _is_real(writer: Writer, expr: Expr) -> bool:
    """Return whether an expression has no complex buffer, cast or literal in it."""

    def is_complex(node: Expr) -> bool:
        if is_access(node) and (buffer := writer.buffers.get(parts(node)[0])):
            return buffer.type.kind == "c"
        if isinstance(node, TypeCast):
            return node.type.kind == "c"
        return isinstance(constant_in(node), complex)

    return not any(map(is_complex, walk(expr)))
