"""Rules for loops whose iterations may share elements, depending on the data."""

from __future__ import annotations

import math

from kernelgen.analysis.accesses import Ref
from kernelgen.api.transforms import make_atomic
from kernelgen.autoschedule.costs import CostModel
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.workbench import Workbench, match_ids
from kernelgen.ir.affine import is_affine
from kernelgen.ir.expr import parts, variables
from kernelgen.legality.inspection import can_inspect
from kernelgen.transform.regrouping import why_not_to_commute

_WORK_PER_TEST = 24


def try_scatter_reduction(bench: Workbench, ids: Ids, loop: str, fixed: Loops) -> bool:
    """Free the order of updates such as `h[ix[i]] += w`, if that is allowed and makes a loop parallel."""
    survey = bench.survey
    pairs = list(survey.graph.carried_conflicts(ids, loop, fixed))
    # Updates at affine indices are better served by another order of the loops.
    if not all(first.depends_on_data or second.depends_on_data for first, second in pairs):
        return False
    updates = dict.fromkeys(ref.instruction.id for pair in pairs for ref in pair)
    if any(why_not_to_commute(bench.kernel, bench.kernel.id_to_insn[key], bench.types) for key in updates):
        return False
    with bench.trial() as trial:
        bench.apply(make_atomic, match_ids(updates))
        trial.is_kept = bench.resurvey().graph.is_parallel(ids, loop, fixed)
    return trial.is_kept


def can_be_inspected(bench: Workbench, ids: Ids, loop: str, fixed: Loops) -> bool:
    """Return whether a test of the data can settle all the conflicts that a loop carries."""
    survey = bench.survey
    body = [survey.instruction(key) for key in ids]
    pairs = survey.graph.carried_conflicts(ids, loop, fixed)
    return survey.is_instruction_loop(ids, loop) and all(
        can_inspect(survey.kernel, body, loop, *pair) for pair in pairs
    )


def walks_ranges(bench: Workbench, ids: Ids, loop: str, fixed: Loops) -> bool:
    """Return whether each conflicting write moves through adjacent elements in a loop that data bounds."""
    survey, costs = bench.survey, CostModel(bench, ids, fixed)

    def walks(ref: Ref) -> bool:
        key = ref.instruction.id
        ragged = (inner for inner in survey.loops_inside(key, (*fixed, loop)) if survey.max_trips(key, inner) is None)
        index = parts(costs.plain[key].assignee)[1]
        return any(costs.step(axis, inner) in (1, -1) for inner in ragged for axis in index)

    return all(walks(ref) for pair in survey.graph.carried_conflicts(ids, loop, fixed) for ref in pair if ref.is_write)


def may_be_distinct(bench: Workbench, ids: Ids, loop: str, fixed: Loops) -> bool:
    """Return whether a test for repeats is worth having: an iteration has much work for each element that it tests."""
    survey, costs = bench.survey, CostModel(bench, ids, fixed)
    refs = {ref for pair in survey.graph.carried_conflicts(ids, loop, fixed) for ref in pair}
    inside = (*fixed, loop)
    tested = 0.0
    for ref in refs:
        key, index = ref.instruction.id, survey.memory_index(ref)
        unknown = variables(*(axis for axis in index if not is_affine(axis, survey.kernel.integers)))
        tested += math.prod(survey.trip_count([key], n) for n in survey.loops_inside(key, inside) if n in unknown)
    return sum(survey.work(key, inside) * costs.scalar(key) for key in ids) > _WORK_PER_TEST * tested
