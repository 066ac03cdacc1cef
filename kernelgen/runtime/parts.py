"""Arrays that are passed in parts, one for each index on the axes tagged "sep".

A kernel stores such an array whole. The parts are copied together before a call, and written ones are copied back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, Protocol, TypeAlias, TypeGuard

import numpy as np

from kernelgen.errors import ArgumentError
from kernelgen.ir.data import ArrayArgument, ArrayVariable
from kernelgen.ir.masks import refuse_masks
from kernelgen.runtime.binding import Binder, host_array, is_same_view
from kernelgen.runtime.exchange import adopted

# Array arguments by name, as a call passes them.
Arrays: TypeAlias = Mapping[str, object]
# The arrays after a run, by name. They are of the libraries that the caller uses.
Results: TypeAlias = Mapping[str, Any]
# A part's indices on the "sep" axes.
Position: TypeAlias = tuple[int, ...]


class DeviceCopier(Protocol):
    """Copies between an array on a device and its parts."""

    def gather(self, parts: Parts) -> object:
        """Return a new array on the device that holds all the parts."""

    def scatter(self, whole: object, parts: Parts) -> None:
        """Copy an array on the device into its parts."""


def _is_on_device(value: object) -> bool:
    """Return whether a value is an array of pyopencl or of a CUDA library."""
    return hasattr(value, "base_data") or hasattr(value, "__cuda_array_interface__")


def _is_sequence(value: object) -> TypeGuard[tuple[object, ...] | list[object] | np.ndarray]:
    """Return whether a value is a container that may hold parts."""
    return isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.dtype == object)


def _flattened(name: str, value: object, depth: int, position: Position = ()) -> Iterator[tuple[Position, object]]:
    """Yield the items of sequences that are nested `depth` deep, each with its position."""
    if len(position) == depth:
        yield position, value
        return
    if not _is_sequence(value) or (isinstance(value, np.ndarray) and not value.ndim) or not len(value):
        raise ArgumentError(f"argument {name!r} needs a part for each index on its {depth} axes tagged 'sep'")
    for index, item in enumerate(value):
        yield from _flattened(name, item, depth, (*position, index))


def parts_by_position(array: ArrayVariable, value: object) -> dict[Position, object]:
    """Return the parts of an argument as they were passed. There are none if it was passed whole."""
    if isinstance(array, ArrayArgument) and array.separate_axes and _is_sequence(value):
        return dict(_flattened(array.name, value, len(array.separate_axes)))
    return {}


@dataclass(frozen=True)
class Parts:
    """The parts of `array`, all with one dtype and shape. `counts` are the extents of its "sep" axes."""

    array: ArrayArgument
    # NumPy arrays, or arrays of any library on a device.
    views: Mapping[Position, Any]
    counts: tuple[int, ...]

    @staticmethod
    def of(array: ArrayArgument, value: object) -> Parts:
        """Collect the parts that were passed for an array, and check that they are complete and alike."""
        views = {}
        for position, part in parts_by_position(array, value).items():
            refuse_masks(array.name, part)
            view = adopted(array.name, part)
            views[position] = view if _is_on_device(view) else host_array(array, view)
        counts = tuple(max(indices) + 1 for indices in zip(*views, strict=True))
        if len(views) != np.prod(counts):
            raise ArgumentError(f"argument {array.name!r} needs a part for each index on its axes tagged 'sep'")
        kinds = dict.fromkeys(_dtype_and_shape(view) for view in views.values())
        if len(kinds) > 1:
            listed = " and ".join(f"{dtype} with shape {shape}" for dtype, shape in kinds)
            raise ArgumentError(f"the parts of argument {array.name!r} must be alike, but they are {listed}")
        ((_, shape),) = kinds
        rank = len(array.shape or ()) - len(counts)
        if len(shape) != rank:
            raise ArgumentError(f"the parts of argument {array.name!r} have shape {shape}, but need {rank} axes")
        return Parts(array, views, counts)

    @property
    def are_on_host(self) -> bool:
        return not any(map(_is_on_device, self.views.values()))

    def joined(self) -> np.ndarray:
        """Return a new host array that holds all the parts."""
        stacked = np.stack(list(self.views.values()))
        stacked = stacked.reshape(self.counts + stacked.shape[1:])
        return np.moveaxis(stacked, range(len(self.counts)), self.array.separate_axes)

    def fill_from(self, whole: np.ndarray) -> None:
        """Copy a whole host array into the parts."""
        stacked = np.moveaxis(whole, self.array.separate_axes, range(len(self.counts)))
        for position, view in self.views.items():
            view[...] = stacked[position]


def _dtype_and_shape(view: Any) -> tuple[np.dtype, tuple[int, ...]]:
    if interface := getattr(view, "__cuda_array_interface__", None):
        return np.dtype(interface["typestr"]), tuple(interface["shape"])
    return view.dtype, view.shape


def _check_overlaps(binder: Binder, arrays: Arrays, in_parts: Mapping[str, Parts]) -> None:
    """Apply the rule for overlapping arguments to the parts, since the kernel sees only their copies."""
    # Each whole array and each part, as its argument's name, its position if it is a part, and itself.
    views: list[tuple[str, Position | None, object]] = [
        (name, None, value) for name, value in arrays.items() if name not in in_parts
    ]
    views += [(name, position, view) for name, parts in in_parts.items() for position, view in parts.views.items()]
    written = [entry for entry in views if entry[0] in binder.kernel.written_variables]

    for (name, position, view), (other_name, other_position, other) in product(written, views):
        if (name, position) == (other_name, other_position):
            if isinstance(view, np.ndarray):
                binder.check_writable(name, view.flags.writeable, view.shape, view.strides, view.itemsize)
            continue
        if name not in in_parts and other_name not in in_parts:
            continue
        if isinstance(view, np.ndarray) and isinstance(other, np.ndarray):
            overlaps = np.shares_memory(view, other)
            is_same = overlaps and is_same_view(view, other)
        else:
            overlaps = is_same = view is other
        if not overlaps:
            continue
        if name == other_name:
            raise binder.error(f"argument {name!r} is written, but its parts overlap each other in memory")
        binder.check_overlap(name, other_name, is_same and position == other_position)


def run_with_parts(
    binder: Binder, arrays: Arrays, run: Callable[[Arrays], Results], copier: DeviceCopier | None = None
) -> Results:
    """Join the arrays that are passed in parts, call `run`, and copy the written ones back.

    An output whose parts are all arrays is returned as it was passed.
    """
    in_parts = {
        name: Parts.of(array, arrays[name])
        for name, array in binder.separated.items()
        if _is_sequence(arrays.get(name))
    }
    if not in_parts:
        return run(arrays)
    _check_overlaps(binder, arrays, in_parts)

    wholes: dict[str, object] = {}
    for name, parts in in_parts.items():
        if parts.are_on_host:
            wholes[name] = parts.joined()
        elif copier:
            wholes[name] = copier.gather(parts)
        else:
            raise binder.error(f"the parts of argument {name!r} are on a device, but the kernel runs on the host")
    results = dict(run({**arrays, **wholes}))

    for name in in_parts.keys() & binder.contract.outputs:
        parts = in_parts[name]
        if name in binder.kernel.written_variables:
            if copier and not parts.are_on_host:
                copier.scatter(results[name], parts)
            else:
                parts.fill_from(results[name])
        given = parts_by_position(parts.array, arrays[name]).values()
        if not any(_is_sequence(part) or np.isscalar(part) for part in given):
            results[name] = arrays[name]
    return results
