"""Rules that strip-mine a parallel outer loop and move the strip inwards: as vectors, unrolled, or as a tile's side."""

from __future__ import annotations

import math
from collections.abc import Sequence

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref
from kernelgen.analysis.strides import Stride
from kernelgen.api.transforms import add_prefetch
from kernelgen.autoschedule.costs import CostModel
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.loops import (
    Reuse,
    can_vectorize,
    has_library_calls,
    heaviest,
    is_short_nest,
    moving_refs,
    reuse_of,
    should_vectorize,
    strided_share,
)
from kernelgen.autoschedule.sums import try_make_reductions
from kernelgen.autoschedule.survey import Survey, is_indexed_by, unique_refs
from kernelgen.autoschedule.triangles import find_pivot
from kernelgen.autoschedule.workbench import Workbench, match_ids
from kernelgen.ir.expr import variables
from kernelgen.legality.tagged import LONGEST_STRIP, span_of

_TRANSPOSE_TILE = 32
_LEEWAY = 1.125
_MOST_JAMMED_INSTRUCTIONS = 12
# The CPU overlaps recurrences with fewer steps by itself.
_SHORT_RECURRENCE = 32


def vectorize_outer_loop(bench: Workbench, ids: Ids, loop: str, fixed: Loops, may_thread: bool) -> None:
    """Vectorise a parallel loop that is not innermost, by moving a strip of it inside all the others.

    The strip is long where it streams an array from memory, and short where its values can stay in registers.
    """
    survey, lanes = bench.survey, bench.lanes(ids)
    heavy, length = heaviest(survey, ids, fixed), survey.trip_count(ids, loop)
    streams = [
        ref
        for ref in moving_refs(survey, heavy, loop)
        if survey.innermost(ref.instruction.id) != loop or len(variables(*ref.index)) > 1
    ]
    tables = [ref for ref in streams if survey.stride(ref, loop) == Stride.STRIDED and reuse_of(survey, ref, loop)]
    is_short = is_short_nest(survey, survey.ids_in(ids, loop), (*fixed, loop))
    if streams and not (tables or is_short or length <= 4 * lanes or survey.reduces_over(ids, loop)):
        _vectorize_in_long_strips(bench, ids, loop, fixed, streams, may_thread)
        return

    if is_short or len(ids) > _MOST_JAMMED_INSTRUCTIONS or length < 6 * lanes:
        vectors = 1
    else:
        vectors = 4 if length >= 32 * lanes and len(heavy) <= 2 else 2
    halves = bench.split(loop, min(LONGEST_STRIP, lanes * vectors), "g.0" if may_thread else None, "vec")
    if is_short:
        for inner in dict.fromkeys(name for key in ids for name in survey.loops_inside(key, (*fixed, loop))):
            if all(span_of(survey.domain(key), inner) for key in survey.ids_in(ids, inner)):
                bench.tag(inner, "unr")
    for ref in unique_refs(tables):
        copy_transposed(bench, ids, ref, loop, halves, fixed)


def copy_transposed(bench: Workbench, ids: Ids, ref: Ref, loop: str, halves: tuple[str, str], fixed: Loops) -> None:
    """Copy an operand so that it is contiguous along `loop`, which has been split into `halves`."""
    survey = bench.survey
    strips, lanes = halves
    others = [name for name in survey.loops_inside(ref.instruction.id, (*fixed, loop)) if is_indexed_by(ref, name)]
    readers = [key for key in ids if any((r.name, r.index) == (ref.name, ref.index) for r in survey.refs(key))]
    is_whole = reuse_of(survey, ref, loop) is Reuse.WHOLE
    sweep = ",".join([strips, *others, lanes] if is_whole else [*others, lanes])
    space = "global" if is_whole else None
    bench.apply(add_prefetch, ref.name, sweep, layout="loops", temporary_address_space=space, within=match_ids(readers))
    bench.decide("transposed copy", [loop], f"{survey.shown(ref)} is copied so that {loop} walks along it")


def _is_reread(survey: Survey, ref: Ref, loop: str, fixed: Loops) -> bool:
    """Return whether some loop of a nest, other than `loop`, repeats an access."""
    return not all(is_indexed_by(ref, each) for each in survey.loops_inside(ref.instruction.id, (*fixed, loop)))


