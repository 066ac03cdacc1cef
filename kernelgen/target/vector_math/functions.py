"""The algorithms of the vector math functions: a reduction of the argument to a short interval, and a polynomial there.

The last steps keep their rounding errors in pairs, so most results are the nearest float.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from kernelgen.target.vector_math import approximations as exact
from kernelgen.target.vector_math import pairs
from kernelgen.target.vector_math.approximations import LN2, LN10, PI, fitted
from kernelgen.target.vector_math.pairs import Pair, exact_product, exact_sum, ordered_sum
from kernelgen.target.vector_math.terms import Bits, Format, Number, Real, polynomial, real


class Result(NamedTuple):
    """A function's values, and the mask of the lanes in which they hold."""

    value: Real
    is_valid: Bits


class _Integer(NamedTuple):
    """A whole number as a float, and in the low bits of `bits`, in two's complement."""

    value: Real
    bits: Bits


def _nearest_integer(x: Real, factor: Number = 1) -> _Integer:
    """Round `x * factor`, by adding a number so large that the sum has no fraction."""
    shift = 1.5 * 2**x.format.fraction_bits
    shifted = x.mul_add(factor, shift)
    return _Integer(shifted - shift, shifted.bits)


def _ln2_parts(format: Format) -> tuple[float, Decimal]:
    """Split ln 2 so that the first part times any exponent is exact."""
    scale = 2 ** format.pick(41, 15)
    high = round(LN2 * scale) / scale
    return high, LN2 - Decimal(high)


def _exponent_of(bits: Bits) -> Real:
    """Return the exponent of a positive, normal number, as a float."""
    format, whole = bits.format, 1 << bits.format.fraction_bits
    return (bits >> format.fraction_bits | format.bits(whole)).as_real() - (whole + format.bias)


def _is_normal(x: Real) -> Bits:
    """Return the mask of the positive numbers that are neither subnormal nor infinite."""
    limits = np.finfo(x.format.dtype)
    return (x > float(limits.smallest_normal)) & (x < float(limits.max))


# Exponentials.


def _exp_limit(format: Format) -> int:
    """Return a bound on |x| within which exp(x) is a normal number."""
    return format.pick(708, 87)


def _expm1_of_reduced(r: Pair) -> Pair:
    """Return exp(r) - 1 for |r| up to ln(2) / 2. The result is not normalised."""
    whole = r.rounded()
    tail = polynomial(whole, fitted(exact.exp_tail, -0.35, 0.35, whole.format.pick(11, 6)))
    return Pair(r.high, (whole * whole).mul_add(tail, r.low))


def _reduced_exp(x: Real, low: Real | None = None) -> tuple[Bits, Pair]:
    """Return k and e such that exp(x + low) is 2^k (1 + e). k comes shifted to the place of a float's exponent."""
    k, (ln2_high, ln2_low) = _nearest_integer(x, 1 / LN2), _ln2_parts(x.format)
    rest = k.value.mul_add(-ln2_low, low) if low else k.value * -ln2_low
    return k.bits << x.format.fraction_bits, _expm1_of_reduced(Pair(k.value.mul_add(-ln2_high, x), rest))


def _scaled_one_plus(exponent: Bits, e: Pair) -> Real:
    """Return 2^k (1 + e), for the results of `_reduced_exp`."""
    return (ordered_sum(1, e.high).plus_small(e.low).rounded().bits + exponent).as_real()


def _power_of_two(exponent: Bits) -> Real:
    return (exponent + exponent.format.bits(1)).as_real()


def _expm1_pair(x: Real) -> Pair:
    exponent, e = _reduced_exp(x)
    scale = _power_of_two(exponent)
    whole = exact_sum(scale, -1)
    total = ordered_sum(whole.high, scale * e.high)
    return Pair(total.high, scale.mul_add(e.low, total.low + whole.low))


def exp(x: Real) -> Result:
    # Bell curves underflow so often that this case is worth keeping from the C library.
    is_zero = x < -x.format.pick(746, 104)
    value = _scaled_one_plus(*_reduced_exp(x))
    return Result(value.where(~is_zero), (abs(x) < _exp_limit(x.format)) | is_zero)


