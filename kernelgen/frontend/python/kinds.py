"""Kinds, the compile-time types of Python values, and their join where two paths meet."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from kernelgen.errors import KernelgenError
from kernelgen.frontend.python.graph import Unsupported, title
from kernelgen.ir.numtype import PYTHON_TYPES, WEAK_INT, NumType, promote, to_dtype

INT64, UINT64 = NumType(np.dtype(np.int64)), NumType(np.dtype(np.uint64))
# A Python int from 2**63 up.
WEAK_UINT = NumType(np.dtype(np.uint64), weak=True)
# All types of numbers, in an order in which a sum has the later type of its terms, or a still later one.
NUMBER_TYPES = (
    *PYTHON_TYPES.values(),
    *(
        NumType(np.dtype(code))
        for code in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8", "c8", "c16")
    ),
)
# A known integer with more bits than this is refused.
_MOST_CONSTANT_BITS = 1000
# A subclass of tuple or list that overrides one of these does not act as its base does.
_SEQUENCE_METHODS = (
    "__getitem__", "__iter__", "__reversed__", "__len__", "__bool__", "__contains__", "__eq__", "__ne__",
    "__lt__", "__le__", "__gt__", "__ge__", "__add__", "__radd__", "__iadd__", "__mul__", "__rmul__", "__array__",
)  # fmt: skip

ConstantNumber: TypeAlias = int | float | complex | np.number | np.bool_


@dataclass(frozen=True)
class NumberKind:
    """A Python number if its type is weak, else a NumPy scalar. `value` is None unless it is known.

    A *mixed* number has different types on different paths. These are its `cases`, and `type` is their common type.
    """

    type: NumType
    value: ConstantNumber | None = field(default=None, compare=False)
    # The repr of `value`, compared in its place: it tells 0.0 from -0.0, and makes a NaN equal itself.
    spelled: str = "None"
    cases: tuple[NumberKind, ...] = ()

    def __str__(self) -> str:
        if self.cases:
            return " or ".join(map(str, self.cases))
        name = type(self.type.dtype.type(0).item()).__name__ if self.type.weak else f"np.{self.type}"
        return name if self.value is None else f"{name} = {self.value}"


@dataclass(frozen=True)
class ArrayKind:
    type: NumType
    rank: int

    def __str__(self) -> str:
        return f"{self.type}[{', '.join(':' * self.rank) or '()'}]"


@dataclass(frozen=True)
class TupleKind:
    """A tuple or a list."""

    items: tuple[Kind, ...]
    # tuple, list, the class of a named tuple, or Sequence where paths with different ones have met.
    container: type = tuple

    @property
    def fields(self) -> tuple[str, ...]:
        """The field names of a named tuple. Other containers have none."""
        return getattr(self.container, "_fields", ())

    def __str__(self) -> str:
        if self.container is list:
            return f"[{', '.join(map(str, self.items))}]"
        comma = "," if len(self.items) == 1 else ""
        return f"({', '.join(map(str, self.items))}{comma})"


@dataclass(frozen=True)
class SequenceKind:
    """A range or an iterator."""

    item: Kind
    is_iterator: bool = True

    def __str__(self) -> str:
        return f"iterator of {self.item}" if self.is_iterator else "range"


@dataclass(frozen=True)
class SliceKind:
    """A slice whose bounds are not all constants. A constant slice has an `ObjectKind`."""

    def __str__(self) -> str:
        return "slice"


@dataclass(frozen=True)
class ObjectKind:
    """One object that is known when the function is compiled: None, a string, a dtype, a function."""

    value: object = field(compare=False)
    # What is compared in place of `value`.
    identity: object

    def __str__(self) -> str:
        return repr(self.value) if isinstance(self.value, str) else f"{title(self.value):.40}"


Kind = NumberKind | ArrayKind | TupleKind | SequenceKind | SliceKind | ObjectKind


def number_type(dtype: object) -> NumType:
    """Return the type for a dtype, or refuse a dtype that Python functions cannot use."""
    try:
        num_type = NumType(to_dtype(dtype, "a value"))
    except KernelgenError as error:
        raise Unsupported(str(error).partition(", and structs")[0]) from error
    if num_type.kind == "V":
        raise Unsupported("arrays of structs are not supported in Python functions")
    return num_type


def container_of(value: Sequence[object]) -> type:
    """Return the class that compiled code takes a tuple or a list for. Refuse a subclass that acts differently."""
    base = list if isinstance(value, list) else tuple
    fields = getattr(value, "_fields", ())
    for name in (*fields, *_SEQUENCE_METHODS):
        if isinstance(getattr(type(value), name, None), (types.FunctionType, property)):
            raise Unsupported(f"{type(value).__name__} is a {base.__name__} that defines its own {name}")
    return type(value) if fields and base is tuple else base


def make_container(container: type, items: Sequence[object]) -> Sequence[object]:
    """Return the items as a list or a tuple of this class. A named tuple's own constructor is not run again."""
    if container is list:
        return list(items)
    return tuple.__new__(tuple if container is Sequence else container, items)


