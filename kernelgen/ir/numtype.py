"""Number types, with NumPy 2's weak scalars."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelgen.errors import KernelgenError, unknown

DTYPE_NAMES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float32", "float64", "complex64", "complex128",
)  # fmt: skip


@dataclass(frozen=True)
class NumType:
    """A dtype, and how firmly a value holds it.

    A weak value is a Python number: it is stored as `dtype`, but takes the precision of
    what it meets. An index (a loop variable or a size) is weak against floats, and an
    int64 against integers, so that it is never cut short.
    """

    dtype: np.dtype[Any]
    weak: bool = False
    is_index: bool = False

    @property
    def kind(self) -> str:
        return self.dtype.kind

    def __str__(self) -> str:
        return self.dtype.name


BOOL = NumType(np.dtype(bool))
INDEX = NumType(np.dtype(np.int64), weak=True, is_index=True)
WEAK_BOOL = NumType(np.dtype(bool), weak=True)
WEAK_INT = NumType(np.dtype(np.int64), weak=True)
WEAK_FLOAT = NumType(np.dtype(np.float64), weak=True)
WEAK_COMPLEX = NumType(np.dtype(np.complex128), weak=True)
PYTHON_TYPES: dict[type, NumType] = {bool: WEAK_BOOL, int: WEAK_INT, float: WEAK_FLOAT, complex: WEAK_COMPLEX}


def to_dtype(spec: Any, owner: str) -> np.dtype[Any]:
    """The supported dtype that a user's spelling stands for."""
    try:
        dtype: np.dtype[Any] = np.dtype(spec)
    except (TypeError, ValueError, SyntaxError) as error:
        raise KernelgenError(f"{owner}: {unknown('dtype', spec, DTYPE_NAMES)}") from error
    if dtype.name not in DTYPE_NAMES:
        raise KernelgenError(f"{owner} has dtype {dtype}; the supported ones are {', '.join(DTYPE_NAMES)}")
    return np.dtype(dtype.name)


@functools.cache
def promote(left: NumType, right: NumType) -> NumType:
    """The type in which two values meet."""
    if left.weak and right.weak:
        if left.kind == right.kind:
            return left if left.is_index else right
        return max(left, right, key=lambda operand: "bifc".index(operand.kind))
    if left.weak:
        left, right = right, left
    if not right.weak:
        return NumType(np.result_type(left.dtype, right.dtype))
    if left.kind == "b" and right.kind != "b":
        return NumType(right.dtype)
    if right.is_index and left.kind in "iu" and left.dtype != np.uint64:
        return NumType(right.dtype)
    return NumType(np.result_type(left.dtype, right.dtype.type(0).item()))
