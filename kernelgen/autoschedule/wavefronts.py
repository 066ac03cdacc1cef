"""Wavefronts: running the diagonals of two loops that both carry dependences in parallel, as for dynamic programs."""

from __future__ import annotations

import pymbolic.primitives as p

from kernelgen.analysis.conflicts import FIRST, SECOND, same
from kernelgen.api.transforms import skew
from kernelgen.autoschedule.dependences import Ids, Loops, least_distance
from kernelgen.autoschedule.sums import updates_over
from kernelgen.autoschedule.survey import Survey
from kernelgen.autoschedule.workbench import Workbench

_MOST_SKEW = 4
_MOST_INSTRUCTIONS = 16
# Enough iterations for a tile to outweigh the wait at the end of its diagonal.
_WORK_OF_A_TILE = 32768
_FEWEST_TILES = 8
# The iterations in one row of a tile. With fewer, the threads would share most cache lines.
_LEAST_ROW = 16


def wavefront_skew(survey: Survey, ids: Ids, outer: str, fixed: Loops) -> tuple[str, int] | None:
    """Return the loop just inside `outer`, and the least skew of it that leaves no dependence a negative distance.

    Return None if the two loops are no nest for wavefronts.
    """
    (inner, _), *others = survey.nests(ids, (*fixed, outer))
    if others or not inner or len(ids) > _MOST_INSTRUCTIONS or survey.is_irregular(ids, outer):
        return None
    if survey.max_trips(ids[0], outer) is None or any(survey.reduces_over(ids, loop) for loop in (outer, inner)):
        return None
    if updates_over(survey, ids, inner) or survey.graph.is_parallel(ids, inner, (*fixed, outer)):
        return None
    slope = 0
    for edge in survey.graph.edges(ids, fixed):
        if not (carried := edge.region - same([outer])).is_empty:
            low = least_distance(carried, p.Variable(inner + FIRST), p.Variable(inner + SECOND))
            if low is None or low < -_MOST_SKEW:
                return None
            slope = max(slope, -low)
    return inner, slope


def tile_in_wavefronts(bench: Workbench, ids: Ids, outer: str, fixed: Loops) -> bool:
    """Tile a nest of two sequential loops, with threads for the tiles of a diagonal. Return whether it did."""
    survey = bench.survey
    if sum(survey.work(key, fixed) for key in ids) < _WORK_OF_A_TILE * _FEWEST_TILES**2:
        return False
    if not (inner_and_slope := wavefront_skew(survey, ids, outer, fixed)):
        return False
    inner, slope = inner_and_slope
    if min(survey.trip_count(ids, loop) for loop in (outer, inner)) < 2 * _FEWEST_TILES:
        return False
    work_per_point = sum(survey.work(key, (*fixed, outer, inner)) for key in ids)
    rows, columns = (max(1, survey.trip_count(ids, loop) // (2 * _FEWEST_TILES)) for loop in (outer, inner))
    if columns * work_per_point < _LEAST_ROW:
        return False
    # Long rows keep the memory streaming. With a loop inside, a square tile reads the least.
    width = bench.choices.width or min(columns, 32 if work_per_point > _MOST_INSTRUCTIONS else 1024)
    height = bench.choices.steps or min(rows, max(32, round(_WORK_OF_A_TILE / work_per_point / width)))
    if slope:
        bench.apply(skew, inner, outer, slope)
    band, row = bench.split(outer, height, outer_tag="g.0")
    diagonal, column = bench.split(inner, width)
    bench.apply(skew, diagonal, band)
    bench.prioritize((diagonal, band, row, column))
    bench.decide("wavefronts", (outer, inner), f"{outer}, {inner} are tiled {height} by {width}, in wavefronts")
    return True
