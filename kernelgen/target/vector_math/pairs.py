"""Double-word arithmetic: a number as the sum of two floats, for about twice the precision."""

from __future__ import annotations

from decimal import Decimal
from typing import NamedTuple

from kernelgen.target.vector_math.terms import Bits, Format, Number, Real, real


class Pair(NamedTuple):
    """The number `high + low`."""

    high: Real
    low: Real

    def rounded(self) -> Real:
        return self.high + self.low

    def normalised(self) -> Pair:
        """Return the same number with a low part that is below the last place of the high one."""
        return ordered_sum(self.high, self.low)

    def plus_small(self, term: Real) -> Pair:
        return Pair(self.high, self.low + term)

    def flipped(self, sign: Bits) -> Pair:
        return Pair(self.high.flipped(sign), self.low.flipped(sign))


def constant(format: Format, number: Decimal) -> Pair:
    high = format.rounded(number)
    return Pair(real(format, high), real(format, number - Decimal(high)))


def select(mask: Bits, then: Pair, otherwise: Pair) -> Pair:
    return Pair(mask.select(then.high, otherwise.high), mask.select(then.low, otherwise.low))


def ordered_sum(large: Real | Number, small: Real) -> Pair:
    """Return an exact sum. `large` must be zero, or have at least the exponent of `small`."""
    total = large + small
    return Pair(total, (large - total) + small)


def exact_sum(a: Real, b: Real | Number) -> Pair:
    total = a + b
    part_of_b = total - a
    return Pair(total, (a - (total - part_of_b)) + (b - part_of_b))


def exact_product(a: Real, b: Real | Number) -> Pair:
    rounded = a * b
    return Pair(rounded, a.residual(b, -rounded))


def product(a: Pair, b: Pair) -> Pair:
    """Return the product of two pairs, of which at least one is normalised."""
    high, low = exact_product(a.high, b.high)
    return Pair(high, a.high.mul_add(b.low, a.low.mul_add(b.high, low)))


def quotient(a: Pair, b: Pair) -> Pair:
    """Return `a / b`. The divisor must be normalised."""
    inverse = 1 / b.high
    high = a.high * inverse
    remainder = (-high).mul_add(b.low, (-high).residual(b.high, a.high) + a.low)
    return Pair(high, remainder * inverse)


def square_root(a: Pair) -> Pair:
    """Return the root of a positive, normalised number."""
    root = a.high.sqrt()
    return Pair(root, ((-root).residual(root, a.high) + a.low) / (root + root))
