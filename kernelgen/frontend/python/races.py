"""The check that the `prange` loops of a function are free of races, and what is done if one is not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, refs_of
from kernelgen.analysis.types import infer_types
from kernelgen.errors import IllegalTransformError, Place
from kernelgen.frontend.python.graph import Graph
from kernelgen.frontend.python.lowering.function import Lowered
from kernelgen.frontend.python.lowering.writer import LoweringSettings, Nest, NestKind
from kernelgen.ir.instruction import Independence, Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.races import Race, find_race_as_written, racing_pairs
from kernelgen.polyhedra.budget import budget
from kernelgen.support.config import timed
from kernelgen.transform.regrouping import why_not_to_commute

Lower = Callable[[LoweringSettings], Lowered]
_ADVICE = "Use range for this loop, or make its iterations independent."
_ADVICE_FOR_SCALARS = (
    "A variable can pass from one iteration to another, or out of the loop, only as a reduction that nothing "
    "else in the loop reads: by + and -, by *, by min, by max, by |, & or ^, or by setting it to one constant."
)


class RaceFree(NamedTuple):
    lowered: Lowered
    ordered_pranges: frozenset[Place]
    # False if a proven race is left.
    is_legal: bool


def _is_exempt(kernel: KernelIR, ref: Ref, is_inner: bool) -> bool:
    """Return whether an access cannot race: it is to an accumulator, or to a scalar in an inner `prange` loop.

    An inner `prange` loop that carries scalars from one iteration to the next runs in order.
    """
    temporary = kernel.temporary_variables.get(ref.name)
    return bool(temporary and (temporary.is_accumulator or (is_inner and not temporary.shape)))


def _first_race(lowered: Lowered) -> tuple[Race, Nest] | None:
    kernel = lowered.kernel
    nests = {loop: nest for nest in lowered.nests if nest.kind is NestKind.PRANGE for loop in nest.loops}
    if not nests:
        return None
    with budget("the check of prange", IllegalTransformError), timed("check_races"):
        race = find_race_as_written(kernel, nests, lambda loop, ref: _is_exempt(kernel, ref, nests[loop].is_inner))
    return (race, nests[race.loop]) if race else None


def with_promises(lowered: Lowered, graph: Graph) -> Lowered:
    """Record for the arrays that each loop with `assume_independent=True` writes that its iterations share none."""
    kernel = lowered.kernel
    for nest in (nest for nest in lowered.nests if nest.place in graph.vouched_pranges):
        loops = tuple(map(p.Variable, nest.loops))
        body = {i.id: i for i in kernel.instructions if set(nest.loops) <= set(i.loops)}
        arrays = sorted({i.target for i in body.values() if kernel.arrays[i.target].shape})
        facts = tuple(Independence(kernel.new_independence_label(), name, loops) for name in arrays)
        kernel = kernel.with_instructions(
            replace(i, independence=i.independence + facts) if i.id in body else i for i in kernel.instructions
        )
        nest.notes.append("its independence is vouched for, not proven")
    return replace(lowered, kernel=kernel)


def with_array_reductions(lowered: Lowered) -> Lowered:
    """Free the order of the updates of each array that a `prange` loop only updates, if its iterations share elements.

    That covers `y[0] += x[i]` and `h[ix[i]] += 1`.
    """
    kernel, atomic = lowered.kernel, set[str]()
    for loop in (loop for nest in lowered.nests if nest.is_outer_prange for loop in nest.loops):
        body = [instruction for instruction in kernel.instructions if loop in instruction.loops]
        for name in sorted({instruction.target for instruction in body if kernel.arrays[instruction.target].shape}):
            users = [instruction for instruction in body if name in instruction.dependency_names()]
            updates = [replace(user, is_atomic=True).update if user.target == name else None for user in users]
            operations = {update and update[0] for update in updates}
            if len(operations) > 1 or None in operations or not _keep_their_type(kernel, users):
                continue
            refs = [ref for user in users for ref in refs_of(user, kernel) if ref.name == name]
            with budget("the check of prange", IllegalTransformError):
                if racing_pairs(kernel, refs, loop, users[0].loops[: users[0].loops.index(loop)]):
                    atomic.update(user.id for user in users)
    if not atomic:
        return lowered
    marked = (replace(i, is_atomic=True) if i.id in atomic else i for i in kernel.instructions)
    return replace(lowered, kernel=kernel.with_instructions(marked))


def _keep_their_type(kernel: KernelIR, updates: Sequence[Instruction]) -> bool:
    """Return whether `fastmath` would let some updates be regrouped. `prange` lets its reductions be so too."""
    loose = replace(kernel, options=replace(kernel.options, fastmath=True))
    types = infer_types(kernel, {}, partial=True)
    return not any(why_not_to_commute(loose, update, types) for update in updates)


def check_races(lowered: Lowered) -> None:
    """Raise IllegalTransformError if two iterations of a `prange` loop may conflict, and no inspector can tell."""
    if not (found := _first_race(lowered)):
        return
    (race, nest), kernel = found, lowered.kernel
    is_scalar = race.variable in kernel.temporary_variables and not kernel.arrays[race.variable].shape
    advice = _ADVICE_FOR_SCALARS if is_scalar else _ADVICE
    verb = "race" if race.is_proven else "may race"
    raise IllegalTransformError(f"the iterations of this prange loop {verb}\n{race.description}{advice}", nest.place)


def _places_in(lowered: Lowered, nest: Nest) -> set[Place]:
    """Return the places of a `prange` loop and of those inside it, which must not take its threads."""
    bodies = (instruction.loops for instruction in lowered.kernel.instructions if nest.loops[0] in instruction.loops)
    loops = {loop for body in bodies for loop in body[body.index(nest.loops[0]) :]}
    return {each.place for each in lowered.nests if each.kind is NestKind.PRANGE and not loops.isdisjoint(each.loops)}


def lower_without_races(graph: Graph, settings: LoweringSettings, lower: Lower) -> RaceFree:
    """Lower a function with each `prange` loop that may race as a `range`.

    A proven race is left for `check_races` to report, unless numba would run that loop in order too.
    """
    lowered = lower(settings)
    while found := _first_race(lowered):
        race, nest = found
        is_ordered_in_numba = nest.place in graph.numba_pranges and (nest.is_inner or not settings.parallel)
        if race.is_proven and not is_ordered_in_numba:
            break
        settings = replace(settings, ordered_pranges=settings.ordered_pranges | _places_in(lowered, nest))
        lowered = lower(settings)
    for nest in lowered.nests:
        if nest.kind is NestKind.FOR and nest.place in settings.ordered_pranges:
            nest.notes.append("runs in order, because the iterations of this prange loop or of one around it may race")
    return RaceFree(lowered, settings.ordered_pranges, not found)
