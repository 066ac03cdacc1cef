"""Interval arithmetic for Python's integer operators."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from kernelgen.ir.numtype import NumType

# A bound past _LARGEST_BOUND becomes _UNBOUNDED, which no quotient or shift here brings back below it.
_LARGEST_BOUND, _UNBOUNDED, _MOST_BITS = 2**1100, 2**4096, 1200


@dataclass(frozen=True)
class Interval:
    """The integers from `low` to `high`, both included. `sizes` names the parameters that the bounds follow from."""

    low: int
    high: int
    sizes: frozenset[str] = frozenset()

    def within(self, other: Interval) -> bool:
        return other.low <= self.low and self.high <= other.high

    def clipped(self, other: Interval) -> Interval:
        """Return the part that lies in `other`, or else the nearest end of `other`."""
        low, high = (min(max(bound, other.low), other.high) for bound in (self.low, self.high))
        return Interval(low, high, self.sizes | other.sizes)

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    @property
    def is_unsigned(self) -> bool:
        """Whether 64 bits hold these values only as a uint64."""
        return self.high > SIGNED.high and self.within(UNSIGNED)


SIGNED, UNSIGNED = Interval(-(2**63), 2**63 - 1), Interval(0, 2**64 - 1)
ANY_INTEGER = Interval(-_UNBOUNDED, _UNBOUNDED)
# Index arithmetic is regrouped, and must not overflow in any order. So it keeps a bit to spare.
INDEX_RANGE = Interval(-(2**62), 2**62)
# The integers that a float64 holds exactly.
EXACT_AS_FLOAT = Interval(-(2**53), 2**53)
# The message of the OverflowError for a Python int.
TOO_LARGE = "this integer does not fit in 64 bits"


def point(value: int) -> Interval:
    return Interval(int(value), int(value))


@functools.cache
def range_of(num_type: NumType) -> Interval:
    """Return the values that an integer or boolean dtype holds."""
    if num_type.kind == "b":
        return Interval(0, 1)
    limits = np.iinfo(num_type.dtype)
    return Interval(limits.min, limits.max)


def hull(intervals: Iterable[Interval]) -> Interval:
    """Return the smallest interval that contains all the given ones."""
    given = list(intervals)
    sizes = frozenset[str]().union(*(each.sizes for each in given))
    return Interval(min(each.low for each in given), max(each.high for each in given), sizes)


def power_of_two(interval: Interval) -> int | None:
    """Return k if the interval holds only 2**k."""
    is_power = interval.low == interval.high > 0 and interval.low.bit_count() == 1
    return interval.low.bit_length() - 1 if is_power else None


# Each rule below returns a list of values whose minimum and maximum bound the operator's result.


def _corners(function: Callable[[int, int], int]) -> Callable[[Interval, Interval], list[int]]:
    """Return the rule for an operator that takes its extremes at the ends of its operands' intervals."""
    return lambda a, b: [function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]


def _floor_divide(a: Interval, b: Interval) -> list[int]:
    divisors = [y for y in (b.low, -1, 1, b.high) if y and b.low <= y <= b.high]
    return [x // y for x in (a.low, a.high) for y in divisors] or [0]


def _remainder(a: Interval, b: Interval) -> list[int]:
    return [min(b.low + 1, 0), max(b.high - 1, 0)]


def _shift_counts(b: Interval) -> Interval:
    """Clip a shift count or an exponent to the values that matter. A negative shift raises, so it gives no value."""
    return b.clipped(Interval(0, _MOST_BITS))


def _right_shift(a: Interval, b: Interval) -> list[int]:
    bounds = _corners(operator.rshift)(a, _shift_counts(b))
    if b.high > _MOST_BITS:
        # A longer shift leaves only the sign.
        bounds += [-1 if end < 0 else 0 for end in (a.low, a.high)]
    return bounds


def _power(a: Interval, b: Interval) -> list[int]:
    exponent = _shift_counts(b).high
    is_huge = (a.magnitude.bit_length() - 1) * exponent > _MOST_BITS
    largest = _UNBOUNDED if is_huge else max(a.magnitude**exponent, 1)
    is_even = b.low == b.high and b.low % 2 == 0
    if a.low > 0:
        return [1, largest]
    return [0 if a.low == 0 or is_even else -largest, largest]


def _bitwise(a: Interval, b: Interval) -> list[int]:
    """Bound any bitwise operator: its result needs no more bits than its operands."""
    bits = max(bound if bound >= 0 else ~bound for bound in (a.low, a.high, b.low, b.high)).bit_length()
    return [0 if min(a.low, b.low) >= 0 else -(2**bits), 2**bits - 1]


def _and(a: Interval, b: Interval) -> list[int]:
    masks = [each.high for each in (a, b) if each.low >= 0]
    return [0, min(masks)] if masks else _bitwise(a, b)


_RULES: dict[str, Callable[..., list[int]]] = {
    "add": _corners(operator.add), "sub": _corners(operator.sub), "mul": _corners(operator.mul),
    "floordiv": _floor_divide, "mod": _remainder, "pow": _power,
    "lshift": lambda a, b: _corners(operator.lshift)(a, _shift_counts(b)), "rshift": _right_shift,
    "and": _and, "or": _bitwise, "xor": _bitwise, "min": _corners(min), "max": _corners(max),
    "pos": lambda a: [a.low, a.high], "neg": lambda a: [-a.low, -a.high], "invert": lambda a: [~a.low, ~a.high],
    "abs": lambda a: [max(a.low, -a.high, 0), a.magnitude],
}  # fmt: skip
# The name of the rule for each function, in-place operators included.
_NAMES: dict[object, str] = {
    **{
        getattr(operator, f"__{prefix}{name}__"): name
        for name in _RULES
        for prefix in ("", "i")
        if hasattr(operator, f"__{prefix}{name}__")
    },
    abs: "abs", pow: "pow", min: "min", max: "max",
}  # fmt: skip
# The operators whose result may need more bits than their operands.
GROWING = ("add", "sub", "mul", "pow", "lshift", "neg", "abs", "floordiv")


def operator_name(function: object, arity: int) -> str | None:
    """Return the name by which `apply` knows a function of `arity` integers, or None if it does not know it."""
    name = _NAMES.get(function) if isinstance(function, Hashable) else None
    return name if arity == (1 if name in ("pos", "neg", "invert", "abs") else 2) else None


def apply(name: str, *operands: Interval) -> Interval:
    """Return an interval that holds each result of an operator, computed without any limit on its bits."""
    bounds = _RULES[name](*operands)
    low, high = min(bounds), max(bounds)
    return Interval(
        -_UNBOUNDED if low < -_LARGEST_BOUND else min(low, _LARGEST_BOUND),
        _UNBOUNDED if high > _LARGEST_BOUND else max(high, -_LARGEST_BOUND),
        frozenset[str]().union(*(each.sizes for each in operands)),
    )
