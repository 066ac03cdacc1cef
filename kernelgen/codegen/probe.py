"""Build the probe of a program: the backward slice of its checks.

It makes the same checks but writes no argument, so it can run first and say whether the program will fail.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from kernelgen.codegen.checks import evaluated, has_checks, outermost_checks
from kernelgen.codegen.nodes import (
    FOREIGN,
    Assign,
    Atomic,
    Break,
    CompoundStatement,
    Declare,
    For,
    If,
    Let,
    Program,
    Statement,
    Verbatim,
    contains,
    declared_in,
    foreign_calls,
    map_statements,
    name_of,
    names_used,
    own_values,
    statements_in,
    values_in,
)
from kernelgen.codegen.polls import is_while_loop
from kernelgen.ir.tags import SEQUENTIAL, Tag, TagKind


def _does_nothing(body: Iterable[Statement]) -> bool:
    """Return whether a loop with this body neither assigns nor checks anything."""
    return all(
        isinstance(statement, (If, CompoundStatement, Break)) and not has_checks(*own_values(statement))
        for statement in statements_in(body)
    )


def _sliced(body: Iterable[Statement], needed: Collection[str]) -> Iterator[Statement]:
    """Yield what computes the variables `needed`, and the checks of all the rest."""
    for statement in body:
        match statement:
            case Assign(target) | Atomic(target) | Let(target) if name_of(target) in needed:
                yield statement
            case Declare(buffer):
                if buffer.name in needed:
                    yield statement
            case Break():
                yield statement
            case If(test, then, otherwise):
                branch = If(test, tuple(_sliced(then, needed)), tuple(_sliced(otherwise, needed)))
                if branch.body or branch.otherwise:
                    yield branch
                else:
                    yield from map(evaluated, outermost_checks(test))
            case For() | CompoundStatement():
                inside = tuple(_sliced(statement.body, needed))
                is_idle = _does_nothing(inside) if isinstance(statement, For) else not inside
                if not is_idle:
                    yield replace(statement, body=inside)
            case _:
                checks = (check for value in own_values(statement) for check in outermost_checks(value))
                yield from map(evaluated, dict.fromkeys(checks))


def _as_vectors(loop: Statement) -> Iterable[Statement]:
    """Tag an innermost loop `vec` if the slice has left it no loop-carried dependence."""
    if not isinstance(loop, For) or loop.tag != SEQUENTIAL or is_while_loop(loop):
        return [loop]
    private = declared_in(loop.body)
    is_independent = all(
        isinstance(statement, (Let, If, CompoundStatement))
        or (isinstance(statement, Assign) and name_of(statement.target) in private)
        for statement in statements_in(loop.body)
    )
    return [replace(loop, tag=Tag(TagKind.VECTOR)) if is_independent else loop]


def probe_of(
    program: Program, outputs: Collection[str], is_read_before_written: Callable[[str], bool]
) -> Program | None:
    """Return the probe that leaves `outputs` alone, or None if a check depends on what is stored in one of them."""
    needed: set[str] = set()
    while True:
        body = tuple(_sliced(program.body, needed.difference(outputs)))
        if (used := names_used(body)) <= needed:
            break
        needed |= used
    if not all(map(is_read_before_written, needed.intersection(outputs))):
        return None
    # The user's C may write what it likes, and must run only once.
    pure = {FOREIGN + subroutine.name for subroutine in program.subroutines}
    if foreign_calls(values_in(body)) - pure or contains(program.body, Verbatim):
        return None
    return replace(program, body=map_statements(body, _as_vectors), notes=())
