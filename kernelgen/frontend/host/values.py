"""Python's values and the host's types: the type of a value, and an example of a type."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import cast

import numpy as np

from kernelgen.frontend.host.types import (
    RANDOM_GENERATORS,
    STRING,
    Boxed,
    Cell,
    Composite,
    ListType,
    Record,
    Type,
    Union,
    cases_of,
    constant,
)
from kernelgen.frontend.python.containers import require_short_tuple
from kernelgen.frontend.python.graph import Unsupported
from kernelgen.frontend.python.kinds import ArrayKind, NumberKind, ObjectKind, container_of
from kernelgen.ir.numtype import DTYPE_NAMES, PYTHON_TYPES, NumType

# Returns the cell for a container, given a key that is unique within one value.
NewCell = Callable[[tuple[object, ...]], Cell]
_DEEPEST_VALUE = 24
_CONSTANT_CLASSES = (type(None), type(...), str, np.dtype, enum.Enum, np.finfo, np.iinfo)
# An integer constant up to this size cannot make a trial take much time or memory.
_LARGEST_IN_TRIALS = 64


def element_type(dtype: np.dtype) -> NumType:
    """Return the type of an array's elements, or refuse a dtype that compiled code cannot read."""
    if dtype.names:
        for name in dtype.names:
            element_type(dtype[name].base)
        return NumType(dtype)
    if not dtype.isnative:
        raise Unsupported(f"dtype {dtype.str} has foreign byte order; convert it with astype(np.{dtype.name})")
    if dtype.name not in DTYPE_NAMES:
        raise Unsupported(f"dtype {dtype} is not supported; the supported ones are {', '.join(DTYPE_NAMES)}")
    return NumType(np.dtype(dtype.name))


def _fill(cell: Cell, items: Collection[object], new_cell: NewCell, path: tuple[object, ...]) -> Cell:
    # One number or string stands for all of its class.
    plain = {type(item): item for item in items if type(item) in (*PYTHON_TYPES, str) or isinstance(item, np.number)}
    for item in (*plain.values(), *(item for item in items if type(item) not in plain)):
        cell.add(type_of(0 if type(item) is int else item, new_cell, path=path))
    return cell


def type_of(value: object, new_cell: NewCell, is_known: bool = False, path: tuple[object, ...] = ()) -> Type:
    """Return the type of a value. With `is_known`, its numbers are constants, and so is an object of any class."""
    if len(path) > _DEEPEST_VALUE:
        raise Unsupported("containers are nested too deeply, or one holds itself")
    if type(value) is int and is_known and not -(2**63) <= value < 2**63:
        return constant(value)
    if isinstance(value, (np.number, np.bool_)):
        return NumberKind(element_type(value.dtype), *((value, repr(value)) if is_known else ()))
    if type(value) in PYTHON_TYPES and isinstance(value, (int, float, complex)):
        return NumberKind(PYTHON_TYPES[type(value)], *((value, repr(value)) if is_known else ()))
    if type(value) in (np.ndarray, np.memmap) and isinstance(value, np.ndarray):
        return ArrayKind(element_type(value.dtype), value.ndim)
    if isinstance(value, np.void) and value.dtype.names:
        return Record(element_type(value.dtype).dtype)
    if isinstance(value, (tuple, range, slice)):
        parts = value if isinstance(value, tuple) else (value.start, value.stop, value.step)
        require_short_tuple(parts)
        items = tuple(type_of(part, new_cell, is_known, (*path, k)) for k, part in enumerate(parts))
        return Composite(items, container_of(value) if isinstance(value, tuple) else type(value))
    if type(value) is list:
        return ListType(_fill(new_cell((*path, list)), value, new_cell, (*path, list)))
    if type(value) is set or type(value) is frozenset:
        return Boxed(type(value), (_fill(new_cell((*path, set)), value, new_cell, (*path, set)),))
    if type(value) is dict:
        halves = (("keys", value.keys()), ("values", value.values()))
        return Boxed(dict, tuple(_fill(new_cell((*path, k)), items, new_cell, (*path, k)) for k, items in halves))
    if type(value) in RANDOM_GENERATORS:
        return Boxed(type(value))
    if isinstance(value, np.ndarray) or not (is_known or isinstance(value, _CONSTANT_CLASSES) or callable(value)):
        raise Unsupported(f"its type is {type(value).__name__}; pass an array, a number or a container of those")
    return constant(value)


