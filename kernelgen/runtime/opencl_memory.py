"""The two kinds of OpenCL memory, buffers and shared virtual memory (SVM), and the allocator of the present call."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from pyopencl import MemoryObjectHolder, SVMPointer

# It takes a number of bytes, and gives a buffer or SVM, as pyopencl's allocators and pools do.
Allocator: TypeAlias = Callable[[int], "MemoryObjectHolder | SVMPointer"]

current_allocator: ContextVar[Allocator | None] = ContextVar("allocator", default=None)


@contextmanager
def allocating_with(allocator: Allocator | None) -> Iterator[None]:
    """Take a call's outputs and temporaries from the caller's allocator, if there is one."""
    token = current_allocator.set(allocator)
    try:
        yield
    finally:
        current_allocator.reset(token)


def is_svm(memory: object) -> bool:
    return hasattr(memory, "svm_ptr")


def address_of(memory: object) -> int:
    """Return the address of SVM, or the handle of a buffer."""
    return int(getattr(memory, "svm_ptr" if is_svm(memory) else "int_ptr"))


def svm_bytes(memory: object, offset: int, size: int) -> np.ndarray:
    """Return an array that names a range of SVM for `pyopencl.SVM`. The host may not read it."""
    return np.ctypeslib.as_array((ctypes.c_ubyte * size).from_address(address_of(memory) + offset))
