"""Arithmetic on scalars. Python's numbers, whose types are weak, raise where NumPy's give an infinity or a NaN.

An `Arithmetic` takes the writer, the type of its result and its operands, and returns an expression. It may emit
checks and assignments, unless its operands are elements of lazy arrays. `integers` has the rest of Python's ints.
"""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import pymbolic.primitives as p

from kernelgen.errors import KernelgenError
from kernelgen.frontend.python.intervals import EXACT_AS_FLOAT, SIGNED, Interval, range_of
from kernelgen.frontend.python.kinds import INT64, UINT64
from kernelgen.frontend.python.lowering.conditions import any_of, negation
from kernelgen.frontend.python.lowering.signs import is_nonnegative, is_positive, magnitude_bound
from kernelgen.frontend.python.lowering.values import Number
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.ir.expr import (
    Expr,
    Minus,
    Negative,
    TypeCast,
    constant,
    is_access,
    map_children,
    variables,
    walk,
)
from kernelgen.ir.linear import COMPARISONS, TRUE, simplify, terms
from kernelgen.ir.numtype import BOOL, WEAK_FLOAT, NumType, promote

Arithmetic = Callable[..., Expr]
_MakeBinary = Callable[[Expr, Expr], Expr]
_Connective = type[p.LogicalAnd] | type[p.LogicalOr]
# Index arithmetic never wraps, so it is for expressions that stay far below 2**63.
_LARGEST_COEFFICIENT, _LARGEST_CONSTANT, _MOST_INDEX_NODES = 2**14, 2**48, 40
# Ten to this power is the last that a float holds exactly.
MOST_DECIMALS = 22
NEGATIVE_POWER = "an int to a negative power is a float, which needs a float base or a constant exponent under jit"


def call(name: str, *operands: Expr) -> Expr:
    """Return a call of one of the IR's built-in functions."""
    return p.Call(p.Variable(name), operands)


def wrap_to_int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def simplify_index(writer: Writer, expr: Expr) -> Expr:
    """Simplify an expression if it is index arithmetic.

    If it is long or could overflow, a cast turns it into arithmetic on data instead, which wraps.
    """
    if not writer.sizes.is_index(expr):
        return expr
    simplified = simplify(expr)
    if isinstance(simplified, int):
        return wrap_to_int64(simplified)
    is_small = len(list(walk(simplified))) <= _MOST_INDEX_NODES and all(
        abs(c) <= (_LARGEST_CONSTANT if term == 1 else _LARGEST_COEFFICIENT) for term, c in terms(simplified).items()
    )
    if is_small or isinstance(expr, (p.Comparison, p.LogicalAnd, p.LogicalOr, p.LogicalNot)):
        return simplified
    if isinstance(expr, p.If):
        return TypeCast(INT64, expr)
    positions = itertools.count()
    return map_children(expr, lambda child: TypeCast(INT64, child) if next(positions) == 0 else child)


def truth(writer: Writer, value: Number) -> Expr:
    """Return the condition that a number is true."""
    if value.known is not None:
        return constant(bool(value.known))
    return (
        value.expr
        if value.type.kind == "b"
        else simplify_index(writer, p.Comparison(writer.cast(value, value.type), "!=", 0))
    )


def evaluate_operand(writer: Writer, value: Number) -> Number:
    """Evaluate an operand so that it may be used repeatedly and later, and keep its interval."""
    return replace(writer.evaluate(value), interval=value.interval)


def reusable(writer: Writer, value: Number) -> Number:
    """Return an operand in a form that may appear several times in an expression.

    One that has placeholders in it belongs to a lazy array, and cannot be put into a variable here.
    """
    has_placeholders = any(name.startswith("'") for name in variables(value.expr))
    return value if has_placeholders or is_access(value.expr) else evaluate_operand(writer, value)


def _may_be_negative(writer: Writer, value: Number) -> bool:
    return not (value.type.kind in "biu" and value.bounds.low >= 0) and not is_nonnegative(writer, value.expr)


