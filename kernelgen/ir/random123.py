"""The counter-based random number generators Philox and Threefry, and their constants.

They are from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3". Each maps a counter of
`width` words and a key to a block of `width` random words.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kernelgen.ir.numtype import NumType


@dataclass(frozen=True)
class Philox:
    """In each round, every other word is multiplied by one of `multipliers`, and the key grows by `key_steps`."""

    width: int
    bits: int
    multipliers: tuple[int, ...]
    key_steps: tuple[int, ...]
    rounds: int = 10

    @property
    def key_width(self) -> int:
        return self.width // 2


@dataclass(frozen=True)
class Threefry:
    """In each round, pairs of words are mixed with the next of `rotations`. After every fourth, the key is added."""

    width: int
    bits: int
    rotations: tuple[int, ...]
    # The key is extended by a word that makes the exclusive or of all its words this.
    parity: int
    rounds: int = 20

    @property
    def key_width(self) -> int:
        return self.width


Generator = Philox | Threefry
_STEPS_32, _STEPS_64 = (0x9E3779B9, 0xBB67AE85), (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)
_PARITY_32, _PARITY_64 = 0x1BD11BDA, 0x1BD11BDAA9FC1A22
GENERATORS: dict[str, Generator] = {
    "philox2x32": Philox(2, 32, (0xD256D193,), _STEPS_32[:1]),
    "philox4x32": Philox(4, 32, (0xD2511F53, 0xCD9E8D57), _STEPS_32),
    "philox2x64": Philox(2, 64, (0xD2B74407B1CE6E93,), _STEPS_64[:1]),
    "philox4x64": Philox(4, 64, (0xD2E7470EE14C6C93, 0xCA5A826395121157), _STEPS_64),
    "threefry2x32": Threefry(2, 32, (13, 15, 26, 6, 17, 29, 16, 24), _PARITY_32),
    "threefry4x32": Threefry(4, 32, (10, 26, 11, 21, 13, 27, 23, 5, 6, 20, 17, 11, 25, 10, 18, 20), _PARITY_32),
    "threefry2x64": Threefry(2, 64, (16, 42, 12, 31, 16, 32, 24, 21), _PARITY_64),
    "threefry4x64": Threefry(4, 64, (14, 16, 52, 57, 23, 40, 5, 37, 25, 33, 46, 12, 58, 22, 32, 32), _PARITY_64),
}
# The names that kernel text calls: for the words themselves, and for float32 and float64 values.
RANDOM_FUNCTIONS = tuple(name + suffix for name in GENERATORS for suffix in ("", "_f32", "_f64"))


def word_type(generator: Generator) -> NumType:
    return NumType(np.dtype(f"uint{generator.bits}"))
