"""The rule for irregular nests: run one parallel loop in the lanes of vectors, with all that is inside it."""

from __future__ import annotations

import pymbolic.primitives as p

from kernelgen.autoschedule.costs import CostModel
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.loops import Reuse, heaviest, moving_refs, reuse_of
from kernelgen.autoschedule.outer_loops import copy_transposed
from kernelgen.autoschedule.survey import unique_refs
from kernelgen.autoschedule.workbench import Workbench
from kernelgen.ir.expr import mentioned, variables
from kernelgen.legality.tagged import span_of
from kernelgen.polyhedra.region import Region

# Vectors must be estimated to be this many times as fast.
_LEAST_GAIN = 1.25
# The operations that a thread takes at a time, and the fewest such chunks, so that the threads end together.
_CHUNK_COST, _FEWEST_CHUNKS = 100_000, 32
# The most instructions that unrolling may make, and the longest loop that it takes.
_MOST_UNROLLED, _LONGEST_UNROLLED = 200, 9
_LONG_LOOP = 32


def _has_holes(domain: Region, loop: str) -> bool:
    """Return whether a domain has several pieces that `loop` tells apart."""
    return loop in domain.given(domain.hull()).names and len(domain.simplified().pieces()) > 1


def is_irregular(costs: CostModel, loop: str) -> bool:
    """Return whether a nest has what the rules for regular loops cannot judge."""
    survey, ids = costs.survey, costs.ids
    is_bounded = survey.max_trips(ids[0], loop) is not None
    # A `vec` loop that moves inwards would keep such a variable in memory, and update it by masked stores.
    selects = any(
        isinstance(each.assignee, p.Variable) and mentioned(*each.predicates) & costs.varying(loop)
        for key, each in costs.plain.items()
        if survey.innermost(key) != loop
    )
    # So would it keep an element that an inner loop updates in only some lanes, as under `if i != j`.
    selects = selects or any(
        survey.innermost(key) not in (loop, *variables(each.assignee)) and _has_holes(survey.domain(key), loop)
        for key, each in costs.plain.items()
    )
    return not is_bounded or selects or survey.is_irregular(ids, loop) or costs.has_irregular_accesses()


def has_long_parallel_loop(costs: CostModel, loop: str) -> bool:
    """Return whether a loop holds one that the rules for regular loops can vectorise, if need be by transposing."""
    survey, inside = costs.survey, (*costs.fixed, loop)
    return any(
        inner is not None
        and survey.is_instruction_loop(nest, inner)
        and survey.trip_count(nest, inner) >= _LONG_LOOP
        and survey.graph.is_parallel(nest, inner, inside)
        for inner, nest in survey.nests(costs.ids, inside)
    )


def pays(costs: CostModel, loop: str) -> bool:
    """Return whether a nest is fastest with its outermost loop, which must be parallel, in the lanes."""
    ids = costs.ids
    if not costs.has_small_private_arrays(loop):
        return False
    return _LEAST_GAIN * costs.vectorised(ids, loop) < costs.without_vectors_on(ids, (*costs.fixed, loop))


def unroll_short_loops(bench: Workbench, ids: Ids, fixed: Loops) -> None:
    """Unroll the loops inside `fixed` that have a few iterations, as far as that leaves the code short."""
    survey = bench.survey
    for loop, nest in survey.nests(ids, fixed):
        if not loop:
            continue
        inner = {(key, name) for key in nest for name in survey.loops_inside(key, fixed)}
        spans = [span_of(survey.domain(key), name) for key, name in inner]
        is_short = all(span and span <= _LONGEST_UNROLLED for span in spans)
        is_regular = not (survey.is_irregular(nest, loop) or survey.has_exit(nest))
        if is_short and is_regular and sum(survey.work(key, fixed) for key in nest) <= _MOST_UNROLLED:
            for name in sorted({name for _, name in inner if not bench.kernel.tag(name).is_unrolled}):
                bench.tag(name, "unr")
        else:
            unroll_short_loops(bench, nest, (*fixed, loop))


def vectorize(costs: CostModel, loop: str, may_thread: bool) -> None:
    """Put a nest's outermost loop in the lanes, and with `may_thread` share it among the threads too."""
    bench, survey, ids = costs.bench, costs.survey, costs.ids
    is_innermost = all(survey.innermost(key) == loop for key in ids)
    # A `vec` loop of constant length is written out, so that its elements can stay in registers.
    is_plain = is_innermost and span_of(survey.domain(ids[0]), loop) and not survey.reduces_over(ids, loop)
    unroll_short_loops(bench, ids, (*costs.fixed, loop))
    if not may_thread:
        bench.tag(loop, "vec" if is_plain else "simd")
        return
    trips = survey.trip_count(ids, loop)
    wanted = min(_CHUNK_COST * trips / costs.vectorised(ids, loop), trips / _FEWEST_CHUNKS)
    # A multiple of any number of lanes, in any number of interleaved vectors.
    unit = bench.lanes(ids) * (8 if wanted >= 8 * bench.lanes(ids) else 2)
    # An operand that each iteration reads many times across its rows is transposed, a chunk at a time.
    tables = [
        ref
        for ref in unique_refs(moving_refs(survey, heaviest(survey, ids, costs.fixed), loop))
        if survey.step(ref, loop) is None and reuse_of(survey, ref, loop) is Reuse.STRIP
    ]
    halves = bench.split(loop, unit * (1 if tables else max(1, round(wanted / unit))), "g.0", "simd")
    for ref in tables:
        copy_transposed(bench, ids, ref, loop, halves, costs.fixed)


def try_thread_chunks(costs: CostModel, loop: str) -> Loops:
    """Give the threads chunks of a loop with short iterations, and return the two new loops. Return () for another.

    What each iteration of a threaded loop needs, such as a partial sum or a copy to undo it, is then needed less often.
    """
    bench, ids, trips = costs.bench, costs.ids, costs.survey.trip_count(costs.ids, loop)
    each = costs.without_vectors_on(ids, (*costs.fixed, loop)) / trips
    length = min(_CHUNK_COST / max(1, each), trips / _FEWEST_CHUNKS**2)
    if length < _LONG_LOOP or costs.survey.max_trips(ids[0], loop) is None:
        return ()
    halves = bench.split(loop, 1 << int(length).bit_length() - 1, "g.0")
    bench.resurvey()
    return halves
