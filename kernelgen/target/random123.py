"""Prints the random number generators of `ir.random123` as helper functions.

A helper computes a whole block and returns one word. Compilers inline the calls for one block, and merge them.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import cycle
from typing import TYPE_CHECKING

from kernelgen.ir.random123 import GENERATORS, Philox, Threefry, word_type
from kernelgen.target.indices import integer_literal

if TYPE_CHECKING:
    from kernelgen.target.statements import Printer

_HIGH_32 = "return ({word})((({wide})a * b) >> 32);"
_HIGH_64 = """#if defined(__SIZEOF_INT128__) && !defined(__OPENCL_VERSION__) && !defined(__CUDACC__)
return ({word})(((__uint128_t)a * b) >> 64);
#else
{word} a0 = a & 0xffffffffu, a1 = a >> 32, b0 = b & 0xffffffffu, b1 = b >> 32;
{word} upper = a1 * b0 + (a0 * b0 >> 32), lower = a0 * b1 + (upper & 0xffffffffu);
return a1 * b1 + (upper >> 32) + (lower >> 32);
#endif"""


def _literal(printer: Printer, number: int, bits: int) -> str:
    return integer_literal(printer, number, True, is_long=bits == 64)[0]


def _philox_rounds(printer: Printer, generator: Philox, word: str) -> Iterator[str]:
    bits = generator.bits
    body = (_HIGH_32 if bits == 32 else _HIGH_64).format(word=word, wide=printer.type_names["uint64"])
    high = printer.define(f"kg_mulhi_u{bits}", word, f"{word} a, {word} b", body)
    factors = [_literal(printer, factor, bits) for factor in generator.multipliers]
    # The pair of words 2k and 2k + 1 gets the product from the other pair, if there is one.
    sources = list(reversed(list(enumerate(factors))))
    yield f"{word} {', '.join(f'hi{k}, lo{k}' for k in range(len(factors)))};"
    for number in range(generator.rounds):
        if number:
            yield " ".join(f"k{k} += {_literal(printer, step, bits)};" for k, step in enumerate(generator.key_steps))
        products = (f"hi{k} = {high}({m}, x{2 * j}); lo{k} = {m} * x{2 * j};" for k, (j, m) in enumerate(sources))
        yield " ".join(products)
        yield " ".join(f"x{2 * k} = hi{k} ^ x{2 * k + 1} ^ k{k}; x{2 * k + 1} = lo{k};" for k in range(len(factors)))


def _threefry_rounds(printer: Printer, generator: Threefry, word: str) -> Iterator[str]:
    width, bits = generator.width, generator.bits

    def injection(number: int) -> str:
        additions = [f"x{k} += k{(number + k) % (width + 1)};" for k in range(width)]
        return " ".join([*additions, f"x{width - 1} += {number};"] if number else additions)

    extension = " ^ ".join([_literal(printer, generator.parity, bits), *(f"k{k}" for k in range(width))])
    yield f"{word} k{width} = {extension};"
    yield injection(0)
    rotations = cycle(generator.rotations)
    for number in range(generator.rounds):
        # With four words, the odd ones change places after each round.
        partners = range(1, width, 2)[:: -1 if number % 2 else 1]
        for even, odd, turn in zip(range(0, width, 2), partners, rotations, strict=False):
            yield f"x{even} += x{odd}; x{odd} = (x{odd} << {turn} | x{odd} >> {bits - turn}) ^ x{even};"
        if number % 4 == 3:
            yield injection(number // 4 + 1)


def define_generator(printer: Printer, name: str) -> str:
    """Define the helper for the primitive `name`, and return the helper's name."""
    generator = GENERATORS[name]
    word = printer.type(word_type(generator).dtype)
    counter, key = [f"x{k}" for k in range(generator.width)], [f"k{k}" for k in range(generator.key_width)]
    if isinstance(generator, Philox):
        lines = list(_philox_rounds(printer, generator, word))
    else:
        lines = list(_threefry_rounds(printer, generator, word))
    choices = "".join(f"which == {k} ? x{k} : " for k in range(generator.width - 1))
    parameters = ", ".join(f"{word} {parameter}" for parameter in ("which", *counter, *key))
    result = f"__attribute__((always_inline)) {word}"
    return printer.define(f"kg_{name}", result, parameters, "\n".join([*lines, f"return {choices}{counter[-1]};"]))
