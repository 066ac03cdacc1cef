"""The memory that loopy's code reaches through an argument, where that is not simply the array of the call.

loopy passes the start of an array's buffer and adds the declared offset. kernelgen starts at an array's first element.
"""

from __future__ import annotations

from typing import TypeAlias, cast

import loopy as lp
import numpy as np
import pymbolic.primitives as p
import pyopencl as cl
from loopy.symbolic import get_dependencies
from numpy.lib.stride_tricks import as_strided
from pymbolic.mapper.evaluator import evaluate
from pyopencl.array import Array

from kernelgen.errors import ArgumentError
from kernelgen.frontend.loopy.pointers import is_pointer
from kernelgen.frontend.loopy.variables import declared_offset, declared_strides

AnyArray: TypeAlias = np.ndarray | Array


def _has_offset(arg: lp.KernelArgument) -> bool:
    return isinstance(arg, (lp.ArrayArg, lp.ConstantArg)) and declared_offset(arg) != 0


def _own_offset(array: AnyArray) -> int:
    """Return the number of elements in front of an array in its buffer."""
    return array.offset // array.dtype.itemsize if isinstance(array, Array) else 0


def _span(array: AnyArray) -> int:
    """Return the number of elements from an array's first to its last one."""
    last = sum(abs(stride) * (extent - 1) for stride, extent in zip(array.strides, array.shape, strict=True))
    return 1 + last // array.dtype.itemsize if array.size else 0


def _view(array: AnyArray, start: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> AnyArray:
    """Return a view that starts `start` elements into an array's buffer. The caller has checked that it fits."""
    itemsize = array.dtype.itemsize
    if isinstance(array, np.ndarray):
        return as_strided(as_strided(array, (_span(array),), (itemsize,))[start:], shape, strides)
    owner, memory = array.queue or array.context, array.base_data
    return Array(owner, shape, array.dtype, data=memory, offset=start * itemsize, strides=strides, events=array.events)


class Addressing:
    """Gives the calls of one kernel views that start at the declared offsets, and flat ones for its pointers."""

    def __init__(self, kernel: lp.LoopKernel) -> None:
        self._kernel = kernel
        self._args = [arg for arg in kernel.args if is_pointer(arg) or _has_offset(arg)]
        texts = (each for each in kernel.instructions if isinstance(each, lp.CInstruction))
        self._in_c_text = set[str]().union(*(each.dependency_names() for each in texts))

    def without_offsets(self) -> lp.LoopKernel:
        """Return the kernel that takes those views."""
        kernel = self._kernel
        return kernel.copy(args=[arg.copy(offset=0) if _has_offset(arg) else arg for arg in kernel.args])

    def adjust(self, values: dict[str, object]) -> dict[int, AnyArray]:
        """Put the views in a call's `values`. Return the array that each stands for, by the identity of the view."""
        for arg in self._args:
            self._find_layout(arg, values)
        originals = {}
        for arg in self._args:
            array = values.get(arg.name)
            if isinstance(array, (np.ndarray, Array)) and array.dtype != object:
                values[arg.name] = view = self._reached(arg, array, self._start(arg, array, values))
                originals[id(view)] = array
            elif self._start(arg, None, values):
                raise ArgumentError(f"argument {arg.name!r} has an offset, so it must be passed, as one array")
        return originals

    def _find_layout(self, arg: lp.ArrayArg, values: dict[str, object]) -> None:
        """Add the arguments that name an array's offset or a pointer's strides, unless the call passes them."""
        array = values.get(arg.name)
        found = [(declared_offset(arg), _own_offset(array) if isinstance(array, Array) else 0)]
        if is_pointer(arg) and isinstance(array, (np.ndarray, Array)):
            strides = (stride // array.dtype.itemsize for stride in array.strides)
            found += zip(declared_strides(arg) or (), strides, strict=False)
        for name, value in found:
            if isinstance(name, p.Variable) and values.get(name.name) is None:
                values[name.name] = value

    def _start(self, arg: lp.ArrayArg, array: AnyArray | None, values: dict[str, object]) -> int:
        if not _has_offset(arg):
            return 0 if array is None else _own_offset(array)
        offset = declared_offset(arg)
        if missing := sorted(name for name in get_dependencies(offset) if values.get(name) is None):
            raise ArgumentError(f"the offset of {arg.name!r} needs the argument {missing[0]!r}")
        start = int(evaluate(offset, cast("dict[str, int]", values)))
        if start and arg.name in self._in_c_text:
            # In loopy that text gets the pointer without the offset.
            raise ArgumentError(f"kernelgen cannot pass {arg.name!r} to a C instruction at the offset {start}")
        return start

    def _reached(self, arg: lp.ArrayArg, array: AnyArray, start: int) -> AnyArray:
        itemsize, span = array.dtype.itemsize, _span(array)
        if not span:
            return array.reshape(0) if is_pointer(arg) else array
        is_in_place = start == _own_offset(array)
        if is_in_place and (not is_pointer(arg) or array.strides == (itemsize,)):
            return array
        end = _own_offset(array) + span
        if not is_in_place and isinstance(array, Array):
            end = cast("cl.Buffer", array.base_data).size // itemsize
        needed = 0 if is_pointer(arg) else span
        if min(array.strides, default=0) < 0:
            raise ArgumentError(f"argument {arg.name!r} has an offset or no shape, so its strides cannot be negative")
        if not 0 <= start <= end - needed:
            raise ArgumentError(f"argument {arg.name!r} does not fit in its memory at the offset {start}")
        if is_pointer(arg):
            return _view(array, start, (end - start,), (itemsize,))
        return _view(array, start, array.shape, array.strides)
