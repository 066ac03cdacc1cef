"""The arguments of a call: what a version must be compiled for, and which of them share memory.

Arrays on devices are objects of other packages, with no common class. They are the values that are typed `Any`.
"""

from __future__ import annotations

import enum
import itertools
import math
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from kernelgen.errors import ArgumentError, Place
from kernelgen.frontend.python.containers import require_short_tuple
from kernelgen.frontend.python.graph import Unsupported
from kernelgen.frontend.python.inputs import Input, Shared
from kernelgen.frontend.python.kinds import ArrayKind, Kind, ObjectKind, TupleKind, container_of, kind_of, number_type
from kernelgen.support.config import LARGEST_SIZE

_CONSTANTS = (type(None), str, np.dtype, enum.Enum)
_HOST_ARRAYS = (np.ndarray, np.memmap)


def device_of(value: object) -> str | None:
    """Return the target that holds an array, or None if the value is not on a device."""
    arrays = sys.modules.get("pyopencl.array")
    if arrays and isinstance(value, arrays.Array):
        return "opencl"
    return "cuda" if hasattr(value, "__cuda_array_interface__") else None


def _device_array_kind(array: Any, device: str) -> ArrayKind:
    dtype = array.dtype if device == "opencl" else array.__cuda_array_interface__["typestr"]
    return ArrayKind(number_type(dtype), len(array.shape))


def argument_kind(name: str, value: object) -> Kind:
    """Return the kind of an argument, or raise ArgumentError if `jit` cannot take it."""
    try:
        if isinstance(value, tuple):
            require_short_tuple(value)
            return TupleKind(tuple(argument_kind(name, item) for item in value), container_of(value))
        if type(value) not in _HOST_ARRAYS and (device := device_of(value)):
            return _device_array_kind(value, device)
        kind = kind_of(value)
        is_array_subclass = isinstance(value, np.ndarray) and type(value) not in _HOST_ARRAYS
        is_other_object = isinstance(kind, ObjectKind) and not (isinstance(value, _CONSTANTS) or callable(value))
        if is_array_subclass or is_other_object or isinstance(value, (slice, list)):
            raise Unsupported(f"its type is {type(value).__name__}; pass an array, a number or a tuple")
        return kind
    except Unsupported as reason:
        raise ArgumentError(f"jit cannot take the argument {name!r}: {reason}") from None


def flattened(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Yield each part of an argument that is no tuple, with a name such as `pair_0`."""
    if isinstance(value, tuple):
        for position, item in enumerate(value):
            yield from flattened(f"{name}_{position}", item)
    else:
        yield name, value


def _order(array: object) -> str:
    """Return "C" or "F" for an array whose flags say that it is contiguous in that order, else empty text."""
    flags = getattr(array, "flags", None)
    if getattr(flags, "c_contiguous", False):
        return "C"
    return "F" if getattr(flags, "f_contiguous", False) else ""


def _layout(array: Any, itemsize: int) -> tuple[tuple[int, ...], bool]:
    """Return an array's axes from the slowest to the fastest, and whether it has gaps in that order."""
    shape = array.shape
    axes = tuple(range(len(shape)))
    if order := _order(array):
        return axes if order == "C" else axes[::-1], False
    strides = array.__cuda_array_interface__.get("strides") if device_of(array) == "cuda" else array.strides
    if strides is None:
        return axes, False
    layout = sorted((k for k, stride in enumerate(strides) if stride), key=lambda k: -abs(strides[k]))
    # The stride that each axis would have without gaps.
    dense = {k: itemsize * math.prod(shape[n] for n in layout[rank + 1 :]) for rank, k in enumerate(layout)}
    return tuple(layout), any(extent > 1 and strides[k] != dense.get(k) for k, extent in enumerate(shape))


def _describe_array(name: str, array: Any, kind: ArrayKind) -> Input:
    layout, has_gaps = _layout(array, kind.type.dtype.itemsize)
    return Input(name, kind, tuple(array.shape), _order(array), layout=layout, has_gaps=has_gaps)


def describe(name: str, value: object) -> Input:
    """Return what a version needs to know of one input. An integer that is small enough may serve as a size."""
    kind = argument_kind(name, value)
    if isinstance(kind, ArrayKind):
        return _describe_array(name, value, kind)
    if isinstance(value, (int, np.integer)) and not isinstance(value, (bool, enum.Enum)):
        size = int(value)
        if abs(size) < LARGEST_SIZE:
            return Input(name, kind, (size,))
    return Input(name, kind)


class IntegerTooLarge(ArgumentError, OverflowError):
    """An argument has more than 64 bits, and the function needs them."""


def in_64_bits(inputs: Sequence[Input], values: Sequence[object], whole_integers: Collection[int]) -> list[object]:
    """Return the values with each Python int that 64 bits cannot hold cut to its low bits.

    `whole_integers` has the positions of the inputs whose higher bits are used. For those this raises IntegerTooLarge.
    """
    fitted = list(values)
    for position, value in enumerate(values):
        if type(value) is int and not -(2**63) <= value < 2**64:
            if position in whole_integers:
                name = inputs[position].name
                raise IntegerTooLarge(f"jit cannot take the argument {name!r}: it does not fit in 64 bits")
            fitted[position] = (value + 2**63) % 2**64 - 2**63
    return fitted


def require_native(named: Sequence[tuple[str, object]], dtype_test: Place) -> None:
    """Refuse arrays in foreign byte order for a function that looks at dtypes, since it would see the native ones."""
    for name, value in named:
        if isinstance(value, np.ndarray) and not value.dtype.isnative:
            raise ArgumentError(
                f"{name!r} has dtype {value.dtype.str}, and jit hides its byte order from this use of a dtype. "
                f"Pass {name}.astype(np.{value.dtype.type.__name__}).",
                dtype_test,
            )


def version_key(inputs: Sequence[Input]) -> tuple[object, ...]:
    """Return all that must be equal between the inputs of two calls for them to share a version."""
    return tuple(
        (
            given.kind,
            len(given.sizes),
            given.order,
            given.layout,
            given.has_gaps,
            bool(given.padded),
            given.shared and (given.shared.first, given.shared.strides),
        )
        for given in inputs
    )


def _is_same_view(one: object, other: object) -> bool:
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray)):
        return one is other
    has_same_layout = (one.shape, one.strides, one.dtype) == (other.shape, other.strides, other.dtype)
    return has_same_layout and byte_bounds(one) == byte_bounds(other)


