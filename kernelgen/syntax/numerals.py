"""Numeric literals. A spelling that Python, C and Fortran would read as different numbers is refused."""

from __future__ import annotations

import re

import numpy as np

from kernelgen.errors import KernelgenError
from kernelgen.ir.expr import Expr, TypeCast, constant
from kernelgen.ir.numtype import NumType
from kernelgen.syntax.tokens import Token

LARGEST_INTEGER = 2**128

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_MANTISSA = rf"(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})"
_INTEGER = re.compile(rf"{_DIGITS}|0x(?:_?[0-9a-f])+|0o(?:_?[0-7])+|0b(?:_?[01])+")
_FLOAT = re.compile(rf"(?P<value>{_MANTISSA}(?:e[-+]?[0-9]+)?)(?P<suffix>j?[fd]?|[fd]j)")
_FORTRAN_DOUBLE = re.compile(rf"{_MANTISSA}d[-+]?[0-9]+")
_HEX_FLOAT = re.compile(r"(?P<value>0x[0-9a-f]*\.?[0-9a-f]*p[-+]?[0-9]+)(?P<suffix>f?)")
# A Fortran kind suffix, as in `2.0_8` or `2.0_dp`.
_FORTRAN_KIND = re.compile(r"[0-9.]+(?:[edq][-+]?[0-9]+)?_(?:1|2|4|8|10|16|[a-z]\w*)")
_C_SUFFIX = re.compile(r"(?:0x[0-9a-f]+|[0-9.]+(?:e[-+]?[0-9]+)?)[ul]+")
_SUFFIX_DTYPES = {"f": np.float32, "d": np.float64}


def _typed(value: float, suffix: str) -> Expr:
    """Return a constant, imaginary if the suffix has `j`, and cast to the precision that `f` or `d` asks for."""
    number = complex(0, value) if "j" in suffix else value
    if not (precision := suffix.strip("j")):
        return constant(number)
    return TypeCast(NumType(np.result_type(_SUFFIX_DTYPES[precision], number)), constant(number))


def _integer(text: str) -> int:
    is_decimal = text[1:2] not in ("x", "o", "b")
    if is_decimal and text.startswith("0") and int(text) > 7:
        raise ValueError("starts with a zero, which makes it octal in C. Drop the zero, or write 0o in front")
    # No spelling of an integer within the limit is longer, and Python refuses to read very long ones.
    if len(text) > 2 * LARGEST_INTEGER.bit_length() or (value := int(text, 10 if is_decimal else 0)) > LARGEST_INTEGER:
        raise ValueError("is too large for an integer")
    return value


def _value(text: str) -> Expr:
    """Read a literal in lower case. A ValueError completes a sentence that starts with the literal."""
    if _FORTRAN_KIND.fullmatch(text):
        raise ValueError(
            "ends like a Fortran kind, but an underscore only groups digits here. "
            "Give the type by a cast, as in float64(2.0) or int64(2), or drop the underscore"
        )
    if _INTEGER.fullmatch(text):
        return _integer(text)
    if _FORTRAN_DOUBLE.fullmatch(text):
        return _typed(float(text.replace("d", "e")), "d")
    if match := _FLOAT.fullmatch(text):
        return _typed(float(match["value"]), match["suffix"])
    if (match := _HEX_FLOAT.fullmatch(text)) and not text.startswith(("0xp", "0x.p")):
        return _typed(float.fromhex(match["value"]), match["suffix"])
    if _C_SUFFIX.fullmatch(text):
        raise ValueError("has one of C's suffixes u and l. Give the type by a cast, as in uint32(2) or int64(2)")
    raise ValueError("is not a number")


def literal(token: Token) -> Expr:
    """Return the constant that a number token spells."""
    try:
        return _value(token.text.lower())
    except OverflowError as error:
        raise KernelgenError(f"{token.text[:40]!r} is too large for a float", token.place) from error
    except ValueError as error:
        raise KernelgenError(f"{token.text[:40]!r} {error}", token.place) from error
