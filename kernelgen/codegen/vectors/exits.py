"""Turn the flags by which inner loops end into `break`s at the places where they are decided (jump threading).

A `while` loop sets a flag at the end of its body, and tests it at the top. In vectors, each such flag costs masks and
blends in every iteration. After a `break`, the lanes that are left need none.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, pairwise

from kernelgen.codegen.nodes import (
    BOOL,
    Assign,
    Break,
    Const,
    For,
    If,
    Let,
    Op,
    Statement,
    Value,
    Var,
    changed_in,
    const,
    declared_in,
    exit_test,
    map_statements,
    names_in,
    rewrite_value,
    scoped,
    statements_in,
)
from kernelgen.codegen.vectors.single_assignment import folded

# The constant values that variables are known to have, and the outcomes of conditions on others.
Facts = Mapping[Value, Value]
_TRUE, _FALSE = const(True, BOOL), const(False, BOOL)
# The most statements that are copied into a branch that leaves the loop.
_MOST_COPIED = 24


def _under(facts: Facts, value: Value) -> Value:
    return folded(rewrite_value(value, facts.get))


def _assuming(facts: Facts, test: Value, outcome: bool) -> Facts:
    match test:
        case Op("not", (inner,)):
            return _assuming(facts, inner, not outcome)
        case Var():
            return {**facts, test: const(outcome, BOOL)}
        case Op("==" | "!=" as relation, (Var() as variable, Const() as value)) if outcome == (relation == "=="):
            return {**facts, variable: value} if variable.dtype.kind in "biu" else facts
    return facts


def _after(facts: Facts, statement: Statement) -> Facts:
    changed = changed_in([statement])
    facts = {key: value for key, value in facts.items() if changed.isdisjoint(names_in(key))}
    match statement:
        case Assign(Var() as target, Const() as value):
            return {**facts, target: value}
    return facts


def _specialised(body: Sequence[Statement], facts: Facts) -> tuple[list[Statement], Facts]:
    """Return a block without the branches that some facts decide, and the facts at its end."""
    kept: list[Statement] = []
    for statement in body:
        if not (isinstance(statement, If) and (test := _under(facts, statement.condition)) in (_TRUE, _FALSE)):
            kept.append(statement)
            facts = _after(facts, statement)
            continue
        arm, facts = _specialised(statement.body if test == _TRUE else statement.otherwise, facts)
        kept += scoped(arm)
    return kept, facts


class _Threader:
    def __init__(self, loop: For, tests: Sequence[Value]) -> None:
        self.loop, self.tests, self.numbers = loop, tests, count()

    def leaving(self, arm: Sequence[Statement], rest: Sequence[Statement], facts: Facts) -> list[Statement] | None:
        """Return what runs from a branch on, if that is short and the loop is sure to end after it."""
        path, facts = _specialised((*scoped(arm), *rest), facts)
        is_short = len(list(statements_in(path))) <= _MOST_COPIED
        return path if is_short and any(_under(facts, test) == _TRUE for test in self.tests) else None

    def block(self, body: Sequence[Statement], facts: Facts) -> Iterator[Statement]:
        """Yield the rest of the loop's body, in which the paths that end the loop leave it at once."""
        pending = list(body)
        while pending:
            statement = pending.pop(0)
            if not isinstance(statement, If):
                yield statement
                facts = _after(facts, statement)
                continue
            test, arms = _under(facts, statement.condition), {True: statement.body, False: statement.otherwise}
            if test in (_TRUE, _FALSE):
                pending[:0] = scoped(arms[test == _TRUE])
                continue
            for outcome in (True, False):
                if (path := self.leaving(arms[outcome], pending, _assuming(facts, test, outcome))) is not None:
                    leaves = Var(f"{self.loop.name}'leaves{next(self.numbers)}", BOOL)
                    yield Let(leaves, test if outcome else Op("not", (test,), BOOL))
                    yield from (If(leaves, tuple(path)), If(leaves, (Break(),)))
                    pending[:0], facts = scoped(arms[not outcome]), _assuming(facts, test, not outcome)
                    break
            else:
                yield statement
                facts = _after(facts, statement)


def _threaded(loop: Statement) -> Iterable[Statement]:
    if not isinstance(loop, For):
        return [loop]
    tests = [test for test in map(exit_test, loop.body) if test]
    top, rest = loop.body[: len(tests)], loop.body[len(tests) :]
    if not tests or not all(map(exit_test, top)):
        return [loop]
    facts: Facts = {}
    for test in tests:
        facts = _assuming(facts, test, False)
    body = tuple(_Threader(loop, tests).block(rest, facts))

    # A test stays in the loop if a path that goes on may still change it.
    is_leaving = (isinstance(s, If) and exit_test(after) == s.condition for s, after in pairwise(body))
    staying = [s for s, leaves in zip(body, (*is_leaving, False), strict=False) if not leaves]
    changing = changed_in(staying) | declared_in(body) | {loop.name}
    inside = [each for each, test in zip(top, tests, strict=True) if not changing.isdisjoint(names_in(test))]
    guarded: Statement = replace(loop, body=(*inside, *body))
    for test in reversed([test for test in tests if changing.isdisjoint(names_in(test))]):
        guarded = If(Op("not", (test,), BOOL), (guarded,))
    return [guarded]


def with_threaded_exits(loop: For) -> For:
    """Thread the exits of the loops inside a loop."""
    return replace(loop, body=map_statements(loop.body, _threaded))