def _may_be_zero(writer: Writer, value: Number) -> bool:
    is_excluded = value.type.kind in "biu" and not value.bounds.low <= 0 <= value.bounds.high
    return not (is_excluded or value.known or is_positive(writer, value.expr))


def is_outside(writer: Writer, value: Number, limits: Interval) -> Expr:
    """Return the condition that an integer is not within some limits."""
    bounds = value.bounds
    if bounds.high < limits.low or bounds.low > limits.high:
        return TRUE
    tests = []
    if bounds.low < limits.low:
        tests.append(("<", limits.low))
    if bounds.high > limits.high:
        tests.append((">", limits.high))
    # Limits near 2**63 would make no sense to isl, and could overflow in index arithmetic.
    is_far = any(abs(limit) > _LARGEST_CONSTANT for _, limit in tests) and writer.sizes.is_index(value.expr)
    subject = TypeCast(INT64, value.expr) if is_far else value.expr
    return any_of(p.Comparison(subject, relation, _integer_literal(limit)) for relation, limit in tests)


def _integer_literal(value: int) -> Expr:
    return value if value <= SIGNED.high else TypeCast(UINT64, value)


def checked_cast(writer: Writer, value: Number, result_type: NumType) -> Expr:
    """Cast a number, and raise OverflowError for an integer that the type cannot hold, as NumPy does for Python's."""
    if value.type.kind not in "iu" or result_type.kind not in "iu" or value.bounds.within(range_of(result_type)):
        return writer.cast(value, result_type)
    value = reusable(writer, value)
    if value.known is None and not _may_be_negative(writer, value):
        value = replace(value, interval=replace(value.bounds, low=max(value.bounds.low, 0)))
    writer.exits.check_arithmetic(
        is_outside(writer, value, range_of(result_type)),
        OverflowError,
        f"Python integer out of bounds for {result_type.dtype}",
    )
    if value.known_integer is not None:
        value = Number(wrap_to_int64(value.known_integer))
    return writer.cast(value, result_type)


def cast_operands(writer: Writer, result_type: NumType, *values: Number) -> tuple[Expr, ...]:
    """Cast the operands of an operation to its type. Python's ints must fit, while NumPy's wrap."""
    return tuple(
        checked_cast(writer, value, result_type) if value.type.weak else writer.cast(value, result_type)
        for value in values
    )


def _binary(make: _MakeBinary, on_booleans: _Connective | None = None) -> Arithmetic:
    """Return the lowering of an operator that cannot fail. `on_booleans` is its node for a boolean result."""

    def lower(writer: Writer, result_type: NumType, left: Number, right: Number) -> Expr:
        pair = cast_operands(writer, result_type, left, right)
        return simplify_index(writer, on_booleans(pair) if result_type.kind == "b" and on_booleans else make(*pair))

    return lower


def _sum(left: Expr, right: Expr) -> Expr:
    """Return `left + right`. A chain stays flat, since it is computed from left to right anyway."""
    return p.Sum((*left.children, right) if isinstance(left, p.Sum) else (left, right))


def _product(left: Expr, right: Expr) -> Expr:
    return p.Product((*left.children, right) if isinstance(left, p.Product) else (left, right))


add = _binary(_sum, p.LogicalOr)
subtract = _binary(lambda left, right: _sum(left, Minus(right)))
multiply = _binary(_product, p.LogicalAnd)
minimum = _binary(lambda *pair: p.Min(pair), p.LogicalAnd)
maximum = _binary(lambda *pair: p.Max(pair), p.LogicalOr)
bit_and = _binary(lambda *pair: p.BitwiseAnd(pair), p.LogicalAnd)
bit_or = _binary(lambda *pair: p.BitwiseOr(pair), p.LogicalOr)
bit_xor = _binary(lambda *pair: p.BitwiseXor(pair))


def _is_exact_as_float(value: Number) -> bool:
    known = value.known_integer
    return value.bounds.within(EXACT_AS_FLOAT) if known is None else float(known) == known


