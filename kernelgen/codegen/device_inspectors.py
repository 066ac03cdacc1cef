"""Inspectors on a device. One lane runs the inspector in a launch of its own, and leaves the verdict in memory.

If the iterations are independent, each group then runs one of them. If not, the first group runs them all in order.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass

import numpy as np

from kernelgen.analysis.tree import Launch, Node, loops_in
from kernelgen.codegen.inspectors import inspection_of
from kernelgen.codegen.nodes import (
    Allocation,
    Assign,
    Buffer,
    DeviceCall,
    For,
    Let,
    Load,
    Statement,
    changed_in,
    names_used,
    statements_in,
    statements_of,
)
from kernelgen.codegen.placement.launches import group_loops
from kernelgen.codegen.values import convert
from kernelgen.errors import UnprovenLimit
from kernelgen.ir.expr import variables
from kernelgen.legality.plan import Plan

_VERDICT = np.dtype(np.int32)


@dataclass(frozen=True)
class DeviceInspector:
    statements: tuple[Statement, ...]
    # It is not zero if the iterations are independent.
    verdict: Load
    allocations: tuple[Allocation, ...]
    notes: tuple[str, ...]

    def launch(self, name: str) -> DeviceCall:
        return DeviceCall(name, (1, 1, 1), (1, 1, 1), self.statements)


def cannot_inspect(plan: Plan, loop: str, reason: str) -> UnprovenLimit:
    return UnprovenLimit(
        f"A device cannot test the data that keeps these iterations apart, because {reason}.\n{plan.unproven}", loop
    )


def _launches(nodes: Sequence[Node]) -> list[Launch]:
    return [
        node for body in (nodes, *(loop.body for loop in loops_in(nodes))) for node in body if isinstance(node, Launch)
    ]


def device_inspectors(
    plan: Plan, as_on_a_cpu: Sequence[Statement], has_all_extents: Set[str]
) -> dict[str, DeviceInspector]:
    """Return the inspectors by their loops' names. `plan` has its launches, and `as_on_a_cpu` is its scalar code."""
    kernel, found = plan.kernel, {}
    grids = [group_loops(kernel, launch)[0] for launch in _launches(plan.tree)]
    for loop in (each for each in statements_of(For, as_on_a_cpu) if each.inspected):
        if [grid for grid in grids if loop.name in grid] != [(loop.name,)] or loop.name in found:
            raise cannot_inspect(plan, loop.name, f"{loop.name} is not the only group loop of one launch")
        inspection = inspection_of(loop, has_all_extents, kernel.parameters, must_pay=False)
        scratch = {allocation.buffer.name for allocation in inspection.allocations}
        # The loop's own bounds may be read from data, in front of it.
        used = names_used(inspection.statements)
        bounds = [
            s
            for s in statements_in(as_on_a_cpu)
            if isinstance(s, Let) and s.target.name in used & variables(loop.first, loop.last)
        ]
        test = (*{let.target: let for let in bounds}.values(), *inspection.statements)
        read = names_used(test) - changed_in(test) - scratch
        if inspection.verdict is None or not read.isdisjoint(kernel.temporary_variables.keys() - kernel.tables.keys()):
            raise cannot_inspect(plan, loop.name, "that data is not in the arguments alone")
        verdict = Load(Buffer(f"{loop.name}'is_parallel", _VERDICT, (), ()), (), _VERDICT)
        statements = (*test, Assign(verdict, convert(inspection.verdict, _VERDICT)))
        allocations = (*inspection.allocations, Allocation(verdict.buffer))
        found[loop.name] = DeviceInspector(statements, verdict, allocations, inspection.notes)
    return found
