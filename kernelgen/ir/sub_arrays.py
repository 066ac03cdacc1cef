"""The place of a sub-array in memory, for the C functions that get a pointer to one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

import pymbolic.primitives as p

from kernelgen.ir.expr import SWEPT, Expr, Minus, Negative, SubArray, substitute, variables
from kernelgen.ir.linear import add, multiply


def step_of(index: Expr, counter: str) -> Expr | None:
    """Return by how much an index grows with a counter of SWEPT, or None if that differs from element to element."""
    if counter not in variables(index):
        return 0
    match index:
        case p.Variable():
            return 1
        case Minus(child) | Negative(child):
            step = step_of(child, counter)
            return None if step is None else multiply(-1, step)
        case p.Sum(children):
            steps = [step for child in children if (step := step_of(child, counter)) is not None]
            return add(*steps) if len(steps) == len(children) else None
        case p.Product(children):
            constant = [child for child in children if variables(child).isdisjoint(SWEPT)]
            moving, *others = (child for child in children if child not in constant)
            step = step_of(moving, counter)
            return None if step is None or others else multiply(step, *constant)
    return None


def swept_strides(index: Sequence[Expr], strides: Sequence[Expr], rank: int) -> tuple[Expr, ...] | None:
    """Return the strides of a sub-array with `rank` axes, or None if its elements are not evenly spaced.

    `index` gives its elements in an array that has the `strides`.
    """
    swept = []
    for counter in SWEPT[:rank]:
        steps = [step for axis in index if (step := step_of(axis, counter)) is not None]
        if len(steps) < len(index):
            return None
        swept.append(add(0, *map(multiply, steps, strides)))
    return tuple(swept)


def corners(part: SubArray) -> Iterator[Expr]:
    """Yield the corner elements of a sub-array, from its first element on. They bound all its indices."""
    for counts in product(*((0, add(extent, -1)) for extent in part.extents)):
        yield substitute(part.child, dict(zip(SWEPT, counts, strict=False)))
