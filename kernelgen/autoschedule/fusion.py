"""Fusing neighbouring nests that share arrays, so that values stay in cache and temporaries shrink."""

from __future__ import annotations

from itertools import pairwise

import pymbolic.primitives as p

from kernelgen.analysis.conflicts import FIRST, SECOND, conflict_region, same
from kernelgen.analysis.strides import Stride
from kernelgen.api.transforms import rename_iname
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.survey import Survey, unique_refs
from kernelgen.autoschedule.workbench import Workbench
from kernelgen.ir.affine import region_of


def gains_from_fusion(survey: Survey, earlier: tuple[str, Ids], later: tuple[str, Ids], fixed: Loops) -> bool:
    """Return whether two loops, each given with its instructions, nest alike and walk some array alike."""

    def has_inner_loops(ids: Ids) -> bool:
        return any(len(survey.loops_inside(key, fixed)) > 1 for key in ids)

    def strides(loop: str, ids: Ids) -> set[tuple[str, Stride]]:
        accesses = ((ref.name, survey.stride(ref, loop)) for key in ids for ref in survey.refs(key))
        return {(name, stride) for name, stride in accesses if stride != Stride.STILL}

    return has_inner_loops(earlier[1]) == has_inner_loops(later[1]) and bool(strides(*earlier) & strides(*later))


def can_fuse(survey: Survey, earlier: tuple[str, Ids], later: tuple[str, Ids], fixed: Loops) -> bool:
    """Return whether two loops are parallel, stay so if they are fused, and have about the same length."""
    (first_loop, first_ids), (second_loop, second_ids) = earlier, later
    if any(
        survey.reduces_over(ids, loop) or not survey.graph.is_parallel(ids, loop, fixed)
        for loop, ids in (earlier, later)
    ):
        return False
    lengths = [survey.max_trips(ids[0], loop) for loop, ids in (earlier, later)]
    if not (lengths[0] and lengths[1]) or abs(lengths[0] - lengths[1]) > 4:
        return False

    # The pairs of iterations that would be different iterations of the fused loop.
    differs = p.Comparison(p.Variable(first_loop + FIRST), "!=", p.Variable(second_loop + SECOND))
    carried = region_of(differs) & same(fixed) & survey.kernel.assumed
    return all(
        (conflict_region(first, second) & carried).is_empty
        for first, second in survey.graph.conflict_pairs((*first_ids, *second_ids))
        if first.instruction.id in first_ids and second.instruction.id in second_ids
    )


def fuse(bench: Workbench, loop: str, other: str) -> None:
    """Merge the loop `other` into `loop`."""
    bench.apply(rename_iname, other, loop, existing_ok=True)
    bench.decide("fusion", (loop, other), f"{other} is fused with {loop}")
    bench.resurvey()


def try_fusing_all(bench: Workbench, ids: Ids, fixed: Loops) -> bool:
    """Fuse the nests inside `fixed` into one, as far as they can be. Return whether one is left."""
    while len(nests := bench.survey.nests(ids, fixed)) > 1:
        (first, first_ids), (second, second_ids), *_ = nests
        if not (first and second and can_fuse(bench.survey, (first, first_ids), (second, second_ids), fixed)):
            return False
        fuse(bench, first, second)
    return True


def _is_pointwise(survey: Survey, ids: Ids) -> bool:
    """Return whether some instructions use one element of each array, as a copy back or an update in place does."""
    refs = unique_refs(ref for key in ids for ref in survey.refs(key))
    return len({ref.name for ref in refs}) == len(refs)


def fuse_pointwise_sweeps(bench: Workbench, ids: Ids, fixed: Loops) -> None:
    """In a time tile, fuse each pointwise row with the row in front of it, whose operands are still in the L1 cache.

    A stencil would have to wait for the stores of the row that it is fused with.
    """
    for (first, first_ids), (second, second_ids) in pairwise(bench.survey.nests(ids, fixed)):
        survey = bench.survey
        if not (first and second and _is_pointwise(survey, second_ids)):
            continue
        are_rows = all(len(survey.loops_inside(key, fixed)) == 1 for key in (*first_ids, *second_ids))
        if are_rows and can_fuse(survey, (first, first_ids), (second, second_ids), fixed):
            fuse(bench, first, second)
            fuse_pointwise_sweeps(bench, ids, fixed)
            return
