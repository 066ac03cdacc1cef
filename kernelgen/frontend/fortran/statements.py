"""The part of lowering for control flow. Loops become the kernel's loops, and branches and jumps its conditions."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pymbolic.primitives as p

from kernelgen.frontend.fortran.arithmetic import choice, negation, require
from kernelgen.frontend.fortran.assignments import Assignments, has_overlap
from kernelgen.frontend.fortran.directives import Directives
from kernelgen.frontend.fortran.effects import Effects, base_of, mentioned_in
from kernelgen.frontend.fortran.scopes import Scope, Symbol
from kernelgen.frontend.fortran.syntax import (
    Apply,
    Assign,
    Block,
    Body,
    Call,
    Category,
    Concurrent,
    Do,
    Expression,
    If,
    Leave,
    Loop,
    Name,
    Operation,
    Other,
    OutsideSubset,
    Statement,
    Triplet,
    Where,
    While,
    cycle_of,
    left_by,
    parts_in,
    statements_in,
)
from kernelgen.frontend.fortran.transformationals import accumulator
from kernelgen.frontend.fortran.values import INTEGER, Cell, Value, View, scalar
from kernelgen.frontend.fortran.variables import Boundary, Frame
from kernelgen.frontend.fortran.writer import COUNT, Nest
from kernelgen.ir.expr import OPERATORS, Expr, Negative
from kernelgen.ir.linear import FALSE, TRUE, add, multiply

# The most statements that a loop may have when it is unrolled.
_MOST_WRITTEN_OUT = 120
_FOLDS = {"+": "sum", "*": "product", "min": "min", "max": "max"}


@dataclass(frozen=True)
class _Update:
    """An assignment such as `s = s + x - y`. Each of its `terms` says whether it is subtracted."""

    operator: str
    terms: tuple[tuple[bool, Expression], ...]


def _as_update(statement: Assign) -> _Update | None:
    value, terms = statement.value, list[tuple[bool, Expression]]()
    if isinstance(value, Apply) and value.name in ("min", "max") and statement.scope.lookup(value.name) is None:
        operator, terms = value.name, [(False, each) for each in value.arguments]
    elif isinstance(value, Operation) and value.operator in ("+", "-", "*"):
        operator, chain = ("*", ("*",)) if value.operator == "*" else ("+", ("+", "-"))
        while isinstance(value, Operation) and value.operator in chain and len(value.operands) == 2:
            terms.insert(0, (value.operator == "-", value.operands[1]))
            value = value.operands[0]
        terms.insert(0, (False, value))
    if (False, statement.target) not in terms:
        return None
    terms.remove((False, statement.target))
    return _Update(operator, tuple(terms))


def _without_early_leave(body: Sequence[Statement], key: str) -> Body:
    """Turn `if (c) cycle` into an `if` whose `else` holds the rest of the body, so that it needs no flag."""
    for position, statement in enumerate(body):
        if isinstance(statement, Leave) and statement.target == key:
            return tuple(body[:position])
        if isinstance(statement, If) and len(statement.branches) == 1 and statement.branches[0][0] is not None:
            test, branch = statement.branches[0]
            if branch and isinstance(branch[-1], Leave) and branch[-1].target == key:
                branches = (test, branch[:-1]), (None, _without_early_leave(body[position + 1 :], key))
                return (*body[:position], replace(statement, branches=branches))
    return tuple(body)


def _early_exits(loop: Loop) -> set[str]:
    """Return the keys of the jumps that end a loop before its last iteration."""
    return left_by(loop.body) - {cycle_of(loop.key)}


class Statements(Assignments):
    def __init__(self, boundary: Boundary, effects: Effects) -> None:
        super().__init__(boundary, effects)
        # For each construct that a statement may leave, the flag that is 0 until one has.
        self.exits: dict[str, Expr] = {}
        # For each update that is part of a reduction, the accumulator that it goes into.
        self.accumulators: dict[Statement, Expr] = {}
        self.directives = functools.cache(Directives)
        # The kernel's loops that an OpenMP directive makes parallel.
        self.parallel_loops: set[str] = set()

    @abc.abstractmethod
    def call(self, statement: Call) -> None: ...

    def run(self, body: Sequence[Statement]) -> None:
        writer = self.writer
        for statement in body:
            if writer.is_unreachable:
                return
            outer = writer.place, writer.tags
            writer.place = statement.line.place
            writer.tags = self.directives(statement.scope.routine).tags_of(statement)
            try:
                with self.in_scope(statement.scope):
                    self._statement(statement)
            except OutsideSubset as error:
                raise OutsideSubset(error.reason, error.place or writer.place) from None
            writer.place, writer.tags = outer

    def _statement(self, statement: Statement) -> None:
        match statement:
            case Assign() if statement in self.accumulators:
                self._accumulate(statement)
            case Assign():
                self.assign(statement)
                if self._may_commute(statement):
                    self.mark_atomic()
            case Where():
                self.assign_where(statement)
            case Call():
                self.call(statement)
            case If():
                self._if(statement)
            case Block():
                with self._entered(statement.inner):
                    self.run_leavable(statement.body, statement.key)
            case Loop():
                self._loop(statement)
            case Leave() if statement.target in self.exits:
                self.writer.emit(self.exits[statement.target], 1)
            case Leave():
                raise OutsideSubset(f"it jumps out of the loops, by `{statement.line.text.split(')')[-1].strip()}`")
            case Other():
                raise OutsideSubset(statement.reason)

    def _may_commute(self, statement: Assign) -> bool:
        """Return whether a directive lets the updates of an array's elements run in any order."""
        directives, target = self.directives(statement.scope.routine), statement.target
        if not (isinstance(target, Apply) and self.writer.nest.loops and _as_update(statement)):
            return False
        return directives.is_atomic(statement) or target.name in directives.reduced_in(statement)

    def _forget(self, body: Sequence[Statement]) -> None:
        """Drop what is known of the variables that some statements assign."""
        for cell in self.cells_of(self.effects.assigned(body)):
            self.known.pop(cell, None)

    # Branches and jumps.

    def condition(self, expression: Expression) -> Expr:
        value = self.value(expression)
        require(value, "a condition", Category.LOGICAL)
        return self.writer.test(value.expr)

    def _if(self, statement: If) -> None:
        outer = self.selectors
        if statement.selector:
            selector = self.value(statement.selector)
            if selector.type.category is Category.LOGICAL:
                raise OutsideSubset("select case is supported only for integers")
            is_fixed = self.writer.is_index(selector.expr)
            held = (
                selector.expr if is_fixed else self.writer.captured("selector", selector.type.computed, selector.expr)
            )
            self.selectors = (*outer, scalar(selector.type, held))
        self._branches(statement.branches)
        self.selectors = outer

    def _branches(self, branches: Sequence[tuple[Expression | None, Body]]) -> None:
        if not branches:
            return
        (expression, body), writer, before = branches[0], self.writer, dict(self.known)
        test = TRUE if expression is None else self.condition(expression)
        outcomes = []
        for holds in (True, False):
            self.known = dict(before)
            with writer.inside(writer.where(test if holds else negation(test))):
                if not writer.is_unreachable:
                    self.run(body) if holds else self._branches(branches[1:])
                    outcomes.append(self.known)
        if len(outcomes) < 2:
            self.known = (*outcomes, before)[0]
            return
        then, otherwise = outcomes
        self.known = {}
        for cell in (cell for cell in then if cell in otherwise):
            self.note(cell, then[cell] if then[cell] == otherwise[cell] else choice(test, then[cell], otherwise[cell]))

    @contextmanager
    def _leavable(self, key: str) -> Iterator[Expr]:
        """Run a block's instructions only until one of them leaves `key`. Give the condition that none has."""
        writer, outer = self.writer, dict(self.exits)
        self.exits[key] = flag = writer.captured("exit", COUNT, 0)
        with writer.inside(writer.where(goes_on := p.Comparison(flag, "==", 0))):
            yield goes_on
        self.exits = outer

    def run_leavable(self, body: Sequence[Statement], key: str) -> None:
        body = _without_early_leave(body, key)
        start = next((k for k, statement in enumerate(body) if key in left_by([statement])), len(body))
        self.run(body[:start])
        if body[start:]:
            with self._leavable(key):
                self.run(body[start:])
            self._forget(body[start:])

    @contextmanager
    def _entered(self, scope: Scope | None) -> Iterator[None]:
        """Give the variables of a construct their storage, for the time of a block."""
        if scope is None:
            yield
            return
        frame = Frame()
        for symbol in scope.symbols():
            if symbol.selector and not symbol.has_locality:
                frame.storage[symbol] = self.associated(symbol.selector)
        self.frames[scope] = frame
        self.allocate_arrays(scope)
        yield
        del self.frames[scope]

    def allocate_arrays(self, scope: Scope) -> None:
        """Fix the bounds of a scope's automatic arrays, whose variables may change later."""
        for symbol in scope.symbols():
            if symbol.axes and not symbol.has("dummy") and (symbol.is_local or symbol.has("result")):
                self.storage(symbol)

    def associated(self, expression: Expression) -> Cell | View | Value:
        """Return what a dummy argument or an associate name stands for: a variable, or else a copy of a value."""
        if isinstance(expression, (Name, Apply)) and base_of(expression, self.scope):
            return self.designated(expression, is_kept=True)
        return self.copied(self.value(expression), "value")

    def copied(self, value: Value, stem: str) -> Cell | View:
        if not value.shape:
            self.write(cell := self.cell(stem, value.type), value)
            return cell
        name = self.writer.temporary(stem, value.type.computed, value.shape)
        copy = View.of_temporary(value.type, name, value.shape)
        self.assign_array(copy, value)
        return copy

    # Reductions that a directive allows to be regrouped.

    def _is_shared_by_threads(self, loop: Loop) -> bool:
        directives = self.directives(loop.scope.routine).on_loop(loop)
        return any(each.directive.family == "omp" and each.name != ["simd"] for each in directives)

    def _updates(self, loop: Loop, name: str) -> list[Assign]:
        """Return the assignments to a scalar in a loop, if all are updates of one kind and nothing else uses it."""
        symbol = loop.scope.variable(name)
        users = [each for each in statements_in([loop]) if symbol in self.effects.mentioned_here(each)]
        updates = {each: _as_update(each) for each in users if isinstance(each, Assign) and each.target == Name(name)}
        found = [update for update in updates.values() if update]
        if not symbol or symbol.axes or len(found) < len(users) or len({update.operator for update in found}) != 1:
            return []
        is_read = any(symbol in mentioned_in(term, loop.scope) for update in found for _, term in update.terms)
        return [] if is_read or not self.accumulators.keys().isdisjoint(updates) else list(updates)

    @contextmanager
    def _with_reductions(self, loop: Loop) -> Iterator[None]:
        names = self.directives(loop.scope.routine).reduced_in(loop)
        if isinstance(loop, Concurrent):
            names |= loop.reduced
        elif self._is_shared_by_threads(loop):
            # Each thread has its own copy of a scalar that such a loop updates, so its terms have no order.
            names |= {
                symbol.name for symbol in self.effects.assigned(loop.body) if symbol.scope.routine is loop.scope.routine
            }
        if isinstance(loop, While) or _early_exits(loop):
            names = set()
        totals = []
        for name in sorted(names):
            if (updates := self._updates(loop, name)) and (update := _as_update(updates[0])):
                target = self.target(Name(name))
                total = accumulator(self.writer, name, target.type.computed, _FOLDS[update.operator])
                self.accumulators |= dict.fromkeys(updates, total)
                totals.append((target, update.operator, total, updates))
        yield
        for target, operator, total, updates in totals:
            self.store(target, scalar(target.type, OPERATORS[_FOLDS[operator]]((self.loaded(target).expr, total))))
            for statement in updates:
                del self.accumulators[statement]

    def _accumulate(self, statement: Assign) -> None:
        update, type_ = _as_update(statement), self.target(statement.target).type
        assert update
        terms = []
        for is_subtracted, expression in update.terms:
            term = self.value(expression)
            if term.type.is_floating and not type_.is_floating:
                raise OutsideSubset("an integer reduction has real terms")
            expr = self.arithmetic.wrapping(self.arithmetic.convert(term, type_))
            terms.append(Negative(expr) if is_subtracted else expr)
        combined = OPERATORS[_FOLDS[update.operator]](tuple(terms)) if terms[1:] else terms[0]
        self.writer.emit(self.accumulators[statement], combined, accumulates=_FOLDS[update.operator], phase=-1)

    # Loops.

    def _loop(self, loop: Loop) -> None:
        with self._with_reductions(loop):
            if isinstance(loop, Do):
                self._do(loop)
            elif isinstance(loop, Concurrent):
                self._concurrent(loop)
            elif isinstance(loop, While):
                self._while(loop)

    def _iteration(self, loop: Loop) -> None:
        self.run_leavable(loop.body, cycle_of(loop.key))

    def _range_of(self, bounds: Triplet, loop: Loop) -> tuple[Expr, Expr, Expr]:
        """Return a loop's first and last value and its step, in terms that its body does not change."""
        assigned = self.effects.assigned([loop])
        with self.dry_run():
            # This gives the variables in the bounds their storage, and so their names.
            for each in filter(None, (bounds.first, bounds.last, bounds.step)):
                self.value(each)
        changing = self.names_of(assigned)
        first, last, step = (
            1 if e is None else self.index(e, changing) for e in (bounds.first, bounds.last, bounds.step)
        )
        return self.affine(first), self.affine(last), step

    def _counted(self, name: str, first: Expr, last: Expr, step: Expr) -> tuple[Expr, Nest]:
        if isinstance(step, int) and step:
            return self.writer.loop(name, first, last, step)
        counter, nest = self.writer.loop(name, 0, add(self.trip_count(first, last, step), -1))
        value = add(first, multiply(step, counter))
        self.writer.loop_variables[nest.loops[-1]] = name, value
        return value, nest

    def _values_to_write_out(self, loop: Do, first: Expr, last: Expr, step: Expr) -> range | None:
        """Return the values of a short loop over a table of integers, such as a stencil's offsets.

        Written out, its subscripts are affine.
        """
        if not (isinstance(first, int) and isinstance(last, int) and isinstance(step, int) and step):
            return None
        inside = list(statements_in(loop.body))
        indexed = (part for part, _ in parts_in(loop.body) if isinstance(part, Apply))
        arrays = (base_of(part, loop.scope) for part in indexed if Name(loop.name) in part.arguments)
        has_table = any(array and array.has("parameter") and not self.type_of(array).is_floating for array in arrays)
        values = range(first, last + step // abs(step), step)
        is_short = len(values) * len(inside) <= _MOST_WRITTEN_OUT and not any(isinstance(each, Loop) for each in inside)
        return values if has_table and is_short and loop.key not in left_by(loop.body) else None

    def _do(self, loop: Do) -> None:
        writer, cell = self.writer, self.target(Name(loop.name))
        if not isinstance(cell, Cell) or cell.type.category is not Category.INTEGER:
            raise OutsideSubset(f"the loop's variable {loop.name} is no integer variable of its own")
        first, last, step = self._range_of(loop.range, loop)
        if values := self._values_to_write_out(loop, first, last, step):
            for value in values:
                self.write(cell, scalar(cell.type, value))
                self._iteration(loop)
            self.write(cell, scalar(cell.type, values[-1] + values.step))
            return
        final = add(
            first, multiply(step, writer.linear(writer.at_least_zero(self.trip_count(first, last, step)), None))
        )
        final = final if writer.is_index(final) else writer.captured(f"{loop.name}_end", COUNT, final)
        self._forget([loop])
        before, leaves = dict(self.known), _early_exits(loop)

        def run() -> None:
            value, nest = self._counted(loop.name, first, last, step)
            if self._is_shared_by_threads(loop):
                self.parallel_loops.add(nest.loops[-1])
            with writer.inside(nest):
                self.note(cell, value)
                if leaves or cell not in self.known or not writer.is_index(value):
                    writer.emit(p.Variable(cell.name), value)
                self._iteration(loop)
            self.known = before
            self.write(cell, scalar(cell.type, final))

        if loop.key in leaves:
            with self._leavable(loop.key):
                run()
            self.known.pop(cell, None)
        else:
            run()
        # This comes last, since a statement outside the subset counts as assigning all that it names.
        if self.symbol(loop.name) in self.effects.assigned(loop.body):
            raise OutsideSubset(f"the loop may assign its own variable {loop.name}")

    def _while(self, loop: While) -> None:
        writer = self.writer
        self._forget([loop])
        before = dict(self.known)
        with self._leavable(loop.key), writer.inside(writer.endless_loop()):
            test = TRUE if loop.test is None else self.condition(loop.test)
            if test == TRUE and not _early_exits(loop):
                raise OutsideSubset("this loop never ends")
            with writer.inside(writer.where(negation(test))):
                writer.emit(self.exits[loop.key], 1)
            if test != FALSE:
                self._iteration(loop)
        self.known = before

    def _concurrent(self, loop: Concurrent) -> None:
        writer, outer = self.writer, self.writer.nest
        ranges = [(name, self._range_of(bounds, loop)) for name, bounds in loop.ranges]
        self._forget([loop])
        before = dict(self.known)
        with writer.attempt() as steps, self._entered(loop.inner), writer.inside(outer):
            # The first index is most often an array's first, and so goes innermost.
            for name, bounds in reversed(ranges):
                value, writer.nest = self._counted(name, *bounds)
                self.frames[loop.inner].storage[loop.inner.declare(name)] = scalar(INTEGER, value)
            for symbol in loop.inner.symbols():
                if symbol.has_locality:
                    self._localise(symbol)
            with self.in_scope(loop.inner):
                writer.nest = writer.where(TRUE if loop.mask is None else self.condition(loop.mask))
            self._iteration(loop)
        self.known = before
        if loop.is_forall:
            targets = self.names_of(self.effects.assigned(loop.body))
            if has_overlap(steps, set(targets), outer.loops):
                raise OutsideSubset("this forall reads elements that its other iterations assign")
        writer.keep(steps)

    def _localise(self, symbol: Symbol) -> None:
        outside = self.loaded(self.designated(Name(symbol.name))) if symbol.has("local_init") else None
        if self.symbol(symbol.name).axes:
            raise OutsideSubset(f"the array {symbol.name} is in a locality clause")
        cell = self.frames[symbol.scope].storage[symbol] = self.cell(symbol.name, self.type_of(symbol))
        if outside:
            self.write(cell, outside)
