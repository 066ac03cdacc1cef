"""The types of a host program's values.

Numbers, arrays and constant objects have the kinds of the kernel front end. A value that has different types on
different paths is a *union*, and carries a tag. What a list, a set or a dict holds is kept in a `Cell`, which grows as
inference finds more stores.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias, TypeGuard

import numpy as np

from kernelgen.frontend.python.graph import Unsupported, title
from kernelgen.frontend.python.kinds import ArrayKind, NumberKind, ObjectKind
from kernelgen.ir.numtype import WEAK_BOOL, WEAK_INT

_MOST_CASES = 16
_DEEPEST = 12
_TOO_DEEP = f"containers are nested past the limit of {_DEEPEST} levels, or one holds itself"
# A value that may be more strings than this is a string of any text.
_MOST_CONSTANT_STRINGS = 4


@dataclass(frozen=True)
class Composite:
    """A value with a fixed number of parts: a tuple, a named tuple, a range, a slice, or an iterator such as zip.

    `container` is its class. It is `list` for a display that is only read, as in `np.array([x, y])`.
    """

    items: tuple[Type, ...]
    container: type = tuple

    def __str__(self) -> str:
        name = "" if self.container is tuple else self.container.__name__
        return f"{name}({', '.join(map(str, self.items))})"


@dataclass(frozen=True)
class Union:
    """One of several types, of which none is a union. With no cases it is the type of what never has a value."""

    cases: tuple[Type, ...]

    def __str__(self) -> str:
        return " or ".join(map(str, self.cases)) or "nothing"


@dataclass(frozen=True)
class Record:
    """One element of a structured array, which is a view as in NumPy."""

    dtype: np.dtype

    def __str__(self) -> str:
        return f"record({', '.join(self.dtype.names or ())})"


@dataclass(frozen=True)
class ListType:
    cell: Cell

    def __str__(self) -> str:
        return f"list of {self.cell}"


@dataclass(frozen=True)
class Boxed:
    """An object that stays Python's own: a string, a dict, a set, an iterator over those, or a random generator.

    A dict has a cell for its keys and one for its values. A set or an iterator has one for its items.
    """

    cls: type
    cells: tuple[Cell, ...] = ()

    def __str__(self) -> str:
        return f"{self.cls.__name__} of {' to '.join(map(str, self.cells))}" if self.cells else self.cls.__name__


@dataclass(frozen=True)
class Unknown:
    """The type of what follows from a refused operation. Inference goes on with it, to find the other refusals."""


Type: TypeAlias = NumberKind | ArrayKind | ObjectKind | Composite | Union | Record | ListType | Boxed | Unknown

NEVER, UNKNOWN = Union(()), Unknown()
INT, BOOL, STRING = NumberKind(WEAK_INT), NumberKind(WEAK_BOOL), Boxed(str)
RANDOM_GENERATORS = (np.random.Generator, np.random.RandomState)


def constant(value: object) -> ObjectKind:
    """Return the type of one constant object. Strings, dtypes and huge integers are compared by value."""
    is_compared = isinstance(value, (str, np.dtype, int)) and not isinstance(value, enum.Enum)
    return ObjectKind(value, (type(value), value) if is_compared else id(value))


NONE = constant(None)


class Clock:
    """Counts the changes to the cells and the results of one program, so that inference knows when it is done."""

    ticks = 0


class Cell:
    """The type of a container's items. Containers that may be the same object share a cell, by union-find."""

    def __init__(self, clock: Clock, length: int | None = None, is_boxed: bool = False) -> None:
        self._clock = clock
        self._parent: Cell | None = None
        self._item: Type = NEVER
        self._length, self._is_boxed = length, is_boxed

    @property
    def _root(self) -> Cell:
        cell = self
        while cell._parent:
            cell = cell._parent
        return cell

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cell) and self._root is other._root

    def __hash__(self) -> int:
        # Cells become equal as inference goes on, so nothing that tells them apart can be hashed.
        return 0

    def __str__(self) -> str:
        return f"({self.item})" if isinstance(self.item, Union) and self.item.cases else str(self.item)

    @property
    def item(self) -> Type:
        return self._root._item

    @property
    def length(self) -> int | None:
        """The length of a list, if it is always the same."""
        return self._root._length

    @property
    def is_boxed(self) -> bool:
        """Whether the container is Python's own object. A list is one if Python can see it change."""
        return self._root._is_boxed

    def add(self, item: Type) -> None:
        """Allow for items of this type."""
        if self.item == UNKNOWN:
            raise Unsupported(_TOO_DEEP)
        grown = join(self.item, stored(item))
        if grown != self.item:
            self._root._item = grown
            self._clock.ticks += 1
        try:
            _check_depth(grown)
        except Unsupported:
            # A type that holds itself could not even be printed.
            self._root._item = UNKNOWN
            raise
        if self.is_boxed:
            box_lists(grown)

    def resize(self) -> None:
        if self.length is not None:
            self._root._length = None
            self._clock.ticks += 1

    def box(self) -> None:
        if not self.is_boxed:
            self._root._is_boxed = True
            self._clock.ticks += 1
            box_lists(self.item)

    def unify(self, other: Cell) -> None:
        kept, merged = self._root, other._root
        if kept is merged:
            return
        merged._parent = kept
        self._clock.ticks += 1
        if kept._length != merged._length:
            kept.resize()
        if merged._is_boxed:
            kept.box()
        kept.add(merged._item)