def _exact_quotient(writer: Writer, left: Number, right: Number) -> Expr:
    """Return `left / right` for Python ints that a float may round. Python rounds only their quotient."""
    divisor = right.known_integer
    is_by_power_of_two = divisor is not None and abs(divisor).bit_count() == 1
    if is_by_power_of_two or left.known == 0:
        return p.Quotient(writer.cast(left, WEAK_FLOAT), writer.cast(right, WEAK_FLOAT))
    magnitudes, signs = [], []
    for value in (reusable(writer, left), reusable(writer, right)):
        may_be_negative = value.bounds.low < 0
        if value.known_integer is not None:
            magnitudes.append(checked_cast(writer, Number(abs(value.known_integer)), UINT64))
        else:
            magnitudes.append(TypeCast(UINT64, call("abs", value.expr) if may_be_negative else value.expr))
        if may_be_negative:
            signs.append(call("copysign", constant(1.0), writer.cast(value, WEAK_FLOAT)))
    quotient = call("quotient", *magnitudes)
    return p.Product((quotient, *signs)) if signs else quotient


def _division(make: _MakeBinary) -> Arithmetic:
    """Return the lowering of `/`, `//` or `%`."""

    def lower(writer: Writer, result_type: NumType, left: Number, right: Number) -> Expr:
        if result_type.weak and _may_be_zero(writer, right):
            right = reusable(writer, right)
            writer.exits.check_arithmetic(negation(truth(writer, right)), ZeroDivisionError, "division by zero")
        if make is p.Quotient and result_type.weak and result_type.kind == "c":
            return call("python_div", writer.cast(left, result_type), writer.cast(right, result_type))
        is_of_ints = (
            make is p.Quotient and result_type == WEAK_FLOAT and left.type.kind in "biu" and right.type.kind in "biu"
        )
        if is_of_ints and not (_is_exact_as_float(left) and _is_exact_as_float(right)):
            return _exact_quotient(writer, left, right)
        pair = cast_operands(writer, result_type, left, right)
        return make(TypeCast(result_type, pair[0]), 0) if pair[1] == 0 else simplify_index(writer, make(*pair))

    return lower


divide, floor_divide, remainder = _division(p.Quotient), _division(p.FloorDiv), _division(p.Remainder)


def _shift(make: _MakeBinary) -> Arithmetic:
    """Return the lowering of `<<` or `>>`. A small constant shift of an index stays index arithmetic."""

    def lower(writer: Writer, result_type: NumType, left: Number, right: Number) -> Expr:
        if result_type.weak and _may_be_negative(writer, right):
            right = reusable(writer, right)
            writer.exits.check_arithmetic(
                p.Comparison(writer.cast(right, INT64), "<", 0), ValueError, "negative shift count"
            )
        value, count = cast_operands(writer, result_type, left, right)
        if isinstance(count, int) and 0 <= count < 14 and writer.sizes.is_index(value):
            return simplify_index(
                writer, p.Product((value, 2**count)) if make is p.LeftShift else p.FloorDiv(value, 2**count)
            )
        return make(value, count)

    return lower


left_shift, right_shift = _shift(p.LeftShift), _shift(p.RightShift)


def raise_on_overflow(
    writer: Writer, result: Expr, result_type: NumType, arguments: Iterable[Number], message: str
) -> Expr:
    """Return a result, and raise OverflowError where finite operands have made it infinite."""
    value = reusable(writer, Number(result, result_type))
    finite = (
        in_operand_type("isfinite")(writer, BOOL, each)
        for each in arguments
        if magnitude_bound(writer, each) == math.inf
    )
    writer.exits.check_arithmetic(
        p.LogicalAnd((in_operand_type("isinf")(writer, BOOL, value), *finite)), OverflowError, message
    )
    return value.expr


def _finiteness_tests(writer: Writer, value: Number) -> list[Expr]:
    """Return the test that a number is finite, or none if it is sure to be."""
    return [call("isfinite", value.expr)] if magnitude_bound(writer, value) == math.inf else []