def _vectorize_in_long_strips(
    bench: Workbench, ids: Ids, loop: str, fixed: Loops, streams: Sequence[Ref], may_thread: bool
) -> None:
    survey, lanes = bench.survey, bench.lanes(ids)
    length = survey.trip_count(ids, loop)
    # Sums in an array would share a cache line with the next thread's, unless they stay in registers.
    accumulators = [
        ref
        for key in heaviest(survey, ids, fixed)
        for ref in survey.refs(key)
        if ref.is_write and survey.stride(ref, survey.innermost(key)) == Stride.STILL
    ]
    is_short = may_thread and any(survey.stride(ref, loop) != Stride.STILL for ref in accumulators)
    # A short strip of rows that are read again and again stays in the L1 cache.
    is_short |= bool(accumulators) and all(_is_reread(survey, ref, loop, fixed) for ref in streams)
    longest = bench.choices.strip * lanes or (LONGEST_STRIP if is_short else 128 * lanes)
    strips = math.ceil(length / longest)
    if may_thread or strips > 1:
        # Round up to an even number.
        strips += strips % 2
    # A loop that is a little longer than expected must not need one more strip.
    most = length if is_short or not may_thread else length * _LEEWAY
    strip_length = max(lanes, lanes * math.ceil(most / strips / lanes))
    outer, inner = bench.split(loop, strip_length, "g.0" if may_thread else None, "vec")
    # A prefetch would reach past the strip, into another thread's.
    bench.streams_memory &= not may_thread
    for chain in dict.fromkeys(survey.loops_inside(key, (*fixed, loop)) for key in survey.ids_in(ids, loop)):
        if chain:
            bench.prioritize([outer, *chain, inner])


def _is_plain_sum(survey: Survey, key: str) -> bool:
    """Return whether an instruction sums contiguous terms, which the C compiler vectorises if it may regroup them."""
    instruction, last = survey.instruction(key), survey.innermost(key)
    is_sum = isinstance(instruction.expression, p.Sum) and instruction.assignee in instruction.expression.children
    strides = [survey.stride(ref, last) for ref in survey.refs(key)]
    return is_sum and strides[-1] == Stride.STILL and Stride.STRIDED not in strides


def _try_unroll_and_jam(bench: Workbench, ids: Ids, loop: str, fixed: Loops, may_thread: bool) -> bool:
    """Interleave several iterations of a parallel loop, to hide the latency of the recurrences inside it."""
    survey, factor = bench.survey, bench.choices.jam
    if (
        survey.is_irregular(ids, loop)
        or len(ids) > _MOST_JAMMED_INSTRUCTIONS
        or factor < 2
        or survey.trip_count(ids, loop) < 2 * factor
    ):
        return False
    heavy = heaviest(survey, ids, fixed)
    if survey.reduces_over(ids, loop) or any(loop in survey.coupled_loops(key, fixed) for key in heavy):
        return False
    if all(survey.work(key, (*fixed, loop)) < _SHORT_RECURRENCE for key in heavy):
        return False
    if bench.kernel.options.fastmath and all(_is_plain_sum(survey, key) for key in heavy):
        return False
    # Calls of math functions do not overlap, but lanes can share one.
    if has_library_calls(survey, heavy):
        return False
    bench.split(loop, factor, "g.0" if may_thread else None, "ilp")
    return True


def _try_jamming_sums(bench: Workbench, ids: Ids, loop: str, fixed: Loops, may_thread: bool) -> bool:
    """Run a few long sums along memory side by side, in vectors. They share an operand, as a matrix's rows do."""
    survey, heavy = bench.survey, heaviest(bench.survey, ids, fixed)
    factor, (inner, *deeper) = bench.choices.jam // len(heavy), survey.loops_inside(heavy[0], (*fixed, loop))
    refs = moving_refs(survey, heavy, inner)
    is_long = survey.trip_count(ids, inner) >= 16 * bench.lanes(ids) and survey.trip_count(ids, loop) >= 8 * factor
    is_plain = not (deeper or survey.coupled_loops(heavy[0], fixed) or survey.is_irregular(ids, loop))
    if factor < 2 or not (is_long and is_plain) or any(survey.loops(key) != survey.loops(heavy[0]) for key in heavy):
        return False
    if all(is_indexed_by(ref, loop) for ref in refs) or not survey.is_instruction_loop(ids, loop):
        return False
    if survey.reduces_over(ids, loop) or strided_share(survey, heavy, inner) or not can_vectorize(bench, ids, inner):
        return False
    is_parallel = survey.graph.is_parallel(ids, inner, (*fixed, loop))
    if not (survey.reduces_over(ids, inner) if is_parallel else try_make_reductions(bench, ids, inner, (*fixed, loop))):
        return False
    bench.split(loop, factor, "g.0" if may_thread else None, "ilp")
    bench.tag(inner, "vec")
    # The CPU's own prefetcher does better with several rows at once.
    bench.streams_memory = False
    return True


