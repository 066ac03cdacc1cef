"""Which variables some statements read and assign, and which are live, with calls followed into their routines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from kernelgen.frontend.fortran.elementals import ELEMENTALS
from kernelgen.frontend.fortran.nodes import STANDARD_INTRINSICS, words_in
from kernelgen.frontend.fortran.scopes import Scope, Symbol
from kernelgen.frontend.fortran.syntax import (
    RETURN,
    Apply,
    Assign,
    Block,
    Call,
    Concurrent,
    Do,
    Expression,
    If,
    Leave,
    Loop,
    Name,
    Opaque,
    Other,
    Statement,
    Where,
    cycle_of,
    expressions_of,
    parts_of,
    statements_in,
)
from kernelgen.frontend.fortran.transformationals import TRANSFORMATIONALS

Symbols = frozenset[Symbol]
# These leave their arguments alone. Any other function whose source is not known may assign them.
_INTRINSICS = {*STANDARD_INTRINSICS, *ELEMENTALS, *TRANSFORMATIONALS}


def _known(scope: Scope, names: Iterable[str]) -> set[Symbol]:
    return {found for name in names if isinstance(found := scope.lookup(name), Symbol)}


def base_of(expression: Expression, scope: Scope) -> Symbol | None:
    """Return the variable of which an expression is the whole, a section or an element."""
    if isinstance(expression, Name):
        return scope.variable(expression.name)
    found = scope.lookup(expression.name) if isinstance(expression, Apply) else None
    return found if isinstance(found, Symbol) and (found.axes or found.selector) else None


def mentioned_in(expression: Expression, scope: Scope) -> set[Symbol]:
    found = set()
    for part in parts_of(expression):
        if isinstance(part, Opaque):
            found |= _known(scope, part.words)
        elif symbol := base_of(part, scope):
            found.add(symbol)
            found.update(index for owner in symbol.owners() for index in owner.indices)
        elif isinstance(part, (Name, Apply)) and "%" in part.name:
            found |= _known(scope, words_in(part.name))
    return found


def actuals_of(call: Apply, routine: Scope) -> dict[str, Expression] | None:
    """Return a call's arguments by the names of the routine's dummies, or None if they do not fit."""
    names = [keyword or dummy for keyword, dummy in zip(call.keywords, routine.dummies, strict=False)]
    if len(set(names)) < len(call.arguments) or not set(names) <= set(routine.dummies):
        return None
    return dict(zip(names, call.arguments, strict=True))


def _seen_by_caller(symbols: Iterable[Symbol], call: Apply, scope: Scope, routine: Scope) -> Iterator[Symbol]:
    """Yield those of a routine's variables that lie outside it, and for a dummy's component that of the argument."""
    actuals = actuals_of(call, routine) or {}
    for symbol in symbols:
        if symbol.root.scope.routine is not routine:
            yield symbol
        elif symbol.parent and symbol.root.name in actuals and (actual := base_of(actuals[symbol.root.name], scope)):
            yield from filter(None, [symbol.with_root(actual)])


def _inner_scope(statement: Statement) -> Scope | None:
    return statement.inner if isinstance(statement, (Block, Concurrent)) else None


def _declared_in(scope: Scope | None) -> Iterator[tuple[Expression, Scope]]:
    """Yield the bounds and selectors that are evaluated when a scope is entered, each with the scope of its names."""
    if scope is None:
        return
    for symbol in scope.symbols():
        yield from ((axis, symbol.scope) for axis in symbol.axes)
        if symbol.selector and symbol.scope.parent and not symbol.has("local"):
            yield symbol.selector, symbol.scope.parent


def _own_expressions(statement: Statement) -> Iterator[tuple[Expression, Scope]]:
    inner = _inner_scope(statement)
    yield from ((each, inner or statement.scope) for each in expressions_of(statement))
    yield from _declared_in(inner)


class Effects:
    """Answers by symbol, and conservatively: a variable may be reported that is not touched."""

    def __init__(self) -> None:
        self._assigned: dict[Scope, set[Symbol]] = {}
        self._mentioned: dict[Scope, set[Symbol]] = {}
        self._overwritten: dict[Scope, set[Symbol]] = {}
        self._reads: dict[Statement, Symbols] = {}

    def _calls(self, statement: Statement) -> Iterator[tuple[Apply, Scope]]:
        """Yield what a statement itself may call, with the scope of the call."""
        for expression, scope in _own_expressions(statement):
            calls = (part for part in parts_of(expression) if isinstance(part, Apply) and not base_of(part, scope))
            yield from ((call, scope) for call in calls)

    def assigned_by(self, routine: Scope) -> set[Symbol]:
        if routine not in self._assigned:
            # This is what a recursive call sees.
            self._assigned[routine] = set(map(routine.declare, routine.dummies))
            self._assigned[routine] = self.assigned(routine.body)
        return self._assigned[routine]

    def _assigned_by_call(self, call: Apply, scope: Scope, is_statement: bool) -> Iterator[Symbol | None]:
        routines = scope.procedures(call.name)
        is_intrinsic = not is_statement and call.name in _INTRINSICS and not scope.lookup(call.name)
        if not routines and not is_intrinsic:
            yield from (base_of(argument, scope) for argument in call.arguments)
        for routine in routines:
            assigned = self.assigned_by(routine)
            yield from _seen_by_caller(assigned, call, scope, routine)
            for name, actual in (actuals_of(call, routine) or {}).items():
                dummy = routine.declare(name)
                if dummy in assigned and not dummy.has("value", "in"):
                    yield base_of(actual, scope)

    def assigned(self, body: Iterable[Statement]) -> set[Symbol]:
        """Return the variables that some statements may change."""
        found: set[Symbol | None] = set()
        for statement in statements_in(body):
            if isinstance(statement, Assign):
                found.add(base_of(statement.target, statement.scope))
            elif isinstance(statement, Do):
                found.add(statement.scope.variable(statement.name))
            elif isinstance(statement, Other):
                found |= _known(statement.scope, statement.assigned)
            for call, scope in self._calls(statement):
                found.update(
                    self._assigned_by_call(call, scope, isinstance(statement, Call) and call is statement.call)
                )
        symbols = [symbol for symbol in found if symbol]
        # The list grows while it is read, since one associate name may stand for another.
        for symbol in symbols:
            if symbol.selector and symbol.scope.parent and not symbol.has_locality:
                symbols += filter(None, [base_of(symbol.selector, symbol.scope.parent)])
        return set(symbols)

    def mentioned_by(self, routine: Scope) -> set[Symbol]:
        """Return the components, and the variables outside a routine, that it, or one that it calls, may touch."""
        if routine not in self._mentioned:
            self._mentioned[routine] = set()
            bounds = (mentioned_in(*each) for each in _declared_in(routine))
            everything = self.mentioned(routine.body).union(*bounds)
            self._mentioned[routine] = {symbol for symbol in everything if symbol.scope.routine is not routine}
        return self._mentioned[routine]

    def mentioned_here(self, statement: Statement) -> set[Symbol]:
        """Return the variables that a statement itself may touch, without the statements in it."""
        found = set[Symbol]().union(*(mentioned_in(*each) for each in _own_expressions(statement)))
        if isinstance(statement, Other):
            found |= _known(statement.scope, statement.words)
        if isinstance(statement, Do):
            found.update(filter(None, [statement.scope.variable(statement.name)]))
        return found.union(self._mentioned_by_calls(statement))

    def _mentioned_by_calls(self, statement: Statement) -> Iterator[Symbol]:
        for call, scope in self._calls(statement):
            for routine in scope.procedures(call.name):
                yield from _seen_by_caller(self.mentioned_by(routine), call, scope, routine)

    def mentioned(self, body: Iterable[Statement]) -> set[Symbol]:
        return set[Symbol]().union(*map(self.mentioned_here, statements_in(body)))

    def _overwritten_dummies(self, routine: Scope) -> set[Symbol]:
        """Return the scalar dummies that a routine is sure to assign before it reads them."""
        if routine not in self._overwritten:
            self._overwritten[routine] = set()
            dummies = frozenset(
                each for each in map(routine.declare, routine.dummies) if not (each.axes or each.has("value"))
            )
            read = self.live_before(routine.body, dummies, {RETURN: dummies, "": dummies})
            self._overwritten[routine] = set(dummies - read)
        return self._overwritten[routine]

    def _overwritten_by(self, statement: Statement) -> list[Name]:
        """Return the names to which a simple statement gives a whole new value."""
        if isinstance(statement, Assign):
            return [statement.target] if isinstance(statement.target, Name) else []
        routines = statement.scope.procedures(statement.call.name) if isinstance(statement, Call) else []
        if not isinstance(statement, Call) or len(routines) != 1:
            return []
        overwritten, actuals = self._overwritten_dummies(routines[0]), actuals_of(statement.call, routines[0]) or {}
        return [e for name, e in actuals.items() if routines[0].declare(name) in overwritten and isinstance(e, Name)]

    def _read_by(self, statement: Statement) -> Symbols:
        """Return the variables whose earlier values a statement itself may need."""
        if statement not in self._reads:
            # A name such as `blocks(k)%size` reads its subscripts, even where it is assigned.
            fresh = [each for each in self._overwritten_by(statement) if "(" not in each.name]
            found = _known(statement.scope, statement.words) if isinstance(statement, Other) else set()
            for expression, scope in _own_expressions(statement):
                parts = expression.arguments if isinstance(statement, Call) and expression is statement.call else None
                read = (each for each in parts or [expression] if not any(each is name for name in fresh))
                found.update(*(mentioned_in(each, scope) for each in read))
            self._reads[statement] = frozenset(found.union(self._mentioned_by_calls(statement)))
        return self._reads[statement]

    def live_before(
        self,
        body: Sequence[Statement],
        live: Symbols,
        exits: Mapping[str, Symbols],
        record: dict[Statement, Symbols] | None = None,
    ) -> Symbols:
        """Return the variables whose values at the start of `body` may be read, if those of `live` are at its end.

        `exits` has the live variables where each jump lands, and under "" those for any other jump. `record` is
        filled with the variables that are live behind each statement.
        """
        for statement in reversed(body):
            if record is not None:
                record[statement] = live | record.get(statement, frozenset())
            live = self._live_before(statement, live, exits, record) | self._read_by(statement)
        return live

    def _live_before(
        self, statement: Statement, live: Symbols, exits: Mapping[str, Symbols], record: dict[Statement, Symbols] | None
    ) -> Symbols:
        match statement:
            case Leave():
                return exits.get(statement.target, exits.get("", live))
            case Other():
                return live | exits.get("", live) if statement.may_jump else live
            case If():
                has_else = any(test is None for test, _ in statement.branches)
                branches = (self.live_before(body, live, exits, record) for body in statement.bodies)
                return frozenset(() if has_else else live).union(*branches)
            case Where():
                return live.union(self.mentioned([statement]))
            case Block():
                return self.live_before(statement.body, live, {**exits, statement.key: live}, record)
            case Loop():
                return self._live_before_loop(statement, live, exits, record)
        killed = (base_of(name, statement.scope) for name in self._overwritten_by(statement))
        return live - {symbol for symbol in killed if symbol and not symbol.axes}

    def _live_before_loop(
        self, loop: Loop, live: Symbols, exits: Mapping[str, Symbols], record: dict[Statement, Symbols] | None
    ) -> Symbols:
        counter = {loop.scope.variable(loop.name)} if isinstance(loop, Do) else set()

        def through_body(at_end: Symbols, record: dict[Statement, Symbols] | None) -> Symbols:
            return self.live_before(loop.body, at_end, {**exits, loop.key: live, cycle_of(loop.key): at_end}, record)

        at_end = live | self._read_by(loop)
        at_start = at_end | through_body(at_end, None)
        if record is not None:
            through_body(at_start, record)
        return at_start - counter