def _shares_memory(one: object, other: object) -> bool:
    if one is other:
        return True
    return isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and np.shares_memory(one, other)


def _possible_overlaps(values: Sequence[object]) -> list[list[int]]:
    """Return the groups of positions whose arrays may overlap.

    A group is of host arrays whose address ranges intersect, or of one device array that is passed several times.
    """
    spans = sorted(
        (byte_bounds(value), position)
        for position, value in enumerate(values)
        if isinstance(value, np.ndarray) and value.size
    )
    groups: list[list[int]] = []
    end = 0
    for (low, high), position in spans:
        if low >= end:
            groups.append([])
        groups[-1].append(position)
        end = max(end, high)

    on_devices: dict[int, list[int]] = {}
    for position, value in enumerate(values):
        if not isinstance(value, np.ndarray) and device_of(value):
            on_devices.setdefault(id(value), []).append(position)
    return [sorted(group) for group in (*groups, *on_devices.values()) if len(group) > 1]


def _as_views(group: Sequence[int], inputs: Sequence[Input], values: Sequence[object]) -> list[Shared]:
    """Describe each array of an overlapping group as a view of the memory that the group spans."""
    if all(_is_same_view(values[group[0]], values[position]) for position in group):
        return [Shared(group[0])] * len(group)

    # Only host arrays overlap in other ways.
    arrays = [array for position in group if isinstance(array := values[position], np.ndarray)]
    lows, highs = zip(*map(byte_bounds, arrays), strict=True)
    start, itemsize = min(lows), arrays[0].itemsize
    span = (max(highs) - start) // itemsize
    views = []
    for array in arrays:
        offset = array.ctypes.data - start
        if array.dtype != arrays[0].dtype or any(step % itemsize for step in (offset, *array.strides)):
            names = " and ".join(repr(inputs[position].name) for position in group)
            raise ArgumentError(f"the arguments {names} overlap in memory, but not element by element. Pass a copy.")
        strides = tuple(stride // itemsize for stride in array.strides)
        views.append(Shared(group[0], strides, offset // itemsize, span))
    return views


def with_overlaps(inputs: Sequence[Input], values: Sequence[object], written: Collection[int]) -> list[Input]:
    """Return the inputs, with `shared` set in each group of arrays in which one that is `written` overlaps another."""
    marked = list(inputs)
    for group in _possible_overlaps(values):
        pairs = (pair for pair in itertools.combinations(group, 2) if pair[0] in written or pair[1] in written)
        if any(_shares_memory(values[one], values[other]) for one, other in pairs):
            for position, shared in zip(group, _as_views(group, inputs, values), strict=True):
                marked[position] = replace(inputs[position], shared=shared)
    return marked


def whole_memory(inputs: Sequence[Input], values: Sequence[object], first: int) -> np.ndarray:
    """Return the memory that a group of overlapping host arrays spans, as one flat array.

    `first` is the position of the group's first input. The result is writable if all arrays of the group are.
    """
    group = [
        value
        for given, value in zip(inputs, values, strict=True)
        if given.shared and given.shared.first == first and isinstance(value, np.ndarray)
    ]
    array, shared = group[0], inputs[first].shared
    assert shared
    lowest = as_strided(array, (2,), (-shared.offset * array.itemsize,))[1:]
    is_writable = all(member.flags.writeable for member in group)
    return as_strided(lowest, (shared.span,), (array.itemsize,), writeable=is_writable)
