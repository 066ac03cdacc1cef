"""Choosing the loops that a group's lanes share, so that neighbouring lanes access neighbouring elements."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from kernelgen.analysis.strides import Stride
from kernelgen.autoschedule import sums
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.loops import heaviest
from kernelgen.autoschedule.survey import Survey, is_indexed_by
from kernelgen.autoschedule.workbench import Workbench
from kernelgen.codegen.placement.device import HARDWARE_AXES
from kernelgen.codegen.shuffles import WARP

_FEWEST_ITERATIONS = 4
# Combining the lanes' partial sums takes several barriers, so a shorter sum is not worth sharing.
_SHORTEST_SHARED_SUM = 4 * WARP


def coalescing(survey: Survey, ids: Ids, loop: str) -> float:
    """Score a loop for lanes: positive if most accesses would be coalesced, and negative if most would be strided."""
    score = 0.0
    for key in survey.ids_in(ids, loop):
        for ref in survey.refs(key):
            weight = 2.0 if ref.is_write else 1.0
            if not is_indexed_by(ref, survey.innermost(key)):
                weight = 0.1
            stride = survey.stride(ref, loop)
            if stride == Stride.CONTIGUOUS:
                score += weight
            elif stride == Stride.STRIDED:
                score -= weight
    return score - 4 if survey.trip_count(ids, loop) < _FEWEST_ITERATIONS else score


def by_coalescing(survey: Survey, ids: Ids, loops: Sequence[str]) -> list[str]:
    """Sort loops with the best for lanes first. Of two that are equally good, the inner one comes first."""
    return sorted(loops, key=lambda loop: coalescing(survey, ids, loop))[::-1]


def can_map_to_grid(survey: Survey, ids: Ids, loop: str, outer: Loops) -> bool:
    """Return whether a loop is parallel, and has bounds that do not depend on data."""
    return survey.max_trips(ids[0], loop) is not None and survey.graph.is_parallel(ids, loop, outer)


def common_loops(survey: Survey, ids: Ids, fixed: Loops) -> list[str]:
    """Return the loops inside `fixed` that hold all the instructions."""
    return [loop for loop in survey.loops_inside(ids[0], fixed) if survey.ids_in(ids, loop) == ids]


def group_shape(counts: Sequence[int], most: int) -> list[int]:
    """Return the lanes on each axis, at `most` so many in all, for loops of these lengths from the fastest on."""
    shape: list[int] = []
    for count in counts[:HARDWARE_AXES]:
        power_of_two = 1 << (count - 1).bit_length()
        length = min(most // math.prod(shape), power_of_two)
        if length <= 1 and shape:
            break
        shape.append(length)
    return shape


def prepare_shared_sum(bench: Workbench, ids: Ids, loop: str, outer: Loops) -> bool:
    """Return whether lanes can share a long innermost loop. Turn its updates into reductions if that is needed."""
    survey = bench.survey
    if survey.trip_count(ids, loop) < _SHORTEST_SHARED_SUM or survey.max_trips(ids[0], loop) is None:
        return False
    is_innermost = all(survey.innermost(key) == loop for key in ids)
    return is_innermost and (
        survey.graph.is_parallel(ids, loop, outer) or sums.try_make_reductions(bench, ids, loop, outer)
    )


def _lane_loops(bench: Workbench, ids: Ids, fixed: Loops) -> Iterator[tuple[Ids, list[str]]]:
    """Yield the instructions of each nest inside `fixed`, with the loops for its lanes from the fastest on."""
    for loop, nest_ids in bench.survey.nests(ids, fixed):
        survey = bench.survey
        if not loop or survey.max_trips(nest_ids[0], loop) is None or survey.is_irregular(nest_ids, loop):
            continue
        heavy, inside = heaviest(survey, nest_ids, fixed), (*fixed, loop)
        parallel = [n for n in common_loops(survey, nest_ids, fixed) if can_map_to_grid(survey, nest_ids, n, fixed)]
        if loop in parallel and (independent := [n for n in parallel if not survey.reduces_over(nest_ids, n)]):
            chain = by_coalescing(survey, heavy, independent)
            deeper = (
                list(_lane_loops(bench, nest_ids, (*fixed, *independent)))
                if coalescing(survey, heavy, chain[0]) < 0
                else []
            )
            if not _covers(bench.survey, deeper, heavy):
                yield nest_ids, chain
            elif len(deeper) == 1:
                yield from ((part, [*loops, *chain]) for part, loops in deeper)
            else:
                yield from deeper
        elif prepare_shared_sum(bench, nest_ids, loop, fixed):
            yield nest_ids, [loop]
        else:
            yield from _lane_loops(bench, nest_ids, inside)


def _covers(survey: Survey, chains: Sequence[tuple[Ids, list[str]]], heavy: Ids) -> bool:
    """Return whether each of the `heavy` instructions would have lanes, and mostly coalesced accesses."""
    served = {key for ids, chain in chains if coalescing(survey, ids, chain[0]) >= 0 for key in ids}
    return served.issuperset(heavy)


def assign_inner_lanes(bench: Workbench, ids: Ids, fixed: Loops, is_needed: bool) -> bool:
    """Share the loops inside `fixed` among the lanes of one group, and return whether that was done.

    Unless it `is_needed`, it is done only if it suits all heavy instructions and fills a warp.
    """
    with bench.trial() as trial:
        heavy, chains = heaviest(bench.survey, ids, fixed), list(_lane_loops(bench, ids, fixed))
        survey = bench.survey
        if not chains or not (is_needed or _covers(survey, chains, heavy)):
            return False
        axes = range(max(len(chain) for _, chain in chains))
        counts = [
            max(survey.trip_count(nest_ids, chain[k]) for nest_ids, chain in chains if k < len(chain)) for k in axes
        ]
        shape = group_shape(counts, bench.choices.lanes)
        trial.is_kept = is_needed or math.prod(shape) >= WARP
        for _, chain in chains:
            for axis, (loop, length) in enumerate(zip(chain, shape, strict=False)):
                bench.split(loop, length, inner_tag=f"l.{axis}")
    return trial.is_kept
