"""Where integer arithmetic of a fixed width differs from the exact arithmetic that isl reasons about."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pymbolic.primitives as p

from kernelgen.analysis.types import TypeMismatch, type_of
from kernelgen.ir.affine import between, is_affine, region_of
from kernelgen.ir.expr import Expr, Minus, TypeCast, has_any, rewrite, variables, walk
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import has_huge_coefficient
from kernelgen.ir.numtype import INDEX, NumType
from kernelgen.polyhedra.region import Region

# A value that wraps even for sizes below this is taken to wrap by design.
_SMALL_SIZE = 2**10
# The same where the index takes a remainder, as hashes do.
_SMALL_SIZE_FOR_HASHES = 2**20


@dataclass(frozen=True)
class Wrap:
    """An overflow: if the parameters are in the set `sizes`, `value` leaves the range of `dtype` in some iteration."""

    value: Expr
    dtype: np.dtype[np.integer]
    sizes: Region


def without_casts(expr: Expr) -> Expr:
    """Drop the casts to integer types, which gives the expression's value wherever nothing wraps."""
    return rewrite(
        expr, lambda node: without_casts(node.child) if isinstance(node, TypeCast) and node.type.kind in "iu" else None
    )


def _intermediate_values(expr: Expr) -> Iterator[Expr]:
    """Yield each value that evaluating an expression makes. Sums and products go from left to right."""
    for node in walk(expr):
        if isinstance(node, (p.Sum, p.Product)):
            yield from (type(node)(node.children[:count]) for count in range(2, len(node.children) + 1))
        elif not isinstance(node, (int, p.Variable, Minus)):
            yield node


def integer_type(expr: Expr) -> NumType | None:
    """Return the type of an expression over loops and parameters if it is an integer or a boolean."""
    try:
        result = type_of(expr, dict.fromkeys(variables(expr), INDEX))
    except TypeMismatch:
        return None
    return result if result and result.kind in "biu" else None


def wraps_of(expr: Expr, domain: Region, kernel: KernelIR) -> list[Wrap] | None:
    """Return the overflows that a call must avoid for `expr` to equal `without_casts(expr)` on `domain`.

    Return None if a value that may wrap is unsigned, has under 32 bits, or wraps even at small sizes.
    """
    if not has_any(expr, TypeCast):
        return []
    limit = _SMALL_SIZE_FOR_HASHES if has_any(expr, p.Remainder) else _SMALL_SIZE
    wraps = []
    for node in _intermediate_values(expr):
        value, node_type = without_casts(node), integer_type(node)
        if node_type and node_type.kind == "b":
            continue
        if not node_type or not is_affine(value, kernel.integers):
            return None
        if node_type.dtype == np.int64 and not has_huge_coefficient(value):
            continue
        limits = np.iinfo(node_type.dtype)
        outside = p.LogicalOr((p.Comparison(value, "<", int(limits.min)), p.Comparison(value, ">", int(limits.max))))
        iterations = domain & region_of(outside)
        if (iterations & kernel.assumed).is_empty:
            continue
        sizes = iterations.onto(kernel.parameters)
        small = Region.intersection(between(-limit, name, limit) for name in sizes.names)
        if node_type.kind == "u" or node_type.dtype.itemsize < 4 or not (sizes & small).is_empty:
            return None
        wraps.append(Wrap(value, node_type.dtype, sizes))
    return wraps
