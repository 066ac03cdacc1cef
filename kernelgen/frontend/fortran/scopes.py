"""Fortran's scoping units, and what a name means in each."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from kernelgen.frontend.fortran.source import Line, Source
from kernelgen.frontend.fortran.syntax import Body, Category, Expression, Number, OutsideSubset, Triplet, TypeSpec

_KINDS = {
    "iso_fortran_env": {"real32": 4, "real64": 8, "real128": 16, "int8": 1, "int16": 2, "int32": 4, "int64": 8},
    "iso_c_binding": {
        "c_float": 4, "c_double": 8, "c_float_complex": 4, "c_double_complex": 8, "c_bool": 1, "c_short": 2, "c_int": 4,
        "c_long": 8, "c_long_long": 8, "c_size_t": 8, "c_intptr_t": 8, "c_ptrdiff_t": 8,
        "c_int8_t": 1, "c_int16_t": 2, "c_int32_t": 4, "c_int64_t": 8,
    },
}  # fmt: skip
# Libraries whose source is not needed, since all their names start in these ways.
_LIBRARIES = {
    **dict.fromkeys(("mpi", "mpi_f08", "mpif.h"), ("mpi_", "pmpi_")),
    **dict.fromkeys(("omp_lib", "omp_lib_kinds", "omp_lib.h"), ("omp_", "openmp_")),
    **dict.fromkeys(("netcdf", "pnetcdf", "netcdf.inc"), ("nf",)),
    **dict.fromkeys(("ieee_arithmetic", "ieee_exceptions", "ieee_features"), ("ieee_",)),
    "openacc": ("acc_", "openacc_"),
    "hdf5": ("h5", "hid_t", "hsize_t"),
}


class Unit(enum.StrEnum):
    """The kinds of scopes. A `FILE` holds the external routines, and a `CONSTRUCT` lies inside a routine."""

    FILE = "file"
    MODULE = "module"
    PROGRAM = "program"
    SUBROUTINE = "subroutine"
    FUNCTION = "function"
    CONSTRUCT = "construct"
    TYPE = "type"


@dataclass(eq=False)
class Symbol:
    """A variable, a named constant, or a procedure that is declared like one.

    Each of its `axes` has its bounds, of which those that the declaration leaves open are None. `attributes` are
    spelt as in Fortran, with "dummy", "common", "equivalence", "namelist", "in", "out" and "inout" besides.
    """

    name: str
    scope: Scope
    type: TypeSpec | None = None
    axes: tuple[Triplet, ...] = ()
    is_assumed_size: bool = False
    attributes: set[str] = field(default_factory=set)
    initial: Expression | None = None
    # For a name that a construct introduces, what it stands for or takes its type from.
    selector: Expression | None = None
    # For a path such as `grid%density`, the variable in front of the last `%`. For an element, its array.
    parent: Symbol | None = None
    # For an element of a derived type, such as `blocks(k+1)`, the text of each subscript, and the variables in those.
    subscripts: tuple[str, ...] = ()
    indices: tuple[Symbol, ...] = ()
    # Those mentioned so far. They are kept, so that each mention gives the same object.
    _components: dict[object, Symbol] = field(default_factory=dict, init=False)

    def has(self, *attributes: str) -> bool:
        return not self.attributes.isdisjoint(attributes)

    def owners(self) -> Iterator[Symbol]:
        """Yield the variable itself, and then those of which it is a component."""
        symbol: Symbol | None = self
        while symbol:
            yield symbol
            symbol = symbol.parent

    @property
    def root(self) -> Symbol:
        """The variable with which its path starts."""
        return [*self.owners()][-1]

    @property
    def is_derived(self) -> bool:
        return bool(self.type and self.type.is_derived)

    @property
    def has_locality(self) -> bool:
        """Whether a clause of `do concurrent` gives each iteration its own copy of it."""
        return self.has("local", "local_init")

    @property
    def has_deferred_shape(self) -> bool:
        """Whether its declaration says nothing of its bounds."""
        return self.has("allocatable", "pointer") or self.selector is not None

    @property
    def keeps_its_shape(self) -> bool:
        """Whether it is an array whose bounds cannot change while a routine runs."""
        is_read_only = self.root.has("in") and not any(each.has("pointer") for each in self.owners())
        return bool(self.axes) and (is_read_only or not self.has_deferred_shape)

    def component(self, name: str) -> Symbol | Missing | None:
        """Return a component of this variable, if it is a scalar of a derived type."""
        if not (self.type and self.is_derived) or self.axes or self.has("parameter"):
            return None
        if name not in self._components:
            definition = self.scope.lookup(self.type.name)
            declared = definition.entities.get(name) if isinstance(definition, Scope) else None
            if not isinstance(declared, Symbol):
                return definition if isinstance(definition, Missing) else None
            self._components[name] = replace(declared, name=f"{self.name}%{name}", parent=self, initial=None)
        return self._components[name]

    def element(self, subscripts: str, indices: tuple[Symbol, ...]) -> Symbol:
        """Return an element of this array. `indices` are the variables in the text `subscripts`."""
        name, listed = f"{self.name}({subscripts})", tuple(subscripts.split(","))
        new = Symbol(name, self.scope, self.type, parent=self, subscripts=listed, indices=indices)
        return self._components.setdefault((subscripts, indices), new)

    def with_root(self, root: Symbol) -> Symbol | None:
        """Return the same component of another variable."""
        if self.parent is None:
            return root
        owner = None if self.subscripts else self.parent.with_root(root)
        found = owner.component(self.name.rpartition("%")[2]) if owner else None
        return found if isinstance(found, Symbol) else None

    @property
    def is_local(self) -> bool:
        """Whether its value ends with the routine or construct that declares it, and only its name reaches it."""
        is_saved = self.scope.saves_all or self.scope.routine.saves_all
        is_in_routine = self.scope.unit not in (Unit.MODULE, Unit.TYPE) and not is_saved
        outlives = self.has("save", "common", "target", "pointer", "namelist", "result") or self.initial is not None
        return is_in_routine and not outlives and (self.has("value") or not self.has("dummy"))


@dataclass(frozen=True)
class Generic:
    """A generic name, with the names of its specific procedures in `scope`."""

    scope: Scope
    specifics: tuple[str, ...]


@dataclass(frozen=True)
class Missing:
    """A name that may come from a module or an included file whose source was not found."""

    origin: str
    # Whether it is sure to come from there.
    is_certain: bool = False

    def error(self, name: str) -> OutsideSubset:
        if self.origin in _LIBRARIES or self.origin in _KINDS:
            return OutsideSubset(f"it uses {name}, from {self.origin}")
        verb = "comes" if self.is_certain else "may come"
        return OutsideSubset(f"{name} {verb} from {self.origin}, whose source was not found, or not only once; see -I")


@dataclass(frozen=True)
class Use:
    """A `use` statement, or an `include` line whose file was not found."""

    module: str
    # Local name -> the module's name.
    renames: dict[str, str]
    is_only: bool


@dataclass(eq=False)
class Scope:
    unit: Unit
    name: str
    parent: Scope | None
    source: Source
    line: Line | None = None
    end: Line | None = None
    entities: dict[str, Entity] = field(default_factory=dict)
    # The associate names that stand for whole variables.
    aliases: dict[str, Symbol] = field(default_factory=dict)
    uses: list[Use] = field(default_factory=list)
    # The type for each first letter that an `implicit` statement names. It is None after `implicit none`.
    implicit: dict[str, TypeSpec | None] = field(default_factory=dict)
    # Whether each name is public. The entry for "" is the default.
    access: dict[str, bool] = field(default_factory=dict)
    saves_all: bool = False
    prefixes: frozenset[str] = frozenset()
    dummies: tuple[str, ...] = ()
    result: str | None = None
    body: Body = ()
    # The modules and routines that it contains.
    children: list[Scope] = field(default_factory=list)
    # Why none of its statements can be a kernel.
    obstacle: OutsideSubset | None = None
    # Only a FILE has this.
    find_module: Callable[[str], Scope | None] | None = None

    def outwards(self) -> Iterator[Scope]:
        """Yield this scope and those around it."""
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    @property
    def routine(self) -> Scope:
        """The innermost scope around it that is no construct."""
        return next(scope for scope in self.outwards() if scope.unit is not Unit.CONSTRUCT)

    @property
    def file(self) -> Scope:
        return [*self.outwards()][-1]

    def routines(self) -> Iterator[Scope]:
        """Yield the programs, subroutines and functions in it, at any depth."""
        for child in self.children:
            if child.unit is not Unit.MODULE:
                yield child
            yield from child.routines()

    def symbols(self) -> list[Symbol]:
        """Return the symbols that it has declared so far."""
        return [each for each in self.entities.values() if isinstance(each, Symbol)]

    def nested(self) -> Scope:
        """Return a new scope for a construct inside this one."""
        return Scope(Unit.CONSTRUCT, "", self, self.source)

    def declare(self, name: str) -> Symbol:
        """Return this scope's own symbol of a name, which is made at its first mention."""
        if not isinstance(symbol := self.entities.get(name), Symbol):
            symbol = self.entities[name] = Symbol(name, self)
        return symbol

    def _imported(self, use: Use, name: str, seen: frozenset[str]) -> Entity | Missing | None:
        """Return what one `use` statement makes of a name."""
        if name not in use.renames and (use.is_only or name in use.renames.values()):
            return None
        theirs = use.renames.get(name, name)
        if kind := _KINDS.get(use.module, {}).get(theirs):
            value = Number(Category.INTEGER, str(kind))
            return Symbol(theirs, self.file, TypeSpec("integer"), attributes={"parameter"}, initial=value)
        if use.module in _KINDS or use.module in _LIBRARIES:
            is_theirs = name in use.renames or name.startswith(_LIBRARIES.get(use.module, ()))
            return Missing(use.module, is_certain=True) if is_theirs and not theirs.startswith("ieee_is_") else None
        find = self.file.find_module
        if not (module := find(use.module) if find and use.module not in seen else None):
            return Missing(use.module, is_certain=name in use.renames)
        return module._own(theirs, seen | {use.module}) if module.exports(theirs) else None

    def exports(self, name: str) -> bool:
        return self.access.get(name, self.access.get("", True))

    def can_use(self, other: Scope) -> bool:
        """Return whether another scope is a module that is compiled before this one."""
        if other.unit is not Unit.MODULE:
            return False
        assert other.end and self.routine.line
        return other.source is not self.source or other.end.start < self.routine.line.start

    def _own(self, name: str, seen: frozenset[str] = frozenset()) -> Entity | Missing | None:
        """Return what this scope declares or imports under a name."""
        if own := self.entities.get(name) or self.aliases.get(name):
            return own
        missing: Missing | None = None
        for use in self.uses:
            found = self._imported(use, name, seen)
            if found and not isinstance(found, Missing):
                return found
            if isinstance(found, Missing) and (found.is_certain or not missing):
                missing = found
        return missing

    def lookup(self, name: str) -> Entity | Missing | None:
        """Return what a name means here, or None if nothing declares it. External routines are not looked at."""
        if name.endswith(")"):
            return self._element(name)
        if "%" in name:
            return self._component(name)
        return next((found for s in self.outwards() if s.unit is not Unit.FILE and (found := s._own(name))), None)

    def _element(self, text: str) -> Symbol | Missing | None:
        stem, _, subscripts = text.removesuffix(")").rpartition("(")
        array = self.lookup(stem)
        if not (isinstance(array, Symbol) and array.is_derived and array.axes) or array.has("parameter"):
            return array if isinstance(array, Missing) else None
        variables = [self.variable(name) for name in re.findall(r"\b[a-z]\w*", subscripts)]
        indices = tuple(each for each in variables if each and not each.axes and not each.selector)
        return array.element(subscripts, indices) if len(indices) == len(variables) else None

    def _component(self, path: str) -> Entity | Missing | None:
        owner, _, name = path.rpartition("%")
        parent = self.lookup(owner)
        if isinstance(parent, Symbol):
            return parent.component(name)
        return parent if isinstance(parent, Missing) else None

    def alias_of(self, symbol: Symbol) -> str | None:
        """Return an associate name that stands for a variable here."""
        names = (name for scope in self.outwards() for name in scope.aliases)
        return next((name for name in names if self.lookup(name) is symbol), None)

    def name_of(self, symbol: Symbol) -> str | None:
        """Return the name that a variable has here, which a `use` statement may have changed."""
        renamed = (local for scope in self.outwards() for use in scope.uses for local in use.renames)
        return next((name for name in (symbol.name, *renamed) if self.lookup(name) is symbol), None)

    def implicit_type(self, name: str) -> TypeSpec | None:
        for scope in self.outwards():
            if name[0] in scope.implicit:
                return scope.implicit[name[0]]
        return TypeSpec("integer" if name[0] in "ijklmn" else "real")

    def variable(self, name: str) -> Symbol | None:
        """Return the variable or constant of a name, or None. One that is typed implicitly is declared here."""
        found = self.lookup(name)
        if found is None and name.isidentifier() and self.implicit_type(name):
            return self.routine.declare(name)
        return found if isinstance(found, Symbol) else None

    def procedures(self, name: str) -> list[Scope]:
        """Return the routines that a call of a name may mean, if their source is known."""
        found = self.lookup(name)
        if isinstance(found, Generic):
            scope = found.scope
            specifics = (
                scope.children_named(each) or scope.procedures(each) for each in found.specifics if each != name
            )
            return [*scope.children_named(name), *(routine for each in specifics for routine in each)]
        if isinstance(found, Scope):
            return [found] if found.unit is not Unit.TYPE else []
        is_external = isinstance(found, Symbol) and not (
            found.axes or found.has("dummy", "pointer", "bind", "intrinsic")
        )
        return self.file.children_named(name) if found is None or is_external else []

    def children_named(self, name: str) -> list[Scope]:
        return [each for each in self.children if each.name == name and each.unit in (Unit.SUBROUTINE, Unit.FUNCTION)]


Entity: TypeAlias = Symbol | Scope | Generic
