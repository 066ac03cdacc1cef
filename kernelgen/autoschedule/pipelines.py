"""Recomputing the large temporaries between the stages of a pipeline, where that costs less than storing them."""

from __future__ import annotations

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, refs_by_variable
from kernelgen.api.transforms import assignment_to_subst, expand_subst
from kernelgen.autoschedule.workbench import Workbench
from kernelgen.ir.expr import Code, Expr, Invocation, Marker, NaryOperation, Reduction, Values, Vector, walk
from kernelgen.ir.instruction import Instruction
from kernelgen.runtime import host

# In operations: what it costs to get an element's memory, to write it there and to read it back.
_COST_OF_MEMORY = 160
_COSTS: dict[type, float] = {
    p.Subscript: 0.5,
    p.If: 2,
    p.Call: 24,
    p.Power: 4,
    p.Quotient: 8,
    p.FloorDiv: 24,
    p.Remainder: 24,
}
_MOST_NODES = 400
_MOST_STAGES = 24


def _node_cost(node: Expr) -> float:
    if isinstance(node, NaryOperation | Values | Marker | Invocation | Code | Vector | p.Slice):
        return len(node.children) - 1
    return _COSTS.get(type(node), 0)


def _cost(expr: Expr) -> float:
    """Estimate an expression's operations. Common subexpressions count once, and indices are free."""
    nodes = set(walk(expr))
    indices = [axis for node in nodes if isinstance(node, p.Subscript) for axis in node.index]
    nodes -= {node for axis in indices for node in walk(axis)}
    return sum(map(_node_cost, nodes))


def _definition(bench: Workbench, name: str) -> Instruction | None:
    """Return the only instruction that writes a temporary, if it is simple enough to be inlined."""
    writers = [instruction for instruction in bench.kernel.instructions if name in instruction.targets]
    if len(writers) != 1:
        return None
    (definition,) = writers
    if definition.predicates or definition.accumulates or name in definition.reads:
        return None
    nodes = list(walk(definition.expression))
    is_plain = len(nodes) <= _MOST_NODES and not any(isinstance(node, (Reduction, Invocation)) for node in nodes)
    return definition if is_plain else None


def _scalar_definitions(bench: Workbench, definition: Instruction) -> list[Instruction]:
    """Return the assignments to scalars in the same loop body that a definition depends on, the latest first."""
    wanted, definitions = set(definition.reads), []
    for instruction in reversed(bench.kernel.instructions):
        temporary = bench.kernel.temporary_variables.get(instruction.target)
        if instruction.target in wanted and instruction.loops == definition.loops and temporary and not temporary.shape:
            definitions.append(instruction)
            wanted |= instruction.reads
    return definitions


def _is_cheaper_to_recompute(bench: Workbench, definition: Instruction, reads: list[Ref]) -> bool:
    survey = bench.survey
    places = {(survey.loops(ref.instruction.id), ref.index): survey.work(ref.instruction.id) for ref in reads}
    repeats = sum(places.values()) / survey.work(definition.id) - 1
    cost = sum(_cost(each.expression) for each in (definition, *_scalar_definitions(bench, definition)))
    return repeats * cost <= _COST_OF_MEMORY and not any(ref.is_indirect for ref in reads)


def recompute_temporaries(bench: Workbench) -> None:
    """Inline each temporary array that is too large for the L2 cache, and cheap to compute where it is read."""
    arrays = [name for name, temporary in bench.kernel.temporary_variables.items() if temporary.shape]
    if len(arrays) > _MOST_STAGES:
        return
    for name in arrays:
        definition = _definition(bench, name)
        reads = [ref for ref in refs_by_variable(bench.kernel).get(name, ()) if not ref.is_write]
        if not (definition and reads) or bench.bytes_of(bench.survey.refs(definition.id)[-1]) <= host.cpu().l2_bytes:
            continue
        if not _is_cheaper_to_recompute(bench, definition, reads):
            continue
        with bench.trial() as trial:
            for scalar in _scalar_definitions(bench, definition):
                bench.apply(assignment_to_subst, scalar.target)
            bench.apply(assignment_to_subst, name)
            bench.apply(expand_subst)
            bench.resurvey()
            bench.decide("recompute", (), f"{name} is computed where it is read")
            trial.is_kept = True
