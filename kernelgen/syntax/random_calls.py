"""Resolution of the calls of random number generators, such as `x, counter = philox4x32_f32(counter, key)`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pymbolic.primitives as p

from kernelgen.ir.expr import Expr, TypeCast, Vector, constant
from kernelgen.ir.numtype import NumType, vector_dtype
from kernelgen.ir.random123 import GENERATORS, word_type
from kernelgen.syntax.reductions import Results, result_variable

# A step of the counter carries no further than this many words, as in loopy.
_COUNTED_WORDS = 3


def _vector(element: NumType, components: Sequence[Expr]) -> Vector:
    dtype = vector_dtype(element.dtype, len(components))
    assert dtype is not None
    return Vector(NumType(dtype), tuple(components))


def _words(vector: Expr, count: int, word: NumType) -> list[Expr]:
    return [TypeCast(word, p.Lookup(vector, f"s{k}")) for k in range(count)]


def _next_counter(words: Sequence[Expr], word: NumType) -> Vector:
    """Return a counter plus one. Its first word is the lowest."""
    stepped = list(words)
    for k in range(min(len(words), _COUNTED_WORDS)):
        are_full = tuple(p.Comparison(p.BitwiseNot(lower), "==", 0) for lower in words[:k])
        carry = TypeCast(word, p.LogicalAnd(are_full) if k > 1 else are_full[0]) if k else 1
        stepped[k] = p.Sum((words[k], carry))
    return _vector(word, stepped)


def random_results(function: str, counter: Expr, key: Expr) -> Results:
    """Return both results of a function in RANDOM_FUNCTIONS: a vector of random values, and the next counter."""
    name, _, suffix = function.partition("_")
    generator = GENERATORS[name]
    word = word_type(generator)
    children = [counter, key]

    def stored(value: Expr) -> Expr:
        children.append(value)
        return result_variable(len(children) - 1)

    def block(at: Expr) -> list[Expr]:
        operands = (*_words(at, generator.width, word), *_words(result_variable(1), generator.key_width, word))
        return [p.Call(p.Variable(name), (k, *operands)) for k in range(generator.width)]

    def scaled(words: Sequence[Expr], real: NumType, bits: int) -> list[Expr]:
        return [p.Product((TypeCast(real, each), constant(2.0**-bits))) for each in words]

    last: Expr = result_variable(0)
    element, values = word, block(last)
    if suffix == "f32":
        element = NumType(np.dtype(np.float32))
        values = scaled(values, element, 32)
    elif suffix == "f64":
        element = NumType(np.dtype(np.float64))
        values = scaled(values, element, generator.bits)
        if generator.bits == 32:
            # A second block fills the low bits.
            last = stored(_next_counter(_words(last, generator.width, word), word))
            values = [p.Sum(pair) for pair in zip(values, scaled(block(last), element, 64), strict=True)]
    return Results((*children, _vector(element, values), _next_counter(_words(last, generator.width, word), word)), 2)