def _number_kind(value: ConstantNumber, num_type: NumType, is_known: bool) -> NumberKind:
    if type(value) is int:
        if is_known and value.bit_length() > _MOST_CONSTANT_BITS:
            raise Unsupported("the integer here does not fit in 64 bits")
        if not is_known and 2**63 <= value < 2**64:
            return NumberKind(WEAK_UINT)
    return NumberKind(num_type, value, repr(value)) if is_known else NumberKind(num_type)


def kind_of(value: object, is_known: bool = False) -> Kind:
    """Return the kind of a Python value. With `is_known`, numbers and slices become constants."""
    if type(value) in PYTHON_TYPES and isinstance(value, (int, float, complex)):
        return _number_kind(value, PYTHON_TYPES[type(value)], is_known)
    if isinstance(value, (np.number, np.bool_)):
        return _number_kind(value, number_type(value.dtype), is_known)
    if isinstance(value, np.ndarray):
        return ArrayKind(number_type(value.dtype), value.ndim)
    if isinstance(value, (tuple, list)):
        return TupleKind(tuple(kind_of(item, is_known) for item in value), container_of(value))
    if isinstance(value, slice) and not is_known:
        return SliceKind()
    return ObjectKind(value, (type(value), value) if isinstance(value, (str, np.dtype)) else id(value))


def is_known(kind: Kind) -> bool:
    """Return whether a kind stands for just one value, which is then a compile-time constant."""
    if isinstance(kind, TupleKind):
        return kind.container is not Sequence and all(map(is_known, kind.items))
    return isinstance(kind, ObjectKind) or (isinstance(kind, NumberKind) and kind.value is not None)


def example(kind: Kind, is_exact: bool = False) -> Any:
    """Return a value of this kind to try NumPy on. Extents are 1, and so are numbers unless known and `is_exact`."""
    match kind:
        case NumberKind(num_type, number):
            if is_exact and number is not None:
                return number
            one = num_type.dtype.type(1)
            return one.item() if num_type.weak else one
        case ArrayKind(num_type, rank):
            return np.ones((1,) * rank, num_type.dtype)
        case TupleKind(items, container):
            return make_container(container, [example(item, is_exact) for item in items])
        case ObjectKind(value):
            return value
        case SequenceKind(is_iterator=False):
            return range(1)
    return slice(None) if isinstance(kind, SliceKind) else iter(())


def cases_of(kind: NumberKind) -> tuple[NumberKind, ...]:
    """Return the cases of a mixed number. Any other number is its own only case."""
    return kind.cases or (kind,)


def is_mixed(kind: Kind | None) -> bool:
    return isinstance(kind, NumberKind) and bool(kind.cases)


def is_inexact(kind: object) -> bool:
    """Return whether a kind, or a host program's type, is that of floats or complex numbers, or of an array of them."""
    return isinstance(kind, (NumberKind, ArrayKind)) and kind.type.kind in "fc"


