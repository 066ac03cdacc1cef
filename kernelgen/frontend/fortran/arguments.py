"""The part of lowering that makes variables a kernel's arguments, with what a host must pass and test for each."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.frontend.fortran.directives import is_threadprivate
from kernelgen.frontend.fortran.effects import Effects, base_of, mentioned_in
from kernelgen.frontend.fortran.scopes import Scope, Symbol, Unit
from kernelgen.frontend.fortran.syntax import Category, OutsideSubset, Triplet
from kernelgen.frontend.fortran.values import LONG, Index, Storage, Type, Value, View, scalar
from kernelgen.frontend.fortran.variables import (
    UNSUPPORTED_ATTRIBUTES,
    Boundary,
    Passed,
    Variables,
    in_fortran,
    is_polynomial,
)
from kernelgen.frontend.fortran.writer import Nest
from kernelgen.ir.affine import region_of
from kernelgen.ir.data import ArrayArgument, Scalar
from kernelgen.ir.expr import Expr
from kernelgen.ir.lower_bounds import normal_bounds
from kernelgen.ir.numtype import INDEX


class Arguments(Variables):
    def __init__(self, boundary: Boundary, effects: Effects) -> None:
        super().__init__(boundary, effects)
        # Fortran conditions that must hold, in this order, for the host to call the kernel.
        self.guards: dict[str, None] = {}
        # Whether each optional argument is present, as far as the kernel depends on that.
        self.presence: dict[Symbol, bool] = {}
        # The variables of modules that only inlined routines can name, with the names under which the call uses them.
        self.imports: dict[Symbol, str] = {}
        self._reserved: dict[Symbol, str] = {}

    def reserve_names(self, symbols: Iterable[Symbol]) -> None:
        """Keep the names of these arguments for them, so that no temporary or size takes one first."""
        self._reserved |= {symbol: self.writer.fresh_name(symbol.name) for symbol in symbols}

    def _needs_intrinsic(self, name: str) -> None:
        if self.boundary.is_hosted and isinstance(self.boundary.scope.lookup(name), (Symbol, Scope)):
            raise OutsideSubset(f"its call would need the intrinsic {name}, which a declaration hides")

    def _guard(self, intrinsic: str, name: str, rest: str = "") -> None:
        self._needs_intrinsic(intrinsic)
        self.guards[f"{intrinsic}({name}){rest}"] = None

    def _size(self, stem: str, actual: str, intrinsic: str) -> p.Variable:
        self._needs_intrinsic(intrinsic)
        name = self.writer.fresh_name(stem)
        self.passed[name] = Passed(Scalar(name, INDEX), LONG, actual)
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

    def _element_name(self, element: Symbol) -> str:
        """Return how the host names an element of a derived type, which must be the same one throughout."""
        assert element.parent
        boundary = self.boundary
        for index in element.indices:
            if index in boundary.assigned or index.scope in self.frames or self._host_name(index) != index.name:
                raise OutsideSubset(f"{element.name} has a derived type, and its subscript changes in the loop")
        if not boundary.is_hosted or element.parent.is_assumed_size:
            raise OutsideSubset(f"it uses {element.parent.name}, an array of a derived type")
        array = self._host_name(element.parent)
        # The statements themselves may never reach the element.
        for axis, subscript in enumerate(element.subscripts, 1):
            self._guard("lbound", f"{array}, {axis}", f" <= {subscript}")
            self._guard("ubound", f"{array}, {axis}", f" >= {subscript}")
        return f"{array}({', '.join(element.subscripts)})"

    def _host_name(self, symbol: Symbol) -> str:
        """Return how the code around the kernel names a variable, and record what it must test before it does."""
        if symbol.has(*UNSUPPORTED_ATTRIBUTES) or (symbol.has("pointer") and not (symbol.axes or symbol.is_derived)):
            attribute = min(symbol.attributes & {"pointer", *UNSUPPORTED_ATTRIBUTES})
            raise OutsideSubset(f"{symbol.name} is declared {attribute}")
        scope, root = self.boundary.scope, symbol.root
        if is_threadprivate(root.name, root.scope, root.has("common")):
            raise OutsideSubset(f"{root.name} may be threadprivate")
        is_read_only = root.has("protected") and root.scope not in scope.outwards() and self.boundary.is_hosted
        if is_read_only and symbol in self.boundary.assigned:
            raise OutsideSubset(f"a routine that it calls assigns {root.name}, which is protected")
        if alias := scope.alias_of(symbol):
            return alias
        if symbol.subscripts:
            return self._element_name(symbol)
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
        are_steady = all(each in boundary.steady or each.has("parameter") or each.keeps_its_shape for each in used)
        if boundary.is_hosted and not are_steady:
            # The bounds were set earlier, from values that may have changed since.
            for axis, (first, extent) in enumerate(zip(lower, extents, strict=True), 1):
                self._guard_bound("size", name, axis, extent)
                self._guard_bound("lbound", name, axis, first)
        return lower, extents

    def _guard_bound(self, intrinsic: str, name: str, axis: int, bound: Expr | None) -> None:
        if bound is not None and not isinstance(bound, int):
            if not is_polynomial(bound):
                raise OutsideSubset(f"the bounds of {name} may have changed, and are too involved to test")
            self._guard(intrinsic, f"{name}, {axis}", f" == {in_fortran(bound, self.passed)}")

    def _argument_name(self, symbol: Symbol) -> str:
        return self._reserved.get(symbol) or self.writer.fresh_name(re.sub(r"\W+", "_", symbol.name))

    def _array_argument(self, symbol: Symbol, type_: Type, actual: str) -> View:
        name, axes = self._argument_name(symbol), range(len(symbol.axes))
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

    def _scalar_argument(self, symbol: Symbol, type_: Type) -> Storage | Value:
        boundary, actual = self.boundary, self._host_name(symbol)
        name = self._argument_name(symbol)
        if symbol in boundary.assigned and any(each.subscripts for each in symbol.owners()):
            raise OutsideSubset(f"it assigns {symbol.name}, which another subscript may name as well")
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

    def _associate_argument(self, symbol: Symbol) -> Storage | Value:
        """Return an argument for a section or a value that an `associate` around the statements has named."""
        boundary, selector, outside = self.boundary, symbol.selector, symbol.scope.parent
        assert selector and outside
        # A lowering of its own finds the type and the rank, so that this kernel gets no other arguments by that.
        sample = type(self)(replace(boundary, scope=outside), self.effects).value(selector)
        if sample.shape:
            array = replace(symbol, axes=(Triplet(None, None),) * len(sample.shape))
            return self._array_argument(array, sample.type, self._host_name(symbol))
        if base_of(selector, outside) in boundary.assigned:
            raise OutsideSubset(f"it may assign what the associate name {symbol.name} stands for")
        return self._scalar_argument(symbol, sample.type)

    def _outer_storage(self, symbol: Symbol) -> Storage | Value:
        boundary = self.boundary
        if symbol.selector and not symbol.has_locality:
            return self._associate_argument(symbol)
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
        return self._scalar_argument(symbol, self.type_of(symbol))