def _check_power(writer: Writer, result_type: NumType, base: Number, exponent: Number, is_math: bool) -> None:
    """Emit the checks of a power's operands."""
    is_negative = p.Comparison(exponent.expr, "<", 0)
    if result_type.kind in "iu":
        # The exponents in an array are checked by `arrays`, in a loop of their own.
        is_element = any(name.startswith("'axis") for name in variables(exponent.expr))
        if _may_be_negative(writer, exponent) and not is_element:
            writer.exits.check_arithmetic(
                is_negative, KernelgenError if result_type.weak else ValueError, NEGATIVE_POWER
            )
        return
    if result_type.weak and exponent.type.kind == "c":
        real, imaginary = (call(part, exponent.expr) for part in ("real", "imag"))
        is_undefined = p.LogicalOr((p.Comparison(real, "<", 0), p.Comparison(imaginary, "!=", 0)))
        message = "zero to a negative or complex power"
        writer.exits.check_arithmetic(
            p.LogicalAnd((negation(truth(writer, base)), is_undefined)), ZeroDivisionError, message
        )
    elif result_type.weak and _may_be_negative(writer, exponent) and _may_be_zero(writer, base):
        is_finite = _finiteness_tests(writer, exponent) if result_type.kind == "f" else []
        fails = p.LogicalAnd((negation(truth(writer, base)), is_negative, *is_finite))
        writer.exits.check_arithmetic(fails, ValueError if is_math else ZeroDivisionError, "zero to a negative power")
    if result_type == WEAK_FLOAT and not _is_whole(exponent) and _may_be_negative(writer, base):
        is_fraction = p.Comparison(call("floor", exponent.expr), "<", exponent.expr)
        fails = p.LogicalAnd((p.Comparison(base.expr, "<", 0), *_finiteness_tests(writer, base), is_fraction))
        reason = "math domain error" if is_math else "a negative float to a fractional power is complex; use complex()"
        writer.exits.check_arithmetic(fails, ValueError if is_math else KernelgenError, reason)


def _is_whole(value: Number) -> bool:
    return value.type.kind in "biu" or (isinstance(value.known, float) and value.known.is_integer())


def _power_may_overflow(writer: Writer, base: Number, exponent: Number) -> bool:
    if base.type.kind == "c" or exponent.type.kind == "c":
        return True
    known = exponent.known_real
    if known is not None and 0 <= known <= 1:
        return False
    # A float that is near zero overflows under a negative exponent. No int is.
    if base.type.kind == "f" and _may_be_negative(writer, exponent):
        return known is None or known < -0.9
    return (
        math.log(max(magnitude_bound(writer, base), 1)) * magnitude_bound(writer, exponent)
        > math.log(sys.float_info.max) - 1
    )


def power(writer: Writer, result_type: NumType, base: Number, exponent: Number, is_math: bool = False) -> Expr:
    """Lower `base ** exponent`, or with `is_math`, `math.pow`, which raises other exceptions."""
    whole_exponent = exponent.known_real if _is_whole(exponent) else None
    is_tested = (
        result_type.weak
        and result_type.kind in "fc"
        and writer.settings.checks_arithmetic
        and _power_may_overflow(writer, base, exponent)
    )
    if is_tested or whole_exponent is None or whole_exponent < 0:
        base, exponent = reusable(writer, base), reusable(writer, exponent)
    if result_type.kind in "fc":
        base, exponent = (
            Number(writer.cast(x, WEAK_FLOAT), WEAK_FLOAT) if _is_huge(x) else x for x in (base, exponent)
        )
    _check_power(writer, result_type, base, exponent, is_math)
    x, y = cast_operands(writer, result_type, base, exponent)
    result: Expr = p.Power(x, y)
    if whole_exponent is not None and 0 < whole_exponent <= 4:
        count = int(whole_exponent)
        result = simplify_index(writer, p.Product((x,) * count)) if writer.sizes.is_index(x) else p.Power(x, count)
    if not is_tested:
        return result
    message = "math range error" if is_math else "the power is too large"
    return raise_on_overflow(writer, result, result_type, (base, exponent), message)


def _is_huge(value: Number) -> bool:
    """Return whether a number is a constant int that no int64 holds."""
    return value.type.kind == "i" and value.known is not None and not value.bounds.within(SIGNED)


