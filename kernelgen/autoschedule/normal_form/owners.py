"""Turning a solver into the left-looking one by rows, in which each element takes all its updates in one go.

    for k: a[i,k] /= a[k,k]                   for i, j: a[i,j] -= a[i,k]*a[k,j] for all k
           a[i,j] -= a[i,k]*a[k,j]     ->               a[i,j] /= a[j,j] if j < i

Each instruction goes into the loops of the element that *owns* it. The updates of an element keep their order.
"""

from __future__ import annotations

from itertools import groupby

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref
from kernelgen.api.transforms import (
    affine_map_inames,
    duplicate_inames,
    merge_instructions,
    move_instructions,
    rename_iname,
)
from kernelgen.autoschedule.contractions import Contraction, contractions_in, solvers_in
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.survey import Survey
from kernelgen.autoschedule.workbench import Workbench, match_ids
from kernelgen.ir.expr import substitute, variables


def _driving_loops(survey: Survey, ref: Ref) -> Loops:
    """Return the loop that indexes each axis of a reference, or () unless each has exactly one."""
    loops = [variables(axis).intersection(ref.scope.loops) for axis in survey.memory_index(ref)]
    return tuple(min(each) for each in loops) if all(len(each) == 1 for each in loops) else ()


def _owner(survey: Survey, ids: Ids, key: str, array: str) -> Loops:
    """Return the loops that index the element of `array` which an instruction works towards, or () if there is none.

    That is the next one to be written in the same iterations, or else one that is read there.
    """
    loops = set(survey.loops(key))
    later = (ref for other in ids[ids.index(key) :] for ref in survey.refs(other) if ref.is_write)
    store = next((ref for ref in later if ref.name == array and loops >= set(ref.scope.loops)), None)
    if store and (store.instruction.id == key or _driving_loops(survey, store)):
        return _driving_loops(survey, store)
    beside = (ref for other in ids if set(survey.loops(other)) == loops for ref in survey.refs(other))
    owners = (_driving_loops(survey, ref) for ref in beside if ref.name == array)
    return next((owner for owner in owners if set(owner) == loops), ())


def _move_to_owner(bench: Workbench, body: Ids, owner: Loops, common: Loops) -> None:
    """Put some instructions in the loops `common`, in place of those of their owner. Their other loops go inside."""
    survey = bench.survey
    others = (loop for key in body for loop in survey.loops(key) if loop not in owner)
    own = {loop: bench.fresh(f"{loop}_own") for loop in dict.fromkeys((*owner, *others))}
    bench.apply(duplicate_inames, ",".join(own), match_ids(body), ",".join(own.values()))
    outer = [own[loop] for loop in dict.fromkeys(owner)]
    for nest in sorted(dict.fromkeys(map(survey.loops, body)), key=len):
        present = next(i.loops for i in bench.kernel.instructions if set(i.loops) == {own[loop] for loop in nest})
        bench.permute(present, [*outer, *(loop for loop in present if loop not in outer)])
    if len(outer) == 1:
        # The diagonal gets a second loop, of one iteration.
        diagonal, outer = outer[0], [bench.fresh(f"{owner[0]}_{axis}") for axis in ("row", "column")]
        bench.apply(affine_map_inames, diagonal, ",".join(outer), [f"{loop} = {diagonal}" for loop in outer])
    for loop, name in zip(outer, common, strict=True):
        bench.apply(rename_iname, loop, name, existing_ok=True)


def _renest(bench: Workbench, ids: Ids, nest: Contraction) -> bool:
    """Put a solver's instructions in the loops of their owners. Return whether that is possible, and a change."""
    survey = bench.survey
    stores = (ref for key in ids[ids.index(nest.ids[0]) :] for ref in survey.refs(key) if ref.is_write)
    array = next((ref.name for ref in stores if len(survey.memory_index(ref)) == 2), "")
    owners = {key: _owner(survey, ids, key, array) for key in ids}
    if not all(len(owner) == 2 for owner in owners.values()) or survey.loops(nest.ids[0])[:2] == owners[nest.ids[0]]:
        return False
    is_right_looking = survey.loops(nest.ids[0])[0] in nest.sums
    common = tuple(bench.fresh(stem) for stem in ("row", "column"))
    for owner, body in groupby(ids, owners.__getitem__):
        _move_to_owner(bench, tuple(body), owner, common)
    if is_right_looking and nest.ids[0] != ids[0]:
        bench.apply(move_instructions, match_ids(nest.ids), before=match_ids(ids[:1]))
    text = f"{', '.join(common)} run over the elements of {array}, and each takes all its updates at once"
    bench.decide("left-looking", common, text)
    return True


def _merge_triangles(bench: Workbench, first: str, second: str) -> bool:
    """Make one contraction of two that do the same on either side of the diagonal. Return whether they do."""
    one, other = (bench.kernel.id_to_insn[key] for key in (first, second))
    same_loops = dict(zip(other.loops, map(p.Variable, one.loops), strict=False))
    if len(one.loops) != len(other.loops) or substitute(other.expression, same_loops) != one.expression:
        return False
    for old, new in zip(other.loops, one.loops, strict=True):
        if old != new:
            bench.apply(rename_iname, old, new, existing_ok=True)
    bench.apply(move_instructions, match_ids([second]), before=match_ids([first]))
    bench.apply(merge_instructions, match_ids([first, second]))
    bench.decide("merged triangles", one.loops, f"the updates of both triangles of {one.target} are one nest")
    bench.resurvey()
    return True


def nest_by_owner(bench: Workbench) -> None:
    """Make each solver left-looking, by rows, with one contraction."""
    for _, ids in solvers_in(bench):
        contractions = contractions_in(bench, ids, ())
        if [len(each.ids) for each in contractions] == [1, 1]:
            with bench.trial() as trial:
                trial.is_kept = _merge_triangles(bench, *(each.ids[0] for each in contractions))
        if len(contractions) == 1 and contractions[0].ids != ids:
            with bench.trial() as trial:
                trial.is_kept = _renest(bench, ids, contractions[0]) and bench.is_legal()
                bench.resurvey()
