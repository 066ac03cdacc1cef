"""Recognising contractions: nests with the access pattern of a matrix product, whatever their operators."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import permutations

from kernelgen.analysis.accesses import Ref
from kernelgen.analysis.strides import Stride
from kernelgen.autoschedule.costs import CostModel
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.survey import Survey, is_indexed_by
from kernelgen.autoschedule.triangles import MOST_INSTRUCTIONS_CUT
from kernelgen.autoschedule.workbench import Workbench
from kernelgen.runtime import host

_LEAST_WORK = 256
# A contraction whose loops all have this many iterations gains from tiles beyond doubt.
_LONG_LOOP = 48
_SHORT_SUM = 128
_SHORTEST_SOLVER = 384


@dataclass(frozen=True)
class Contraction:
    """A loop body that reduces over the loops `sums`, into elements that the other loops index.

    Some operand is shared by all `rows`, and another by all `columns`. Vectors run along the columns.
    """

    ids: Ids
    rows: str
    columns: str
    sums: Loops
    batch: Loops


def results_of(survey: Survey, ids: Ids, loops: Loops) -> list[Ref]:
    """Return the writes that outlive an iteration of the innermost loop."""
    writes = (ref for key in ids for ref in survey.refs(key) if ref.is_write)
    return [
        ref
        for ref in writes
        if survey.memory_index(ref)
        or not all(is_indexed_by(ref, loop) for loop in loops)
        or survey.reductions(ref.instruction.id)
    ]


def _contraction_of(survey: Survey, ids: Ids, fixed: Loops, lanes: int) -> Contraction | None:
    """Return the best contraction that instructions with the same loops form, by their indices. See `can_tile`."""
    loops = survey.loops_inside(ids[0], fixed)
    if len(loops) < 3 or any(survey.max_trips(key, loop) is None for key in ids for loop in loops):
        return None
    results, operands = results_of(survey, ids, loops), survey.operands(ids)
    sums = tuple(loop for loop in loops if results and not any(is_indexed_by(ref, loop) for ref in results))
    result_loops = [loop for loop in loops if all(is_indexed_by(ref, loop) for ref in results)]
    if not sums or len(sums) + len(result_loops) < len(loops) or any(map(survey.is_indirect, (*results, *operands))):
        return None
    summed = [ref for ref in operands if any(is_indexed_by(ref, loop) for loop in sums)]

    def merit(pair: tuple[str, ...]) -> tuple[float, ...]:
        """Rank a choice of (rows, columns). The first entry says whether it is usable at all."""
        rows, columns = pair
        length = survey.trip_count(ids, columns)
        filled = round(length / (lanes * math.ceil(length / lanes)), 1)
        stores = [survey.stride(ref, columns) for ref in results]
        gathered = [ref for ref in summed if survey.stride(ref, columns) == Stride.STRIDED]
        # An operand that must be gathered is packed, unless each row has its own.
        return (
            not any(is_indexed_by(ref, rows) for ref in gathered),
            filled
            * (1 if Stride.STRIDED not in stores else 0.5)
            * (0.8 if gathered else 1)
            * min(survey.trip_count(ids, rows), 4),
            -sum(is_indexed_by(ref, rows) and is_indexed_by(ref, columns) for ref in summed),
            min(survey.trip_count(ids, rows), _LONG_LOOP),
            loops.index(columns),
            loops.index(rows),
        )

    candidates = [
        (rows, columns)
        for rows, columns in permutations(result_loops, 2)
        if any(is_indexed_by(ref, columns) and not is_indexed_by(ref, rows) for ref in summed)
        and any(is_indexed_by(ref, rows) and not is_indexed_by(ref, columns) for ref in summed)
    ]
    best = max(candidates, key=merit, default=None)
    if best is None or not merit(best)[0]:
        return None
    return Contraction(ids, *best, sums, tuple(loop for loop in result_loops if loop not in best))


def _bodies(survey: Survey, ids: Ids) -> list[Ids]:
    """Return the runs of consecutive instructions that have the same loops. A `Reduction` node starts a new run."""
    bodies: list[Ids] = []
    for key in ids:
        if bodies and survey.loops(bodies[-1][0]) == survey.loops(key) and not survey.reductions(key):
            bodies[-1] += (key,)
        else:
            bodies.append((key,))
    return bodies


def contractions_in(bench: Workbench, ids: Ids, fixed: Loops) -> list[Contraction]:
    """Return the contractions among these instructions that do enough work to be worth tiling."""
    survey = bench.survey
    contractions = []
    for body in _bodies(survey, ids):
        if survey.work(body[0], fixed) < _LEAST_WORK:
            continue
        lanes = bench.lanes(body)
        if whole := _contraction_of(survey, body, fixed, lanes):
            contractions.append(whole)
            continue
        # Instructions that reduce over different loops may each be a contraction.
        writers = {ref.instruction.id for ref in results_of(survey, body, survey.loops_inside(body[0], fixed))}
        if writers.issuperset(body):
            contractions += filter(None, (_contraction_of(survey, (key,), fixed, lanes) for key in body))
    return [nest for nest in contractions if _tiles_pay(bench, nest, fixed)]


def _tiles_pay(bench: Workbench, nest: Contraction, fixed: Loops) -> bool:
    """Return whether register tiles, with the copies that they need, beat the best that single loops can do."""
    if all(bench.survey.trip_count(nest.ids, loop) >= _LONG_LOOP for loop in (nest.rows, nest.columns, *nest.sums)):
        return True
    costs = CostModel(bench, nest.ids, fixed)
    return costs.tiled(nest.columns, nest.sums) < costs.without_vectors_on(nest.ids, fixed)


def can_tile(survey: Survey, nest: Contraction, fixed: Loops) -> bool:
    """Return whether a contraction's dependences allow tiles.

    The columns and the batch loops must be parallel. The rows may carry dependences if there is one sum, no
    dependence runs backwards in the rows or the sum, and none leads from a write to an operand of the sum.
    """
    if not all(survey.graph.is_parallel(nest.ids, loop, fixed) for loop in (nest.columns, *nest.batch)):
        return False
    if survey.graph.is_parallel(nest.ids, nest.rows, fixed):
        return True
    band = [loop for loop in (nest.rows, *nest.sums) if loop in survey.instruction(nest.ids[0]).loops]
    for edge in survey.graph.edges(nest.ids, fixed):
        is_operand = not edge.sink.is_write and any(is_indexed_by(edge.sink, loop) for loop in nest.sums)
        if edge.runs_backwards(band) or (edge.source.is_write and is_operand):
            return False
    return len(nest.sums) == 1


def strip_length(bench: Workbench, contractions: list[Contraction], loop: str, fixed: Loops) -> int | None:
    """Return the length of the strips of a parallel loop to distribute a nest in, or None to distribute it whole.

    What starts and ends a sum then finds its results in the cache. That matters where the sums are short.
    """
    survey, (nest, *_) = bench.survey, contractions
    terms = math.prod(survey.trip_count(nest.ids, name) for name in nest.sums)
    trips, size = survey.trip_count(nest.ids, loop), bench.item_bytes(nest.ids)
    result_bytes = survey.work(nest.ids[0], fixed) / terms * size
    length = max(1, int(host.cpu().l2_bytes / 2 / (result_bytes / trips)) // _LONG_LOOP) * _LONG_LOOP
    is_short = terms <= _SHORT_SUM and not survey.coupled_loops(nest.ids[0], fixed)
    return length if is_short and survey.is_instruction_loop(nest.ids, loop) and trips >= 8 * length else None


def solvers_in(bench: Workbench) -> list[tuple[str, Ids]]:
    """Return the outermost nests that look like triangular solvers, each with its loop.

    That loop carries a dependence, is long enough for blocks, and is coupled to another in a nest of three.
    """
    survey = bench.survey
    return [
        (loop, ids)
        for loop, ids in survey.nests(bench.ids, ())
        if loop and len(ids) <= MOST_INSTRUCTIONS_CUT and survey.trip_count(ids, loop) >= _SHORTEST_SOLVER
        if any(len(survey.loops(key)) == 3 and loop in survey.coupled_loops(key, ()) for key in ids)
        if not (survey.is_irregular(ids, loop) or survey.graph.is_parallel(ids, loop, ()))
    ]