def _compared_with_float(writer: Writer, integer: Number, relation: str, other: Number) -> Expr:
    """Compare an int with a float without rounding the int, as Python does.

    Rounding changes the outcome only where the float equals the rounded int.
    """
    if other.type.kind == "c":
        other = reusable(writer, other)
        same = _compared_with_float(writer, integer, "==", Number(call("real", other.expr), WEAK_FLOAT))
        same = p.LogicalAnd((same, p.Comparison(call("imag", other.expr), "==", 0)))
        return same if relation == "==" else negation(same)
    integer, x = reusable(writer, integer), reusable(writer, other).expr
    rounded_int, holds = writer.cast(integer, WEAK_FLOAT), COMPARISONS[relation]
    if integer.known_integer is not None:
        on_tie = constant(holds(integer.known_integer, float(integer.known_integer)))
    else:
        # The largest ints are rounded to a power of two that their type does not hold.
        is_beyond = p.Comparison(x, ">=", constant(range_of(integer.type).high + 1.0))
        as_int = TypeCast(NumType(integer.type.dtype), p.If(is_beyond, constant(0.0), x))
        on_tie = p.If(is_beyond, constant(holds(0, 1)), p.Comparison(integer.expr, relation, as_int))
    return p.If(p.Comparison(rounded_int, "==", x), on_tie, p.Comparison(rounded_int, relation, x))


def _needs_exact_comparison(writer: Writer, integer: Number, other: Number) -> bool:
    """Return whether these are a Python int and a float whose comparison rounding could change."""
    if not (integer.type.weak and other.type.weak and integer.type.kind in "iu" and other.type.kind in "fc"):
        return False
    is_harmless = other.known is not None and not 2**53 <= abs(other.known) < math.inf
    return not (_is_exact_as_float(integer) or is_harmless or magnitude_bound(writer, other) < 2**53)


def comparison(relation: str) -> Arithmetic:
    """Return the lowering of a comparison."""

    def lower(writer: Writer, result_type: NumType, left: Number, right: Number) -> Expr:
        common = promote(left.type, right.type)
        if _needs_exact_comparison(writer, left, right):
            return _compared_with_float(writer, left, relation, right)
        if _needs_exact_comparison(writer, right, left):
            return _compared_with_float(writer, right, relation.translate(str.maketrans("<>", "><")), left)
        if left.type.kind in "biu" and right.type.kind in "biu" and (_is_huge(left) or _is_huge(right)):
            one, other = left.bounds, right.bounds
            if one.high < other.low or other.high < one.low or one.low == one.high == other.low == other.high:
                return constant(COMPARISONS[relation](one.low, other.low))

        def side(value: Number) -> Expr:
            if left.type.kind in "fc" or right.type.kind in "fc":
                return writer.cast(value, common)
            if _is_huge(value):
                return _integer_literal(value.bounds.low)
            return writer.cast(value, INT64) if value.type.kind == "b" else value.expr

        return simplify_index(writer, p.Comparison(side(left), relation, side(right)))

    return lower


def negative(writer: Writer, result_type: NumType, value: Number) -> Expr:
    return simplify_index(writer, Negative(writer.cast(value, result_type)))


def invert(writer: Writer, result_type: NumType, value: Number) -> Expr:
    return negation(value.expr) if result_type.kind == "b" else p.BitwiseNot(writer.cast(value, result_type))


def absolute(writer: Writer, result_type: NumType, value: Number) -> Expr:
    if result_type.weak and value.type.kind == "c":
        value = reusable(writer, value)
        return raise_on_overflow(writer, call("abs", value.expr), result_type, [value], "absolute value too large")
    operand = writer.cast(value, value.type if value.type.kind == "c" else result_type)
    is_index = result_type.kind == "i" and writer.sizes.is_index(operand)
    return simplify_index(writer, p.Max((operand, Negative(operand)))) if is_index else call("abs", operand)


