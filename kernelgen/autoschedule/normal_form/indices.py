"""Aligning a triangular solver's loops, so that equal values of two loops on one axis mean the same element.

A slice `a[k+1:]` counts its loop from 0, and a back substitution counts its rows down but its terms up.
"""

from __future__ import annotations

from collections.abc import Iterator

import pymbolic.primitives as p

from kernelgen.api.transforms import (
    affine_map_inames,
    make_reduction,
    realize_reduction,
    redefine,
    simplify_indices,
    skew,
)
from kernelgen.autoschedule.contractions import solvers_in
from kernelgen.autoschedule.dependences import Ids
from kernelgen.autoschedule.sums import updates_over
from kernelgen.autoschedule.survey import Survey
from kernelgen.autoschedule.workbench import Workbench, match_ids
from kernelgen.ir.expr import Expr, substitute, variables
from kernelgen.ir.linear import difference, simplify, step_along, terms
from kernelgen.ir.printing import show


def _axes(survey: Survey, ids: Ids) -> Iterator[tuple[tuple[str, int], Expr]]:
    """Yield ((array, axis), index) for the accesses to the arrays that some instructions write, the writes first."""
    refs = sorted((ref for key in ids for ref in survey.refs(key)), key=lambda ref: not ref.is_write)
    written = {ref.name for ref in refs if ref.is_write}
    for ref in (ref for ref in refs if ref.name in written):
        yield from (((ref.name, k), axis) for k, axis in enumerate(survey.memory_index(ref)))


def _shift_to_indices(bench: Workbench, ids: Ids) -> None:
    """Make a loop `i` that stands in the index `k + i + 1` take that value."""
    survey = bench.survey
    for loop in dict.fromkeys(name for key in ids for name in survey.loops(key)):
        nest = survey.loops(survey.ids_in(ids, loop)[0])
        indices = (axis for _, axis in _axes(survey, survey.ids_in(ids, loop)) if step_along(axis, loop) == 1)
        offset = terms(difference(next(indices, p.Variable(loop)), p.Variable(loop)))
        constant = offset.pop(1, 0)
        if len(offset) == 1 and (outer := show(next(iter(offset)))) in nest[: nest.index(loop)]:
            bench.apply(skew, loop, outer, *offset.values(), offset=constant or None)
    if bench.kernel is not survey.source:
        bench.apply(simplify_indices)
        bench.resurvey()


def _free_the_order(bench: Workbench, ids: Ids, loop: str) -> bool:
    """Turn a loop's updates into a reduction, with the loop innermost. Return False if it cannot move there."""
    survey = bench.survey
    if not (updates := updates_over(survey, ids, loop)):
        return True
    nest = survey.loops(updates[0])
    if inner := nest[nest.index(loop) + 1 :]:
        bench.permute([loop, *inner], [*inner, loop])
        if not bench.is_legal():
            return False
        # A reduction is made of the written loops.
        bench.apply(redefine)
    bench.apply(make_reduction, loop, match_ids(updates))
    return True


def _mirror_like_carrier(bench: Workbench, ids: Ids, carrier: str) -> None:
    """Count down the loops that share an axis with a carrier which counts down. A sum then has to be regrouped."""
    survey = bench.survey
    axes = list(_axes(survey, ids))
    backwards = {place: axis for place, axis in axes if step_along(axis, carrier) == -1}
    mirrored = {
        axis.name: backwards[place]
        for place, axis in axes
        if place in backwards and isinstance(axis, p.Variable) and axis.name in survey.kernel.all_inames()
    }
    if not mirrored or any(variables(axis) - survey.kernel.parameters != {carrier} for axis in backwards.values()):
        return
    with bench.trial() as trial:
        if not all(_free_the_order(bench, ids, loop) for loop in mirrored):
            return
        for loop, axis in mirrored.items():
            new = bench.fresh(f"{loop}_back")
            last = simplify(substitute(axis, {carrier: 0}))
            bench.apply(affine_map_inames, loop, new, f"{new} = {show(difference(last, p.Variable(loop)))}")
        bench.apply(simplify_indices)
        bench.resurvey()
        trial.is_kept = bench.is_legal()


def align_loops(bench: Workbench) -> None:
    """Align the loops of each triangular solver, and give its reductions instructions of their own, to be cut."""
    for carrier, ids in solvers_in(bench):
        if with_sums := [key for key in ids if bench.survey.reductions(key)]:
            bench.apply(realize_reduction, ",".join(with_sums))
            bench.resurvey()
        _shift_to_indices(bench, bench.ids_in(carrier))
        _mirror_like_carrier(bench, bench.ids_in(carrier), carrier)
