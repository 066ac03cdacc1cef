"""Run several vectors of iterations side by side, to hide the latency of a recurrence in an inner loop.

The vectors share the inner loops and all uniform values. A loop goes on while any of them has a lane left.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.codegen.nodes import (
    CompoundStatement,
    Declare,
    For,
    If,
    Index,
    Load,
    Op,
    Statement,
    Value,
    Var,
    map_values,
    names_in,
    own_values,
    rewrite_value,
)
from kernelgen.ir.expr import substitute, variables
from kernelgen.ir.linear import add, simplify


class _Interleaver:
    def __init__(self, loop: str, lanes: int, count: int, own: Set[str]) -> None:
        self.loop, self.lanes, self.count, self.own = loop, lanes, count, own

    def name_in(self, copy: int, name: str) -> str:
        return f"{name}'x{copy}" if copy and name in self.own else name

    def renamed(self, copy: int, value: Value) -> Value | None:
        """Return the value that one of the vectors has, or None to go on to its operands."""
        match value:
            case Op("any"):
                return self.shared(value)
            case Var(name):
                return replace(value, name=self.name_in(copy, name))
            case Load(buffer, index, mask=mask) if buffer.name in self.own:
                index, mask = tuple(self.in_copy(copy, axis) for axis in index), mask and self.in_copy(copy, mask)
                return replace(
                    value, buffer=replace(buffer, name=self.name_in(copy, buffer.name)), index=index, mask=mask
                )
            case Index(expr) if copy:
                names = {name: p.Variable(self.name_in(copy, name)) for name in variables(expr)}
                moved = names | {self.loop: add(p.Variable(self.loop), copy * self.lanes)}
                return replace(value, expr=simplify(substitute(expr, moved)))
        return None

    def in_copy(self, copy: int, value: Value) -> Value:
        return rewrite_value(value, lambda part: self.renamed(copy, part))

    def shared(self, value: Value) -> Value | None:
        """Widen a test whether any lane is active to the lanes of all vectors."""
        if not (isinstance(value, Op) and value.name == "any"):
            return None
        (mask,) = value.args
        masks = tuple(self.in_copy(copy, mask) for copy in range(self.count))
        return replace(value, args=(Op("|", masks, mask.dtype, mask.lanes),))

    def is_shared(self, statement: Statement) -> bool:
        """Return whether a statement is the same for all vectors, apart from those that are nested in it."""
        if isinstance(statement, Declare):
            return False

        def without_tests(value: Value) -> Value | None:
            return Index(0) if isinstance(value, Op) and value.name == "any" else None

        names = names_in(*(rewrite_value(value, without_tests) for value in own_values(statement)))
        return self.loop not in names and names.isdisjoint(self.own)

    def block(self, body: Sequence[Statement]) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, Declare):
                names = (self.name_in(copy, statement.buffer.name) for copy in range(self.count))
                yield from (Declare(replace(statement.buffer, name=name)) for name in names)
            elif not self.is_shared(statement):
                for copy in range(self.count):
                    yield from map_values([statement], lambda value, copy=copy: self.renamed(copy, value))  # type: ignore[misc]
            elif isinstance(statement, If):
                arms = (tuple(self.block(arm)) for arm in (statement.body, statement.otherwise))
                yield If(rewrite_value(statement.condition, self.shared), *arms)
            elif isinstance(statement, (For, CompoundStatement)):
                yield replace(statement, body=tuple(self.block(statement.body)))
            else:
                yield from map_values([statement], self.shared)


def interleaved(body: Sequence[Statement], loop: str, lanes: int, count: int, own: Set[str]) -> tuple[Statement, ...]:
    """Return a vector body for `count` successive vectors. Each gets a copy of the variables and arrays in `own`."""
    return tuple(_Interleaver(loop, lanes, count, own).block(body))
