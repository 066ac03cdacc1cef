"""The functions in `ir.primitives` for the reference interpreter, in Python's own arithmetic."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import SupportsInt

import numpy as np

from kernelgen.ir.primitives import TERM_PRODUCT
from kernelgen.ir.random123 import GENERATORS, Generator, Philox, Threefry


def _mulmod(a: SupportsInt, b: SupportsInt, modulus: SupportsInt) -> int:
    return int(a) * int(b) % int(modulus) if modulus else 0


def _powmod(base: SupportsInt, exponent: SupportsInt, modulus: SupportsInt) -> int:
    return pow(int(base), max(int(exponent), 0), int(modulus)) if modulus else 0


def _invmod(a: SupportsInt, modulus: SupportsInt) -> int:
    return pow(int(a), -1, abs(int(modulus))) if modulus and math.gcd(int(a), int(modulus)) == 1 else -1


def _quotient(a: np.uint64, b: np.uint64) -> float:
    return int(a) / int(b) if b else float(a / b)


def _philox(generator: Philox, words: list[int], key: list[int]) -> list[int]:
    modulus = 2**generator.bits
    for _ in range(generator.rounds):
        products = [
            divmod(factor * word, modulus) for factor, word in zip(generator.multipliers, words[::2], strict=True)
        ]
        pairs = zip(reversed(products), words[1::2], key, strict=True)
        words = [word for (high, low), odd, mask in pairs for word in (high ^ odd ^ mask, low)]
        key = [(word + step) % modulus for word, step in zip(key, generator.key_steps, strict=True)]
    return words


def _threefry(generator: Threefry, words: list[int], key: list[int]) -> list[int]:
    modulus, rotations = 2**generator.bits, itertools.cycle(generator.rotations)
    key = [*key, functools.reduce(operator.xor, key, generator.parity)]
    for number in range(generator.rounds + 1):
        if number % 4 == 0:
            words[-1] += number // 4
            words = [(word + key[(number // 4 + k) % len(key)]) % modulus for k, word in enumerate(words)]
        if number == generator.rounds:
            break
        for even in range(0, generator.width, 2):
            words[even] = (words[even] + words[even + 1]) % modulus
            words[even + 1] = sum(divmod(words[even + 1] << next(rotations), modulus)) ^ words[even]
        words[1::2] = words[1::2][::-1]
    return words


def _random_word(generator: Generator, which: SupportsInt, *operands: SupportsInt) -> int:
    counter, key = list(map(int, operands[: generator.width])), list(map(int, operands[generator.width :]))
    block = _philox(generator, counter, key) if isinstance(generator, Philox) else _threefry(generator, counter, key)
    return block[int(which)]


REFERENCE_PRIMITIVES: dict[str, Callable[..., complex]] = {
    "mulmod": _mulmod,
    "powmod": _powmod,
    "invmod": _invmod,
    "quotient": _quotient,
    "python_div": lambda a, b: complex(a) / complex(b) if b else np.divide(a, b),
    TERM_PRODUCT: np.multiply,
    "from_parts": lambda a, b: complex(a.real, b.real),
    **{name: functools.partial(_random_word, generator) for name, generator in GENERATORS.items()},
}
