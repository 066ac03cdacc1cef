"""The functions in `ir.primitives` for the reference interpreter, in Python's own arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import SupportsInt

import numpy as np

from kernelgen.ir.primitives import TERM_PRODUCT


def _mulmod(a: SupportsInt, b: SupportsInt, modulus: SupportsInt) -> int:
    return int(a) * int(b) % int(modulus) if modulus else 0


def _powmod(base: SupportsInt, exponent: SupportsInt, modulus: SupportsInt) -> int:
    return pow(int(base), max(int(exponent), 0), int(modulus)) if modulus else 0


def _invmod(a: SupportsInt, modulus: SupportsInt) -> int:
    return pow(int(a), -1, abs(int(modulus))) if modulus and math.gcd(int(a), int(modulus)) == 1 else -1


def _quotient(a: np.uint64, b: np.uint64) -> float:
    return int(a) / int(b) if b else float(a / b)


REFERENCE_PRIMITIVES: dict[str, Callable[..., complex]] = {
    "mulmod": _mulmod,
    "powmod": _powmod,
    "invmod": _invmod,
    "quotient": _quotient,
    "python_div": lambda a, b: complex(a) / complex(b) if b else np.divide(a, b),
    TERM_PRODUCT: np.multiply,
    "from_parts": lambda a, b: complex(a.real, b.real),
}
