"""A kernel's variables: array arguments, scalar arguments and temporaries."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, cast

import numpy as np
import pymbolic.primitives as p

from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.expr import Expr
from kernelgen.ir.linear import multiply
from kernelgen.ir.numtype import NumpyType, NumType
from kernelgen.ir.user_tags import Taggable, UserTags


class AddressSpace(enum.IntEnum):
    """Says who shares a variable: one lane, the lanes of a group, or all groups."""

    PRIVATE = 0
    LOCAL = 1
    GLOBAL = 2


class auto:  # noqa: N801
    """Stands for a shape, dtype or address space that kernelgen is to infer."""


@dataclass(frozen=True)
class Variable(Taggable):
    """What all arguments and temporaries have. `type` is None until it is declared or inferred."""

    name: str
    type: NumType | None = None
    tags: UserTags = field(default=frozenset(), kw_only=True)

    # Translates the keywords of `copy` to fields. `frontend.dsl.declarations` sets it, since it needs the parser.
    read_attributes: ClassVar[Callable[[Variable, dict[str, Any]], dict[str, Any]]]

    @property
    def dtype(self) -> NumpyType | None:
        return NumpyType(self.type.dtype) if self.type else None

    def copy(self, **changes: object) -> Self:
        """Return a copy with other attributes, spelt as the keywords of `GlobalArg` and `TemporaryVariable`."""
        return replace(self, **Variable.read_attributes(self, changes))


@dataclass(frozen=True)
class Scalar(Variable):
    """An argument passed by value."""

    is_input: ClassVar[bool] = True
    is_output: ClassVar[bool] = False


@dataclass(frozen=True)
class ArrayVariable(Variable):
    """The base class of array arguments and temporaries.

    `shape` is None until the rank is known, and an extent is None where only the caller
    knows it. `order` is "C", "F", or the axes from the slowest to the fastest. `lower_bounds` has the user's
    first index on each axis, and is empty if all are 0. Accesses count from 0 anyway; see `lower_bounds.py`.
    """

    shape: tuple[Expr | None, ...] | None = None
    order: str | tuple[int, ...] = "C"
    strides: tuple[Expr, ...] | None = None
    shape_is_inferred: bool = False
    axis_names: tuple[str, ...] = ()
    lower_bounds: tuple[Expr, ...] = ()
    # The axes tagged "sep" and "vec". Besides setting `order`, they only affect how a caller passes the array.
    separate_axes: tuple[int, ...] = ()
    vector_axis: int | None = None
    # Whether the front end has proven or guarded the bounds of all accesses, and has added any instance axes.
    is_vouched_for: bool = False
    # Whether that front end relies on code generation to keep some of the accesses in bounds.
    needs_guards: bool = False

    # Only a `Temporary` has any, and only there is this a field.
    instance_axes = 0

    @property
    def has_binding_shape(self) -> bool:
        """Whether sizes are refused at which an affine index leaves the shape."""
        return not self.is_vouched_for

    def axis_order(self, rank: int) -> tuple[int, ...]:
        """Return the axes from the slowest to the fastest."""
        if isinstance(self.order, tuple):
            return self.order
        axes = tuple(range(rank))
        return axes if self.order == "C" else axes[::-1]


@dataclass(frozen=True)
class ArrayArgument(ArrayVariable):
    """An array that the caller passes.

    `slack[axis]` is by how much an axis may exceed its inferred extent, or None if there is no limit.
    `is_read` and `is_written` describe the written kernel; see `KernelIR.with_roles`.
    """

    offset: Expr = 0
    declared_input: bool | None = None
    declared_output: bool | None = None
    slack: tuple[int | None, ...] = ()
    is_read: bool = False
    is_written: bool = False

    address_space: ClassVar[AddressSpace] = AddressSpace.GLOBAL

    @property
    def is_output(self) -> bool:
        return self.is_written if self.declared_output is None else self.declared_output

    @property
    def is_input(self) -> bool:
        return (self.is_read or not self.is_output) if self.declared_input is None else self.declared_input


@dataclass(frozen=True)
class Table:
    """The constant contents of a temporary, in C order."""

    data: bytes
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Temporary(ArrayVariable):
    """A variable that lives only while the kernel runs.

    Its accesses have `instance_axes` indices in front of those that `shape` describes. They privatise it: they say
    which iteration a value belongs to, and need storage only where two such iterations run at once.
    The last `privatized_axes` indices were added by the user for the same purpose.
    `typed_like` names a variable whose type this one shares.
    """

    address_space: AddressSpace | None = None
    instance_axes: int = 0
    privatized_axes: int = 0
    typed_like: str | None = None
    is_accumulator: bool = False
    # Whether all iterations use one instance, so that reusing it is a dependence.
    is_shared: bool = False
    is_partial_result: bool = False
    # The user's temporary, of which this one holds some or all of the values.
    alias_of: str | None = None
    table: Table | None = None
    # Temporaries with the same base storage may share memory, and must never be live at once.
    base_storage: str | None = None

    @property
    def has_binding_shape(self) -> bool:
        """A temporary's storage follows its accesses, so only a declared shape can be left."""
        return not (self.is_vouched_for or self.shape_is_inferred or self.instance_axes)

    @property
    def initializer(self) -> np.ndarray | None:
        return self.table.array if self.table else None

    @property
    def is_dense(self) -> bool:
        """Whether it is declared as it is stored: without padding, and in C order if it is a constant table."""
        shape = self.shape or ()
        order = self.axis_order(len(shape))
        extents = tuple(extent for extent in shape if extent is not None)
        if self.strides and (len(extents) < len(shape) or self.strides != dense_strides(extents, order)):
            return False
        return not self.table or order == tuple(sorted(order))


def dense_strides(shape: tuple[Expr, ...], axis_order: tuple[int, ...]) -> tuple[Expr, ...]:
    """Return the strides, in elements, of an array without padding. `axis_order` starts at the slowest axis."""
    strides: list[Expr] = [0] * len(shape)
    step: Expr = 1
    for axis in reversed(axis_order):
        strides[axis] = step
        step = multiply(shape[axis], step)
    return tuple(strides)


def strides_of(array: ArrayArgument) -> tuple[Expr, ...]:
    """Return the declared strides, or else the dense ones. The array's extents must be known."""
    assert array.shape is not None
    return array.strides or dense_strides(cast("tuple[Expr, ...]", array.shape), array.axis_order(len(array.shape)))


def offset_parameter(array: str) -> p.Variable:
    """Return the parameter that an array argument with `offset=auto` gets."""
    return p.Variable(f"{array}_offset")


def stride_parameter(array: str, axis: int) -> p.Variable:
    """Return the parameter that an array argument gets for an axis whose stride is `auto`."""
    return p.Variable(f"{array}_stride{axis}")


def to_address_space(spec: object) -> AddressSpace | None:
    """Return the address space that a user names, or None if it is to be inferred."""
    if spec is None or spec is auto:
        return None
    names = {space.name.lower(): space for space in AddressSpace}
    if isinstance(spec, AddressSpace):
        return spec
    if str(spec).lower() not in names:
        raise KernelgenError(unknown("address space", spec, names))
    return names[str(spec).lower()]