def cases_of(type_: Type) -> tuple[Type, ...]:
    return type_.cases if isinstance(type_, Union) else (type_,)


def _children(type_: Type) -> tuple[Type, ...]:
    """Return the types of the values that a value holds."""
    match type_:
        case Composite(items) | Union(items):
            return items
        case ListType(cell):
            return (cell.item,)
        case Boxed(_, cells):
            return tuple(cell.item for cell in cells)
    return ()


def walk(type_: Type) -> Iterator[Type]:
    """Yield a type and those of all that a value of it may hold."""
    yield type_
    for child in _children(type_):
        yield from walk(child)


def _check_depth(type_: Type, depth: int = 0) -> None:
    if depth > _DEEPEST:
        raise Unsupported(_TOO_DEEP)
    for child in _children(type_):
        _check_depth(child, depth + 1)


def box_lists(type_: Type) -> None:
    """Make the lists in a value Python's own, because it is stored in a Python object."""
    for part in walk(type_):
        if isinstance(part, ListType):
            part.cell.box()


def widened(type_: Type) -> Type:
    """Return a type in which no number is a constant."""
    match type_:
        case NumberKind(number_type):
            return NumberKind(number_type)
        case Composite(items, container):
            return Composite(tuple(map(widened, items)), container)
    return type_


def stored(type_: Type) -> Type:
    """Return the type that a value has in a container, where no number and no string is a constant."""
    match type_:
        case ObjectKind(str() as text) if type(text) is str:
            return STRING
        case Composite(items, container):
            return Composite(tuple(map(stored, items)), container)
        case Union(cases):
            return join_all(map(stored, cases))
    return widened(type_)


def family(type_: Type) -> str:
    """Return a key that is equal for the types which a union merges into one case, and that orders its cases."""
    match type_:
        case NumberKind(number_type):
            return f"number {'buifc'.index(number_type.kind)} {not number_type.weak} {number_type}"
        case ArrayKind(number_type, rank):
            return f"array {number_type.dtype} {rank}"
        case Composite(items, container):
            return f"composite {container.__name__} {len(items)} {id(container)}"
        case ObjectKind(value, identity):
            return f"constant {title(value)} {identity}"
        case Boxed(cls):
            return f"boxed {cls.__name__}"
        case Record(dtype):
            return f"record {dtype}"
    return type(type_).__name__