def exp2(x: Real) -> Result:
    k, ln2 = _nearest_integer(x), pairs.constant(x.format, LN2)
    fraction = x - k.value
    r = exact_product(fraction, ln2.high).plus_small(fraction * ln2.low)
    return Result(_scaled_one_plus(k.bits << x.format.fraction_bits, _expm1_of_reduced(r)), abs(x) < x.format.bias - 2)


def expm1(x: Real) -> Result:
    value = _expm1_pair((x < -40).select(-40, x)).rounded()
    return Result(abs(value).flipped(x.sign), x < _exp_limit(x.format))


def _hyperbolic(size: Real, is_sine: bool) -> Result:
    """Return sinh or cosh of a number that is not negative, by the addition theorem for k ln(2) + r."""
    format = size.format
    k, (ln2_high, ln2_low) = _nearest_integer(size, 1 / LN2), _ln2_parts(format)
    r, r_low = ordered_sum(k.value.mul_add(-ln2_high, size), k.value * -ln2_low)
    exponent, z = k.bits << format.fraction_bits, r * r
    rising, falling = ((step + format.bits(0.5)).as_real() for step in (exponent, -exponent))
    if is_sine:
        falling = -falling
    # The function at k ln(2), and its slope there.
    start, slope = ordered_sum(rising, falling), rising - falling
    odd_tail = (r * z).mul_add(polynomial(z, fitted(exact.sinh_tail, 0, 0.121, format.pick(5, 3))), r_low)
    even_tail = z * polynomial(z, fitted(exact.cosh_tail, 0, 0.121, format.pick(6, 3)))
    step = exact_product(slope, r)
    tails = start.high.mul_add(even_tail, slope.mul_add(odd_tail, start.low + step.low))
    return Result(ordered_sum(start.high, step.high).plus_small(tails).rounded(), size < _exp_limit(format) - 2)


def sinh(x: Real) -> Result:
    value, is_valid = _hyperbolic(abs(x), is_sine=True)
    return Result(value.flipped(x.sign), is_valid)


def cosh(x: Real) -> Result:
    return _hyperbolic(abs(x), is_sine=False)


def tanh(x: Real) -> Result:
    size = abs(x)
    exponent, reduced = _reduced_exp((size > 20).select(40, size + size))
    scale = _power_of_two(exponent)
    # With e = exp(2|x|) - 1, this is e / (e + 2).
    step = reduced.rounded()
    rest = ((reduced.high - step) + reduced.low) * scale
    starts = (ordered_sum(scale, real(x.format, one)) for one in (-1, 1))
    above, below = (ordered_sum(start.high, scale * step).plus_small(start.low + rest) for start in starts)
    return Result(pairs.quotient(above, below).rounded().flipped(x.sign), x.equals(x))


# Logarithms.


def _reduced_log(x: Real) -> tuple[Real, Pair]:
    """Return k and s such that log(x) is k ln(2) + 2 atanh(s), with |s| below 0.172."""
    format = x.format
    least = format.bits(math.sqrt(0.5))
    moved = x.bits + (format.bits(1) - least)
    whole: int = 2**format.fraction_bits
    k = _exponent_of(moved)
    f = ((moved & whole - 1) + least).as_real() - 1
    s = f / (f + 2)
    # What the division left, times 1 / (f + 2).
    return k, Pair(s, (-s).residual(f, s.mul_add(-2, f)) * s.mul_add(-0.5, 0.5))


def _log_from(k: Real, half: Pair) -> Pair:
    """Return k ln(2) + 2 half."""
    ln2_high, ln2_low = _ln2_parts(k.format)
    total = ordered_sum(k * ln2_high, half.high + half.high)
    return Pair(total.high, half.low.mul_add(2, k.mul_add(ln2_low, total.low)))


def _log_pair(x: Real) -> Pair:
    k, s = _reduced_log(x)
    z = s.high * s.high
    tail = polynomial(z, fitted(exact.atanh_tail, 0, 0.0295, z.format.pick(8, 4)))
    return _log_from(k, Pair(s.high, (z * s.high).mul_add(tail, s.low)))


def _log_of_pair(x: Pair) -> Real:
    logarithm = _log_pair(x.high)
    return exact_sum(logarithm.high, x.low / x.high).plus_small(logarithm.low).rounded()


