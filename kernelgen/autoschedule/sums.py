"""Turning updates such as `s = s + x[i]` into reductions, where only they keep a loop sequential."""

from __future__ import annotations

from kernelgen.api.transforms import make_reduction
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.survey import Survey
from kernelgen.autoschedule.workbench import Workbench, match_ids
from kernelgen.ir.expr import variables
from kernelgen.transform.regrouping import is_update


def updates_over(survey: Survey, ids: Ids, loop: str) -> Ids:
    """Return the instructions that update the same element in each iteration of a loop."""
    instructions = map(survey.instruction, ids)
    return tuple(i.id for i in instructions if loop in i.loops and is_update(i) and loop not in variables(i.assignee))


def try_make_reductions(bench: Workbench, ids: Ids, loop: str, outer: Loops) -> bool:
    """Turn a loop's updates into reductions, if that is allowed and makes it parallel. Return whether it did."""
    survey = bench.survey
    carried = {first.name for first, _ in survey.graph.carried_conflicts(ids, loop, outer)}
    updates = [key for key in updates_over(survey, ids, loop) if survey.instruction(key).target in carried]
    if not updates:
        return False
    with bench.trial() as trial:
        bench.apply(make_reduction, loop, match_ids(updates))
        trial.is_kept = bench.resurvey().graph.is_parallel(ids, loop, outer)
    return trial.is_kept
