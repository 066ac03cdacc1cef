"""Replace the checks of a vector loop by one test for each vector, which is all that stands in front of plain code.

The test asks whether some lane would fail a check, or count an index from the end. If one would, that vector's
iterations run as the scalar code that was written. Otherwise the indices are what the user wrote, so that `a[j]` and
`a[j + 1]` are known to be neighbours.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kernelgen.codegen.checks import FAILS, has_checks, is_check, unsigned_limit
from kernelgen.codegen.nodes import (
    BOOL,
    Assign,
    Atomic,
    Break,
    CompoundStatement,
    For,
    If,
    Let,
    Op,
    Statement,
    Value,
    Var,
    certain_values,
    changed_in,
    const,
    contains,
    exit_test,
    map_values,
    names_in,
    own_values,
    values_in,
)
from kernelgen.codegen.vectors.divergence import Divergence
from kernelgen.codegen.vectors.values import VECTOR_MATH

_FEWEST_CHECKS = 2


def _certain_checks(statement: Statement) -> list[Op]:
    """Return the checks that each run of a statement makes."""
    if isinstance(statement, CompoundStatement):
        return [check for inner in statement.body for check in _certain_checks(inner)]
    values = own_values(statement) if isinstance(statement, (Let, Assign, Atomic, If)) else ()
    return [part for part in certain_values(*values) if isinstance(part, Op) and is_check(part)]


def _is_straight_and_cheap(body: Sequence[Statement]) -> bool:
    """Beside an inner loop or a math function the checks cost little, and scalar math would have other last bits."""
    has_math = any(isinstance(value, Op) and value.name in VECTOR_MATH for value in values_in(body))
    return not (has_math or contains(body, For))


def speculated(loop: For, divergence: Divergence) -> For | None:
    """Return a loop whose body leaves by a `break` before anything is stored, in place of most of its checks.

    The body must be in single assignment. Return None if too few checks can be made that early.
    """
    if not _is_straight_and_cheap(loop.body):
        return None
    # The constants that can be computed first of all, and the names that cannot be read that early.
    early: dict[str, Let] = {}
    late = changed_in(loop.body)
    failures: dict[Value, None] = {}
    passed: dict[Value, Value] = {}
    indices: dict[Value, Var] = {}
    numbers = itertools.count()

    def is_early(*values: Value) -> bool:
        return late.isdisjoint(names_in(*values)) and not has_checks(*values)

    for statement in loop.body:
        for check in _certain_checks(statement):
            tested = check.args[0]
            if not (is_early(*check.args) and divergence.differs(tested)):
                continue
            if check.name == FAILS:
                failures[tested], passed[check] = None, const(False, BOOL)
                continue
            if tested not in indices:
                indices[tested] = variable = Var(f"index'{next(numbers)}", tested.dtype)
                early[variable.name] = Let(variable, tested, is_constant=True)
            passed[check] = indices[tested]
            unsigned = Op("cast", (indices[tested],), np.dtype(f"u{tested.dtype.itemsize}"))
            failures[Op(">=", (unsigned, unsigned_limit(check)), BOOL)] = None
        if isinstance(statement, Let) and statement.is_constant and is_early(statement.value):
            early[statement.target.name] = statement
            late.remove(statement.target.name)
    if len(passed) < _FEWEST_CHECKS:
        return None

    needed = names_in(*failures)
    for let in reversed(early.values()):
        needed |= names_in(let.value) if let.target.name in needed else set()
    first = [let for name, let in early.items() if name in needed]
    rest = (
        statement for statement in loop.body if not (isinstance(statement, Let) and statement.target.name in needed)
    )
    leave = If(Op("|", tuple(failures), BOOL), (Break(),))
    return replace(loop, body=(*first, leave, *map_values(rest, passed.get)))


def side_exit(loop: For) -> tuple[Sequence[Statement], Value, Sequence[Statement]] | None:
    """Return the statements of a speculated body in front of its test, the test, and the statements behind it."""
    for position, statement in enumerate(loop.body):
        if test := exit_test(statement):
            return loop.body[:position], test, loop.body[position + 1 :]
    return None
