"""Polynomials with rational coefficients, in numbered variables, and their sums over ranges."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from fractions import Fraction

# An affine form: the coefficient of each variable, then the constant.
Form = tuple[int, ...]
# The exponent of each variable -> the coefficient, which is never zero.
Polynomial = dict[tuple[int, ...], Fraction]
Term = tuple[tuple[int, ...], Fraction]


def collect(terms: Iterable[Term]) -> Polynomial:
    found: Polynomial = {}
    for exponents, c in terms:
        found[exponents] = found[exponents] + c if exponents in found else c
    return {exponents: c for exponents, c in found.items() if c}


def put(values: tuple[int, ...], position: int, value: int) -> tuple[int, ...]:
    return (*values[:position], value, *values[position + 1 :])


def substituted(polynomial: Polynomial, variable: int, form: Form) -> Polynomial:
    """The polynomial with a form in the place of a variable, by Horner's rule."""
    by_power = defaultdict(list)
    for exponents, c in polynomial.items():
        by_power[exponents[variable]].append((put(exponents, variable, 0), c))
    factors = [(k, factor) for k, factor in enumerate(form[:-1]) if factor]
    result: Polynomial = {}
    for power in range(max(by_power, default=0), -1, -1):
        terms = by_power[power]
        for exponents, c in result.items():
            terms.append((exponents, c * form[-1]))
            terms += [(put(exponents, k, exponents[k] + 1), c * factor) for k, factor in factors]
        result = collect(terms)
    return result


@functools.cache
def _faulhaber(power: int) -> tuple[Fraction, ...]:
    """1**power + ... + x**power, as the coefficients of x**0, x**1 and so on."""
    # The differences (x+1)**(power+1) - x**(power+1) telescope.
    found = [Fraction(math.comb(power + 1, k) if k else 0) for k in range(power + 2)]
    for lower in range(power):
        for k, c in enumerate(_faulhaber(lower)):
            found[k] -= math.comb(power + 1, lower) * c
    return tuple(c / (power + 1) for c in found)


def partial_sum(polynomial: Polynomial, variable: int) -> Polynomial:
    """F such that F(x) - F(x-1) is the polynomial, where x is the variable."""
    return collect(
        (put(exponents, variable, power), c * factor)
        for exponents, c in polynomial.items()
        for power, factor in enumerate(_faulhaber(exponents[variable]))
        if factor
    )