def _precise_log_pair(x: Real) -> Pair:
    """Return a normalised logarithm with ten more bits, for an exponential that magnifies its error."""
    k, s = _reduced_log(x)
    z = exact_product(s.high, s.high).plus_small((s.high + s.high) * s.low)
    cube = pairs.product(z, s)
    third = pairs.product(cube, pairs.constant(x.format, Decimal(1) / 3))
    tail = polynomial(z.high, fitted(exact.atanh_second_tail, 0, 0.0295, x.format.pick(8, 4)))
    half = ordered_sum(s.high, third.high)
    low = (cube.high * z.high).mul_add(tail, half.low + (s.low + third.low))
    return _log_from(k, Pair(half.high, low)).normalised()


def log(x: Real) -> Result:
    return Result(_log_pair(x).rounded(), _is_normal(x))


def _log_to_base(x: Real, log_of_base: Decimal) -> Result:
    return Result(pairs.product(_log_pair(x), pairs.constant(x.format, 1 / log_of_base)).rounded(), _is_normal(x))


def _unless_tiny(x: Real, value: Real, least_exponent: int) -> Real:
    """Return `x` where it is below 2^least_exponent, for a function whose slope at zero is 1."""
    return (abs(x) < 2.0**least_exponent).select(x, value)


def log1p(x: Real) -> Result:
    argument = exact_sum(x, 1)
    return Result(_unless_tiny(x, _log_of_pair(argument), -x.format.fraction_bits - 2), _is_normal(argument.high))