def is_always_integer(kind: Kind | None) -> bool:
    """Return whether a value is an integer or a boolean on every path."""
    return isinstance(kind, NumberKind) and all(case.type.kind in "biu" for case in cases_of(kind))


def plain(kind: Kind) -> Kind:
    """Return a mixed number's kind as if it had only its common type."""
    return NumberKind(kind.type) if isinstance(kind, NumberKind) and kind.cases else kind


def leaves_of(kind: Kind | None) -> Iterator[tuple[tuple[int, ...], Kind | None]]:
    """Yield each part of a value that is no tuple, with its position in each tuple around it."""
    if isinstance(kind, TupleKind):
        for position, item in enumerate(kind.items):
            for path, leaf in leaves_of(item):
                yield (position, *path), leaf
    else:
        yield (), kind


def as_variable(kind: Kind) -> Kind:
    """Return an argument's kind inside the function, where range analysis tells which Python ints are unsigned."""
    if isinstance(kind, TupleKind):
        return TupleKind(tuple(map(as_variable, kind.items)), kind.container)
    return NumberKind(WEAK_INT) if kind == NumberKind(WEAK_UINT) else kind


def _fits(value: ConstantNumber, integer_type: NumType) -> bool:
    limits = np.iinfo(integer_type.dtype)
    return bool(limits.min <= value.real <= limits.max)


@functools.cache
def is_held(case: NumberKind, common: NumType) -> bool:
    """Return whether the type `common` represents each value of a case exactly."""
    if case.value is None:
        is_rounded = case.type.kind in "iu" and case.type.dtype.itemsize == 8 and common.kind in "fc"
        return bool(np.can_cast(case.type.dtype, common.dtype)) and not is_rounded
    value = case.value.item() if isinstance(case.value, np.generic) else case.value
    if common.kind in "iu":
        return _fits(value, common)
    with np.errstate(over="ignore"):
        return bool(common.dtype.type(value).item() == value or value != value)


def _type_to_promote(kind: NumberKind, other: NumType) -> NumType:
    """Return the type with which `kind` is promoted against `other`, so that a Python int loses no bits.

    A Python int counts as an int64 against NumPy's integers, unless it is a constant that `other` holds, or it is no
    constant and `other` is uint64.
    """
    if kind.type != WEAK_INT or other.kind not in "iu" or other.weak:
        return kind.type
    fits = other.dtype == np.uint64 if kind.value is None else _fits(kind.value, other)
    return kind.type if fits else INT64


def _common_type(cases: Sequence[NumberKind]) -> NumType:
    """Return the type in which a mixed number is stored. Python's types, the first cases, are promoted last."""
    common = cases[-1].type
    for case in reversed(cases[:-1]):
        common = promote(common, _type_to_promote(case, common))
    return common


def _join_numbers(one: NumberKind, other: NumberKind) -> NumberKind:
    """Return a kind with one case for each type of the two. A case stays a constant only if both agree on it."""
    by_type: dict[NumType, NumberKind] = {}
    for case in (*cases_of(one), *cases_of(other)):
        by_type[case.type] = case if by_type.get(case.type, case) == case else NumberKind(case.type)
    cases = tuple(by_type[num_type] for num_type in NUMBER_TYPES if num_type in by_type)
    return NumberKind(_common_type(cases), cases=cases) if len(cases) > 1 else cases[0]


def join(one: Kind, other: Kind) -> Kind | None:
    """Return the kind of a value that has either kind, or None if there is no such kind."""
    if one == other:
        return one
    if isinstance(one, NumberKind) and isinstance(other, NumberKind):
        return _join_numbers(one, other)
    if isinstance(one, TupleKind) and isinstance(other, TupleKind) and len(one.items) == len(other.items):
        items = tuple(filter(None, map(join, one.items, other.items)))
        container = one.container if one.container is other.container else Sequence
        return TupleKind(items, container) if len(items) == len(one.items) else None
    return None
