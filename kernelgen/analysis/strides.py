"""The classification of strides: how an access moves through memory as a loop advances."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from kernelgen.ir.data import ArrayVariable
from kernelgen.ir.expr import Expr, variables
from kernelgen.ir.linear import step_along


class Stride(enum.IntEnum):
    """How far one iteration moves an access: not at all, to a neighbouring element, or otherwise.

    A greater value is worse for caches and vectors.
    """

    STILL = 0
    CONTIGUOUS = 1
    STRIDED = 2

    @staticmethod
    def of_step(step: int | None) -> Stride:
        return Stride.STILL if step == 0 else Stride.CONTIGUOUS if step in (1, -1) else Stride.STRIDED


def index_in_memory_order(array: ArrayVariable, index: Sequence[Expr]) -> Sequence[Expr]:
    """Return an index with the fastest axis last. Instance axes are left out, since they are laid out to suit."""
    index = index[array.instance_axes :]
    if len(array.shape or ()) != len(index):
        return index
    return [index[axis] for axis in array.axis_order(len(index))]


def step_in_last_axis(index: Sequence[Expr], loop: str) -> int | None:
    """Return by how many elements one iteration of `loop` moves an index that is in memory order.

    Return None if the loop also moves it along a slower axis, or if the step varies.
    """
    *slower, fastest = index or [0]
    if loop in variables(*slower):
        return None
    return step_along(fastest, loop) if loop in variables(fastest) else 0


def step_in_row(array: ArrayVariable, index: Sequence[Expr], loop: str) -> int | None:
    return step_in_last_axis(index_in_memory_order(array, index), loop)


def fits_a_vector(array: ArrayVariable, index: Sequence[Expr], loop: str) -> bool:
    """Return whether one load serves successive iterations: they touch one element, or ascending neighbours."""
    return step_in_row(array, index, loop) in (0, 1)
