"""Hoist index checks out of loops by loop versioning: one test in front replaces the checks of affine indices.

For `x[j]` in a loop from `start[i]` to `start[i+1]`, the test is that both ends are inside `x`. The copy that runs
otherwise keeps its checks, since a condition on data may still keep the index inside.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pymbolic.primitives as p

from kernelgen.codegen.checks import INDEX_CHECKS, made_sequential
from kernelgen.codegen.nodes import (
    BOOL,
    INT64,
    Assign,
    CompoundStatement,
    Const,
    DeviceCall,
    For,
    If,
    Index,
    Let,
    Op,
    Program,
    Statement,
    Sync,
    Value,
    Var,
    Verbatim,
    changed_in,
    condition,
    const,
    contains,
    map_blocks,
    map_statements,
    map_values,
    own_values,
    statements_of,
    subvalues,
)
from kernelgen.codegen.polls import is_while_loop
from kernelgen.ir.affine import try_region
from kernelgen.ir.expr import Expr, Negative, variables
from kernelgen.ir.isl_ast import condition_of
from kernelgen.ir.linear import add, compare, multiply
from kernelgen.polyhedra.budget import budget
from kernelgen.polyhedra.region import Region

# With variables and coefficients below these, the test in front of the loop cannot overflow.
_LARGEST_DATUM, _LARGEST_COEFFICIENT = 2**44, 2**12
_UINT64 = np.dtype(np.uint64)
_MOST_PIECES = 16


def _as_expr(value: Value) -> Expr | None:
    """Return 64-bit arithmetic on loops, sizes and variables as an expression. Return None for anything else."""
    if value.dtype != INT64:
        return None
    match value:
        case Index(expr):
            return expr
        case Var(name):
            return p.Variable(name)
        case Const(text):
            return int(text)
        case Op("+" | "*" | "minus" | "neg" as name, args):
            operands = [operand for operand in map(_as_expr, args) if operand is not None]
            if len(operands) < len(args):
                return None
            if name == "+":
                return add(*operands)
            return multiply(*operands) if name == "*" else Negative(operands[0])
    return None


def _cannot_overflow(region: Region) -> bool:
    return all(
        abs(constraint.constant) < 2**62
        and all(abs(c) < _LARGEST_COEFFICIENT for c in constraint.coefficients.values())
        for constraint in region.constraints
    )


class _LoopAnalysis:
    """Finds, for each index check in a loop, the values from outside the loop at which it may fail."""

    def __init__(self, loop: For) -> None:
        self.changed = changed_in([loop])
        # For each check, the values of the loop-invariant variables at which it may fail in some iteration.
        self.failures: dict[Op, Region] = {}
        # The checks that are not affine at some place where they stand.
        self.non_affine: set[Op] = set()
        self.visit([loop], Region.everything(), frozenset())

    def region(self, test: Expr, inner: frozenset[str]) -> Region | None:
        """Return the set where a condition holds, if it is affine in `inner` and in loop-invariant variables."""
        return try_region(test, variables(test) - (self.changed - inner))

    def restricted(self, known: Region, tests: Iterable[Expr], inner: frozenset[str]) -> Region:
        """Intersect `known` with those of some conditions that are affine, as far as that keeps it simple.

        Leaving one out only keeps more checks. The bounds of skewed tiles would else make thousands of pieces.
        """
        for region in filter(None, (self.region(test, inner) for test in tests)):
            if len(known.pieces()) * len(region.pieces()) <= _MOST_PIECES:
                known &= region
        return known

    def visit(self, body: Iterable[Statement], known: Region, inner: frozenset[str]) -> None:
        """Record the index checks in some statements.

        `known` is a set of values that holds in front of them. Of the variables that the loop changes, it
        constrains only those in `inner`.
        """
        for statement in body:
            for value in subvalues(*own_values(statement)):
                if isinstance(value, Op) and value.name in INDEX_CHECKS:
                    self.record(value, known, inner)
            if stale := inner & changed_in([statement]):
                known, inner = known.shadow(stale), inner - stale
            match statement:
                case For(name, first, last) as loop:
                    bounds = (p.Comparison(first, "<=", p.Variable(name)), p.Comparison(p.Variable(name), "<=", last))
                    regions = [self.region(bound, inner | {name}) for bound in bounds]
                    if is_while_loop(loop) or None in regions:
                        self.visit(statement.body, known, inner)
                    else:
                        self.visit(statement.body, self.restricted(known, bounds, inner | {name}), inner | {name})
                case Let(Var(name), value) | Assign(Var(name), value):
                    if (expr := _as_expr(value)) is not None and name not in variables(expr):
                        equality = self.region(p.Comparison(p.Variable(name), "==", expr), inner | {name})
                        if equality:
                            known, inner = known & equality, inner | {name}
                case If(test, then, otherwise):
                    tests = [test.expr] if isinstance(test, Index) else []
                    self.visit(then, self.restricted(known, tests, inner), inner)
                    self.visit(otherwise, known, inner)
                case CompoundStatement(inside):
                    self.visit(inside, known, inner)

    def record(self, check: Op, known: Region, inner: frozenset[str]) -> None:
        """Add the values at which one occurrence of a check may fail, or mark the check as not affine."""
        index, extent = map(_as_expr, check.args[:2])
        outside = None
        if index is not None and extent is not None and not inner.isdisjoint(variables(index)):
            test = p.LogicalOr((p.Comparison(index, "<", 0), p.Comparison(index, ">=", extent)))
            outside = self.region(test, inner)
        if outside is None:
            self.non_affine.add(check)
        else:
            self.failures[check] = self.failures.get(check, Region.nothing()) | (known & outside).shadow(inner)

    def hoistable(self) -> dict[Op, Region]:
        """Return the checks that a test in front of the loop can replace, with the values at which they may fail."""
        everywhere = Region.everything()
        return {
            check: region
            for check, region in self.failures.items()
            if check not in self.non_affine and not everywhere <= region and _cannot_overflow(region)
        }


def _versioned(loop: For, data: frozenset[str]) -> tuple[Value | None, For] | None:
    """Return a test under which some of a loop's checks cannot fail, and the loop without those checks.

    The test is None if they can never fail. The result is None if no check can be hoisted. `data` names the variables
    that may hold any 64-bit value.
    """
    if contains(loop.body, (Sync, DeviceCall, Verbatim)):
        return None
    if not (hoisted := _LoopAnalysis(loop).hoistable()):
        return None

    def without_check(value: Value) -> Value | None:
        return value.args[0] if isinstance(value, Op) and value in hoisted else None

    fast = replace(loop, body=map_values(loop.body, without_check))
    failing = Region.union(hoisted.values()).simplified()
    if failing.is_empty:
        return None, fast
    read = [Var(name, INT64) for name in sorted(failing.names & data)]
    # Neither copy of an empty loop does anything, and the variables' signs are tested along with their sizes.
    facts = [compare(loop.first, "<=", loop.last), *(compare(p.Variable(each.name), ">=", 0) for each in read)]
    failing = failing.given(Region.intersection(filter(None, (try_region(f, failing.names) for f in facts))))
    test: Value = condition(p.LogicalNot(condition_of(failing)))
    if read:
        bits = Op("|", tuple(read), INT64)
        are_small = Op("<", (Op("cast", (bits,), _UINT64), const(_LARGEST_DATUM, _UINT64)), BOOL)
        test = Op("and", (are_small, test), BOOL)
    return test, fast


def hoist_checks(program: Program, is_device: bool) -> Program:
    """Version each loop that has affine index checks into a fast copy without them and a slow one with them."""
    if not program.checks:
        return program
    lets = statements_of(Let, program.body)
    data = frozenset(let.target.name for let in lets if not isinstance(let.value, Index))
    data |= {argument.name for argument in program.arguments} - program.integers
    notes: dict[str, None] = {}

    def visit(body: Iterable[Statement]) -> Iterator[Statement]:
        for statement in body:
            # A device's indices may have 32 bits, unless a loop's bounds come from data.
            may_version = isinstance(statement, For) and not (
                is_device and data.isdisjoint(variables(statement.first, statement.last))
            )
            if isinstance(statement, For) and may_version and (versions := _versioned(statement, data)):
                test, fast = versions
                fast = fast if fast.tag.is_vector else replace(fast, body=tuple(visit(fast.body)))
                notes[f"indices that are affine in {statement.name} are checked once, in front of that loop"] = None
                yield If(test, (fast,), map_statements([statement], made_sequential)) if test else fast
            elif isinstance(statement, For) and statement.tag.is_vector:
                # Its lanes would need different versions of the loops inside it.
                yield statement
            else:
                yield map_blocks(statement, visit)

    with budget("code generation"):
        body = tuple(visit(program.body))
    return replace(program, body=body, notes=(*program.notes, *notes))
