"""Fortran's types, and the values and variables that lowering handles."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import pymbolic.primitives as p
from numpy.typing import NDArray

from kernelgen.frontend.fortran.syntax import Category, OutsideSubset
from kernelgen.ir.expr import Expr, TypeCast, access, constant
from kernelgen.ir.numtype import NumType

# A position in an array, counted from 0 on each axis.
Index: TypeAlias = tuple[Expr, ...]
_RANKS = list(Category)


@dataclass(frozen=True)
class Type:
    """A category with a kind, which counts the bytes of a number, or of one part of a complex one."""

    category: Category
    kind: int = 4

    def __post_init__(self) -> None:
        if self.kind not in ((4, 8) if self.is_floating else (1, 2, 4, 8)):
            raise OutsideSubset(f"the type {self} is not supported")

    def __str__(self) -> str:
        return f"{self.category}({self.kind})"

    @property
    def is_floating(self) -> bool:
        return self.category in (Category.REAL, Category.COMPLEX)

    @property
    def stored(self) -> NumType:
        """The type in Fortran's memory, where a logical is an integer."""
        letter = {Category.REAL: "f", Category.COMPLEX: "c"}.get(self.category, "i")
        return NumType(np.dtype(f"{letter}{self.kind * (2 if letter == 'c' else 1)}"))

    @property
    def computed(self) -> NumType:
        return NumType(np.dtype(bool)) if self.category is Category.LOGICAL else self.stored


INTEGER, LONG = Type(Category.INTEGER), Type(Category.INTEGER, 8)
LOGICAL, DOUBLE = Type(Category.LOGICAL), Type(Category.REAL, 8)


def common_type(*types: Type) -> Type:
    """Return the type in which an operation on numbers is computed. An integer takes the other operand's kind."""
    category = max((each.category for each in types), key=_RANKS.index)
    if category is not Category.LOGICAL and any(each.category is Category.LOGICAL for each in types):
        raise OutsideSubset("it mixes logical values and numbers")
    floating = [each for each in types if each.is_floating]
    return Type(category, max(each.kind for each in floating or types))


def literal(number: object, type_: Type) -> Expr:
    """Return the expression for a number. Only a single-precision one needs a cast to have its type."""
    with np.errstate(all="ignore"):
        node = constant(np.array(number).astype(type_.computed.dtype).item())
    return TypeCast(type_.computed, node) if type_.is_floating and type_.kind == 4 else node


@dataclass(frozen=True)
class Value:
    """A scalar or an array. `at` gives an element, and may emit instructions in the loops that are open at its call.

    An extent below 0 stands for 0.
    """

    type: Type
    at: Callable[[Index], Expr]
    shape: Index = ()

    @functools.cached_property
    def expr(self) -> Expr:
        if self.shape:
            raise OutsideSubset("an array stands where one value is needed")
        return self.at(())

    def element(self, index: Index) -> Value:
        """Return one element as a scalar. A scalar is its own element."""
        return scalar(self.type, self.at(index)) if self.shape else self


def in_element_order(extents: Sequence[int]) -> Iterator[Index]:
    """Yield the positions in an array in Fortran's order, in which the first index varies fastest."""
    return (index[::-1] for index in np.ndindex(*extents[::-1]))


def scalar(type_: Type, expr: Expr) -> Value:
    return Value(type_, lambda _: expr)


@dataclass(frozen=True)
class Cell:
    """A scalar variable, and the kernel's temporary or argument that holds it."""

    type: Type
    name: str


@dataclass(frozen=True)
class View:
    """Some elements of the kernel's array `name`: all, a section, or just one. `position` maps its indices to those.

    The last extent of an assumed-size array is None. `axes` has the array's axis for each of its own, as far as those
    are walked in steps of 1.
    """

    type: Type
    name: str
    shape: tuple[Expr | None, ...]
    lower: Index
    position: Callable[[Index], Index] = tuple
    axes: tuple[int | None, ...] = ()
    # The contents, if it is a named constant.
    table: NDArray[np.generic] | None = None
    is_stored_as_fortran: bool = True

    @staticmethod
    def of_temporary(type_: Type, name: str, shape: tuple[Expr | None, ...], lower: Index = ()) -> View:
        """Return all of a temporary. Without `lower`, each of its axes starts at 1."""
        axes = tuple(range(len(shape)))
        return View(type_, name, shape, lower or (1,) * len(shape), axes=axes, is_stored_as_fortran=False)

    def known_shape(self) -> Index:
        extents = tuple(extent for extent in self.shape if extent is not None)
        if len(extents) < len(self.shape):
            raise OutsideSubset(f"the assumed-size array {self.name} is used as a whole")
        return extents

    def reference(self, index: Index) -> Expr:
        return access(self.name, self.position(index))

    def load(self, index: Index) -> Expr:
        position = self.position(index)
        numbers = tuple(each for each in position if isinstance(each, int) and each >= 0)
        if self.table is not None and len(numbers) == len(position) and all(np.less(numbers, self.table.shape)):
            return literal(self.table[numbers], self.type)
        element = access(self.name, position)
        is_integer = self.type.category is Category.LOGICAL and self.is_stored_as_fortran
        return p.Comparison(element, "!=", 0) if is_integer else element

    def with_bounds(self, lower: Index) -> View:
        return replace(self, lower=lower)


Storage: TypeAlias = Cell | View
