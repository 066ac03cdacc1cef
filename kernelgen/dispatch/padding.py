"""Views with a leading dimension, such as `a[1:-1, 1:-1]`, which a kernel can take without a copy.

The kernel gets the *padded* array: the dense one that starts where the view does, and includes the gaps after its rows.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from kernelgen.analysis.accesses import refs_by_variable
from kernelgen.frontend.python.inputs import Input
from kernelgen.frontend.python.lowering.function import Lowered


def padded_array(view: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return as_strided(view, shape, view.strides, writeable=view.flags.writeable)


def _padded_shape(view: np.ndarray, layout: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of a view's padded array, or () if it has none inside the array that it is a view of."""
    axes, owner = tuple(range(view.ndim)), view.base
    if view.ndim < 2 or layout not in (axes, axes[::-1]) or view.strides[layout[-1]] != view.itemsize:
        return ()
    if not (isinstance(owner, np.ndarray) and owner.flags.forc and view.flags.aligned and view.dtype.isnative):
        return ()
    shape = list(view.shape)
    for slower, faster in pairwise(layout):
        shape[faster], rest = divmod(view.strides[slower], view.strides[faster])
        if rest or shape[faster] < max(1, view.shape[faster]):
            return ()
    return tuple(shape) if byte_bounds(padded_array(view, tuple(shape)))[1] <= byte_bounds(owner)[1] else ()


def _may_be_written_whole(lowered: Lowered) -> set[int]:
    """Return the inputs of which generated code may store elements that the function does not.

    It restores arrays after a failed check, and merges the private copies of a scatter.
    """
    kernel = lowered.kernel
    return {
        position
        for name, position in lowered.passed.items()
        if name in kernel.written_variables
        if lowered.defers_errors or any(ref.is_indirect for ref in refs_by_variable(kernel)[name])
    }


def with_padding(
    inputs: Sequence[Input], values: Sequence[object], lowered: Lowered, written: Collection[int]
) -> list[Input]:
    """Return the inputs, with `padded` set for each array with gaps that the kernel can take in place."""
    arrays = {position: value for position, value in enumerate(values) if isinstance(value, np.ndarray)}
    candidates = {position for position in arrays if inputs[position].has_gaps}
    if not candidates:
        return list(inputs)
    shapes = {k: _padded_shape(arrays[k], inputs[k].layout) for k in candidates - _may_be_written_whole(lowered)}
    passed = arrays | {position: padded_array(arrays[position], shape) for position, shape in shapes.items() if shape}
    marked = list(inputs)
    for position, shape in shapes.items():
        others = passed.keys() - {position} if position in written else passed.keys() & written
        if not any(np.may_share_memory(passed[position], passed[other]) for other in others):
            marked[position] = replace(inputs[position], padded=shape)
    return marked