def _log_with_root(size: Real, addend: int) -> Result:
    """Return log(x + sqrt(x^2 + addend))."""
    square = exact_product(size, size)
    root = pairs.square_root(exact_sum(square.high, addend).plus_small(square.low).normalised())
    value = _log_of_pair(exact_sum(size, root.high).plus_small(root.low))
    return Result(value, size < 2.0 ** (size.format.bias // 3))


def asinh(x: Real) -> Result:
    value, is_valid = _log_with_root(abs(x), 1)
    return Result(_unless_tiny(x, value.flipped(x.sign), -x.format.fraction_bits // 2 - 1), is_valid)


def acosh(x: Real) -> Result:
    value, is_valid = _log_with_root(x, -1)
    return Result(value, is_valid & (x > 1))


def atanh(x: Real) -> Result:
    size = abs(x)
    value = _log_of_pair(pairs.quotient(ordered_sum(1, size), ordered_sum(1, -size))) * 0.5
    return Result(_unless_tiny(x, value.flipped(x.sign), -x.format.fraction_bits // 2 - 1), size < 1)


# Powers and roots.


def power(x: Real, y: Real) -> Result:
    format, size = x.format, abs(x)
    logarithm = _precise_log_pair(size)
    exponent = exact_product(logarithm.high, y).plus_small(logarithm.low * y)
    whole = _nearest_integer(y)
    value = _scaled_one_plus(*_reduced_exp(*exponent)).flipped(x.sign & whole.bits << format.sign_bit)
    is_in_range = (abs(exponent.high) < _exp_limit(format)) & (abs(y) < 2 ** (format.fraction_bits - 1))
    return Result(value, _is_normal(size) & is_in_range & ((x > 0) | whole.value.equals(y)))


def cbrt(x: Real) -> Result:
    """Write |x| as 8^k m, guess the inverse root of m, and improve that without a division."""
    format, size = x.format, abs(x)
    whole: int = 2**format.fraction_bits
    exponent = _exponent_of(size.bits)
    k = _nearest_integer(exponent, Decimal(1) / 3)
    shift = k.bits << format.fraction_bits
    m, fraction = (size.bits - (shift + shift + shift)).as_real(), (size.bits & whole - 1 | format.bits(1)).as_real()
    # m is the fraction times 1/2, 1 or 2.
    rest = k.value.mul_add(-3, exponent)
    up, down = 2 ** (-1 / 3), 2 ** (1 / 3)
    factor = rest.mul_add(rest.mul_add((up + down) / 2 - 1, (up - down) / 2), 1)
    y = factor * polynomial(fraction - 1.5, fitted(exact.inverse_cbrt_near_3_halves, -0.5, 0.5, 6))
    if format.is_double:
        y = (y * (1 / 3)).mul_add((-m * y).mul_add(y * y, 1), y)
    square = y * y
    root = m * square
    # Newton's step for the root itself, from its exact residual.
    root_squared = exact_product(root, root)
    residual = (-root).mul_add(root_squared.low, (-root).residual(root_squared.high, m))
    value = residual.mul_add(square * (1 / 3), root)
    return Result((value.bits + shift).as_real().flipped(x.sign), _is_normal(size))


def _has_safe_square(x: Real) -> Bits:
    """Return the mask of the positive numbers whose squares, with their rounding errors, are normal numbers."""
    limit = 2.0 ** (x.format.bias // 4)
    return (x > 1 / limit) & (x < limit)


def hypot(x: Real, y: Real) -> Result:
    first, second = exact_product(x, x), exact_product(y, y)
    root = pairs.square_root(exact_sum(first.high, second.high).plus_small(first.low + second.low))
    return Result(root.rounded(), _has_safe_square(root.high))


# Trigonometric functions.


class _Quadrant(NamedTuple):
    """The sine and cosine of r, for |x| = n pi/2 + r."""

    n: Bits
    sine: Pair
    cosine: Pair
    is_valid: Bits

    @property
    def is_odd(self) -> Bits:
        return -(self.n & 1)


def _quadrant(x: Real) -> _Quadrant:
    format, size = x.format, abs(x)
    n = _nearest_integer(size, 2 / PI)
    first = format.rounded(PI / 2)
    second = format.rounded(PI / 2 - Decimal(first))
    step = exact_product(n.value, -second)
    # The residual is a multiple of the last place of `first`, so this sum is exact even if the step is larger.
    r, error = ordered_sum(n.value.residual(-first, size), step.high)
    error = n.value.mul_add(Decimal(first) + Decimal(second) - PI / 2, error + step.low)

    z = exact_product(r, r)
    head = ordered_sum(1, z.high * -0.5)
    sine_tail = polynomial(z.high, fitted(exact.sin_tail, 0, 0.64, format.pick(7, 4)))
    cosine_tail = polynomial(z.high, fitted(exact.cos_tail, 0, 0.64, format.pick(6, 3)))
    sine = Pair(r, (r * z.high).mul_add(sine_tail, error * head.high))
    cosine = Pair(head.high, (z.high * z.high).mul_add(cosine_tail, z.low.mul_add(-0.5, (-r).mul_add(error, head.low))))
    return _Quadrant(n.bits, sine, cosine, size < 2 ** format.pick(40, 17))


def _second_bit_as_sign(n: Bits) -> Bits:
    return (n & 2) << n.format.sign_bit - 1


def sin(x: Real) -> Result:
    q = _quadrant(x)
    value = q.is_odd.select(q.cosine.rounded(), q.sine.rounded())
    return Result(value.flipped(_second_bit_as_sign(q.n) ^ x.sign), q.is_valid)


def cos(x: Real) -> Result:
    q = _quadrant(x)
    value = q.is_odd.select(q.sine.rounded(), q.cosine.rounded())
    return Result(value.flipped(_second_bit_as_sign(q.n + 1)), q.is_valid)


def tan(x: Real) -> Result:
    q = _quadrant(x)
    sine, cosine = q.sine.normalised(), q.cosine.normalised()
    value = pairs.quotient(pairs.select(q.is_odd, cosine, sine), pairs.select(q.is_odd, sine, cosine)).rounded()
    return Result(value.flipped(q.n << x.format.sign_bit ^ x.sign), q.is_valid)


def _plus_eighth_turns(count: Real, angle: Pair) -> Real:
    """Return `count * pi/4 + angle`, for a count from 0 to 4 and an angle that is smaller than its first term."""
    # Three zeros at its end make the multiples exact.
    scale = 2 ** (count.format.fraction_bits - 2)
    high = round(PI / 4 * scale) / scale
    return ordered_sum(count * high, angle.high).plus_small(count.mul_add(PI / 4 - Decimal(high), angle.low)).rounded()


def _small_atan(q: Pair) -> Pair:
    """Return the arctangent of a number up to tan(pi/8)."""
    z = q.high * q.high
    tail = polynomial(z, fitted(exact.atan_tail, 0, 0.172, z.format.pick(12, 5)))
    return Pair(q.high, (z * q.high).mul_add(tail, (-z).mul_add(q.low, q.low)))


def atan2(y: Real, x: Real) -> Result:
    format = x.format
    is_steep = abs(y) > abs(x)
    small, large = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    # Past pi/8, the vector is turned back by pi/4.
    is_turned = small > large * math.tan(math.pi / 8)
    q = pairs.quotient(ordered_sum(-large.where(is_turned), small), ordered_sum(large, small.where(is_turned)))
    angle = _small_atan(q)

    count = real(format, 1).where(is_turned)
    count = is_steep.select(2 - count, count)
    count = (x < 0).select(4 - count, count)
    sign = (is_steep ^ (x < 0)) << format.sign_bit
    is_valid = _has_safe_square(large) & (_has_safe_square(small) | small.equals(0))
    return Result(_plus_eighth_turns(count, angle.flipped(sign)).flipped(y.sign), is_valid)


def atan(x: Real) -> Result:
    """Turn the vector (1, |x|) back by no, one or two eighths of a turn."""
    size, one = abs(x), real(x.format, 1)
    is_turned, is_steep = (size > math.tan(eighths * math.pi / 8) for eighths in (1, 3))
    turned, kept = one.where(is_turned), one.where(~is_steep)
    q = pairs.quotient(ordered_sum(-turned, size.where(~is_steep)), exact_sum(size.where(is_turned), kept))
    value = _plus_eighth_turns(turned + one.where(is_steep), _small_atan(q))
    return Result(value.flipped(x.sign), size < 2.0 ** (x.format.bias // 4))


def _reduced_asin(x: Real) -> tuple[Bits, Pair]:
    """Return where |x| is past 1/2, and there acos|x|; elsewhere asin|x|."""
    size = abs(x)
    is_large = size > 0.5
    z = is_large.select(size.mul_add(-0.5, 0.5), size * size)
    root = pairs.square_root(Pair(z, real(x.format, 0)))
    s = is_large.select(root.high, size)
    tail = polynomial(z, fitted(exact.asin_tail, 0, 0.25, x.format.pick(13, 6)))
    angle = Pair(s, (z * s).mul_add(tail, root.low.where(is_large)))
    return is_large, pairs.select(is_large, Pair(angle.high * 2, angle.low * 2), angle)


def asin(x: Real) -> Result:
    is_large, angle = _reduced_asin(x)
    value = _plus_eighth_turns(real(x.format, 2).where(is_large), angle.flipped(is_large << x.format.sign_bit))
    return Result(value.flipped(x.sign), abs(x) < 1)


def acos(x: Real) -> Result:
    is_large, angle = _reduced_asin(x)
    count = is_large.select(real(x.format, 4).where(x < 0), 2)
    return Result(_plus_eighth_turns(count, angle.flipped(~is_large << x.format.sign_bit ^ x.sign)), abs(x) < 1)


# The error function.


def _erfc_limit(format: Format) -> int:
    """Return a bound on x within which erfc(x) is a normal number."""
    return format.pick(26, 9)


def _erfc_of_positive(x: Real) -> Real:
    centre, limit = exact.ERFC_CENTRE, _erfc_limit(x.format)
    coefficients = fitted(exact.scaled_erfc, -1, (limit - centre) / (limit + centre), x.format.pick(24, 11))
    scaled = polynomial((x - centre) / (x + centre), coefficients)
    bell = _scaled_one_plus(*_reduced_exp(*exact_product(x, -x)))
    return bell.mul_add(scaled, bell) / x.mul_add(2, 1)


def erf(x: Real) -> Result:
    size = abs(x)
    near_zero = size.mul_add(polynomial(x * x, fitted(exact.erf_tail, 0, 1, x.format.pick(13, 7))), size)
    value = (size < 1).select(near_zero, 1 - _erfc_of_positive((size > 6).select(6, size)))
    return Result(value.flipped(x.sign), x.equals(x))


def erfc(x: Real) -> Result:
    tail = _erfc_of_positive((x < -6).select(6, abs(x)))
    return Result((x < 0).select(2 - tail, tail), x < _erfc_limit(x.format))


# By the name of the operation in the statement tree.
ALGORITHMS: dict[str, Callable[..., Result]] = {
    **{f.__name__: f for f in (exp, exp2, expm1, sinh, cosh, tanh, log, log1p, asinh, acosh, atanh, cbrt)},
    **{f.__name__: f for f in (sin, cos, tan, asin, acos, atan, erf, erfc)},
    "log2": lambda x: _log_to_base(x, LN2),
    "log10": lambda x: _log_to_base(x, LN10),
    "**": power,
    "hypot": hypot,
    "atan2": atan2,
}
