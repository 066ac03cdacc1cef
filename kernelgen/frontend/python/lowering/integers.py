"""Python's integers in 64 bits: each operator gives CPython's value or raises OverflowError.

Between operations an int is an int64, whose bits may stand for a uint64 or for the low bits of a larger value; its
`Goal` in the integer plan says which. As an operand it has its interval, and the type WEAK_UINT if it needs that.
Operators go by the names that `intervals.operator_name` gives them.
"""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable, Sequence

import numpy as np
import pymbolic.primitives as p

from kernelgen.errors import KernelgenError
from kernelgen.frontend.python.integer_plan import Goal
from kernelgen.frontend.python.intervals import (
    GROWING,
    INDEX_RANGE,
    SIGNED,
    TOO_LARGE,
    UNSIGNED,
    Interval,
    apply,
    power_of_two,
)
from kernelgen.frontend.python.kinds import INT64, UINT64, WEAK_UINT
from kernelgen.frontend.python.lowering import numbers
from kernelgen.frontend.python.lowering.conditions import any_of, negation
from kernelgen.frontend.python.lowering.exits import MakeError
from kernelgen.frontend.python.lowering.numbers import call, is_outside
from kernelgen.frontend.python.lowering.values import Number, Residue
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.ir.expr import Expr, Minus, TypeCast, constant, mentioned
from kernelgen.ir.linear import FALSE, TRUE
from kernelgen.ir.numtype import BOOL, WEAK_INT, NumType

_FLOAT32 = NumType(np.dtype(np.float32))
# The operators without any test for overflow.
_UNCHECKED: dict[str, numbers.Arithmetic] = {
    "add": numbers.add, "sub": numbers.subtract, "mul": numbers.multiply, "floordiv": numbers.floor_divide,
    "mod": numbers.remainder, "pow": numbers.power, "lshift": numbers.left_shift, "rshift": numbers.right_shift,
    "and": numbers.bit_and, "or": numbers.bit_or, "xor": numbers.bit_xor, "min": numbers.minimum,
    "max": numbers.maximum, "pos": numbers.convert, "neg": numbers.negative, "invert": numbers.invert,
    "abs": numbers.absolute,
}  # fmt: skip
_DIVISIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "floordiv": p.FloorDiv,
    "mod": p.Remainder,
    "rshift": p.RightShift,
}
# A base of two or more overflows long before this exponent or count, and any other base never does.
_MOST_DOUBLINGS = 130


def with_interval(value: Number, interval: Interval) -> Number:
    """Return a Python int as an operand: with its interval, and as a uint64 if the interval needs that."""
    if interval.low == interval.high and not interval.within(SIGNED):
        return Number(interval.low)
    if not interval.is_unsigned:
        return Number(value.expr, value.type, interval)
    if value.known_integer is not None:
        return Number(value.known_integer % 2**64)
    return Number(TypeCast(UINT64, value.expr), WEAK_UINT, interval)


def low_bits(value: Number) -> Expr:
    """Return the low 64 bits of an integer, as an int64."""
    if value.known_integer is not None:
        return numbers.wrap_to_int64(int(value.known_integer))
    return value.expr if value.type.dtype == np.int64 else TypeCast(INT64, value.expr)


def _as_wrapping(writer: Writer, value: Number) -> Number:
    """Return the low 64 bits in a form that wraps. Arithmetic on loops and scalar arguments alone does not."""
    bits = low_bits(value)
    is_index_arithmetic = (
        value.known is None and not isinstance(bits, TypeCast) and mentioned(bits).isdisjoint(writer.buffers)
    )
    return Number(
        TypeCast(INT64, bits) if is_index_arithmetic else bits, WEAK_INT, value.interval if _is_signed(value) else None
    )


def _is_signed(value: Number) -> bool:
    """Return whether an int64 holds all values that an integer may have."""
    return value.bounds.within(SIGNED)


def _as_uint64(value: Number) -> Expr:
    if value.known_integer is not None:
        return TypeCast(UINT64, value.known_integer % 2**64)
    return value.expr if value.type == WEAK_UINT else TypeCast(UINT64, low_bits(value))


