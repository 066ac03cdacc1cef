"""Parsers for the values of the command line's options."""

from __future__ import annotations

import argparse
import ast
import re
from collections.abc import Callable
from fractions import Fraction

# Names that mean one width in NumPy and another in C or Fortran, or that only Fortran has.
_AMBIGUOUS_DTYPES = {
    "float": "float32 or float64",
    "real": "float32 or float64",
    "int": "int32 or int64",
    "integer": "int32 or int64",
    "uint": "uint32 or uint64",
    "complex": "complex64 or complex128",
}
_POWER = re.compile(r"(\d{1,6})\s*\*\*\s*(\d{1,2})")
_DECIMAL = re.compile(r"[-+]?[\d_]*\.?\d*([eE][-+]?\d{1,2})?")


def dtype_name(text: str) -> str:
    if choices := _AMBIGUOUS_DTYPES.get(text.lower()):
        raise argparse.ArgumentTypeError(f"{text!r} does not say how many bits it has. Write {choices}.")
    return text


def whole_number(text: str) -> int:
    """Parse a whole number, written like 1000000, 1_000_000, 1e6, 2.5e5 or 2**20."""
    if power := _POWER.fullmatch(text):
        value = Fraction(power[1]) ** int(power[2])
    elif _DECIMAL.fullmatch(text):
        value = Fraction(text)
    else:
        raise ValueError(text)
    if value.denominator != 1:
        raise argparse.ArgumentTypeError(f"{text} is no whole number")
    if abs(value) >= 2**63:
        raise argparse.ArgumentTypeError(f"{text} does not fit in 64 bits")
    return int(value)


def number(text: str) -> complex:
    if _POWER.fullmatch(text):
        return whole_number(text)
    try:
        value = ast.literal_eval(text)
    except SyntaxError as error:
        raise ValueError(text) from error
    if not isinstance(value, (int, float, complex)):
        raise ValueError(text)
    return value


def assignment_parser(convert: Callable[[str], object], example: str) -> Callable[[str], list[tuple[str, object]]]:
    """Return a parser of text such as `a,b=1,c=2`, in which a name without a value takes the next one."""

    def parse(text: str) -> list[tuple[str, object]]:
        assignments: list[tuple[str, object]] = []
        names: list[str] = []
        try:
            for item in text.split(","):
                name, equals, value = item.partition("=")
                names.append(name.strip())
                if equals:
                    assignments += [(name, convert(value.strip())) for name in names]
                    names = []
            if names:
                raise ValueError(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} should read like {example}") from error
        return assignments

    return parse
