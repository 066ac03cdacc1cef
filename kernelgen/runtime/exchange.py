"""Other libraries' arrays, through DLPack and the buffer protocol. None is copied."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from kernelgen.errors import ArgumentError
from kernelgen.runtime.cuda_driver import LEGACY_STREAM

# DLPack's numbers for the memory that the CPU can reach, and for CUDA's.
_ON_THE_HOST, _ON_CUDA = (1, 3), (2, 13)
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}


class _Tensor(ctypes.Structure):
    """DLTensor, with which a capsule's DLManagedTensor starts."""

    _fields_ = (
        ("data", ctypes.c_void_p), ("device", ctypes.c_int32 * 2), ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)), ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )  # fmt: skip


_contents = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class CudaTensor:
    """A DLPack array on a GPU, with the interface that the CUDA target reads."""

    def __init__(self, owner: Any) -> None:
        # The capsule stays unconsumed, so it frees the tensor when this object goes.
        self.owner, self.capsule = owner, owner.__dlpack__(stream=LEGACY_STREAM)
        tensor = _contents(self.capsule, b"dltensor").contents
        if tensor.code not in _KINDS or tensor.lanes != 1:
            raise BufferError(f"NumPy has no dtype for its elements, of DLPack's type code {tensor.code}")
        self.dtype, self.shape = (
            np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}"),
            tuple(tensor.shape[: tensor.rank]),
        )
        steps = tuple(step * self.dtype.itemsize for step in tensor.strides[: tensor.rank]) if tensor.strides else None
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": self.shape,
            "strides": steps,
            "typestr": self.dtype.str,
            "data": ((tensor.data or 0) + tensor.offset, False),
            "stream": LEGACY_STREAM,
        }


def adopted(name: str, value: Any) -> Any:
    """A view that the targets know, if the value offers its memory in one of these ways. Else the value itself."""
    if isinstance(value, (np.ndarray, np.generic, int, float, complex, str, list, tuple, type(None))):
        return value
    if hasattr(value, "__cuda_array_interface__"):
        return value
    if hasattr(value, "__dlpack__"):
        try:
            if (device := value.__dlpack_device__()[0]) not in (*_ON_THE_HOST, *_ON_CUDA):
                raise BufferError(f"it is on a device of DLPack's type {int(device)}, which no target runs on")
            return CudaTensor(value) if device in _ON_CUDA else np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentError(f"argument {name!r} cannot be taken through DLPack: {error}") from error
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        return value
