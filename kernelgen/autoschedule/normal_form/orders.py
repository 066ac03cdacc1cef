"""Loop interchange: the loops over a result's elements nest as its axes lie in memory, in C order or Fortran's."""

from __future__ import annotations

from kernelgen.analysis.strides import Stride
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.survey import Survey, unique_refs
from kernelgen.autoschedule.workbench import Workbench
from kernelgen.ir.expr import variables

_SHORTEST_INNER_LOOP = 8


def _band(survey: Survey, ids: Ids, fixed: Loops) -> Loops:
    """Return the outermost loops that hold all these instructions, and of which each indexes what they write."""
    band: list[str] = []
    axes = [axis for key in ids for ref in survey.refs(key) if ref.is_write for axis in survey.memory_index(ref)]
    accumulates = all(i.accumulates for i in map(survey.instruction, ids))
    for loop in survey.loops_inside(ids[0], fixed):
        is_shared = all(loop in survey.instruction(key).loops for key in ids)
        if not (is_shared and (accumulates or loop in variables(*axes)) and survey.max_trips(ids[0], loop)):
            break
        band.append(loop)
    return tuple(band)


def _best_order(survey: Survey, ids: Ids, band: Loops, streams_memory: bool) -> Loops:
    """Return a band with the loop innermost that the fewest accesses cross rows along."""
    refs = unique_refs(ref for key in ids for ref in survey.refs(key))

    def crossings(loop: str) -> int:
        return sum(survey.stride(ref, loop) == Stride.STRIDED and survey.step(ref, loop) is None for ref in refs)

    def slowness(loop: str) -> int:
        indices = (reversed(survey.memory_index(ref)) for ref in refs)
        return sum(k for index in indices for k, axis in enumerate(index) if loop in variables(axis))

    order = tuple(sorted(band, key=slowness, reverse=True))
    # A short loop is worth having innermost only if that saves passes over main memory.
    is_long = streams_memory or survey.trip_count(ids, order[-1]) >= _SHORTEST_INNER_LOOP
    return order if is_long and 2 * crossings(order[-1]) < crossings(band[-1]) else band


def nest_in_memory_order(bench: Workbench, ids: Ids, fixed: Loops) -> None:
    """Interchange the bands of parallel loops, or of loops that all carry dependences, in the nests inside `fixed`."""
    for loop, nest in bench.survey.nests(ids, fixed):
        if not loop:
            continue
        survey = bench.survey
        band = _band(survey, nest, fixed)
        if len(band) > 1 and (order := _best_order(survey, nest, band, bench.streams_memory)) != band:
            are_alike = len({survey.graph.is_parallel(nest, each, fixed) for each in band}) == 1
            if are_alike and not survey.is_irregular(nest, loop) and survey.graph.is_permutable(nest, band, fixed):
                with bench.trial() as trial:
                    bench.permute(band, order)
                    bench.decide("interchange", band, f"{', '.join(band)} nest as {', '.join(order)}, along memory")
                    bench.resurvey()
                    trial.is_kept = True
                continue
        nest_in_memory_order(bench, nest, (*fixed, loop))
