"""The two ways to number the elements of an array that has lower bounds.

*Declared* indices are the user's: they start at the lower bound. *Zero-based* indices are those of the IR. Elaboration
shifts the first to the second, and whatever shows an access to the user shifts it back.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set

import pymbolic.primitives as p

from kernelgen.ir.data import ArrayVariable
from kernelgen.ir.expr import Anything, Expr, Minus, Negative, TypeCast, as_index, map_children, walk
from kernelgen.ir.linear import add, difference
from kernelgen.ir.printing import show

_ARITHMETIC = (int, p.Sum, p.Product, p.FloorDiv, p.Remainder, p.Min, p.Max, Minus, Negative)
# Takes an index, its axis's lower bound, and the names of the loops and sizes.
Shift = Callable[[Expr, Expr, Set[str]], Expr]


def lower_bound(array: ArrayVariable, axis: int) -> Expr:
    """Return the first declared index on one axis of an array's accesses. Axes that transforms add start at 0."""
    axis -= array.instance_axes
    return array.lower_bounds[axis] if 0 <= axis < len(array.lower_bounds) else 0


def normal_bounds(*bounds: Expr) -> tuple[Expr, ...]:
    """Return the value of `lower_bounds` for these: it is empty if all are 0."""
    return bounds if any(bound != 0 for bound in bounds) else ()


def _is_exact(index: Expr, integers: Set[str]) -> bool:
    """Return whether an index is arithmetic on loops and sizes, which may be regrouped."""
    return all(
        isinstance(node, _ARITHMETIC)
        or (isinstance(node, p.Variable) and node.name in integers)
        or (isinstance(node, TypeCast) and node.type.is_index)
        for node in walk(index)
    )


def to_zero_based(index: Expr, bound: Expr, integers: Set[str]) -> Expr:
    # The bound has the type of a size, so that an index of a narrow type cannot wrap.
    return difference(index, bound) if _is_exact(index, integers) else p.Sum((index, Minus(as_index(bound))))


def to_declared(index: Expr, bound: Expr, integers: Set[str]) -> Expr:
    if _is_exact(index, integers):
        return add(index, bound)
    match index:
        case p.Sum((*others, last)) if others and _is_exact(last, integers) and add(last, bound) == 0:
            return p.Sum(tuple(others)) if others[1:] else others[0]
    return p.Sum((index, as_index(bound)))


def shifted(expr: Expr, arrays: Mapping[str, ArrayVariable], integers: Set[str], shift: Shift) -> Expr:
    """Apply a shift to each index of the accesses to `arrays`, at any depth."""

    def visit(node: Expr) -> Expr:
        node = map_children(node, visit)
        if not (isinstance(node, p.Subscript) and (array := arrays.get(node.aggregate.name))):
            return node
        index = list(node.index_tuple)
        for axis, position in enumerate(index):
            if (bound := lower_bound(array, axis)) != 0 and not isinstance(position, Anything):
                index[axis] = shift(position, bound, integers)
        return p.Subscript(node.aggregate, tuple(index))

    return visit(expr) if arrays else expr


def axis_text(bound: Expr, extent: Expr | None, unknown: str = "") -> str:
    """Return an axis as `shape` spells it: its extent, or else its first and last index, as in `-1:n + 2`."""
    if bound == 0:
        return unknown if extent is None else show(extent)
    return f"{show(bound)}:{unknown if extent is None else show(add(extent, bound, -1))}"


def shape_text(array: ArrayVariable, unknown: str) -> str:
    """Return an array's axes, with commas between them. `unknown` stands for an end that only the caller knows."""
    shape = array.shape or ()
    bounds = (*array.lower_bounds, *(0 for _ in shape))
    return ", ".join(axis_text(bound, extent, unknown) for bound, extent in zip(bounds, shape, strict=False))