def _overflow_if(writer: Writer, fails: Expr) -> None:
    if fails != FALSE:
        writer.exits.check_arithmetic(fails, OverflowError, TOO_LARGE)


def require_within(writer: Writer, value: Number, limits: Interval, where: Expr = TRUE) -> None:
    """Raise OverflowError unless an integer lies within some limits. The check applies only under `where`."""
    if where == FALSE:
        return
    fails = is_outside(writer, value, limits)
    if fails != FALSE:
        _overflow_if(writer, fails if where == TRUE else p.LogicalAnd((where, fails)))


def checked_low_bits(writer: Writer, value: Number, limits: Interval = SIGNED) -> Number:
    """Return an integer's low 64 bits, and raise OverflowError unless it lies within some limits."""
    if value.type.dtype == np.int64 and value.bounds.within(limits) and _is_signed(value):
        return value
    if not value.bounds.within(limits):
        value = numbers.reusable(writer, value)
    require_within(writer, value, limits)
    return Number(low_bits(value), WEAK_INT, value.bounds.clipped(SIGNED) if limits == SIGNED else None)


def python_int(writer: Writer, value: Number, goal: Goal) -> Number:
    """Lower `int(value)` for an integer of any type."""
    if goal is Goal.LOW_BITS or value.bounds.within(_limits(goal)):
        return Number(writer.cast(value, INT64) if _is_signed(value) else low_bits(value))
    return Number(checked_low_bits(writer, value, _limits(goal)).expr)


def _reach(overflows_at: Callable[[int], bool]) -> int:
    """Return the largest k up to about 2**64 at which a monotone test is false, by bisection."""
    # `bisect` takes no range as long as 2**64, so each half of the bits is found by itself.
    high = bisect.bisect(range(2**32 + 1), False, key=lambda k: overflows_at(k * 2**32)) - 1
    low = bisect.bisect(range(2**32), False, key=lambda k: overflows_at(high * 2**32 + k)) - 1
    return high * 2**32 + low


def _operand_range(name: str, operands: Sequence[Number], limits: Interval) -> tuple[Number, Interval] | None:
    """Return the only operand that is not constant, with the values for which the result stays within limits.

    Return None if there are two such operands, and for a division.
    """
    unknown = [k for k, each in enumerate(operands) if each.known is None]
    if len(unknown) > 1 or name == "floordiv":
        return None
    position = unknown[0] if unknown else 0
    other = int(operands[-1 - position].known_integer or 0)
    match name:
        case "add" | "sub" if name == "add" or position == 0:
            shift = other if name == "add" else -other
            return operands[position], Interval(limits.low - shift, limits.high - shift)
        case "sub" | "neg" | "invert":
            minuend = {"sub": other, "neg": 0, "invert": -1}[name]
            return operands[position], Interval(minuend - limits.high, minuend - limits.low)
        case "abs" | "pos":
            return operands[0], Interval(-limits.high if name == "abs" else limits.low, limits.high)

    def overflows_at(x: int) -> bool:
        left, right = (other, x) if position else (x, other)
        if name != "mul":
            right = min(max(right, 0), _MOST_DOUBLINGS + right % 2)
        return not limits.low <= getattr(operator, name)(left, right) <= limits.high

    # A negative exponent or count is another error, which is not this test's.
    is_count = position == 1 and name != "mul"
    low = SIGNED.low if is_count else -_reach(lambda x: overflows_at(-x))
    return operands[position], Interval(low, _reach(overflows_at))


def has_sign_overflow(name: str, left: Expr, right: Expr, result: Expr) -> Expr:
    """Return the condition that a signed "add" or "sub" has wrapped to `result`, which the three signs show."""
    second = (right, result) if name == "add" else (left, right)
    return p.Comparison(p.BitwiseAnd((p.BitwiseXor((left, result)), p.BitwiseXor(second))), "<", 0)