def sign(writer: Writer, result_type: NumType, value: Number) -> Expr:
    x = writer.cast(reusable(writer, value), result_type)
    if result_type.kind == "c":
        return p.If(p.Comparison(x, "==", 0), x, call("python_div", x, call("abs", x)))
    one, minus_one = (TypeCast(NumType(result_type.dtype), n) for n in (1, -1))
    return p.If(p.Comparison(x, ">", 0), one, p.If(p.Comparison(x, "<", 0), minus_one, call("abs", x)))


def convert(writer: Writer, result_type: NumType, value: Number) -> Expr:
    """Convert a number as `astype` does, without any check."""
    if value.type.kind == "c" and result_type.kind not in "bc":
        value = Number(call("real", value.expr), NumType(np.finfo(value.type.dtype).dtype))
    return truth(writer, value) if result_type.kind == "b" else writer.cast(value, result_type)


def checked_convert(writer: Writer, result_type: NumType, value: Number, is_element: bool = False) -> Expr:
    """Convert a number as `int(x)` or a scalar type does, or with `is_element`, as an assignment to an element does.

    These raise for a value that does not fit in an integer type, though NumPy lets its own scalars wrap in some.
    """
    is_checked = result_type.kind in "iu" and (
        value.type.weak or result_type.weak or (is_element and result_type.kind == "i")
    )
    if not is_checked:
        return convert(writer, result_type, value)
    if value.type.kind != "f":
        return checked_cast(writer, value, result_type)
    value = reusable(writer, value)
    x, limits = writer.cast(value, WEAK_FLOAT), range_of(result_type)
    too_low = min(limits.low - 1.0, math.nextafter(limits.low, -math.inf))
    if value.known_real is not None and too_low < value.known_real < limits.high + 1:
        return writer.cast(value, result_type)
    writer.exits.check_arithmetic(call("isnan", x), ValueError, "cannot convert float NaN to integer")
    fails = p.LogicalOr((p.Comparison(x, "<=", constant(too_low)), p.Comparison(x, ">=", constant(limits.high + 1.0))))
    writer.exits.check_arithmetic(fails, OverflowError, f"cannot convert this float to {result_type.dtype}")
    return TypeCast(NumType(result_type.dtype), x)


def rounding_to_int(name: str) -> Arithmetic:
    """Return the lowering of floor, ceil, trunc or rint as Python has them, with an int for a result."""

    def lower(writer: Writer, result_type: NumType, value: Number) -> Expr:
        if value.type.kind in "biu":
            return writer.cast(value, result_type)
        return checked_convert(writer, result_type, Number(call(name, writer.cast(value, value.type)), value.type))

    return lower


def round_to_places(writer: Writer, value: Number, places: int) -> Expr:
    """Lower Python's `round(value, places)`, which rounds the exact value.

    So where scaling the value gives a half, the rounding error of that product decides.
    """
    x, scale = writer.cast(writer.evaluate(value), WEAK_FLOAT), constant(10.0**places)
    scaled = writer.evaluate(Number(p.Product((x, scale)), WEAK_FLOAT)).expr
    error, nearest = call("fma", x, scale, Negative(scaled)), call("rint", scaled)
    is_half = p.Comparison(call("abs", p.Sum((scaled, Minus(nearest)))), "==", constant(0.5))
    decided = p.If(p.Comparison(error, ">", 0), call("ceil", scaled), call("floor", scaled))
    nearest = p.If(p.LogicalAnd((is_half, p.Comparison(error, "!=", 0))), decided, nearest)
    return p.If(p.Comparison(call("abs", scaled), "<", constant(2.0**53)), p.Quotient(nearest, scale), x)


def in_result_type(name: str) -> Arithmetic:
    """Return the lowering of a built-in function of the IR that is computed in the type of its result."""
    return lambda writer, result_type, *values: call(name, *(writer.cast(value, result_type) for value in values))


