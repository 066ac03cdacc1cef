"""Make an index check once where a run of assignments repeats it, as unrolled code that reads one row does.

Each check is a branch, and with hundreds of them in a block the C compiler takes many seconds.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelgen.codegen.checks import IN_BOUNDS
from kernelgen.codegen.nodes import (
    Assign,
    CompoundStatement,
    For,
    If,
    Index,
    Let,
    Load,
    Op,
    Program,
    Statement,
    Value,
    Var,
    certain_values,
    changed_in,
    condition,
    map_values,
    names_in,
    own_values,
    subvalues,
    values_in,
)
from kernelgen.ir.linear import compare

_FEWEST_REPEATS = 6


def _is_like(value: Value, check: Op) -> bool:
    """Return whether a value is a check of the same index and extent, with whichever fault."""
    return isinstance(value, Op) and value.name == IN_BOUNDS and value.args[:2] == check.args[:2]


def _first_checks(statement: Statement) -> Iterator[Op]:
    """Yield the checks that an assignment always makes, of indices that are held in variables."""
    for value in certain_values(*own_values(statement)) if isinstance(statement, Assign) else ():
        if isinstance(value, Op) and value.name == IN_BOUNDS and isinstance(value.args[1], Index):
            parts = subvalues(value.args[0])
            if not any(isinstance(part, Load) or (isinstance(part, Op) and part.name == IN_BOUNDS) for part in parts):
                yield value


def _run_of(check: Op, body: Sequence[Statement]) -> Sequence[Statement]:
    """Return the assignments at the start of a block during which a check keeps its result."""
    names = names_in(*check.args[:2])
    return list(itertools.takewhile(lambda s: isinstance(s, Assign) and names.isdisjoint(changed_in([s])), body))


def _with_single_checks(body: Sequence[Statement], numbers: Iterator[int]) -> Iterator[Statement]:
    rare = set[tuple[Value, ...]]()
    while body:
        first, *rest = body
        for check in (each for each in dict.fromkeys(_first_checks(first)) if each.args[:2] not in rare):
            run = _run_of(check, body)
            if sum(_is_like(value, check) for value in values_in(run)) >= _FEWEST_REPEATS:
                first, rest = _checked_once(check, run, numbers), list(body[len(run) :])
                break
            rare.add(check.args[:2])
        else:
            first = _visit_inside(first, numbers)
        yield first
        body = rest


def _checked_once(check: Op, run: Sequence[Statement], numbers: Iterator[int]) -> Statement:
    """Return a run with one check in front. If the array is empty, its first statement is sure to report that."""
    index, extent = Var(f"'checked{next(numbers)}", check.dtype), check.args[1]
    assert isinstance(extent, Index)
    body = _with_single_checks(map_values(run, lambda value: index if _is_like(value, check) else None), numbers)
    return If(condition(compare(extent.expr, ">", 0)), (Let(index, check, is_constant=True), *body), (run[0],))


def _visit_inside(statement: Statement, numbers: Iterator[int]) -> Statement:
    if isinstance(statement, If):
        statement = replace(statement, otherwise=tuple(_with_single_checks(statement.otherwise, numbers)))
    if isinstance(statement, (If, CompoundStatement)) or (isinstance(statement, For) and not statement.tag.is_vector):
        return replace(statement, body=tuple(_with_single_checks(statement.body, numbers)))
    return statement


def share_repeated_checks(program: Program) -> Program:
    return (
        replace(program, body=tuple(_with_single_checks(program.body, itertools.count())))
        if program.checks
        else program
    )
