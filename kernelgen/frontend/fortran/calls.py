"""The last part of lowering, which inlines calls. An array is passed in place, as a view of the caller's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kernelgen.frontend.fortran.directives import refuse_conditional_lines
from kernelgen.frontend.fortran.effects import actuals_of, base_of
from kernelgen.frontend.fortran.scopes import Missing, Scope, Symbol, Unit
from kernelgen.frontend.fortran.statements import Statements
from kernelgen.frontend.fortran.syntax import RETURN, Apply, Call, Expression, Name, OutsideSubset
from kernelgen.frontend.fortran.values import Cell, Index, Storage, Value, View
from kernelgen.frontend.fortran.variables import Frame
from kernelgen.ir.expr import Expr
from kernelgen.ir.linear import add, multiply

_DEEPEST_CALL = 50
# What a call passes for a dummy. A variable of a derived type goes as its symbol.
Actual = Storage | Value | Symbol
Actuals = Mapping[str, Actual]


def _rank(actual: Storage | Value) -> int:
    return 0 if isinstance(actual, Cell) else len(actual.shape)


def _require_pure(elemental: Scope) -> None:
    if "impure" in elemental.prefixes:
        raise OutsideSubset(f"it applies {elemental.name}, which is impure, to an array")


class Lowering(Statements):
    """Turns statements into a kernel's instructions. `run` takes them, and `writer` then has the result."""

    def _actuals(self, call: Apply, routine: Scope) -> dict[str, Expression] | None:
        """Return a call's arguments by dummy, without those that are the caller's own absent ones."""
        actuals = actuals_of(call, routine)
        if actuals is None:
            return None

        def is_absent(name: str, actual: Expression) -> bool:
            symbol = base_of(actual, self.scope) if isinstance(actual, Name) else None
            if symbol is None or not (symbol.has("optional") and routine.declare(name).has("optional")):
                return False
            return not self.is_present(symbol)

        actuals = {name: actual for name, actual in actuals.items() if not is_absent(name, actual)}
        return actuals if all(n in actuals or routine.declare(n).has("optional") for n in routine.dummies) else None

    def _fits(self, call: Apply, routine: Scope) -> bool:
        """Return whether a call of a generic name means this routine."""
        actuals = self._actuals(call, routine)
        for name, actual in (actuals or {}).items():
            dummy = routine.declare(name)
            with self.dry_run():
                given = self.designated(actual) if isinstance(actual, Name) else self.value(actual)
            if _rank(given) != len(dummy.axes) and "elemental" not in routine.prefixes:
                return False
            try:
                if self.type_of(dummy) != given.type:
                    return False
            except OutsideSubset:
                return False
        return actuals is not None

    def _callee(self, call: Apply, routines: Sequence[Scope], unit: Unit) -> Scope | None:
        routines = [each for each in routines if each.unit is unit]
        if isinstance(self.scope.lookup(call.name), (Scope, Symbol, type(None))) and len(routines) == 1:
            return routines[0]
        fitting = [each for each in routines if self._fits(call, each)]
        return min(fitting, key=lambda each: "elemental" in each.prefixes, default=None)

    def call(self, statement: Call) -> None:
        call = statement.call
        routine = self._callee(call, self.scope.procedures(call.name), Unit.SUBROUTINE)
        if routine is None:
            found = self.scope.lookup(call.name)
            if isinstance(found, Missing) and not found.is_certain:
                raise found.error(call.name)
            raise OutsideSubset(f"it calls {call.name}, whose source is not known")
        actuals = self._evaluated(call, routine)
        arrays = [each for each in actuals.values() if isinstance(each, View) and each.shape]
        if "elemental" not in routine.prefixes or not arrays:
            self._inline(routine, actuals, call)
            return
        _require_pure(routine)
        with self.writer.over(arrays[0].known_shape()) as index:
            self._inline(routine, {name: _element(each, index) for name, each in actuals.items()}, call)

    def function_result(self, call: Apply, routines: Sequence[Scope]) -> Value | None:
        routine = self._callee(call, routines, Unit.FUNCTION)
        if routine is None:
            return None
        if "elemental" not in routine.prefixes:
            return self._result(routine, self._evaluated(call, routine), call)
        given = self._given(call, routine)
        structures = {
            name: self._structure(given.pop(name)) for name in list(given) if routine.declare(name).is_derived
        }

        def on_elements(*elements: Value) -> Value:
            copies = {name: self.copied(each, name) for name, each in zip(given, elements, strict=True)}
            return self._result(routine, {**structures, **copies}, call)

        operands = list(map(self.value, given.values()))
        if any(each.shape for each in operands):
            _require_pure(routine)
        return self.arithmetic.elementwise(on_elements, *operands)

    def _given(self, call: Apply, routine: Scope) -> dict[str, Expression]:
        if (actuals := self._actuals(call, routine)) is None:
            raise OutsideSubset(f"the arguments do not fit those of {routine.name}")
        return actuals

    def _structure(self, actual: Expression) -> Symbol:
        """Return the variable that is passed for a dummy of a derived type."""
        symbol = self.symbol(actual.name) if isinstance(actual, Name) else None
        if symbol is None or symbol.axes or not symbol.is_derived:
            raise OutsideSubset("it passes an array, an element or an expression of a derived type")
        return self.passed_for(symbol)

    def _evaluated(self, call: Apply, routine: Scope) -> Actuals:
        """Return what a call passes. An element that is passed to an array stands for the elements from there on."""
        actuals: dict[str, Actual] = {}
        for name, actual in self._given(call, routine).items():
            if routine.declare(name).is_derived:
                actuals[name] = self._structure(actual)
                continue
            rank = len(routine.declare(name).axes)
            passed = self.associated(actual)
            if rank and isinstance(actual, Apply) and isinstance(passed, View) and not passed.shape:
                passed = self._from_element(actual, passed)
            actuals[name] = passed
        return actuals

    def _from_element(self, actual: Apply, element: View) -> View:
        whole = self.designated(Name(actual.name))
        assert isinstance(whole, View)
        if whole.axes != tuple(range(len(element.position(())))):
            raise OutsideSubset(f"an element of the section {actual.name} is passed as an array")
        start = element.position(())
        if start[1:]:
            self.sequences.add(whole.name)

        def position(index: Index) -> Index:
            shifted = tuple(map(add, start, index))
            if not all(map(self.writer.is_checked_at_entry, shifted[:-1])):
                raise OutsideSubset(f"an element of {actual.name} is passed as an array, which may leave its column")
            return shifted

        return replace(whole, position=position, shape=(*whole.shape[:-1], None))

    def _result(self, routine: Scope, actuals: Actuals, call: Apply) -> Value:
        result = self._inline(routine, actuals, call)
        assert result
        return self.loaded(result)

    def _inline(self, routine: Scope, actuals: Actuals, call: Apply) -> Storage | Value | None:
        if routine in self.frames or routine is self.boundary.scope.routine:
            raise OutsideSubset(f"{routine.name} calls itself")
        if len(self.frames) > _DEEPEST_CALL:
            raise OutsideSubset(f"its calls and constructs nest more than {_DEEPEST_CALL} deep")
        if routine.obstacle:
            raise routine.obstacle
        # A statement function has no directives.
        directives = self.directives(routine) if routine.line is not routine.end else None
        if directives:
            refuse_conditional_lines(directives.conditional_lines())
        if directives and directives.is_orphaned and self.boundary.is_hosted:
            raise OutsideSubset(f"it calls {routine.name}, whose directives share work among the threads of its caller")
        frame = self.frames[routine] = Frame(absent={routine.declare(n) for n in routine.dummies if n not in actuals})
        outer, self.exits = self.exits, {}
        try:
            # The bounds of arrays may depend on scalars, and on the extents of other arrays.
            def order(name: str) -> tuple[bool, bool]:
                axes = routine.declare(name).axes
                return bool(axes), bool(axes) and axes[0].last is not None

            for name in sorted(actuals, key=order):
                dummy, actual = routine.declare(name), actuals[name]
                if not isinstance(actual, Symbol):
                    frame.storage[dummy] = self._bound(dummy, actual, call)
                elif dummy.has("value", "out", "pointer", "allocatable"):
                    raise OutsideSubset(f"{call.name} copies or resets its argument {name}, which has a derived type")
                else:
                    frame.structures[dummy] = actual
            self.allocate_arrays(routine)
            self.run_leavable(routine.body, RETURN)
            return self.storage(routine.declare(routine.result)) if routine.result else None
        finally:
            self.exits = outer
            del self.frames[routine]

    def _bound(self, dummy: Symbol, actual: Storage | Value, call: Apply) -> Storage | Value:
        """Return what a dummy argument stands for."""
        if dummy.has("pointer", "allocatable") or self.type_of(dummy) != actual.type:
            raise OutsideSubset(f"the argument {dummy.name} of {call.name} is not declared like what is passed")
        if not dummy.axes:
            if _rank(actual):
                raise OutsideSubset(f"an array is passed for the scalar {dummy.name} of {call.name}")
            return self.copied(self.loaded(actual), dummy.name) if dummy.has("value") else actual
        if not isinstance(actual, View) or not actual.shape:
            raise OutsideSubset(f"a scalar is passed for the array {dummy.name} of {call.name}")
        lower, extents = self.bounds(dummy)
        if dummy.axes[0].last is None and not dummy.is_assumed_size:
            if len(lower) != len(actual.shape):
                raise OutsideSubset(f"the array {dummy.name} of {call.name} has another rank than what is passed")
            return actual.with_bounds(lower)
        return replace(self._reshaped(actual, extents, f"{dummy.name} of {call.name}"), shape=extents, lower=lower)

    def _reshaped(self, actual: View, extents: Sequence[Expr | None], title: str) -> View:
        """Return an array's elements in their order, as an array of the explicit shape `extents`."""
        rank = len(extents)
        leading = [extent for extent in extents[:-1] if extent is not None]
        if len(actual.shape) == 1:

            def flattened(index: Index) -> Index:
                return actual.position((add(*(multiply(k, *leading[:axis]) for axis, k in enumerate(index))),))

            return replace(actual, position=flattened, axes=actual.axes if rank == 1 else (None,) * rank)
        # An index that runs past the end of an axis fails the check at the kernel's entry, so no element is mistaken.
        is_whole = actual.shape[-1] is not None
        if (
            rank > len(actual.shape)
            or (rank < len(actual.shape) and is_whole)
            or (not is_whole and actual.axes[:1] != (0,))
        ):
            raise OutsideSubset(f"the array {title} has another rank than what is passed")
        for mine, theirs in zip(leading, actual.shape, strict=False):
            assert theirs is not None
            self.writer.require_equal(mine, theirs, f"the array {title} has other extents than what is passed")
        padding = (0,) * (len(actual.shape) - rank)
        return replace(actual, position=lambda index: actual.position((*index, *padding)), axes=actual.axes[:rank])


def _element(actual: Actual, index: Index) -> Actual:
    if not isinstance(actual, View) or not actual.shape:
        return actual
    position = actual.position(index)
    return replace(actual, shape=(), lower=(), axes=(), position=lambda _: position)