def in_operand_type(name: str) -> Arithmetic:
    """Return the lowering of a built-in function whose result has another type, as `isnan` or `real` has."""

    def lower(writer: Writer, result_type: NumType, value: Number) -> Expr:
        is_test = result_type.kind == "b" and name.startswith(("is", "sign"))
        if is_test and value.type.kind == "c":
            halves = tuple(call(name, call(part, value.expr)) for part in ("real", "imag"))
            return p.LogicalAnd(halves) if name == "isfinite" else p.LogicalOr(halves)
        return call(name, writer.cast(value, WEAK_FLOAT if is_test and value.type.kind != "f" else value.type))

    return lower


def python_extreme(relation: str) -> Arithmetic:
    """Return the lowering of Python's `min` for "<", and of its `max` for ">".

    They keep the first of equal numbers, and a NaN only if that is first.
    """

    def lower(writer: Writer, result_type: NumType, first: Number, second: Number) -> Expr:
        if result_type.kind != "f":
            return (minimum if relation == "<" else maximum)(writer, result_type, first, second)
        old, new = (writer.cast(reusable(writer, value), result_type) for value in (first, second))
        return p.If(p.Comparison(new, relation, old), new, old)

    return lower


@functools.cache
def _where_checks_integers() -> bool:
    """Return whether `np.where` refuses a Python int that its result cannot hold. Up to NumPy 2.4 it wraps."""
    try:
        np.where(True, np.uint8(0), -1)
    except OverflowError:
        return True
    return False


def select(writer: Writer, result_type: NumType, condition: Number, then: Number, otherwise: Number) -> Expr:
    """Lower `np.where` for one element."""
    if _where_checks_integers():
        arms = cast_operands(writer, result_type, then, otherwise)
    else:
        arms = writer.cast(then, result_type), writer.cast(otherwise, result_type)
    choice = p.If(truth(writer, condition), *arms)
    if result_type.kind == "b":
        return TypeCast(BOOL, choice)
    return simplify_index(writer, choice) if result_type.kind == "i" else choice


def make_complex(writer: Writer, result_type: NumType, real: Number, imag: Number | None = None) -> Expr:
    """Lower `complex(a, b)`, which is `a + b*1j`, except that no absent part is added as a zero."""
    if imag is None:
        return writer.cast(real, result_type)
    a, b = (writer.cast(reusable(writer, x) if x.type.kind == "c" else x, result_type) for x in (real, imag))
    first = p.Sum((call("real", a), Minus(call("imag", b)))) if imag.type.kind == "c" else a
    second = p.Sum((call("real", b), call("imag", a))) if real.type.kind == "c" else b
    return call("from_parts", *(x if x in (a, b) else TypeCast(NumType(result_type.dtype), x) for x in (first, second)))


def scaled(factor: float) -> Arithmetic:
    """Return the lowering of a multiplication by a constant."""
    return lambda writer, result_type, value: multiply(writer, result_type, value, Number(constant(factor), WEAK_FLOAT))


def logical(connective: _Connective) -> Arithmetic:
    """Return the lowering of `np.logical_and` or `np.logical_or`."""
    return lambda writer, _, *values: connective(tuple(truth(writer, value) for value in values))


def reciprocal(writer: Writer, result_type: NumType, value: Number) -> Expr:
    working_type = result_type if result_type.kind in "fc" else WEAK_FLOAT
    return writer.cast(
        Number(p.Quotient(writer.cast(Number(1), working_type), writer.cast(value, working_type)), working_type),
        result_type,
    )


def c_remainder(writer: Writer, result_type: NumType, left: Number, right: Number) -> Expr:
    """Lower `np.fmod`, whose result has the sign of the dividend."""
    if result_type.kind == "f":
        return in_result_type("fmod")(writer, result_type, left, right)
    x, y = cast_operands(writer, result_type, reusable(writer, left), right)
    rest = p.Remainder(call("abs", x), call("abs", y))
    return p.If(p.Comparison(x, "<", 0), Negative(rest), rest)


def ignoring_nan(name: str) -> Arithmetic:
    """Return the lowering of `np.fmin` or `np.fmax`."""
    on_floats, on_others = in_result_type(name), minimum if name == "fmin" else maximum
    return lambda writer, result_type, *pair: (on_floats if result_type.kind == "f" else on_others)(
        writer, result_type, *pair
    )
