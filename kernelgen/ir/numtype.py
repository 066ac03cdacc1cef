"""Number types, with NumPy 2's weak scalars."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelgen.errors import KernelgenError, unknown

DTYPE_NAMES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float32", "float64", "complex64", "complex128",
)  # fmt: skip
# NumPy's kinds of numbers, from the narrowest to the widest.
NUMBER_KINDS = "buifc"
VECTOR_STEMS = {
    "int8": "char", "int16": "short", "int32": "int", "int64": "long", "float32": "float", "float64": "double",
    "uint8": "uchar", "uint16": "ushort", "uint32": "uint", "uint64": "ulong",
}  # fmt: skip


@dataclass(frozen=True)
class NumType:
    """The type of a value: a dtype, and how it takes part in type promotion.

    A weak value is a Python number: it is stored as `dtype`, but takes the precision of the other operand.
    An index (a loop variable or a size) is weak against floats, and counts as an int64 against integers,
    so that it is never truncated.
    """

    dtype: np.dtype
    weak: bool = False
    is_index: bool = False

    @property
    def kind(self) -> str:
        return self.dtype.kind

    @functools.cached_property
    def components(self) -> tuple[str, ...]:
        """The fields of a vector dtype, without its padding; none for any other dtype."""
        names = tuple(name for name in self.dtype.names or () if not name.startswith("padding"))
        is_vector = len(names) > 1 and self.dtype == vector_dtype(self.dtype[0], len(names))
        return names if is_vector else ()

    def field(self, name: str) -> tuple[str, NumType]:
        """Return the name and the type of a field. `name` may also be a NumPy title, as `x` is for `s0`."""
        fields: Mapping[str, object] = self.dtype.fields or {}
        if not fields:
            raise KernelgenError(f"a vector or a struct with the field {name!r} is needed, not one {self}")
        if name not in fields:
            raise KernelgenError(f"a {self} value has an {unknown('field', name, fields)}")
        canonical = next(other for other in self.dtype.names or () if fields[other] == fields[name])
        return canonical, NumType(self.dtype[canonical])

    def __str__(self) -> str:
        if self.components:
            return f"{VECTOR_STEMS[self.dtype[0].name]}{len(self.components)}"
        return f"struct({', '.join(self.dtype.names)})" if self.dtype.names else self.dtype.name


class NumpyType:
    """A dtype as users see it. It equals the NumPy dtype, and has its attributes."""

    def __init__(self, dtype: object) -> None:
        self.dtype = self.numpy_dtype = to_dtype(dtype, "this type")

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "dtype"), name)

    def __eq__(self, other: object) -> bool:
        return other is not None and bool(self.dtype == getattr(other, "numpy_dtype", other))

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __repr__(self) -> str:
        return str(self.dtype)

    def is_integral(self) -> bool:
        return self.dtype.kind in "iu"

    def is_complex(self) -> bool:
        return self.dtype.kind == "c"


def vector_dtype(element: np.dtype, length: int) -> np.dtype | None:
    """Return the dtype that pyopencl has for an OpenCL vector, or None if there is no such vector."""
    if length not in (2, 3, 4, 8, 16) or element.name not in VECTOR_STEMS:
        return None
    names = [("xyzw"[k], f"s{k}") if k < 4 else f"s{k}" for k in range(length)]
    if length == 3:
        names.append("padding0")
    return np.dtype([(name, element) for name in names])


VECTOR_DTYPES = {
    f"{stem}{length}": dtype
    for element, stem in VECTOR_STEMS.items()
    for length in (2, 3, 4, 8, 16)
    if (dtype := vector_dtype(np.dtype(element), length)) is not None
}
BOOL = NumType(np.dtype(bool))
INDEX = NumType(np.dtype(np.int64), weak=True, is_index=True)
WEAK_BOOL = NumType(np.dtype(bool), weak=True)
WEAK_INT = NumType(np.dtype(np.int64), weak=True)
WEAK_FLOAT = NumType(np.dtype(np.float64), weak=True)
WEAK_COMPLEX = NumType(np.dtype(np.complex128), weak=True)
PYTHON_TYPES: dict[type, NumType] = {bool: WEAK_BOOL, int: WEAK_INT, float: WEAK_FLOAT, complex: WEAK_COMPLEX}


def to_dtype(spec: Any, owner: str) -> np.dtype:
    """Return the dtype that a user's `spec` stands for. If it is not supported, raise an error that names `owner`."""
    try:
        dtype: np.dtype = np.dtype(spec)
    except (TypeError, ValueError, SyntaxError) as error:
        raise KernelgenError(f"{owner}: {unknown('dtype', spec, DTYPE_NAMES)}") from error
    if dtype.names and dtype.isnative:
        for name in dtype.names:
            to_dtype(dtype[name], f"the field {name!r} of {owner}")
        return dtype
    if dtype.name not in DTYPE_NAMES:
        raise KernelgenError(
            f"{owner} has dtype {dtype}; the supported ones are {', '.join(DTYPE_NAMES)}, and structs of those"
        )
    return np.dtype(dtype.name)


@functools.cache
def promote(left: NumType, right: NumType) -> NumType:
    """Return the common type of two operands, by NumPy 2's rules and those for indices."""
    if "V" in (left.kind, right.kind):
        structured, other = (left, right) if left.kind == "V" else (right, left)
        if structured != other and not (structured.components and other.kind in "biuf"):
            raise KernelgenError(f"a {left} value and a {right} value have no common type")
        return structured
    if left.weak and right.weak:
        if left.kind == right.kind:
            return left if left.is_index else right
        return max(left, right, key=lambda operand: NUMBER_KINDS.index(operand.kind))
    if left.weak:
        left, right = right, left
    if not right.weak:
        return NumType(np.result_type(left.dtype, right.dtype))
    if left.kind == "b" and right.kind != "b":
        return NumType(right.dtype)
    if right.is_index and left.kind in "iu" and left.dtype != np.uint64:
        return NumType(right.dtype)
    return NumType(np.result_type(left.dtype, right.dtype.type(0).item()))
