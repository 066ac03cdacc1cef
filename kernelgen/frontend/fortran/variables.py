"""Where each Fortran variable lives in the kernel: in an argument, a temporary, a table, or just an expression."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import pymbolic.primitives as p

from kernelgen.frontend.fortran.arithmetic import Arithmetic
from kernelgen.frontend.fortran.directives import is_threadprivate
from kernelgen.frontend.fortran.effects import Effects, base_of, mentioned_in
from kernelgen.frontend.fortran.folding import folded
from kernelgen.frontend.fortran.scopes import Missing, Scope, Symbol, Unit
from kernelgen.frontend.fortran.syntax import (
    Apply,
    Category,
    Expression,
    Name,
    Number,
    Operation,
    Other,
    OutsideSubset,
    Triplet,
    TypeSpec,
    parts_of,
    statements_in,
)
from kernelgen.frontend.fortran.values import INTEGER, Cell, Index, Storage, Type, Value, View, literal, scalar
from kernelgen.frontend.fortran.writer import Nest, Writer, choices
from kernelgen.ir.affine import region_of
from kernelgen.ir.data import ArrayArgument, Scalar, Table
from kernelgen.ir.expr import Expr, Minus, Negative, mentioned, substitute, walk
from kernelgen.ir.linear import add, difference, from_terms, terms
from kernelgen.ir.lower_bounds import normal_bounds
from kernelgen.ir.numtype import INDEX
from kernelgen.ir.printing import show

_MOST_CHOICES, _LARGEST_TABLE = 4, 100_000
_UNSUPPORTED_ATTRIBUTES = ("equivalence", "volatile", "asynchronous", "codimension", "external")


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
        # Fortran conditions that must hold, in this order, for the host to call the kernel.
        self.guards: dict[str, None] = {}
        # Whether each optional argument is present, as far as the kernel depends on that.
        self.presence: dict[Symbol, bool] = {}
        # The variables of modules that only inlined routines can name, with the names under which the call uses them.
        self.imports: dict[Symbol, str] = {}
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

    def resolved_type(self, spec: TypeSpec) -> Type:
        if spec.is_derived or spec.name not in list(Category):
            raise OutsideSubset(f"the type {spec.name} is not supported")
        return Type(Category(spec.name), 4 if spec.kind is None else int(folded(self.value(spec.kind).expr)))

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
        if symbol.has("local", "local_init") and symbol.scope.parent:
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
        raise found.error(name) if isinstance(found, Missing) else OutsideSubset(f"{name} is no declared variable")

    def _is_constant(self, symbol: Symbol) -> bool:
        """Return whether a symbol is a named constant, or a routine's variable that keeps its initial value."""
        if symbol.has("parameter") or symbol.initial is None:
            return symbol.has("parameter")
        routine = symbol.scope.routine
        has_other_names = symbol.has("common", "target", "pointer", "namelist", *_UNSUPPORTED_ATTRIBUTES)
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
            elements = [folded(value.at(index[::-1] if given else ())) for index in np.ndindex((given or shape)[::-1])]
        return self.table(symbol.name, type_, np.array(elements).reshape(shape, order="F")).with_bounds(lower)

    def table(self, stem: str, type_: Type, contents: np.typing.NDArray[np.generic]) -> View:
        contents = contents.astype(type_.computed.dtype)
        table = Table(contents.tobytes(), contents.dtype, contents.shape)
        name = self.writer.temporary(stem, type_.computed, contents.shape, table)
        ones, axes = (1,) * contents.ndim, tuple(range(contents.ndim))
        return View(type_, name, contents.shape, ones, axes=axes, table=contents, is_stored_as_fortran=False)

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
            is_product = isinstance(term, p.Product) and _is_polynomial(term)
            if not (self.boundary.is_hosted and is_product and self.writer.is_size(term)):
                return term
            if term not in self._derived:
                wide = {name: p.Variable(f"int({self.passed[name].actual}, 8)") for name in mentioned(term)}
                self._derived[term] = self._size("size", show(substitute(term, wide)), "int")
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
        if attributes := symbol.attributes & {"pointer", "allocatable", *_UNSUPPORTED_ATTRIBUTES}:
            raise OutsideSubset(f"the local variable {symbol.name} is declared {min(attributes)}")
        if not symbol.axes:
            return self.cell(symbol.name, type_)
        lower, extents = self.bounds(symbol)
        name = self.writer.temporary(symbol.name, type_.computed, extents)
        if all(map(self.writer.is_size, lower)):
            self.writer.temporaries[name] = replace(self.writer.temporaries[name], lower_bounds=normal_bounds(*lower))
        return View(type_, name, extents, lower, axes=tuple(range(len(lower))), is_stored_as_fortran=False)

    def cell(self, stem: str, type_: Type) -> Cell:
        # A loop takes its variable's name, so the temporary of an integer has another.
        return Cell(
            type_,
            self.writer.temporary(f"{stem}_value" if type_.category is Category.INTEGER else stem, type_.computed),
        )

    # The kernel's arguments.

    def _needs_intrinsic(self, *names: str) -> None:
        for name in names if self.boundary.is_hosted else ():
            if isinstance(self.boundary.scope.lookup(name), (Symbol, Scope)):
                raise OutsideSubset(f"its call would need the intrinsic {name}, which a declaration hides")

    def _guard(self, intrinsic: str, name: str, rest: str = "") -> None:
        self._needs_intrinsic(intrinsic)
        self.guards[f"{intrinsic}({name}){rest}"] = None

    def _size(self, stem: str, actual: str, intrinsic: str) -> p.Variable:
        self._needs_intrinsic(intrinsic)
        name = self.writer.fresh_name(stem)
        self.passed[name] = Passed(Scalar(name, INDEX), Type(Category.INTEGER, 8), actual)
        return self.writer.parameter(name)

    def is_present(self, dummy: Symbol) -> bool:
        if frame := self.frames.get(dummy.scope):
            return dummy not in frame.absent
        if not self.boundary.is_hosted or self.boundary.scope.name_of(dummy) != dummy.name:
            raise OutsideSubset(f"it asks whether the argument {dummy.name} is present")
        self._needs_intrinsic("present")
        return self.presence.setdefault(dummy, dummy not in self.boundary.absent)

    def _imported(self, symbol: Symbol) -> str:
        """Return a name for a variable that a callee knows, and the statements around the kernel do not."""
        module, here = symbol.scope, self.boundary.scope
        if module.unit is Unit.MODULE and not self.boundary.is_hosted and not symbol.has("common"):
            return symbol.name
        if not (self.boundary.is_hosted and here.can_use(module) and module.exports(symbol.name)):
            raise OutsideSubset(f"it uses {symbol.name}, a variable of {module.name or 'a block'} that is hidden here")
        return self.imports.setdefault(symbol, f"kg_used{len(self.imports) + 1}")

    def _host_name(self, symbol: Symbol) -> str:
        """Return how the code around the kernel names a variable, and record what it must test before it does."""
        if symbol.has(*_UNSUPPORTED_ATTRIBUTES) or (symbol.has("pointer") and not (symbol.axes or symbol.is_derived)):
            attribute = min(symbol.attributes & {"pointer", *_UNSUPPORTED_ATTRIBUTES})
            raise OutsideSubset(f"{symbol.name} is declared {attribute}")
        scope, root = self.boundary.scope, symbol.root
        if is_threadprivate(root.name, root.scope, root.has("common")):
            raise OutsideSubset(f"{root.name} may be threadprivate")
        is_read_only = root.has("protected") and root.scope not in scope.outwards() and self.boundary.is_hosted
        if is_read_only and symbol in self.boundary.assigned:
            raise OutsideSubset(f"a routine that it calls assigns {root.name}, which is protected")
        if alias := scope.alias_of(symbol):
            return alias
        if symbol.parent:
            name = f"{self._host_name(symbol.parent)}%{symbol.name.rpartition('%')[2]}"
        else:
            name = scope.name_of(symbol) or self._imported(symbol)
        for attribute, intrinsic in (("optional", "present"), ("allocatable", "allocated"), ("pointer", "associated")):
            if symbol.has(attribute) and not (attribute == "optional" and self.presence.get(symbol)):
                self._guard(intrinsic, name)
        return name

    def _declared_bounds(self, symbol: Symbol, name: str) -> tuple[Index, tuple[Expr | None, ...]] | None:
        """Return an argument's declared bounds, if they are functions of the kernel's parameters."""
        boundary = self.boundary
        used = set[Symbol]().union(*(mentioned_in(axis, symbol.scope) for axis in symbol.axes))
        if symbol.has_deferred_shape or not used.isdisjoint(boundary.assigned - {s for s in used if s.axes}):
            return None
        own_scalars = {each for each in used if each.has("dummy") and not each.axes and each.scope is symbol.scope}
        if boundary.is_hosted and symbol.scope is boundary.scope.routine and not own_scalars <= boundary.steady:
            # The routine assigns a dummy that a bound uses, so the array itself must be asked.
            return None
        try:
            with self.writer.attempt() as steps, self.writer.inside(Nest()):
                lower, extents = self.bounds(symbol)
        except OutsideSubset:
            return None
        if steps or not all(each is None or self.writer.is_size(each) for each in (*lower, *extents)):
            return None
        if boundary.is_hosted and not all(
            each in boundary.steady or each.has("parameter") or each.axes for each in used
        ):
            # The bounds were set earlier, from values that may have changed since.
            for axis, (first, extent) in enumerate(zip(lower, extents, strict=True), 1):
                self._guard_bound("size", name, axis, extent)
                self._guard_bound("lbound", name, axis, first)
        return lower, extents

    def _guard_bound(self, intrinsic: str, name: str, axis: int, bound: Expr | None) -> None:
        if bound is not None and not isinstance(bound, int):
            if not _is_polynomial(bound):
                raise OutsideSubset(f"the bounds of {name} may have changed, and are too involved to test")
            actuals = {each: p.Variable(self.passed[each].actual) for each in mentioned(bound)}
            self._guard(intrinsic, f"{name}, {axis}", f" == {show(substitute(bound, actuals))}")

    def _array_argument(self, symbol: Symbol, type_: Type, actual: str) -> View:
        name, axes = self.writer.fresh_name(symbol.name.replace("%", "_")), range(len(symbol.axes))
        is_explicit = symbol.is_assumed_size or symbol.axes[0].last is not None
        if not (is_explicit or symbol.has("allocatable", "contiguous")):
            self._guard("is_contiguous", actual)
        declared = self._declared_bounds(symbol, actual)
        if declared:
            lower = declared[0]
        elif not symbol.has_deferred_shape and all(axis.first is None for axis in symbol.axes):
            lower = (1,) * len(axes)
        else:
            lower = tuple(self._size(f"{name}_lbound{k + 1}", f"lbound({actual}, {k + 1}, 8)", "lbound") for k in axes)
        extents = list(declared[1] if declared else [None] * len(axes))
        # In old code, a last extent of 1 stands for `*`.
        is_open = symbol.is_assumed_size or (symbol.has("dummy") and extents[-1] == 1)
        for k in (k for k in axes[: -1 if symbol.is_assumed_size else None] if extents[k] is None):
            extents[k] = size = self._size(f"{name}_size{k + 1}", f"size({actual}, {k + 1}, 8)", "size")
            self.writer.facts &= region_of(p.Comparison(size, ">=", 0))
        shape = (*extents[:-1], None if is_open else extents[-1])
        slack = (*(0,) * (len(axes) - 1), None) if is_open else ()
        argument = ArrayArgument(name, type_.stored, shape, "F", lower_bounds=normal_bounds(*lower), slack=slack)
        self.passed[name] = Passed(argument, type_, actual, symbol)
        return View(type_, name, tuple(extents), lower, axes=tuple(axes))

    def _scalar_argument(self, symbol: Symbol) -> Storage | Value:
        boundary, type_, actual = self.boundary, self.type_of(symbol), self._host_name(symbol)
        name = self.writer.fresh_name(symbol.name.replace("%", "_"))
        if symbol in boundary.assigned and symbol in boundary.live_out:
            self.passed[name] = Passed(ArrayArgument(name, type_.stored, ()), type_, actual, symbol)
            cell = self.cell(name if type_.category is Category.INTEGER else f"{name}_now", type_)
            view = View(type_, name, (), ())
            self.outputs.append((cell, view))
            if symbol in boundary.live_in:
                self.initial[cell] = view.load(())
            return cell
        is_size = type_.category is Category.INTEGER and (type_.kind < 8 or symbol in boundary.sizes)
        argument = Scalar(name, replace(INDEX, dtype=type_.stored.dtype) if is_size else type_.computed)
        self.passed[name] = Passed(argument, type_, actual, symbol)
        variable = self.writer.parameter(name) if is_size else p.Variable(name)
        if symbol not in boundary.assigned:
            return scalar(type_, variable)
        cell = self.cell(f"{name}_now", type_)
        self.initial[cell] = variable
        return cell

    def _associated_array(self, symbol: Symbol) -> View:
        """Return an argument for a section or a pointer array that has been given a name outside the statements."""
        selector, outside = symbol.selector, symbol.scope.parent
        assert selector and outside
        whole, rank = base_of(selector, outside), 0
        if whole and isinstance(selector, Apply):
            single = [each for each in selector.arguments if not isinstance(each, Triplet)]
            are_plain = all(isinstance(part, (Name, Number, Operation)) for e in single for part in parts_of(e))
            if are_plain and not any(used.axes for each in single for used in mentioned_in(each, outside)):
                rank = len(selector.arguments) - len(single)
        elif whole:
            rank = len(whole.axes)
        if not (whole and rank and self.boundary.scope.name_of(symbol)):
            raise OutsideSubset(f"the associate name {symbol.name} stands for neither a variable nor a section")
        # Its bounds are asked for at the call, as those of an allocatable array are.
        array = replace(symbol, axes=(Triplet(None, None),) * rank)
        return self._array_argument(array, self.type_of(whole), symbol.name)

    def _outer_storage(self, symbol: Symbol) -> Storage | Value:
        boundary = self.boundary
        if symbol.selector and not symbol.has("local", "local_init"):
            return self._associated_array(symbol)
        if self._is_constant(symbol):
            return self._constant(symbol)
        is_own = symbol.scope.routine is boundary.scope.routine
        is_inside = is_own and symbol.is_local and not symbol.has("dummy") and not symbol.parent
        if symbol.axes and is_inside and symbol not in boundary.live_out:
            with self.writer.inside(Nest()):
                return self.new_storage(symbol)
        if symbol.axes:
            return self._array_argument(symbol, self.type_of(symbol), self._host_name(symbol))
        is_private = is_inside or (boundary.is_hosted and symbol in boundary.assigned)
        if is_private and symbol not in boundary.live_in | (boundary.live_out & boundary.assigned):
            return self.new_storage(symbol)
        return self._scalar_argument(symbol)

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


def _is_polynomial(expr: Expr) -> bool:
    """Return whether an integer expression is spelt the same in Fortran."""
    return all(isinstance(node, (int, p.Variable, p.Sum, p.Product, Minus, Negative)) for node in walk(expr))