def _merged(one: Type, other: Type) -> Type:
    """Return the join of two types of one family."""
    match one, other:
        case Composite(), Composite():
            return Composite(tuple(map(join, one.items, other.items)), one.container)
        case ListType(), ListType():
            one.cell.unify(other.cell)
        case Boxed(), Boxed():
            for cell, other_cell in zip(one.cells, other.cells, strict=True):
                cell.unify(other_cell)
    return widened(one)


def is_text(type_: Type) -> bool:
    return type_ == STRING or (isinstance(type_, ObjectKind) and type(type_.value) is str)


def join(one: Type, other: Type) -> Type:
    """Return the type of a value that has either type. Containers that meet here come to share their cells."""
    if one == other or other == NEVER:
        return one
    if one == NEVER:
        return other
    if UNKNOWN in (one, other):
        return UNKNOWN
    by_family: dict[str, Type] = {}
    for case in (*cases_of(one), *cases_of(other)):
        key = family(case)
        by_family[key] = _merged(by_family[key], case) if key in by_family else case
    texts = [key for key, case in by_family.items() if is_text(case)]
    if len(texts) > _MOST_CONSTANT_STRINGS or family(STRING) in texts:
        by_family = {key: case for key, case in by_family.items() if key not in texts} | {family(STRING): STRING}
    cases = [by_family[key] for key in sorted(by_family)]
    if len(cases) > _MOST_CASES:
        raise Unsupported(f"this can have more than {_MOST_CASES} types, such as {cases[0]} and {cases[1]}")
    joined = cases[0] if len(cases) == 1 else Union(tuple(map(widened, cases)))
    _check_depth(joined)
    return joined


def join_all(types: Iterable[Type]) -> Type:
    joined: Type = NEVER
    for type_ in types:
        joined = join(joined, type_)
    return joined


def erased(type_: Type) -> Hashable:
    """Return a key for a type that leaves out what its containers hold, and so stays as it is while they grow."""
    if isinstance(type_, (Composite, Union)):
        return family(type_), *map(erased, _children(type_))
    return family(type_) if isinstance(type_, (ListType, Boxed)) else type_


def has_cells(type_: Type) -> bool:
    return any(isinstance(part, ListType) or (isinstance(part, Boxed) and part.cells) for part in walk(type_))


def is_constant(type_: Type) -> bool:
    """Return whether a type has just one value, which is then known when the function is compiled."""
    if isinstance(type_, Composite):
        return (is_tuple(type_) or type_.container in (range, slice)) and all(map(is_constant, type_.items))
    return isinstance(type_, ObjectKind) or (isinstance(type_, NumberKind) and type_.value is not None)


def is_tuple(type_: Type) -> TypeGuard[Composite]:
    """Return whether a type is that of a tuple, a named tuple, or a list display that is only read."""
    return isinstance(type_, Composite) and issubclass(type_.container, (tuple, list))


def is_instance(type_: Type, *classes: type) -> bool:
    """Return whether a type is that of a composite or a boxed object of one of these classes."""
    return (isinstance(type_, Composite) and type_.container in classes) or (
        isinstance(type_, Boxed) and type_.cls in classes
    )


def is_number(type_: Type, kinds: str = "biufc") -> bool:
    """Return whether a value is, on every path, a number whose dtype has one of these kinds."""
    cases = cases_of(type_)
    return bool(cases) and all(isinstance(case, NumberKind) and case.type.kind in kinds for case in cases)


def is_index(type_: Type) -> bool:
    return is_number(type_, "iu")


def element_of(array: ArrayKind) -> Type:
    return Record(array.type.dtype) if array.type.kind == "V" else NumberKind(array.type)


def is_numeric_array(type_: Type) -> TypeGuard[ArrayKind]:
    return isinstance(type_, ArrayKind) and type_.type.kind != "V"


def known_integer(type_: Type) -> int | None:
    if isinstance(type_, NumberKind) and type_.type.kind in "iu" and type_.value is not None:
        return int(type_.value.real)
    return None
