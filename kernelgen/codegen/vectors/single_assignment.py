"""Turn the variables of a block into constants, with a new name for each assignment.

A variable stays one only where its value leaves a branch or passes between the iterations of an inner loop. A constant
needs no blend under a mask, and what is known of its value holds at every use.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.codegen.checks import evaluated, has_checks, outermost_checks
from kernelgen.codegen.nodes import (
    BOOL,
    INT64,
    Assign,
    Break,
    CompoundStatement,
    Const,
    Declare,
    For,
    If,
    Index,
    Let,
    Op,
    Statement,
    Value,
    Var,
    changed_in,
    const,
    declared_in,
    foreign_calls,
    map_values,
    names_in,
    names_used,
    own_values,
    rewrite_value,
    source_of,
    statements_of,
    subvalues,
)
from kernelgen.ir.expr import Expr, Literal, substitute, variables
from kernelgen.ir.linear import COMPARISONS, simplify

_FOLDED: dict[str, Callable[..., bool]] = {
    **COMPARISONS,
    "not": operator.not_,
    "and": lambda *truths: all(truths),
    "or": lambda *truths: any(truths),
}


def _as_expr(value: Value) -> Expr:
    if isinstance(value, Index):
        return value.expr
    assert isinstance(value, (Const, Var)), value
    return int(value.text) if isinstance(value, Const) else p.Variable(value.name)


def substituted(value: Value, values: Mapping[str, Value]) -> Value | None:
    """Replace a variable, or those in an Index, by atoms. This is for `rewrite_value` and `map_values`."""
    if isinstance(value, Var):
        return values.get(value.name)
    if isinstance(value, Index) and (names := variables(value.expr) & values.keys()):
        return replace(value, expr=simplify(substitute(value.expr, {name: _as_expr(values[name]) for name in names})))
    return None


def folded(value: Value) -> Value:
    """Return a condition as a constant, if it only tests integer constants. Return any other value as it is."""
    if not (isinstance(value, Op) and value.dtype == BOOL):
        return value
    args = [folded(arg) for arg in value.args]
    numbers = [Literal(arg.text).value for arg in args if isinstance(arg, Const) and arg.dtype.kind in "biu"]
    if len(numbers) < len(args) or value.name not in _FOLDED:
        return value
    return const(_FOLDED[value.name](*numbers), BOOL)


def constants_of(body: Sequence[Statement]) -> dict[str, Value]:
    """Return the value of each constant that some statements declare, at any depth."""
    return {s.target.name: s.value for s in statements_of(Let, body) if s.is_constant}


def _live_before(statement: Statement, live: Set[str], live_at_exit: Set[str]) -> Set[str]:
    """Return the names whose values may be read from a statement on, given those that may be after it."""
    match statement:
        case Assign(Var(name), value) | Let(Var(name), value):
            return live - {name} | names_in(value)
        case Break():
            return live_at_exit
        case If(test, then, otherwise):
            arms = (_liveness(arm, live, live_at_exit)[0] for arm in (then, otherwise))
            return names_in(test).union(*arms)
        case CompoundStatement(body):
            # A name that the block declares may hide one that is live.
            hidden = {inner.target.name for inner in body if isinstance(inner, Let)}
            return _liveness(body, live, live_at_exit)[0] | (live & hidden)
        case For(body=body):
            return live | _liveness(body, set(), set())[0] | names_in(*own_values(statement))
    return live | names_in(*own_values(statement))


def _liveness(body: Sequence[Statement], live: Set[str], live_at_exit: Set[str]) -> list[Set[str]]:
    """Return the live names in front of each statement, and after the last."""
    sets = [live]
    for statement in reversed(body):
        sets.append(_live_before(statement, sets[-1], live_at_exit))
    return sets[::-1]


def _declared_once(body: Iterable[Statement]) -> tuple[Statement, ...]:
    """Let the blocks that were merged into one, such as the copies of an unrolled loop, share their private arrays."""
    kept: list[Statement] = []
    for statement in body:
        if not (isinstance(statement, Declare) and statement in kept):
            kept.append(statement)
    return tuple(kept)


class _Renamer:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        # The new names that are variables.
        self.mutable: set[str] = set()
        # The constant in scope for each value that never changes.
        self.known: dict[Value, Var] = {}

    def fresh(self, old: Var) -> Var:
        self.counts[old.name] += 1
        return replace(old, name=f"{old.name}'v{self.counts[old.name]}")

    def is_atom(self, value: Value) -> bool:
        """Return whether a value costs nothing and never changes, so that it can stand at each use."""
        is_index = isinstance(value, Index) and value.dtype == INT64
        return (is_index or isinstance(value, (Const, Var))) and names_in(value).isdisjoint(self.mutable)

    def is_pure(self, value: Value) -> bool:
        """Return whether a value is the same wherever it is computed."""
        return not foreign_calls(subvalues(value)) and names_in(value).isdisjoint(self.mutable)

    def block(
        self, body: Sequence[Statement], values: dict[str, Value], fixed: Set[str], live: Set[str], at_exit: Set[str]
    ) -> Iterator[Statement]:
        """Rename in a block. `values` has the present value of each local name, and is updated.

        The names in `fixed` stay in their variables, because a branch or a loop around the block must leave them there.
        """

        replacement = functools.partial(substituted, values=values)
        for statement, live_after in zip(body, _liveness(body, live, at_exit)[1:], strict=True):
            if isinstance(statement, If):
                test = folded(rewrite_value(statement.condition, replacement))
                if isinstance(test, Const):
                    statement = CompoundStatement(statement.body if test.text == "True" else statement.otherwise)
            match statement:
                case Let(target, value) | Assign(Var() as target, value) if isinstance(statement, Let) or (
                    target.name in values and target.name not in fixed
                ):
                    fixed -= {target.name}
                    value = rewrite_value(value, replacement)
                    if self.is_atom(value) or value in self.known:
                        values[target.name] = self.known.get(value, value)
                        continue
                    values[target.name] = new = self.fresh(target)
                    if self.is_pure(value):
                        self.known[value] = new
                    yield Let(new, value, is_constant=True, source=source_of(statement))
                case CompoundStatement(inner):
                    declared = {each.target.name for each in inner if isinstance(each, Let)}
                    hidden = {name: values[name] for name in declared if name in values}
                    yield from self.block(inner, values, fixed, live_after, at_exit)
                    for name in declared:
                        del values[name]
                    values |= hidden
                case If() | For():
                    if isinstance(statement, For):
                        live_after = _live_before(statement, live_after, at_exit)
                    escaping = (changed_in([statement]) & live_after & values.keys()) - fixed
                    for name in sorted(escaping):
                        variable = self.fresh(Var(name, values[name].dtype))
                        yield Let(variable, values[name])
                        self.mutable.add(variable.name)
                        values[name] = variable
                    yield self.nested(statement, values, fixed | escaping, live_after, at_exit)
                case _:
                    yield from map_values([statement], replacement)

    def nested(
        self, statement: If | For, values: Mapping[str, Value], fixed: Set[str], live: Set[str], at_exit: Set[str]
    ) -> Statement:
        def present(value: Value) -> Value:
            return rewrite_value(value, lambda part: substituted(part, values))

        def inner(body: Sequence[Statement], at_exit: Set[str]) -> tuple[Statement, ...]:
            known = dict(self.known)
            renamed = _declared_once(self.block(body, dict(values), fixed, live, at_exit))
            self.known = known
            return renamed

        if isinstance(statement, If):
            then, otherwise = inner(statement.body, at_exit), inner(statement.otherwise, at_exit)
            return If(present(statement.condition), then, otherwise)
        first, last = (_as_expr(present(bound)) for bound in own_values(statement))
        return replace(statement, first=first, last=last, body=inner(statement.body, live))


def without_dead_constants(body: Sequence[Statement]) -> tuple[Statement, ...]:
    """Drop the constants that nothing reads, but for their checks."""
    used: set[str] = set()

    def pruned(block: Sequence[Statement]) -> tuple[Statement, ...]:
        kept: list[Statement] = []
        for statement in reversed(block):
            if isinstance(statement, Let) and statement.is_constant and statement.target.name not in used:
                checks = dict.fromkeys(outermost_checks(statement.value))
                kept += map(evaluated, reversed(checks))
                used.update(names_in(*checks))
                continue
            if isinstance(statement, If):
                statement = If(statement.condition, pruned(statement.body), pruned(statement.otherwise))
                if not (statement.body or statement.otherwise or has_checks(statement.condition)):
                    continue
            elif isinstance(statement, (For, CompoundStatement)):
                statement = replace(statement, body=pruned(statement.body))
            used.update(names_in(*own_values(statement)))
            kept.append(statement)
        return tuple(reversed(kept))

    return pruned(body)


def with_constants(body: Sequence[Statement], keeps_dead: bool = False) -> tuple[Statement, ...]:
    """Return a loop's body with constants for its variables, and one constant for equal values."""
    renamer = _Renamer()
    renamer.mutable.update(changed_in(body) - declared_in(body))
    renamed = _declared_once(renamer.block(body, {}, frozenset(), frozenset(), frozenset()))
    renamed = renamed if keeps_dead else without_dead_constants(renamed)

    # A name that is left with one version gets its old spelling back.
    lets = [s.target for s in statements_of(Let, renamed) if "'v" in s.target.name]
    stems = Counter(let.name.rpartition("'v")[0] for let in lets)
    taken = names_used(renamed)
    old = {
        let.name: replace(let, name=stem)
        for let in lets
        if stems[stem := let.name.rpartition("'v")[0]] == 1 and stem not in taken
    }
    return map_values(renamed, lambda value: substituted(value, old))
