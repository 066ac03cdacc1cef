"""Where each Fortran variable lives in the kernel: in an argument, a temporary, a table, or just an expression."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import pymbolic.primitives as p

from kernelgen.frontend.fortran.arithmetic import Arithmetic
from kernelgen.frontend.fortran.effects import Effects
from kernelgen.frontend.fortran.folding import folded
from kernelgen.frontend.fortran.scopes import Missing, Scope, Symbol, Unit
from kernelgen.frontend.fortran.syntax import Category, Expression, Other, OutsideSubset, TypeSpec, statements_in
from kernelgen.frontend.fortran.values import (
    INTEGER,
    Cell,
    Index,
    Storage,
    Type,
    Value,
    View,
    in_element_order,
    literal,
    scalar,
)
from kernelgen.frontend.fortran.writer import Nest, Writer, choices
from kernelgen.ir.data import ArrayArgument, Scalar, Table
from kernelgen.ir.expr import Expr, Minus, Negative, mentioned, substitute, walk
from kernelgen.ir.linear import add, difference, from_terms, terms
from kernelgen.ir.lower_bounds import normal_bounds
from kernelgen.ir.printing import show

_MOST_CHOICES, _LARGEST_TABLE = 4, 100_000
UNSUPPORTED_ATTRIBUTES = ("equivalence", "volatile", "asynchronous", "codimension", "external")


@dataclass(frozen=True)
class Boundary:
    """How the variables of some statements relate to the code around them."""

    # The routine or construct in which the statements stand.
    scope: Scope
    # Whether Fortran code around them passes the arguments, so that it can compute sizes and test them.
    is_hosted: bool
    assigned: frozenset[Symbol]
    # The scalars whose earlier values they may need, and the variables whose later values others may need.
    live_in: frozenset[Symbol]
    live_out: frozenset[Symbol]
    # The scalars that bounds or subscripts use.
    sizes: frozenset[Symbol]
    # The scalars that have kept the values that they had when the arrays' bounds were set.
    steady: frozenset[Symbol]
    # The optional arguments that the kernel is to do without.
    absent: frozenset[Symbol] = frozenset()


@dataclass(frozen=True)
class Passed:
    """An argument of the kernel, and the Fortran expression that a host passes for it."""

    argument: ArrayArgument | Scalar
    type: Type
    actual: str
    symbol: Symbol | None = None


@dataclass
class Frame:
    """The variables of one inlined call or construct."""

    storage: dict[Symbol, Storage | Value] = field(default_factory=dict)
    absent: set[Symbol] = field(default_factory=set)
    # For each dummy of a derived type, the variable that is passed.
    structures: dict[Symbol, Symbol] = field(default_factory=dict)


class Variables(abc.ABC):
    """The part of lowering that gives variables their storage, and reads and writes scalars."""

    def __init__(self, boundary: Boundary, effects: Effects) -> None:
        self.boundary, self.effects, self.scope = boundary, effects, boundary.scope
        self.writer = Writer()
        self.arithmetic = Arithmetic(self.writer)
        self.frames: dict[Scope, Frame] = {}
        self._outer: dict[Symbol, Storage | Value] = {}
        self._being_declared: set[Symbol] = set()
        self._being_placed: set[Symbol] = set()
        # The present values of integer and logical cells, where those are functions of the loops and sizes.
        self.known: dict[Cell, Expr] = {}
        # The value that a cell has until it is first assigned.
        self.initial: dict[Cell, Expr] = {}
        self.passed: dict[str, Passed] = {}
        # Each cell that the caller needs afterwards, with the argument that takes it.
        self.outputs: list[tuple[Cell, View]] = []
        # The arrays in which a subscript may rightly run on into the next column, so that no check may stop it.
        self.sequences: set[str] = set()
        self._derived: dict[Expr, p.Variable] = {}

    @abc.abstractmethod
    def value(self, expression: Expression) -> Value: ...

    @contextmanager
    def in_scope(self, scope: Scope) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Discard what a block emits and learns. It is run for the types and shapes of some values."""
        known = dict(self.known)
        with self.writer.attempt():
            yield
        self.known = known

    # Types and constants.

    def kind(self, expression: Expression | None) -> int:
        return 4 if expression is None else int(folded(self.value(expression).expr))

    def resolved_type(self, spec: TypeSpec) -> Type:
        if spec.is_derived or spec.name not in list(Category):
            raise OutsideSubset(f"the type {spec.name} is not supported")
        return Type(Category(spec.name), self.kind(spec.kind))

    @contextmanager
    def _declaring(self, symbol: Symbol) -> Iterator[None]:
        if symbol in self._being_declared:
            raise OutsideSubset(f"the declaration of {symbol.name} depends on itself")
        self._being_declared.add(symbol)
        try:
            with self.in_scope(symbol.scope):
                yield
        finally:
            self._being_declared.remove(symbol)

    def type_of(self, symbol: Symbol) -> Type:
        if symbol.has("index"):
            return INTEGER
        if symbol.has_locality and symbol.scope.parent:
            with self.in_scope(symbol.scope.parent):
                return self.type_of(self.symbol(symbol.name))
        spec = symbol.type or symbol.scope.implicit_type(symbol.name)
        if spec is None:
            raise OutsideSubset(f"{symbol.name} has no declared type")
        if spec.is_derived or spec.name == "character":
            raise OutsideSubset(f"{symbol.name} has the type {spec.name}, which is not supported")
        with self._declaring(symbol):
            return self.resolved_type(spec)

    def symbol(self, name: str) -> Symbol:
        if symbol := self.scope.variable(name):
            return symbol
        found = self.scope.lookup(name)
        if isinstance(found, Missing):
            raise found.error(name)
        if "%" in name:
            raise OutsideSubset(f"{name} is no component of one variable whose type is known")
        raise OutsideSubset(f"{name} is no declared variable")

    def _is_constant(self, symbol: Symbol) -> bool:
        """Return whether a symbol is a named constant, or a routine's variable that keeps its initial value."""
        if symbol.has("parameter") or symbol.initial is None:
            return symbol.has("parameter")
        routine = symbol.scope.routine
        has_other_names = symbol.has("common", "target", "pointer", "namelist", *UNSUPPORTED_ATTRIBUTES)
        if routine.unit is Unit.MODULE or has_other_names:
            return False
        users = (routine, *routine.routines())
        hidden = (each.text for each in routine.source.directives if not each.family)
        if any(symbol.name in text for text in hidden) or any(symbol in self.effects.assigned_by(u) for u in users):
            return False
        others = (each for user in users for each in statements_in(user.body) if isinstance(each, Other))
        return not any(symbol.name in each.assigned for each in others)

    def _constant(self, symbol: Symbol) -> Storage | Value:
        if symbol.initial is None:
            raise OutsideSubset(f"the constant {symbol.name} has no value")
        type_ = self.type_of(symbol)
        with self._declaring(symbol), self.writer.attempt(), self.writer.inside(Nest()):
            value = self.arithmetic.converted(self.value(symbol.initial), type_)
            if not symbol.axes:
                return scalar(type_, literal(folded(value.expr), type_))
            lower, extents = self.bounds(symbol)
            implied = (value.shape[-1] if extent is None and value.shape else extent for extent in extents)
            shape = tuple(max(0, int(folded(0 if extent is None else extent))) for extent in implied)
            given = tuple(int(folded(extent)) for extent in value.shape)
            if math.prod(shape) > _LARGEST_TABLE or math.prod(given or shape) != math.prod(shape):
                raise OutsideSubset(f"the constant {symbol.name} is too large, or its values do not fill it")
            elements = [folded(value.at(index if given else ())) for index in in_element_order(given or shape)]
        return self.table(symbol.name, type_, np.array(elements).reshape(shape, order="F")).with_bounds(lower)

    def table(self, stem: str, type_: Type, contents: np.typing.NDArray[np.generic]) -> View:
        contents = contents.astype(type_.computed.dtype)
        table = Table(contents.tobytes(), contents.dtype, contents.shape)
        name = self.writer.temporary(stem, type_.computed, contents.shape, table)
        return replace(View.of_temporary(type_, name, contents.shape), table=contents)

    # Arrays.

    def index(self, expression: Expression, changing: frozenset[str] | None = frozenset()) -> Expr:
        """Return an integer in the form that `Writer.linear` gives."""
        value = self.value(expression)
        if value.type.category is not Category.INTEGER:
            raise OutsideSubset(f"a bound or a subscript has the type {value.type}")
        return self.writer.linear(value.expr, changing)

    def affine(self, bound: Expr) -> Expr:
        """Replace each product of sizes in a bound by a parameter, if there is a host to compute that."""

        def as_parameter(term: Expr) -> Expr:
            is_product = isinstance(term, p.Product) and is_polynomial(term)
            if not (self.boundary.is_hosted and is_product and self.writer.is_size(term)):
                return term
            if term not in self._derived:
                self._derived[term] = self._size("size", in_fortran(term, self.passed, "int({}, 8)"), "int")
            return self._derived[term]

        return from_terms({as_parameter(term): factor for term, factor in terms(bound).items()})

    def bounds(self, symbol: Symbol) -> tuple[Index, tuple[Expr | None, ...]]:
        """Return the lower bounds and the extents that an array's declaration gives it now."""
        lower, extents = [], list[Expr | None]()
        with self.in_scope(symbol.scope):
            for axis in symbol.axes:
                lower.append(first := 1 if axis.first is None else self.affine(self.index(axis.first, None)))
                last = None if axis.last is None else self.affine(self.index(axis.last, None))
                extents.append(None if last is None else add(difference(last, first), 1))
        return tuple(lower), tuple(extents)

    def new_storage(self, symbol: Symbol) -> Storage:
        """Return a temporary for a local variable."""
        type_ = self.type_of(symbol)
        if attributes := symbol.attributes & {"pointer", "allocatable", *UNSUPPORTED_ATTRIBUTES}:
            raise OutsideSubset(f"the local variable {symbol.name} is declared {min(attributes)}")
        if not symbol.axes:
            return self.cell(symbol.name, type_)
        lower, extents = self.bounds(symbol)
        name = self.writer.temporary(symbol.name, type_.computed, extents)
        if all(map(self.writer.is_size, lower)):
            self.writer.temporaries[name] = replace(self.writer.temporaries[name], lower_bounds=normal_bounds(*lower))
        return View.of_temporary(type_, name, extents, lower)

    def cell(self, stem: str, type_: Type) -> Cell:
        # A loop takes its variable's name, so the temporary of an integer has another.
        name = f"{stem}_value" if type_.category is Category.INTEGER else stem
        return Cell(type_, self.writer.temporary(name, type_.computed))

    # Storage.

    @abc.abstractmethod
    def _outer_storage(self, symbol: Symbol) -> Storage | Value:
        """Place a variable that belongs to no inlined call or construct."""

    @abc.abstractmethod
    def _size(self, stem: str, actual: str, intrinsic: str) -> p.Variable:
        """Return a new parameter whose value the host computes, by the Fortran `actual` that uses `intrinsic`."""

    def passed_for(self, symbol: Symbol) -> Symbol:
        """Return the caller's variable for an inlined dummy of a derived type or its component, and else `symbol`."""
        frame = self.frames.get(symbol.root.scope)
        actual = frame.structures.get(symbol.root) if frame else None
        return (actual and symbol.with_root(actual)) or symbol

    def storage(self, symbol: Symbol) -> Storage | Value:
        """Return where a variable lives, or the value of one that never changes."""
        symbol = self.passed_for(symbol)
        frame = self.frames.get(symbol.scope)
        if symbol.parent and symbol.root.scope in self.frames:
            raise OutsideSubset(f"{symbol.name} is part of a local variable of a derived type")
        if symbol.root in (frame.absent if frame else self.boundary.absent):
            raise OutsideSubset(f"it may use the optional argument {symbol.name}, which is not passed")
        if frame and symbol in frame.storage:
            return frame.storage[symbol]
        if symbol in self._outer:
            return self._outer[symbol]
        if symbol in self._being_placed:
            raise OutsideSubset(f"the bounds of {symbol.name} depend on itself")
        self._being_placed.add(symbol)
        try:
            if frame and (symbol.is_local or symbol.has("result")):
                return frame.storage.setdefault(symbol, self.new_storage(symbol))
            return self._outer.setdefault(symbol, self._outer_storage(symbol))
        finally:
            self._being_placed.remove(symbol)

    def _placed(self, symbols: set[Symbol]) -> Iterator[Storage | Value | None]:
        for symbol in map(self.passed_for, symbols):
            yield (self.frames[symbol.scope].storage if symbol.scope in self.frames else self._outer).get(symbol)

    def cells_of(self, symbols: set[Symbol]) -> set[Cell]:
        """Return the cells that some variables have so far."""
        return {each for each in self._placed(symbols) if isinstance(each, Cell)}

    def names_of(self, symbols: set[Symbol]) -> frozenset[str]:
        """Return the kernel's variables that hold some of Fortran's."""
        return frozenset(each.name for each in self._placed(symbols) if isinstance(each, (Cell, View)))

    # Scalars.

    def read(self, cell: Cell) -> Value:
        return scalar(cell.type, self.known.get(cell, p.Variable(cell.name)))

    def write(self, cell: Cell, value: Value) -> None:
        expr = self.arithmetic.convert(value, cell.type).expr
        self.writer.emit(p.Variable(cell.name), expr)
        self.note(cell, expr)

    def note(self, cell: Cell, expr: Expr | None) -> None:
        """Record a cell's present value, if later statements can use that in its place."""
        if (
            expr is None
            or cell.type.is_floating
            or not self.writer.is_index(expr, True)
            or choices(expr) > _MOST_CHOICES
        ):
            self.known.pop(cell, None)
        else:
            self.known[cell] = expr


def in_fortran(polynomial: Expr, passed: Mapping[str, Passed], form: str = "{}") -> str:
    """Return the Fortran for a polynomial in a kernel's parameters. What the host passes for each goes into `form`."""
    actuals = {name: p.Variable(form.format(passed[name].actual)) for name in mentioned(polynomial)}
    return show(substitute(polynomial, actuals))


def is_polynomial(expr: Expr) -> bool:
    """Return whether an integer expression is spelt the same in Fortran."""
    return all(isinstance(node, (int, p.Variable, p.Sum, p.Product, Minus, Negative)) for node in walk(expr))