def overflows(writer: Writer, name: str, operands: Sequence[Number], result: Number, limits: Interval) -> Expr:
    """Return the condition under which an operator's value is not `result`, which has wrapped to some limits."""
    if allowed := _operand_range(name, operands, limits):
        return is_outside(writer, *allowed)
    left, right = operands
    if name == "floordiv":
        return p.LogicalAnd((p.Comparison(left.expr, "==", limits.low), p.Comparison(right.expr, "==", -1)))
    if name == "lshift":
        restored = p.RightShift(result.expr, writer.cast(Number(low_bits(right)), result.type))
        return p.Comparison(restored, "!=", left.expr)
    if limits == SIGNED and name in ("add", "sub") and _is_signed(left) and _is_signed(right):
        a, b = (low_bits(_as_wrapping(writer, each)) for each in operands)
        return has_sign_overflow(name, a, b, result.expr)
    # A wrapped result is off by a multiple of the type's span, which even a float32 estimate shows.
    x, y, wrapped = (TypeCast(_FLOAT32, each.expr) for each in (left, right, result))
    estimates: dict[str, Expr] = {
        "add": p.Sum((x, y)),
        "sub": p.Sum((x, Minus(y))),
        "mul": p.Product((x, y)),
        "pow": p.Power(x, y),
    }
    half_span = TypeCast(_FLOAT32, constant((limits.high - limits.low) / 2))
    return p.Comparison(call("abs", p.Sum((estimates[name], Minus(wrapped)))), ">", half_span)


def _limits(goal: Goal) -> Interval:
    return UNSIGNED if goal is Goal.UNSIGNED else SIGNED


def _wrapping_operator(writer: Writer, name: str, goal: Goal, operands: Sequence[Number]) -> Expr:
    """Lower an operator whose low bits follow from those of its operands, with a test if the goal needs all bits."""
    limits, exact = _limits(goal), apply(name, *(each.bounds for each in operands))
    is_tested = goal is not Goal.LOW_BITS and not exact.within(limits)
    operands = [numbers.reusable(writer, each) if is_tested else each for each in operands]
    if name in ("pow", "lshift"):
        operands[1] = checked_low_bits(writer, operands[1])
    bits = [_as_wrapping(writer, each) for each in operands]
    if all(each.known is not None for each in bits):
        bits[0] = Number(TypeCast(INT64, bits[0].expr))
    is_identity = name == "abs" and operands[0].bounds.low >= 0
    result = bits[0].expr if is_identity else _UNCHECKED[name](writer, WEAK_INT, *bits)

    if is_tested and name in ("and", "or", "xor"):
        _overflow_if(writer, any_of(is_outside(writer, each, limits) for each in operands))
    elif is_tested:
        if sum(each.known is None for each in operands) > 1:
            # The test reads the result.
            result = writer.evaluate(Number(result)).expr
        _overflow_if(writer, overflows(writer, name, operands, with_interval(Number(result), limits), limits))

    if name in ("add", "sub", "mul", "neg") and all(_is_signed(x) and writer.sizes.is_index(x.expr) for x in operands):
        # What is affine stays so, for the sake of the loops and indices that it may become.
        index = _UNCHECKED[name](writer, WEAK_INT, *operands)
        return index if writer.sizes.is_affine(index) else result
    return result


def _extreme(writer: Writer, name: str, goal: Goal, first: Number, second: Number) -> Expr:
    """Lower `min` or `max` of ints that an int64 may not hold. Only the one that is chosen has to fit."""
    first, second = numbers.reusable(writer, first), numbers.reusable(writer, second)
    takes_second = numbers.comparison("<" if name == "min" else ">")(writer, BOOL, second, first)
    limits = _limits(goal)
    if goal is not Goal.LOW_BITS and not apply(name, first.bounds, second.bounds).within(limits):
        choices = ((takes_second, second), (negation(takes_second), first))
        _overflow_if(writer, any_of(p.LogicalAnd((test, is_outside(writer, value, limits))) for test, value in choices))
    return TypeCast(INT64, p.If(takes_second, low_bits(second), low_bits(first)))


