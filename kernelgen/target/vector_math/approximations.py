"""The polynomials of the vector math functions, fitted in decimal arithmetic when they are first needed."""

from __future__ import annotations

import decimal
import functools
import itertools
import math
from collections.abc import Callable
from decimal import Decimal

# Whatever the user's own context is, all decimal arithmetic of this package runs under this one.
CONTEXT = decimal.Context(prec=60)
PI = Decimal("3.14159265358979323846264338327950288419716939937510582097494459")
LN2, LN10 = CONTEXT.ln(2), CONTEXT.ln(10)
# `scaled_erfc` maps x from [0, infinity) to (x - ERFC_CENTRE) / (x + ERFC_CENTRE).
ERFC_CENTRE = 3


@functools.cache
def fitted(function: Callable[[Decimal], Decimal], low: float, high: float, count: int) -> list[Decimal]:
    """Return the `count` coefficients of the polynomial that equals a function at the Chebyshev nodes of an interval.

    Its error is close to the least possible. The constant term comes first.
    """
    angles = (math.pi * (k + 0.5) / count for k in range(count))
    nodes = [Decimal((high + low) / 2 + (high - low) / 2 * math.cos(angle)) for angle in angles]
    differences = [function(node) for node in nodes]
    for order in range(1, count):
        for k in reversed(range(order, count)):
            differences[k] = (differences[k] - differences[k - 1]) / (nodes[k] - nodes[k - order])
    # From Newton's form to powers of x.
    coefficients: list[Decimal] = []
    for node, difference in zip(reversed(nodes), reversed(differences), strict=True):
        shifted = zip([difference, *coefficients], [*coefficients, Decimal(0)], strict=True)
        coefficients = [lower - node * same for lower, same in shifted]
    return coefficients


def _series(x: Decimal, coefficient: Callable[[int], Decimal]) -> Decimal:
    """Sum a power series until its terms no longer count."""
    total, power = Decimal(0), Decimal(1)
    for k in itertools.count():
        before, total, power = total, total + coefficient(k) * power, power * x
        if total == before:
            break
    return total


def exp_tail(r: Decimal) -> Decimal:
    """(exp(r) - 1 - r) / r^2"""
    return _series(r, lambda k: Decimal(1) / math.factorial(k + 2))


def sin_tail(z: Decimal) -> Decimal:
    """(sin(r) - r) / r^3, for z = r^2"""
    return -_series(-z, lambda k: Decimal(1) / math.factorial(2 * k + 3))


def cos_tail(z: Decimal) -> Decimal:
    """(cos(r) - 1 + r^2/2) / r^4, for z = r^2"""
    return _series(-z, lambda k: Decimal(1) / math.factorial(2 * k + 4))


def sinh_tail(z: Decimal) -> Decimal:
    """(sinh(r) - r) / r^3, for z = r^2"""
    return -sin_tail(-z)


def cosh_tail(z: Decimal) -> Decimal:
    """(cosh(r) - 1) / r^2, for z = r^2"""
    return _series(z, lambda k: Decimal(1) / math.factorial(2 * k + 2))


def inverse_cbrt_near_3_halves(t: Decimal) -> Decimal:
    return (t + Decimal("1.5")) ** (Decimal(-1) / 3)


def atanh_tail(z: Decimal) -> Decimal:
    """(atanh(s) - s) / s^3, for z = s^2"""
    return _series(z, lambda k: Decimal(1) / (2 * k + 3))


def atanh_second_tail(z: Decimal) -> Decimal:
    """(atanh(s) - s - s^3/3) / s^5, for z = s^2"""
    return _series(z, lambda k: Decimal(1) / (2 * k + 5))


def atan_tail(z: Decimal) -> Decimal:
    """(atan(q) - q) / q^3, for z = q^2"""
    return -atanh_tail(-z)


def asin_tail(z: Decimal) -> Decimal:
    """(asin(s) - s) / s^3, for z = s^2"""
    return _series(z, lambda k: Decimal(math.comb(2 * k + 2, k + 1)) / (4 ** (k + 1) * (2 * k + 3)))


def erf_tail(z: Decimal) -> Decimal:
    """(erf(x) - x) / x, for z = x^2"""
    return 2 / PI.sqrt() * _series(-z, lambda k: Decimal(1) / (math.factorial(k) * (2 * k + 1))) - 1


def scaled_erfc(t: Decimal) -> Decimal:
    """(1 + 2x) exp(x^2) erfc(x) - 1, which stays between 0 and 0.3, for t = (x - ERFC_CENTRE) / (x + ERFC_CENTRE)"""
    x = ERFC_CENTRE * (1 + t) / (1 - t)
    if x < 4:
        return (1 + 2 * x) * (x * x).exp() * (1 - x - x * erf_tail(x * x)) - 1
    # Laplace's continued fraction.
    denominator = x
    for k in reversed(range(1, 200)):
        denominator = x + k / (2 * denominator)
    return (1 + 2 * x) / (PI.sqrt() * denominator) - 1
