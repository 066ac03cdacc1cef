"""The lowerings of `@`, `dot`, `outer` and `einsum`. Like NumPy's, their sums keep no order and may fuse."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence

import numpy as np

from kernelgen.analysis.types import reduction_type
from kernelgen.frontend.python.graph import Unsupported
from kernelgen.frontend.python.lowering import numbers
from kernelgen.frontend.python.lowering.arrays import as_array, broadcast, common_shape, elementwise, reusable
from kernelgen.frontend.python.lowering.layouts import Layout, with_all_axes
from kernelgen.frontend.python.lowering.reductions import as_result, reduce_over
from kernelgen.frontend.python.lowering.reshaping import flatten
from kernelgen.frontend.python.lowering.values import (
    ArrayValue,
    Number,
    NumericKind,
    Value,
    axes,
    axis,
    python_constant,
)
from kernelgen.frontend.python.lowering.views import with_new_axes
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.ir.expr import Expr
from kernelgen.ir.linear import compare
from kernelgen.ir.primitives import TERM_PRODUCT

_MISMATCH = "the shapes of this product do not match"


def _sum_of_products(
    writer: Writer, result: NumericKind, lengths: Sequence[Expr], factors: Callable[[Sequence[Expr]], list[Number]]
) -> Number:
    """Return the sum of the products of `factors(index)`, over new loops with the given trip counts."""
    working_type = reduction_type("sum", result.type) if result.type.kind in "iu" else result.type

    def term(index: Sequence[Expr]) -> Expr:
        product, *others = (Number(writer.cast(factor, working_type), working_type) for factor in factors(index))
        for count, factor in enumerate(others, 1):
            if lengths and count == len(others) and working_type.kind in "fc":
                return numbers.call(TERM_PRODUCT, product.expr, factor.expr)
            product = Number(numbers.multiply(writer, working_type, product, factor), working_type)
        return product.expr

    return Number(reduce_over(writer, "any" if result.type.kind == "b" else "sum", lengths, term), working_type)


def matmul(writer: Writer, result: NumericKind, a: Value, b: Value, /) -> Value:
    left, right = as_array(writer, a), as_array(writer, b)
    has_rows, has_columns = len(left.shape) > 1, len(right.shape) > 1
    if has_columns:
        left = reusable(writer, left)
    if has_rows:
        right = reusable(writer, right)
    length, right_length = left.shape[-1], right.shape[-2 if has_columns else -1]
    writer.exits.check(compare(length, "!=", right_length), ValueError, _MISMATCH)

    shape = batch = common_shape(writer, [left.shape[:-2], right.shape[:-2]])
    if has_rows:
        left = broadcast(writer, left, (*batch, *left.shape[-2:]))
        shape += (left.shape[-2],)
    if has_columns:
        right = broadcast(writer, right, (*batch, *right.shape[-2:]))
        shape += (right.shape[-1],)
    batch_index = axes(len(batch))

    def factors(index: Sequence[Expr]) -> list[Number]:
        one = left.at((*batch_index, axis(len(batch)), *index) if has_rows else index)
        return [one, right.at((*batch_index, *index, axis(len(shape) - 1)) if has_columns else index)]

    return as_result(writer, result, _sum_of_products(writer, result, [length], factors), shape)


def dot(writer: Writer, result: NumericKind, a: Value, b: Value) -> Value:
    left, right = as_array(writer, a), as_array(writer, b)
    if not (left.shape and right.shape):
        return elementwise(writer, result, numbers.multiply, left, right)
    if len(right.shape) > 2 and len(left.shape) > 1:
        raise Unsupported("dot with more than two axes on its right side is not supported; use @")
    return matmul(writer, result, left, right)


def outer(writer: Writer, result: NumericKind, a: Value, b: Value) -> Value:
    left, right = (flatten(writer, result, x) for x in (a, b))
    return elementwise(writer, result, numbers.multiply, with_new_axes(left, 1), right)


def _labels(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Return a label for each axis of each operand of an einsum, and of its result. NumPy has vetted the text."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    texts = inputs.split(",")
    # An ellipsis stands for the last few of some unused letters.
    counts = [rank - len(text.replace("...", "")) for text, rank in zip(texts, ranks, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)[: max(counts)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    labels = [text.replace("...", spare[len(spare) - count :]) for text, count in zip(texts, counts, strict=True)]
    return labels, output.replace("...", spare)


def _einsum_layout(subscripts: str, operands: Sequence[ArrayValue], optimize: object) -> Layout:
    """Return the layout of NumPy's result, which is found with small arrays that are laid out like the operands."""
    examples = []
    for operand in operands:
        layout = with_all_axes(operand.layout, len(operand.shape))
        extents = [1 if operand.shape[k] == 1 else 2 for k in layout]
        examples.append(np.zeros(extents).transpose(np.argsort(layout).tolist()))
    result = np.asarray(np.einsum(subscripts, *examples, optimize=bool(optimize)))
    return tuple(k for k in sorted(range(result.ndim), key=lambda k: -result.strides[k]) if result.shape[k] > 1)


def einsum(writer: Writer, result: NumericKind, subscripts: Value, *given: Value, optimize: Value = False) -> Value:
    text, is_optimized = python_constant(subscripts), python_constant(optimize)
    if not isinstance(text, str):
        raise Unsupported("einsum needs its subscripts as a constant string")
    if is_optimized and len(given) > 2:
        raise Unsupported("einsum with `optimize` is not supported for more than two operands")
    operands = [as_array(writer, value) for value in given]
    labels, kept = _labels(text, [len(operand.shape) for operand in operands])
    summed = [label for label in dict.fromkeys("".join(labels)) if label not in kept]
    if len(operands) == 1 and not summed:
        raise Unsupported("an einsum that gives a view is not supported")

    extents: dict[str, Expr] = {}
    for operand, names in zip(operands, labels, strict=True):
        for name, extent in zip(names, operand.shape, strict=True):
            # The axes of a diagonal are not broadcast.
            writer.exits.check(compare(extent, "!=", operand.shape[names.index(name)]), ValueError, _MISMATCH)
            (extents[name],) = common_shape(writer, [(extents.get(name, extent),), (extent,)])
    arrays = [
        broadcast(writer, reusable(writer, array) if extents.keys() - names else array, [extents[n] for n in names])
        for array, names in zip(operands, labels, strict=True)
    ]

    def factors(inner: Sequence[Expr]) -> list[Number]:
        index = dict(zip((*kept, *summed), (*axes(len(kept)), *inner), strict=True))
        return [array.at([index[name] for name in names]) for array, names in zip(arrays, labels, strict=True)]

    total = _sum_of_products(writer, result, [extents[name] for name in summed], factors)
    return as_result(writer, result, total, [extents[n] for n in kept], _einsum_layout(text, operands, is_optimized))