@dataclass(frozen=True)
class Sample:
    """One way to make examples. Their values are chosen to be valid for most of NumPy's functions."""

    # The extent of each axis, and the value of each integer that is no constant.
    extent: int = 3
    integer: int = 1
    keeps_constants: bool = True
    is_read_only: bool = False
    # Which case each union takes, and the length of each list that has no fixed one.
    case: int = 0
    length: int | None = None
    # Whether the items of a container go through the cases of their union.
    mixes_cases: bool = False


def _example_array(kind: ArrayKind, sample: Sample) -> np.ndarray:
    """Return an array of valid indices, true values, ascending probabilities, or positive definite matrices."""
    n, dtype = sample.extent, kind.type.dtype
    shape = (n,) * kind.rank
    if dtype.kind in "bV" or not shape:
        array = np.ones(shape, dtype)
    elif dtype.kind in "iu":
        array = (np.indices(shape).sum(axis=0) % n).astype(dtype)
    elif kind.rank == 1:
        array = (np.arange(1, n + 1) / math.comb(n + 1, 2)).astype(dtype)
    else:
        array = (np.full(shape, 0.25) + np.eye(n)).astype(dtype)
    array.flags.writeable = not sample.is_read_only
    return array


def _example_items(cell: Cell, sample: Sample) -> list[object]:
    cases = cases_of(cell.item)
    length = cell.length if cell.length is not None else sample.extent if sample.length is None else sample.length
    if not cases:
        return []
    return [example(cases[(sample.case + k * sample.mixes_cases) % len(cases)], sample) for k in range(length)]


def composite_value(container: type, items: tuple[object, ...]) -> object:
    """Return the object that a composite stands for. A named tuple's own constructor is not run again."""
    if issubclass(container, tuple):
        return tuple.__new__(container, items)
    if container is np.flatiter:
        return cast("np.ndarray", items[0]).flat
    if container is reversed:
        return reversed(cast("list[object]", items[0]))
    return container(items) if container is list else container(*items)


def example(type_: Type, sample: Sample) -> object:
    """Return a value of a type, on which to try a function."""
    match type_:
        case NumberKind(number_type, value):
            is_integer = number_type.kind in "iu"
            is_kept = sample.keeps_constants and not (is_integer and abs(complex(value or 0)) > _LARGEST_IN_TRIALS)
            if value is not None and (is_kept or number_type.kind == "b"):
                return value
            number = number_type.dtype.type(sample.integer if is_integer else 0.5 if sample.integer == 1 else 1)
            return number.item() if number_type.weak else number
        case ArrayKind():
            return _example_array(type_, sample)
        case Record(dtype):
            return np.ones(1, dtype)[0]
        case ObjectKind(value):
            return value
        case Union(cases) if cases:
            return example(cases[sample.case % len(cases)], sample)
        case Composite(_, container) if container is range and not sample.keeps_constants:
            # With one integer for all its bounds, a range would be empty.
            return range(sample.extent)
        case Composite(items, container):
            return composite_value(container, tuple(example(item, sample) for item in items))
        case ListType(cell):
            return _example_items(cell, sample)
        case Boxed(cls) if cls in RANDOM_GENERATORS:
            return np.random.default_rng(0) if cls is np.random.Generator else np.random.RandomState(0)
        case Boxed(cls, cells) if cells:
            columns = [_example_items(cell, sample) for cell in cells]
            if cls is dict:
                return dict(zip(*columns, strict=False))
            return cls(columns[0]) if cls in (set, frozenset) else dict(enumerate(columns[0])).values()
    return "1" if type_ == STRING else None


def constant_value(type_: Type) -> object:
    """Return the one value of a type that `is_constant`."""
    if isinstance(type_, Composite):
        return composite_value(type_.container, tuple(map(constant_value, type_.items)))
    assert isinstance(type_, (NumberKind, ObjectKind))
    return type_.value
