"""A rough count of what a loop does, in the sizes around it. It decides at each run whether threads pay."""

from __future__ import annotations

from collections.abc import Iterable

import pymbolic.primitives as p

from kernelgen.codegen.nodes import (
    FOREIGN,
    Assign,
    Atomic,
    For,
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
from kernelgen.ir.linear import add, difference, simplify

# What a loop that data bounds is taken to run.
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
    """The few lanes in front of an aligned vector are too few to count."""
    return not (isinstance(let.value, Index) or (isinstance(let.value, Op) and let.value.name == "lanes_to_alignment"))


def work_of(body: Iterable[Statement], values: dict[str, Expr | None]) -> list[tuple[int, tuple[Expr, ...]]]:
    """A sum of (cost, trip counts). `values` has a typical one for each variable of the loops, or None for data."""
    found: dict[tuple[Expr, ...], int] = {}

    def typical(expr: Expr) -> Expr | None:
        if isinstance(expr, (p.Min, p.Max)):
            options = tuple(option for option in map(typical, expr.children) if option is not None)
            return simplify(type(expr)(options)) if options else None
        known = {name: values[name] for name in variables(expr) if name in values}
        found = None if None in known.values() else simplify(substitute(expr, known))
        return found if found is not None and len(list(walk(found))) <= _MOST_NODES else None

    def count(terms: Iterable[tuple[int, tuple[Expr, ...]]], trips: Expr = 1) -> None:
        for cost, counts in terms:
            counts = counts if isinstance(trips, int) else (*counts, trips)
            found[counts] = found.get(counts, 0) + cost * (max(trips, 0) if isinstance(trips, int) else 1)

    for statement in body:
        if isinstance(statement, For):
            first, last = typical(statement.first), typical(statement.last)
            if first is None or last is None or last == ENDLESS - 1:
                count(work_of(statement.body, {**values, statement.name: None}), UNKNOWN_TRIPS)
                continue
            trips = simplify(p.FloorDiv(add(difference(last, first), statement.step), statement.step))
            # The first tile is a full one, and the middle row of a triangle is an average one.
            is_tile = any(isinstance(node, p.FloorDiv) for node in walk(statement.last))
            middle = first if is_tile else simplify(p.FloorDiv(add(first, last), 2))
            count(work_of(statement.body, {**values, statement.name: middle}), trips)
        elif isinstance(statement, Let):
            value = statement.value.expr if isinstance(statement.value, Index) else 0
            values = {**values, statement.target.name: None if is_from_data(statement) else typical(value)}
        elif isinstance(statement, (Assign, Atomic)):
            count([(_cost(statement), ())])
        else:
            count(work_of(getattr(statement, "body", ()), values))
    return [(cost, counts) for counts, cost in found.items()]
