"""Give each lane of a `simd` loop its own copy of the accumulators that all iterations update."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernelgen.codegen.nodes import (
    Assign,
    For,
    Load,
    Op,
    Statement,
    Value,
    Var,
    changed_in,
    map_statements,
    name_of,
    names_in,
    operands,
    statements_of,
)
from kernelgen.codegen.values import convert

# A long sum in single precision would stop growing.
_SUMMED_IN = {np.dtype(np.float32): np.dtype(np.float64), np.dtype(np.complex64): np.dtype(np.complex128)}


@dataclass(frozen=True)
class LaneAccumulator:
    """A variable that collects each lane's terms. After the loop, its lanes are combined into `target`."""

    target: Var | Load
    operation: str
    variable: Var

    def total(self, lanes: Sequence[Value]) -> Statement:
        """Return the statement that combines the values of the lanes into the target."""
        dtype = self.variable.dtype
        total = convert(self.target, dtype)
        for lane in lanes:
            total = Op(self.operation, (total, lane), dtype)
        return Assign(self.target, convert(total, self.target.dtype))


def with_lane_accumulators(loop: For) -> tuple[For, list[LaneAccumulator]]:
    """Redirect the updates of the accumulators that stay in one place throughout a loop. Return the new variables."""
    changing = changed_in([loop])
    accumulators: dict[Var | Load, LaneAccumulator] = {}
    for update in (each for each in statements_of(Assign, loop.body) if name_of(each.target) in loop.accumulators):
        target, value = update.target, update.value
        if changing.isdisjoint(names_in(*operands(target))) and target not in accumulators:
            assert isinstance(value, Op)
            dtype = _SUMMED_IN.get(target.dtype, target.dtype) if value.name == "+" else target.dtype
            variable = Var(f"{name_of(target)}'lanes{len(accumulators) or ''}", dtype)
            accumulators[target] = LaneAccumulator(target, value.name, variable)

    def edit(statement: Statement) -> Iterable[Statement]:
        if not (isinstance(statement, Assign) and statement.target in accumulators):
            return [statement]
        own = accumulators[statement.target]
        term = convert(operands(statement.value)[1], own.variable.dtype)
        return [Assign(own.variable, Op(own.operation, (own.variable, term), own.variable.dtype))]

    return replace(loop, body=map_statements(loop.body, edit)), list(accumulators.values())
