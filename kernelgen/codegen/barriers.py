"""Bring barriers into the only forms that PoCL 3 compiles correctly. The other forms would be legal too."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

import pymbolic.primitives as p

from kernelgen.codegen.nodes import (
    CompoundStatement,
    DeviceCall,
    For,
    If,
    Index,
    Let,
    Op,
    Program,
    Statement,
    Sync,
    condition,
    const,
    contains,
    guarded,
    map_statements,
    outside_loops,
)
from kernelgen.ir.expr import Expr
from kernelgen.ir.linear import add


def synchronises(statement: Statement) -> bool:
    """Return whether a statement is a barrier or contains one."""
    return contains([statement], Sync)


def loops_between_barriers(body: Iterable[Statement]) -> Iterator[For]:
    """Yield the outermost loops that contain no barrier."""
    for loop in outside_loops(body):
        if isinstance(loop, For):
            yield from loops_between_barriers(loop.body) if synchronises(loop) else [loop]


def _guard_between_barriers(guard: Expr, body: Iterable[Statement]) -> Iterator[Statement]:
    """Yield the equivalent of `if guard: body` in which no barrier is inside a branch."""

    def must_stay_outside(statement: Statement) -> bool:
        # A variable may be used beyond the next barrier.
        return isinstance(statement, Let) or synchronises(statement)

    for stays_outside, statements in groupby(body, must_stay_outside):
        if stays_outside:
            yield from (_guarded_without_branch(guard, statement) for statement in statements)
        else:
            yield from guarded(guard, statements)


def _guarded_without_branch(guard: Expr, statement: Statement) -> Statement:
    """Move a guard into a statement: where it fails, a loop is empty and a variable of data is zero."""
    if isinstance(statement, For):
        return replace(statement, last=p.If(guard, statement.last, add(statement.first, -1)))
    if isinstance(statement, Let) and not isinstance(statement.value, Index):
        dtype = statement.target.dtype
        return replace(statement, value=Op("select", (condition(guard), statement.value, const(0, dtype)), dtype))
    if isinstance(statement, CompoundStatement):
        return CompoundStatement(tuple(_guard_between_barriers(guard, statement.body)))
    return statement


def simplify_barriers(program: Program) -> Program:
    """Take barriers out of branches, and put one on each side of a loop that contains some."""

    def edit(statement: Statement) -> Iterable[Statement]:
        if isinstance(statement, If) and synchronises(statement):
            assert isinstance(statement.condition, Index) and not statement.otherwise
            return [CompoundStatement(tuple(_guard_between_barriers(statement.condition.expr, statement.body)))]
        if isinstance(statement, For) and synchronises(statement):
            return [Sync(fences_global=False), statement, Sync(fences_global=False)]
        return [statement]

    def edit_launch(statement: Statement) -> Iterable[Statement]:
        if isinstance(statement, DeviceCall):
            return [replace(statement, body=map_statements(statement.body, edit))]
        return [statement]

    return replace(program, body=map_statements(program.body, edit_launch))
