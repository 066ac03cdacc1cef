"""A kernel's variables: array arguments, scalar arguments and temporaries."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.expr import Expr
from kernelgen.ir.linear import multiply
from kernelgen.ir.numtype import NumType


class AddressSpace(enum.IntEnum):
    """Who shares a variable: one lane, the lanes of a group, or everyone."""

    PRIVATE = 0
    LOCAL = 1
    GLOBAL = 2


class auto:  # noqa: N801
    """Stands for a shape, dtype or address space that kernelgen is to find."""


@dataclass(frozen=True)
class Variable:
    name: str
    type: NumType | None = None

    @property
    def dtype(self) -> np.dtype[Any] | None:
        return self.type.dtype if self.type else None


@dataclass(frozen=True)
class Scalar(Variable):
    """An argument passed by value."""


@dataclass(frozen=True)
class Array(Variable):
    """What array arguments and temporaries share.

    `shape` is None until the rank is known, and an extent is None where only the caller
    knows it. `order` is "C", "F", or the axes from the slowest to the fastest.
    """

    shape: tuple[Expr | None, ...] | None = None
    order: str | tuple[int, ...] = "C"
    strides: tuple[Expr, ...] | None = None
    shape_is_inferred: bool = False

    def axis_order(self, rank: int) -> tuple[int, ...]:
        if isinstance(self.order, tuple):
            return self.order
        return tuple(range(rank))[:: 1 if self.order == "C" else -1]


@dataclass(frozen=True)
class ArrayArgument(Array):
    """`slack[axis]` is how much longer than its inferred extent an axis may be; None for any."""

    offset: Expr = 0
    is_input: bool | None = None
    is_output: bool | None = None
    slack: tuple[int | None, ...] = ()


@dataclass(frozen=True)
class Temporary(Array):
    """A variable that lives only while the kernel runs.

    Accesses have `instance_axes` indices in front of those that `shape` describes. They say
    which iteration a value belongs to, and take storage only where two such iterations are
    under way at once. The last `privatized_axes` indices were added by the user for the same
    purpose. `typed_like` names a variable whose type this one shares.
    """

    address_space: AddressSpace | None = None
    instance_axes: int = 0
    privatized_axes: int = 0
    typed_like: str | None = None
    is_accumulator: bool = False
    is_partial_result: bool = False
    # The user's temporary, of which this one holds some or all of the values.
    alias_of: str | None = None


def dense_strides(shape: tuple[Expr, ...], axis_order: tuple[int, ...]) -> tuple[Expr, ...]:
    """Strides in elements, with the axes nested in the given order."""
    strides: list[Expr] = [0] * len(shape)
    step: Expr = 1
    for axis in reversed(axis_order):
        strides[axis] = step
        step = multiply(shape[axis], step)
    return tuple(strides)


def strides_of(array: ArrayArgument) -> tuple[Expr, ...]:
    assert array.shape is not None
    return array.strides or dense_strides(array.shape, array.axis_order(len(array.shape)))


def to_address_space(spec: Any) -> AddressSpace | None:
    if spec is None or spec is auto:
        return None
    names = {space.name.lower(): space for space in AddressSpace}
    if isinstance(spec, AddressSpace):
        return spec
    if str(spec).lower() not in names:
        raise KernelgenError(unknown("address space", spec, names))
    return names[str(spec).lower()]


def parse_layout(dim_tags: Any, owner: str) -> tuple[int, ...]:
    """Axis tags such as "c,c", "f,f" or "N0,N1" (N0 is the fastest), as axes from slow to fast."""
    tags = [str(tag).strip().lower() for tag in (dim_tags.split(",") if isinstance(dim_tags, str) else dim_tags)]
    axes = tuple(range(len(tags)))
    if set(tags) in ({"c"}, {"f"}):
        return axes if tags[0] == "c" else axes[::-1]
    levels = [f"n{axis}" for axis in reversed(axes)]
    if sorted(tags) != sorted(levels):
        raise KernelgenError(
            f"the axis tags of {owner!r} must be all 'c', all 'f', or N0 to N{len(tags) - 1} once each, "
            f"not {dim_tags!r}"
        )
    return tuple(map(tags.index, levels))
