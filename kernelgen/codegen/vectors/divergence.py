"""Find the values that differ between the lanes of a vector.

A value is *uniform* if all lanes share it, and *linear* if it grows by a constant step from lane to lane, as the loop's
variable does. Both kinds stay scalars: a linear one is kept as its value in the first lane. All others are *varying*.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import pymbolic.primitives as p

from kernelgen.codegen.nodes import (
    INT64,
    Assign,
    CompoundStatement,
    Const,
    Declare,
    For,
    If,
    Index,
    Let,
    Op,
    Statement,
    Value,
    Var,
    exit_test,
    names_in,
    own_values,
    statements_in,
    statements_of,
)
from kernelgen.ir.expr import variables
from kernelgen.ir.linear import terms

# A linear value that is 0 in the first lane. It indexes the copies of a private array.
LANE = "'lane"


class Divergence:
    """Classifies the variables in the body of a loop, which must have distinct names.

    `varying` starts with the outer variables that are vectors.
    """

    def __init__(self, loop: For, varying: Iterable[str] = ()) -> None:
        self.body = loop.body
        self.varying = set(varying)
        # The step of each linear name.
        self.steps = {loop.name: 1, LANE: 1}
        while True:
            before = len(self.varying), dict(self.steps)
            self._visit(loop.body, 0, {})
            if before == (len(self.varying), self.steps):
                break

    def differs(self, *values: Value) -> bool:
        """Return whether some values are not all uniform."""
        names = names_in(*values)
        return not (names.isdisjoint(self.varying) and names.isdisjoint(self.steps))

    def step_of(self, value: Value) -> int | None:
        """Return a value's step from lane to lane: 0 if it is uniform, and None if it is varying."""
        if not self.differs(value):
            return 0
        if value.dtype != INT64:
            return None
        match value:
            case Var(name):
                return self.steps.get(name)
            case Index(expr):
                form = terms(expr)
                step = sum(form.pop(p.Variable(name), 0) * each for name, each in self.steps.items())
                rest = variables(*form)
                return step if rest.isdisjoint(self.varying) and rest.isdisjoint(self.steps) else None
            case Op("+" | "minus" | "neg" as name, args):
                steps = [step for step in map(self.step_of, args) if step is not None]
                return (sum(steps) if name == "+" else -steps[0]) if len(steps) == len(args) else None
            case Op("*", (Const(text), other) | (other, Const(text))):
                inner = self.step_of(other)
                return inner * int(text) if inner is not None and abs(inner * int(text)) < 2**31 else None
        return None

    def has_divergent_end(self, loop: For) -> bool:
        """Return whether the lanes may leave an inner loop at different times."""
        return self.has_varying_range(loop) or self.differs(*filter(None, map(exit_test, loop.body)))

    def has_varying_range(self, loop: For) -> bool:
        """Return whether an inner loop's bounds differ between lanes, or another loop of its name has such a start."""
        return loop.name in self.varying or self.differs(*own_values(loop))

    def confined_to(self, loop: For) -> set[str]:
        """Return the variables that are set anew in front of each run of an inner loop, and that only it uses."""
        around = (s.body for s in statements_of(For, self.body) if s is not loop)
        holders = [body for body in (self.body, *around) if any(inner is loop for inner in statements_in(body))]
        inside = set(map(id, statements_in([loop])))
        outside = [statement for statement in statements_in(holders[-1]) if id(statement) not in inside]
        read = names_in(*(v for s in outside for v in own_values(s)[isinstance(s, Let) :]))
        return {statement.target.name for statement in outside if isinstance(statement, Let)} - read

    def _mark_varying(self, name: str) -> None:
        self.varying.add(name)
        self.steps.pop(name, None)

    def _visit(self, body: Sequence[Statement], depth: int, declared_at: dict[str, int]) -> None:
        """`depth` counts the branches and loops around `body` that only some lanes run."""
        for statement in body:
            match statement:
                case Let(Var(name), value, is_constant):
                    declared_at[name] = depth
                    step = self.step_of(value)
                    if step and is_constant and name not in self.varying:
                        self.steps[name] = step
                    elif self.differs(value):
                        self._mark_varying(name)
                case Declare(buffer):
                    self._mark_varying(buffer.name)
                case Assign(Var(name), value) if name in declared_at:
                    if self.differs(value) or declared_at[name] != depth:
                        self._mark_varying(name)
                case If(test, then, otherwise):
                    self._visit((*then, *otherwise), depth + self.differs(test), declared_at)
                case For(name, first):
                    if self.differs(Index(first)):
                        self._mark_varying(name)
                    self._visit(statement.body, depth + self.has_divergent_end(statement), declared_at)
                case CompoundStatement(inner):
                    self._visit(inner, depth, declared_at)