def _try_transpose_tiles(bench: Workbench, ids: Ids, loop: str, inner: str, may_thread: bool) -> bool:
    """Tile two parallel loops in squares, if some access is contiguous in the outer one and strided in the inner."""
    survey = bench.survey
    refs = moving_refs(survey, ids, loop)
    transposed = [
        ref
        for ref in refs
        if (survey.stride(ref, loop), survey.stride(ref, inner)) == (Stride.CONTIGUOUS, Stride.STRIDED)
    ]
    if not transposed or min(survey.trip_count(ids, each) for each in (loop, inner)) < 4 * _TRANSPOSE_TILE:
        return False
    rows, row = bench.split(loop, _TRANSPOSE_TILE, "g.0" if may_thread else None)
    columns, column = bench.split(inner, _TRANSPOSE_TILE)
    bench.prioritize([rows, columns, row, column])
    name = transposed[0].name
    bench.decide(
        "transposition",
        (loop, inner),
        f"{loop}, {inner} are tiled {_TRANSPOSE_TILE} by {_TRANSPOSE_TILE}, since {name} is walked across",
    )
    return True


def _is_best_for_vectors(bench: Workbench, ids: Ids, loop: str, fixed: Loops, vectorizable: set[str]) -> bool:
    """Return whether vectors along `loop` beat those along any of the inner loops that are `vectorizable`."""
    survey, lanes, inside = bench.survey, bench.lanes(ids), (*fixed, loop)
    heavy = heaviest(survey, ids, fixed)
    if any(not survey.reduces_over(ids, inner) and survey.trip_count(ids, inner) >= lanes for inner in vectorizable):
        return False
    if not (
        survey.is_instruction_loop(ids, loop)
        and can_vectorize(bench, ids, loop)
        and should_vectorize(bench, heavy, loop)
    ):
        return False
    if is_short_nest(survey, ids, inside):
        return True
    if any(vectorizable.isdisjoint(survey.loops_inside(key, inside)) for key in heavy):
        costs = CostModel(bench, ids, fixed)
        tables = {ref.name for ref in moving_refs(survey, heavy, loop) if reuse_of(survey, ref, loop)}
        is_in_doubt = bool(tables) or survey.trip_count(ids, loop) < lanes
        return not is_in_doubt or costs.vectorised(ids, loop, tables) < costs.without_vectors_on(ids, inside)
    # Vectors along a sum end in a reduction across their lanes.
    innermost_loops = set(map(survey.innermost, heavy))
    return all(survey.reduces_over(ids, last) for last in innermost_loops) and (
        all(survey.trip_count(ids, last) < 4 * lanes for last in innermost_loops)
        or strided_share(survey, heavy, loop) == 0
    )


def move_inwards(bench: Workbench, ids: Ids, loop: str, fixed: Loops, may_thread: bool) -> bool:
    """Apply the first rule of this module that fits a parallel outer loop, and return whether one did."""
    survey, inside = bench.survey, (*fixed, loop)
    heavy = heaviest(survey, ids, fixed)
    innermost_loops = dict.fromkeys(map(survey.innermost, heavy))
    last, *other_innermost = innermost_loops
    if loop in innermost_loops:
        return False
    around = {
        n: survey.loops(key)[: survey.loops(key).index(n)] for key in heavy for n in survey.loops_inside(key, inside)
    }
    parallel = {
        n for n, outer in around.items() if survey.graph.is_parallel(ids, n, outer) and survey.trip_count(ids, n) >= 4
    }
    if any(find_pivot(survey, survey.ids_in(ids, n), n, outer) for n, outer in around.items() if n not in parallel):
        return False
    vectorizable = {inner for inner in parallel if should_vectorize(bench, heavy, inner)}
    if _is_best_for_vectors(bench, ids, loop, fixed, vectorizable):
        vectorize_outer_loop(bench, ids, loop, fixed, may_thread)
        return True
    if _try_jamming_sums(bench, ids, loop, fixed, may_thread):
        return True
    if (
        not other_innermost
        and last in parallel - vectorizable
        and all(survey.loops_inside(key, inside) == (last,) for key in ids)
    ):
        return not survey.reduces_over(ids, last) and _try_transpose_tiles(bench, ids, loop, last, may_thread)
    has_recurrences = all(len(survey.loops_inside(key, inside)) == 1 for key in heavy) and parallel.isdisjoint(
        innermost_loops
    )
    return has_recurrences and _try_unroll_and_jam(bench, ids, loop, fixed, may_thread)
