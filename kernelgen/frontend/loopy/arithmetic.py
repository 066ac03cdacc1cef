"""C's arithmetic, which loopy's code has, spelt in kernelgen's, which is NumPy's.

Each value carries its type in C. An operation gets casts only where NumPy's promotion would give another type.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pymbolic.primitives as p

from kernelgen.analysis.types import result_type, working_type
from kernelgen.ir.expr import Expr, Literal, Minus, Negative, TypeCast, constant
from kernelgen.ir.numtype import BOOL, PYTHON_TYPES, WEAK_INT, NumType, promote

INT, FLOAT, DOUBLE = np.dtype(np.int32), np.dtype(np.float32), np.dtype(np.float64)
# The types whose arithmetic wraps. C promotes narrower ones to int.
UNSIGNED = (np.dtype(np.uint32), np.dtype(np.uint64))


@dataclass(frozen=True)
class Value:
    """An expression, with its `dtype` in C and its `type` in kernelgen. Both are None while an input has no dtype.

    They differ for literals and loops, which are weak, and for signed integers that kernelgen holds in 64 bits.
    """

    expr: Expr
    dtype: np.dtype | None
    type: NumType | None

    @staticmethod
    def of(expr: Expr, dtype: np.dtype | None) -> Value:
        return Value(expr, dtype, None if dtype is None else NumType(dtype))


def literal(number: bool | int | float | complex, dtype: np.dtype | None) -> Value:
    """Return a constant of a C type. Without one, it is weak."""
    if dtype is None:
        return Value(constant(number), None, None)
    if dtype in (INT, np.int64, DOUBLE):
        return Value(constant(number), dtype, PYTHON_TYPES[type(number)])
    return Value.of(constant(number) if dtype.kind == "b" else TypeCast(NumType(dtype), constant(number)), dtype)


def _is_wide_enough(held: NumType, dtype: np.dtype) -> bool:
    """Return whether a kernelgen type computes as a C type does. Signed overflow is undefined, so more bits may."""
    return held.dtype == dtype or (held.dtype == np.int64 and dtype == INT)


def cast(value: Value, dtype: np.dtype | None) -> Value:
    """Convert a value as C's cast does. Loops and sizes stay as they are wherever they can, and so stay affine."""
    if dtype is None or dtype.kind == "V" or (value.dtype is not None and value.dtype.kind == "V"):
        return value
    if value.dtype is not None and value.type:
        is_widening = value.dtype == dtype or (value.dtype == INT and dtype == np.int64 and value.type.weak)
        if is_widening and _is_wide_enough(value.type, dtype):
            return Value(value.expr, dtype, value.type)
    return _strong(value, dtype)


def _strong(value: Value, dtype: np.dtype) -> Value:
    if isinstance(value.expr, int) and dtype.kind in "iu":
        return Value.of(TypeCast(NumType(dtype), np.array(value.expr).astype(dtype).item()), dtype)
    return Value.of(value.expr if value.type == NumType(dtype) else TypeCast(NumType(dtype), value.expr), dtype)


@functools.cache
def usual_conversion(left: np.dtype, right: np.dtype) -> np.dtype:
    """Return the type in which C combines two operands."""
    inexact = [dtype for dtype in (left, right) if dtype.kind in "fc"]
    if inexact:
        # loopy converts the operands of a complex operation itself, to NumPy's type.
        return np.result_type(left, right) if "c" in (left.kind, right.kind) else np.result_type(*inexact)
    # Of two integers of one size, the unsigned one wins.
    return max(INT, left, right, key=lambda dtype: (dtype.itemsize, dtype.kind == "u"))


def balanced(left: Value, right: Value) -> tuple[Value, Value, Value]:
    """Convert two operands so that kernelgen combines them as C does. The third value has the result's types."""
    if left.dtype is None or right.dtype is None or not (left.type and right.type):
        return left, right, Value.of(0, None)
    if "V" in (left.dtype.kind, right.dtype.kind):
        return left, right, Value.of(0, left.dtype if left.dtype.kind == "V" else right.dtype)
    dtype = usual_conversion(left.dtype, right.dtype)
    held = promote(left.type, right.type)
    # A negative literal must wrap, which a weak one does not.
    if not _is_wide_enough(held, dtype) or (dtype.kind == "u" and (left.type.weak or right.type.weak)):
        left, right, held = _strong(left, dtype), _strong(right, dtype), NumType(dtype)
    return left, right, Value(0, dtype, held)


def binary(make: Callable[[Expr, Expr], Expr], left: Value, right: Value) -> Value:
    left, right, result = balanced(left, right)
    return Value(make(left.expr, right.expr), result.dtype, result.type)


def promoted(value: Value) -> Value:
    """Apply C's promotion of narrow integers."""
    return (
        cast(value, INT)
        if value.dtype is not None and value.dtype.kind in "biu" and value.dtype.itemsize < 4
        else value
    )


def _is_minus_one(value: Value) -> bool:
    expr = value.expr.child if isinstance(value.expr, TypeCast) else value.expr
    return expr == -1 or expr == Literal("-1.0")