def _division(writer: Writer, name: str, goal: Goal, left: Number, right: Number) -> Expr:
    """Lower `//`, `%` and `>>`. Where the left side has wrapped, only its low bits are wanted."""
    shift = power_of_two(right.bounds)
    has_wrapped = not (_is_signed(left) or left.bounds.within(UNSIGNED))
    if name == "mod" and shift is not None and shift <= 64:
        return p.BitwiseAnd((TypeCast(INT64, low_bits(left)), low_bits(Number(2**shift - 1))))
    if name == "floordiv" and shift is not None:
        name, right = "rshift", Number(shift)
    if has_wrapped and left.known is None:
        left = Number(low_bits(left))
    if name != "rshift" and right.bounds.low > UNSIGNED.high:
        rest = checked_low_bits(
            writer, left, _limits(goal) if name == "mod" and not _is_signed(left) else UNSIGNED
        ).expr
        return rest if name == "mod" else 0
    left = numbers.reusable(writer, left)
    right = checked_low_bits(writer, right) if name == "rshift" else numbers.reusable(writer, right)
    if not (left.bounds.is_unsigned or right.bounds.is_unsigned):
        left, right = checked_low_bits(writer, left), checked_low_bits(writer, right)
        if name == "floordiv" and goal is Goal.SIGNED and not apply(name, left.bounds, right.bounds).within(SIGNED):
            _overflow_if(writer, overflows(writer, name, (_as_wrapping(writer, left), right), left, SIGNED))
        return _UNCHECKED[name](writer, WEAK_INT, Number(TypeCast(INT64, left.expr)), right)
    return _unsigned_division(writer, name, goal, left, right)


def _unsigned_division(writer: Writer, name: str, goal: Goal, left: Number, right: Number) -> Expr:
    """Lower `//`, `%` or `>>` where an operand may need all 64 bits.

    It is computed unsigned unless an operand is negative at run time. Then both must fit in an int64.
    """
    if name == "rshift" and right.bounds.low < 0:
        writer.exits.check_arithmetic(p.Comparison(right.expr, "<", 0), ValueError, "negative shift count")
    elif name != "rshift" and right.bounds.low <= 0:
        writer.exits.check_arithmetic(p.Comparison(right.expr, "==", 0), ZeroDivisionError, "division by zero")
    make = _DIVISIONS[name]
    exact = apply(name, left.bounds.clipped(UNSIGNED), right.bounds.clipped(UNSIGNED))
    result = Number(make(_as_uint64(left), _as_uint64(right)), WEAK_UINT, exact)
    has_negative = any_of(
        is_outside(writer, each, UNSIGNED) for each in ((left,) if name == "rshift" else (left, right))
    )
    if goal is Goal.SIGNED:
        require_within(writer, result, SIGNED, negation(has_negative))
    if has_negative == FALSE:
        return low_bits(result)
    for each in (left, right):
        require_within(writer, each, SIGNED, has_negative)
    signed = Number(make(TypeCast(INT64, low_bits(left)), low_bits(right)))
    if goal is Goal.UNSIGNED:
        require_within(writer, signed, UNSIGNED, has_negative)
    return p.If(has_negative, signed.expr, low_bits(result))


def _congruent(writer: Writer, value: Number | Residue, modulus: Expr) -> Expr:
    """Return an int64 that is congruent to `value`. For a Residue, that is its remainder."""
    if isinstance(value, Number):
        if _is_signed(value):
            return _as_wrapping(writer, value).expr
        if value.known_integer is None:
            return TypeCast(INT64, p.Remainder(value.expr, TypeCast(UINT64, call("abs", modulus))))
        high, low = divmod(value.known_integer, 2**62)
        return _congruent(writer, Residue("add", Residue("mul", Number(high), Number(2**62)), Number(low)), modulus)
    left = _congruent(writer, value.left, modulus)
    if value.operator in ("pow", "lshift"):
        assert isinstance(value.right, Number)
        if value.operator == "pow":
            return call("powmod", left, value.right.expr, modulus)
        return call("mulmod", left, call("powmod", 2, value.right.expr, modulus), modulus)
    right = _congruent(writer, value.right, modulus)
    if value.operator == "mul":
        return call("mulmod", left, right, modulus)
    if isinstance(value.left, Number):
        left = p.Remainder(left, modulus)
    if isinstance(value.right, Number):
        right = p.Remainder(right, modulus)
    # Both remainders have the sign of the modulus and are smaller, so neither sum can overflow.
    total = p.Sum((left, Minus(modulus), right)) if value.operator == "add" else p.Sum((left, Minus(right)))
    return p.Remainder(total, modulus)


