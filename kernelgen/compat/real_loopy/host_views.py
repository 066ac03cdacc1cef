"""pyopencl's arrays as NumPy's, by mapping their memory. On a CPU device that copies nothing."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import cast

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from kernelgen.runtime.opencl_memory import address_of

_BYTE = np.dtype(np.uint8)


def _mapped_bytes(queue: cl.CommandQueue, memory: object, is_written: bool, unmaps: ExitStack) -> np.ndarray:
    """Enqueue the mapping of a whole allocation, which `unmaps` undoes."""
    flags = cast("cl.map_flags", cl.map_flags.READ | (cl.map_flags.WRITE if is_written else 0))
    if isinstance(memory, cl.SVMPointer):
        mapping = memory.map(queue, flags=flags, is_blocking=False)
        unmaps.callback(mapping.release, queue)
        return np.frombuffer(mapping.array, np.uint8)
    assert isinstance(memory, cl.MemoryObjectHolder)
    mapped: np.ndarray = cl.enqueue_map_buffer(queue, memory, flags, 0, (memory.size,), _BYTE, is_blocking=False)[0]
    unmaps.callback(cast("cl.MemoryMap", mapped.base).release, queue)
    return mapped


@contextmanager
def on_host(
    queue: cl.CommandQueue, arrays: Mapping[str, Array], written: Container[str]
) -> Iterator[dict[str, np.ndarray]]:
    """Give views of some arrays for the time of a block, once the queue has done all that it holds."""
    filled = {name: array for name, array in arrays.items() if array.size}
    memories = {address_of(array.base_data): array.base_data for array in filled.values()}
    changed = {address_of(array.base_data) for name, array in filled.items() if name in written}
    with ExitStack() as unmaps:
        mapped = {key: _mapped_bytes(queue, memory, key in changed, unmaps) for key, memory in memories.items()}
        queue.finish()
        yield {
            name: np.ndarray(array.shape, array.dtype, mapped[address_of(array.base_data)], array.offset, array.strides)
            if array.size
            else np.empty(array.shape, array.dtype)
            for name, array in arrays.items()
        }