def is_idle_factor(factor: Value, other: Value) -> bool:
    """Return whether a factor or divisor is 1.0, and leaves the other operand's type alone. SymPy's code has many."""
    has_type = other.dtype in (DOUBLE, np.complex128) and other.type is not None and not other.type.weak
    return has_type and factor.expr == Literal("1.0")


def chain(
    node: type[p.Sum | p.Product | p.BitwiseAnd | p.BitwiseOr | p.BitwiseXor], operands: Sequence[Value]
) -> Value:
    """Combine operands from left to right, in one flat node for as long as the type stays."""
    total, *others = operands
    if node is p.Product and others and is_idle_factor(total, others[0]):
        return chain(node, others)
    children = list(total.expr.children) if isinstance(total.expr, node) else [total.expr]
    is_negated = node is p.Product and bool(others) and _is_minus_one(total)
    for position, operand in enumerate(others):
        left, right, result = balanced(total, operand)
        if is_negated and not position:
            # pymbolic spells a minus sign as the factor -1. The operand still takes that factor's type.
            total = cast(operand, result.dtype)
            children = [total.expr]
            continue
        # loopy adds the negated operand. If that is unsigned, it wraps before it is widened.
        wraps = operand.dtype == np.uint32 and result.dtype != np.uint32
        is_subtracted = node is p.Sum and not wraps
        term = Minus(right.expr.child) if is_subtracted and isinstance(right.expr, Negative) else right.expr
        children = [*(children if left is total else [left.expr]), term]
        total = Value(node(tuple(children)), result.dtype, result.type)
    return Value(Negative(total.expr), total.dtype, total.type) if is_negated else total


def _is_test(expr: Expr) -> bool:
    return isinstance(expr, p.Call) and expr.function.name in ("isnan", "isinf", "isfinite")


def truth(value: Value) -> Expr:
    """Return the condition that a value is not zero."""
    if isinstance(value.expr, TypeCast) and _is_test(value.expr.child):
        return value.expr.child
    is_condition = isinstance(value.expr, (p.Comparison, p.LogicalAnd, p.LogicalOr, p.LogicalNot))
    return value.expr if is_condition or (value.type and value.type.kind == "b") else p.Comparison(value.expr, "!=", 0)


def condition(expr: Expr) -> Value:
    return Value(expr, BOOL.dtype, BOOL)


def truncating_quotient(numerator: Expr, denominator: Expr) -> Expr:
    """Return C's quotient of two integers, which rounds towards zero."""
    signs_differ = p.Comparison(p.Comparison(numerator, "<", 0), "!=", p.Comparison(denominator, "<", 0))
    is_inexact = p.Comparison(p.Remainder(numerator, denominator), "!=", 0)
    # Negating the numerator instead would overflow for the least integer.
    floor = p.FloorDiv(numerator, denominator)
    return p.If(p.LogicalAnd((signs_differ, is_inexact)), p.Sum((floor, 1)), floor)


def stored(value: Value, dtype: np.dtype | None) -> Expr:
    """Return the right side of an assignment to a `dtype`. An integer constant that does not fit wraps."""
    if isinstance(value.expr, int) and dtype is not None and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return value.expr if limits.min <= value.expr <= limits.max else _strong(value, dtype).expr
    return value.expr


def operation(node: Expr, operands: Sequence[Value], dtype: np.dtype | None) -> Value:
    """Return a function or a power of converted operands, with the C type `dtype`."""
    types = [operand.type for operand in operands if operand.type]
    if dtype is None or len(types) < len(operands):
        return Value.of(node, None)
    held = result_type(node, working_type(node, types))
    return Value(node, dtype, held) if _is_wide_enough(held, dtype) else Value.of(TypeCast(NumType(dtype), node), dtype)


def power(base: Value, exponent: Value, dtype: np.dtype | None) -> Value:
    """Return a power in the type `dtype`. That of an integer to a negative exponent is truncated."""
    if dtype is None:
        return Value.of(p.Power(base.expr, exponent.expr), None)
    base = _strong(base, dtype)
    if isinstance(exponent.expr, int) and (exponent.expr >= 0 or dtype.kind in "fc"):
        return operation(p.Power(base.expr, exponent.expr), [base, Value(0, INT, WEAK_INT)], dtype)
    if dtype.kind in "fc":
        is_real = exponent.dtype is not None and exponent.dtype.kind != "c"
        exponent = _strong(exponent, np.finfo(dtype).dtype if is_real else dtype)
        return operation(p.Power(base.expr, exponent.expr), [base, exponent], dtype)
    x, n = base.expr, _strong(exponent, np.dtype(np.int64)).expr
    magnitude = TypeCast(NumType(dtype), p.Call(p.Variable("abs"), (n,)))
    is_fraction = p.LogicalAnd((p.Comparison(n, "<", 0), p.Comparison(p.Call(p.Variable("abs"), (x,)), "!=", 1)))
    return Value.of(p.If(is_fraction, 0, p.Power(x, magnitude)), dtype)