def _checked_modulus(writer: Writer, value: Number, error: MakeError, message: str) -> Expr:
    value = writer.evaluate(checked_low_bits(writer, value))
    if value.bounds.low <= 0 <= value.bounds.high:
        writer.exits.check_arithmetic(negation(numbers.truth(writer, value)), error, message)
    return TypeCast(INT64, value.expr)


def residue(writer: Writer, name: str, left: Number | Residue, right: Number | Residue) -> Residue:
    """Put off an operation until the `%` after it, but check its operands here."""
    if name in ("pow", "lshift"):
        assert isinstance(right, Number)
        right = numbers.reusable(writer, checked_low_bits(writer, right))
        is_negative = p.Comparison(right.expr, "<", 0)
        if right.bounds.low < 0 and name == "pow":
            writer.exits.check_arithmetic(is_negative, KernelgenError, numbers.NEGATIVE_POWER)
        elif right.bounds.low < 0:
            writer.exits.check_arithmetic(is_negative, ValueError, "negative shift count")
    return Residue(
        name, *(numbers.evaluate_operand(writer, side) if isinstance(side, Number) else side for side in (left, right))
    )


def remainder_of(writer: Writer, value: Residue, modulus: Number) -> Number:
    """Lower `value % modulus` for operations that were put off."""
    return Number(_congruent(writer, value, _checked_modulus(writer, modulus, ZeroDivisionError, "division by zero")))


def modular_power(writer: Writer, base: Number, exponent: Number, modulus: Number) -> Number:
    """Lower `pow(base, exponent, modulus)`. A negative exponent is for a power of the base's inverse."""
    divisor = _checked_modulus(writer, modulus, ValueError, "pow() 3rd argument cannot be 0")
    x = writer.evaluate(Number(_congruent(writer, base, divisor))).expr
    exponent = numbers.reusable(writer, checked_low_bits(writer, exponent))
    count = _as_wrapping(writer, exponent).expr
    if exponent.bounds.low < 0:
        is_negative = p.Comparison(count, "<", 0)
        x = writer.evaluate(Number(p.If(is_negative, call("invmod", x, divisor), x))).expr
        fails = p.LogicalAnd((is_negative, p.Comparison(x, "<", 0)))
        writer.exits.check_arithmetic(fails, ValueError, "base is not invertible for the given modulus")
        # The magnitude of the least int64 does not fit, so one factor is taken out of it.
        power = call("powmod", x, p.If(is_negative, p.BitwiseNot(TypeCast(INT64, count)), count), divisor)
        return Number(call("mulmod", power, p.If(is_negative, x, 1), divisor))
    return Number(call("powmod", x, count, divisor))


def integer_operator(writer: Writer, name: str, goal: Goal, operands: Sequence[Number]) -> Number:
    """Lower an operator from Python ints or bools to a Python int."""
    exact = apply(name, *(each.bounds for each in operands))
    if all(map(_is_signed, operands)) and (name not in GROWING or exact.within(INDEX_RANGE)):
        return Number(_UNCHECKED[name](writer, WEAK_INT, *operands))
    operands = [
        Number(writer.cast(each, WEAK_INT), WEAK_INT, each.bounds) if each.type.kind == "b" else each
        for each in operands
    ]
    if name in ("min", "max"):
        return Number(_extreme(writer, name, goal, *operands))
    if name in ("floordiv", "mod", "rshift"):
        return Number(_division(writer, name, goal, *operands))
    return Number(_wrapping_operator(writer, name, goal, operands))
