"""Symbolic vectors of floats. Arithmetic on them builds a graph, which `printing.py` turns into C."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import TypeAlias

import numpy as np

Number: TypeAlias = int | float | Decimal


@dataclass(frozen=True)
class Format:
    """A binary floating-point format."""

    dtype: np.dtype[np.floating]

    @property
    def is_double(self) -> bool:
        return self.dtype.itemsize == 8

    @property
    def fraction_bits(self) -> int:
        return np.finfo(self.dtype).nmant

    @property
    def bias(self) -> int:
        return np.finfo(self.dtype).maxexp - 1

    @property
    def sign_bit(self) -> int:
        return 8 * self.dtype.itemsize - 1

    def rounded(self, number: Number) -> float:
        return float(self.dtype.type(float(number)))

    def bits(self, number: Number) -> int:
        return int(self.dtype.type(float(number)).view(f"u{self.dtype.itemsize}"))

    def pick(self, for_double: int, for_single: int) -> int:
        return for_double if self.is_double else for_single


@dataclass(frozen=True, eq=False)
class Term:
    """One operation. `text` is C, with `{0}`, `{1}`... for the operands and `$name` for a helper or a type."""

    format: Format
    text: str
    operands: tuple[Term, ...] = ()


class Bits(Term):
    """A vector of unsigned integers that are as wide as the floats. A mask has all bits of a lane set, or none."""

    def _with(self, operator: str, other: Bits | int) -> Bits:
        if isinstance(other, int):
            return Bits(self.format, f"{{0}} {operator} {other:#x}u", (self,))
        return Bits(self.format, f"{{0}} {operator} {{1}}", (self, other))

    def __add__(self, other: Bits | int) -> Bits:
        return self._with("+", other)

    def __sub__(self, other: Bits | int) -> Bits:
        return self._with("-", other)

    def __and__(self, other: Bits | int) -> Bits:
        return self._with("&", other)

    def __or__(self, other: Bits | int) -> Bits:
        return self._with("|", other)

    def __xor__(self, other: Bits | int) -> Bits:
        return self._with("^", other)

    def __lshift__(self, count: int) -> Bits:
        return self._with("<<", count)

    def __rshift__(self, count: int) -> Bits:
        return self._with(">>", count)

    def __invert__(self) -> Bits:
        return Bits(self.format, "~{0}", (self,))

    def __neg__(self) -> Bits:
        return Bits(self.format, "-{0}", (self,))

    def as_real(self) -> Real:
        return Real(self.format, "($V){0}", (self,))

    def select(self, then: Real | Number, otherwise: Real | Number) -> Real:
        """Return `then` in the lanes that this mask has set, and `otherwise` in the others."""
        choices = (real(self.format, then), real(self.format, otherwise))
        return Real(self.format, "$blend(($M){0}, {1}, {2})", (self, *choices))


class Real(Term):
    """A vector of floats. Each operation is rounded once, whatever the compiler is allowed to fuse or regroup."""

    def _operation(self, text: str, *others: Real | Number) -> Real:
        return Real(self.format, text, (self, *(real(self.format, other) for other in others)))

    def _comparison(self, relation: str, other: Real | Number) -> Bits:
        return Bits(self.format, f"($U)({{0}} {relation} {{1}})", (self, real(self.format, other)))

    def __add__(self, other: Real | Number) -> Real:
        return self._operation("$keep({0} + {1})", other)

    def __sub__(self, other: Real | Number) -> Real:
        return self._operation("$keep({0} - {1})", other)

    def __rsub__(self, other: Number) -> Real:
        return self._operation("$keep({1} - {0})", other)

    def __mul__(self, other: Real | Number) -> Real:
        return self._operation("$keep({0} * {1})", other)

    def __truediv__(self, other: Real | Number) -> Real:
        return self._operation("$keep({0} / {1})", other)

    def __rtruediv__(self, other: Number) -> Real:
        return self._operation("$keep({1} / {0})", other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Real:
        return self._operation("-{0}")

    def __abs__(self) -> Real:
        return (self.bits & (1 << self.format.sign_bit) - 1).as_real()

    def __lt__(self, other: Real | Number) -> Bits:
        return self._comparison("<", other)

    def __gt__(self, other: Real | Number) -> Bits:
        return self._comparison(">", other)

    def equals(self, other: Real | Number) -> Bits:
        return self._comparison("==", other)

    @property
    def bits(self) -> Bits:
        return Bits(self.format, "($U){0}", (self,))

    @property
    def sign(self) -> Bits:
        """The sign bit, in its place."""
        return self.bits & 1 << self.format.sign_bit

    def flipped(self, sign: Bits) -> Real:
        """Return the numbers, negated where `sign` has the sign bit. It must have no other."""
        return (self.bits ^ sign).as_real()

    def where(self, mask: Bits) -> Real:
        """Return the numbers in the lanes of a mask, and zero in the others."""
        return (self.bits & mask).as_real()

    def sqrt(self) -> Real:
        return self._operation("$keep($sqrt({0}))")

    def mul_add(self, factor: Real | Number, addend: Real | Number) -> Real:
        """Return `self * factor + addend`, fused if the CPU can do that."""
        return self._operation("$mul_add({0}, {1}, {2})", factor, addend)

    def residual(self, factor: Real | Number, addend: Real | Number) -> Real:
        """Return `self * factor + addend` without rounding the product, where the two nearly cancel."""
        return self._operation("$residual({0}, {1}, {2})", factor, addend)


def real(format: Format, value: Real | Number) -> Real:
    """Return a vector as it is, and a number as a vector that has it in each lane."""
    if isinstance(value, Real):
        return value
    return Real(format, f"$splat({format.rounded(value)!r}{'' if format.is_double else 'f'})")


def polynomial(x: Real, coefficients: Sequence[Number]) -> Real:
    """Evaluate a polynomial whose constant term comes first.

    The high terms go by Estrin's scheme, which has short chains, and the two lowest by Horner's, which rounds better.
    """
    terms, power = [real(x.format, each) for each in coefficients[2:]], x
    while len(terms) > 1:
        pairs = [high.mul_add(power, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, power = pairs + terms[2 * len(pairs) :], power * power
    return terms[0].mul_add(x, coefficients[1]).mul_add(x, coefficients[0])
