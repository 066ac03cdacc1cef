"""`get_op_map`, which counts arithmetic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np
import pymbolic.primitives as p

from kernelgen.analysis.accesses import refs_of
from kernelgen.analysis.types import operands_of, type_of, working_type
from kernelgen.api.blame import blaming_steps
from kernelgen.api.kernel import Kernel, require_kernel
from kernelgen.ir.expr import Expr, Negative, rewrite
from kernelgen.ir.numtype import NumType
from kernelgen.polyhedra.budget import budget
from kernelgen.polyhedra.region import Region
from kernelgen.support.signatures import checked
from kernelgen.tools.counts.keys import CountGranularity, Op
from kernelgen.tools.counts.maps import ToCountPolynomialMap
from kernelgen.tools.counts.runs import (
    LaunchedInstruction,
    check_entrypoint,
    checked_subgroup_size,
    evaluated_nodes,
    launched_instructions,
)

_NARY_OPERATIONS: dict[type, str] = {
    p.Sum: "add", p.Product: "mul", p.Min: "maxmin", p.Max: "maxmin",
    p.BitwiseAnd: "bw", p.BitwiseOr: "bw", p.BitwiseXor: "bw",
}  # fmt: skip
_SINGLE_OPERATIONS: dict[type, str] = {
    p.Quotient: "div", p.FloorDiv: "div", p.Remainder: "div", p.Power: "pow",
    p.LeftShift: "shift", p.RightShift: "shift", p.BitwiseNot: "bw",
}  # fmt: skip
_ACCUMULATIONS = {"sum": "add", "product": "mul", "min": "func:min", "max": "func:max"}
# Scripts look for arithmetic on loops and sizes under loopy's index type.
_INDEX_DTYPE = np.dtype(np.int32)


def operations_of(node: Expr, types: Mapping[str, NumType]) -> Iterator[tuple[str, NumType | None]]:
    """Yield the name and the type of each operation that a node does itself, without those of its children."""
    if isinstance(node, p.Call):
        yield f"func:{node.function.name}", type_of(node, types)
    elif type(node) in _SINGLE_OPERATIONS:
        yield _SINGLE_OPERATIONS[type(node)], type_of(node, types)
    elif type(node) in _NARY_OPERATIONS:
        # A factor of -1 is a negation, which is free.
        operands = (
            operand
            for operand in operands_of(node)
            if not (isinstance(node, p.Product) and operand in (-1, Negative(1)))
        )
        known = (operand_type for operand in operands if (operand_type := type_of(operand, types)))
        for step in list(accumulate(known, lambda left, right: working_type(node, (left, right))))[1:]:
            yield _NARY_OPERATIONS[type(node)], step


def _without_indices(expr: Expr) -> Expr:
    return rewrite(expr, lambda node: node.aggregate if isinstance(node, p.Subscript) else None)


def _operations_per_iteration(launched: LaunchedInstruction, within_subscripts: bool) -> Counter[tuple[Op, Region]]:
    """Count an instruction's operations, by their kind and by the set of iterations that do them."""
    kernel, types = launched.device.kernel, launched.device.memory.types
    instruction = kernel.without_instance_axes(launched.instruction)
    if not within_subscripts:
        instruction = instruction.map_expressions(_without_indices)
    operations = [
        (name, result_type, domain)
        for node, domain in evaluated_nodes(instruction, kernel)
        for name, result_type in operations_of(node, types)
    ]
    if accumulation := _ACCUMULATIONS.get(instruction.accumulates or ""):
        writes = (ref for ref in refs_of(instruction, kernel) if ref.is_write)
        operations += [(accumulation, types[ref.name], instruction.domain) for ref in writes]

    counts: Counter[tuple[Op, Region]] = Counter()
    for name, result_type, domain in operations:
        if result_type:
            dtype = _INDEX_DTYPE if result_type.weak and result_type.kind == "i" else result_type.dtype
            counts[Op(dtype, name, CountGranularity.SUBGROUP, kernel.name), domain] += 1
    return counts


@checked
def get_op_map(
    program: Kernel,
    count_redundant_work: bool = False,
    count_within_subscripts: bool = True,
    subgroup_size: int | str | None = None,
    entrypoint: str | None = None,
    within: str | None = None,
) -> ToCountPolynomialMap:
    """Count each `Op`, once for each sub-group with an active lane. With `subgroup_size=1`, once for each lane.

    Conditions on data count as true, and both arms of a choice by data count.
    """
    require_kernel(program, "get_op_map")
    check_entrypoint(program.ir, entrypoint)
    size = checked_subgroup_size(subgroup_size)
    with blaming_steps(program), budget("counting"):
        return ToCountPolynomialMap.of(
            (op, launched.count(domain, size) * times)
            for launched in launched_instructions(program.ir, within, count_redundant_work)
            for (op, domain), times in _operations_per_iteration(launched, count_within_subscripts).items()
        )
