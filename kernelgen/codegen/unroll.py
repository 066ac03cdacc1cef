"""Unroll loops. Each copy of the body keeps only the guards that its iteration needs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.codegen.barriers import synchronises
from kernelgen.codegen.nodes import (
    Assign,
    DeviceCall,
    For,
    Program,
    Statement,
    bind,
    contains,
    guarded,
    map_statements,
    scoped,
    statements_of,
)
from kernelgen.errors import Limit
from kernelgen.ir.expr import Expr
from kernelgen.ir.linear import add, all_of, compare, difference, from_terms, multiply, terms
from kernelgen.support.config import MAX_UNROLLED_STATEMENTS


def _at_least(larger: Expr, smaller: Expr) -> Expr:
    """Return the condition `larger >= smaller`, with a floor division by a constant multiplied out."""
    coefficients = terms(difference(larger, smaller))
    for term, sign in coefficients.items():
        if (
            isinstance(term, p.FloorDiv)
            and isinstance(term.denominator, int)
            and term.denominator > 0
            and abs(sign) == 1
        ):
            rest = multiply(term.denominator, from_terms({**coefficients, term: 0}))
            rounding = term.denominator - 1 if sign < 0 else 0
            return compare(add(multiply(sign, term.numerator), rest, rounding), ">=", 0)
    return compare(larger, ">=", smaller)


def reaches(loop: For, low: int, high: int) -> Expr:
    """Return the condition that a loop starts at or below `high`, and ends at or above `low`."""
    starts_in_time = [_at_least(high, bound) for bound in loop.lower_bounds]
    lasts_long_enough = [_at_least(bound, low) for bound in loop.upper_bounds]
    return all_of([*starts_in_time, *lasts_long_enough])


def unrolled(loop: For) -> list[Statement]:
    """Return a guarded copy of a loop's body for each value in its span."""
    assert loop.span is not None
    low, high = loop.span
    size = len(statements_of(Assign, loop.body))
    if (high - low + 1) // loop.step * size > MAX_UNROLLED_STATEMENTS:
        raise Limit(
            f"Unrolling loop {loop.name!r} would pass the limit of {MAX_UNROLLED_STATEMENTS} statements. "
            "Split it and unroll the inner loop, or tag it unr_hint.",
            loop.name,
        )
    copies: list[Statement] = []
    for value in range(low, high + 1):
        on_step = compare(p.Remainder(difference(value, loop.first), loop.step), "==", 0)
        copies += scoped(guarded(all_of([reaches(loop, value, value), on_step]), bind(loop.body, {loop.name: value})))
    return copies


def unroll(program: Program) -> Program:
    """Unroll the loops that are tagged for it and have a constant span."""

    def edit(statement: Statement) -> Iterable[Statement]:
        if not (isinstance(statement, For) and statement.tag.is_unrolled and statement.span):
            return [statement]
        is_on_host = contains(statement.body, DeviceCall)
        # PoCL's compile time explodes with the copies of a loop with barriers, and copying one saves nothing.
        holds_barrier_loop = any(map(synchronises, statements_of(For, statement.body)))
        return [statement] if is_on_host or holds_barrier_loop else unrolled(statement)

    return replace(program, body=map_statements(program.body, edit))
