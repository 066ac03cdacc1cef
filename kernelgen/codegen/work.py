"""Estimate the work of a loop as a polynomial in the sizes, from which each run decides whether threads pay."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import pymbolic.primitives as p

from kernelgen.codegen.nodes import (
    FOREIGN,
    Assign,
    Atomic,
    CompoundStatement,
    DeviceCall,
    For,
    If,
    Index,
    Let,
    Load,
    Op,
    Statement,
    own_values,
    subvalues,
)
from kernelgen.ir.expr import Expr, substitute, variables, walk
from kernelgen.ir.functions import FUNCTIONS
from kernelgen.ir.instruction import ENDLESS
from kernelgen.ir.linear import add, difference, multiply, simplify

# The trip count that is assumed for a loop whose bounds come from data.
UNKNOWN_TRIPS = 16
_COST_OF_A_FUNCTION = 8
# A longer bound counts as unknown. Nested tiles would square its length at each level.
_MOST_NODES = 24


def _cost(statement: Statement) -> int:
    values = list(subvalues(*own_values(statement)))
    costly = (v for v in values if isinstance(v, Op) and (v.name in (*FUNCTIONS, "/") or v.name.startswith(FOREIGN)))
    # A vector takes longer to come from memory than a number does.
    loads = sum(min(value.lanes, 2) for value in values if isinstance(value, Load))
    return 1 + loads + _COST_OF_A_FUNCTION * len(list(costly))


def is_from_data(let: Let) -> bool:
    """Return whether a variable's value depends on data. A peeled count for alignment is too small to matter."""
    return not (isinstance(let.value, Index) or (isinstance(let.value, Op) and let.value.name == "lanes_to_alignment"))


def _typical(expr: Expr, values: Mapping[str, Expr | None]) -> Expr | None:
    """Return an expression at the typical values of its variables, or None if it depends on data or grows too long."""
    if isinstance(expr, (p.Min, p.Max)):
        options = (_typical(child, values) for child in expr.children)
        known_options = tuple(option for option in options if option is not None)
        return simplify(type(expr)(known_options)) if known_options else None
    known: dict[str, Expr] = {}
    for name in variables(expr):
        if name in values:
            if (value := values[name]) is None:
                return None
            known[name] = value
    typical = simplify(substitute(expr, known))
    return typical if len(list(walk(typical))) <= _MOST_NODES else None


def work_of(body: Iterable[Statement], values: dict[str, Expr | None]) -> list[tuple[int, tuple[Expr, ...]]]:
    """Return the work of some statements as a sum of terms, each a cost and the trip counts that multiply it.

    `values` has a typical value for each variable of the enclosing loops, or None for one that depends on data.
    """
    costs: dict[tuple[Expr, ...], int] = {}

    def count(terms: Iterable[tuple[int, tuple[Expr, ...]]], trips: Expr = 1) -> None:
        for cost, factors in terms:
            if isinstance(trips, int):
                cost *= max(trips, 0)
            else:
                factors = (*factors, trips)
            costs[factors] = costs.get(factors, 0) + cost

    for statement in body:
        if isinstance(statement, For):
            if statement.is_over_pieces:
                count(work_of(statement.body, {**values, statement.name: None}))
                continue
            first, last = (_typical(bound, values) for bound in statement.share_of or (statement.first, statement.last))
            if first is None or last is None or last == ENDLESS - 1:
                count(work_of(statement.body, {**values, statement.name: None}), UNKNOWN_TRIPS)
                continue
            trips = simplify(p.FloorDiv(add(difference(last, first), statement.step), statement.step))
            # The first tile is a full one, and the middle row of a triangle is an average one.
            is_tile = any(isinstance(node, p.FloorDiv) for node in walk(statement.last))
            middle = first if is_tile else simplify(p.FloorDiv(add(first, last), 2))
            count(work_of(statement.body, {**values, statement.name: middle}), trips)
        elif isinstance(statement, Let):
            count([(_cost(statement) if isinstance(statement.value, (Op, Load)) else 0, ())])
            value = statement.value.expr if isinstance(statement.value, Index) else 0
            values = {**values, statement.target.name: None if is_from_data(statement) else _typical(value, values)}
        elif isinstance(statement, (Assign, Atomic)):
            count([(_cost(statement), ())])
        elif isinstance(statement, (If, CompoundStatement, DeviceCall)):
            # Of a branch, only the first arm counts.
            count(work_of(statement.body, values))
    return [(cost, factors) for factors, cost in costs.items()]


def total_work(body: Iterable[Statement]) -> Expr:
    """Return the estimate of `work_of` as one expression, in the variables from outside the statements."""
    return add(0, *(multiply(cost, *factors) for cost, factors in work_of(body, {})))
