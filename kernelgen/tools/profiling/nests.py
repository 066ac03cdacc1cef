"""From timers to the written instructions that they have timed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import pymbolic.primitives as p

from kernelgen.ir.expr import variables
from kernelgen.ir.kernel import KernelIR
from kernelgen.tools.profiling.runs import Run
from kernelgen.tools.profiling.timers import OUTSIDE, TimedCode, Timer


@dataclass(frozen=True)
class TimedNest:
    """Some written instructions, and the time of all the loops that do their work."""

    ids: frozenset[str]
    seconds: float
    # The written loops around it, of which each iteration enters it anew.
    outer_loops: frozenset[str] = frozenset()
    has_threads: bool = False
    has_vectors: bool = False
    # Whether it did start threads. A run decides that from its sizes and its data.
    ran_on_threads: bool = False
    # If it is directly inside a `while` loop, that loop's steps in each run.
    steps: tuple[int, ...] = ()


def _outer_loops(kernel: KernelIR, ids: frozenset[str], around: Iterable[str]) -> frozenset[str]:
    """Return the written loops of some instructions whose values the scheduled loops `around` them decide."""
    known = kernel.parameters.union(around)
    written = kernel.written.id_to_insn
    return frozenset(
        loop
        for each in kernel.instructions
        if each.written_id in ids and each.written_id in written
        for loop in written[each.written_id].loops
        if variables(each.origin.get(loop, p.Variable(loop))) <= known
    )


def timed_nests(kernel: KernelIR, timers: Mapping[Timer, TimedCode], runs: Sequence[Run]) -> list[TimedNest]:
    """Return the nests in the order of the code. Timers that share an instruction make one nest.

    The copies that a schedule adds are no written instructions, and count for the nest that reads them.
    """
    groups: list[tuple[frozenset[str], list[Timer]]] = []
    for timer in (each for each in timers if each != OUTSIDE):
        ids = timer.sources.difference(*(each.sources for each in timers if each.parent == timer))
        if not ids:
            continue
        ids |= _served_by_copies(kernel, ids)
        sharing = [group for group in groups if group[0] & ids]
        position = groups.index(sharing[0]) if sharing else len(groups)
        groups = [group for group in groups if group not in sharing]
        members = [*(each for _, its_timers in sharing for each in its_timers), timer]
        groups.insert(position, (ids.union(*(its_ids for its_ids, _ in sharing)), members))

    nests = []
    for ids, members in groups:
        readings = [run.readings[timer] for run in runs for timer in members if timer in run.readings]
        codes = [timers[timer] for timer in members]
        nest = TimedNest(
            ids,
            sum(reading.seconds for reading in readings),
            _outer_loops(kernel, ids, set.intersection(*(set(code.around) for code in codes))),
            any(code.has_threads for code in codes),
            any(code.has_vectors for code in codes),
            any(reading.threaded for reading in readings),
            _steps(members, runs),
        )
        if any(reading.entries for reading in readings):
            nests.append(nest)
    return nests


def _steps(members: Sequence[Timer], runs: Sequence[Run]) -> tuple[int, ...]:
    """Return, for each run, at most how many steps of the `while` loop around some timers have entered them."""
    parent, *others = {timer.parent for timer in members}
    if not parent or parent == OUTSIDE or others or not any(run.readings[parent].steps for run in runs):
        return ()
    entries = (sum(run.readings[timer].entries for timer in members) for run in runs)
    return tuple(int(min(run.readings[parent].steps, count)) for run, count in zip(runs, entries, strict=True))


def _served_by_copies(kernel: KernelIR, ids: frozenset[str]) -> frozenset[str]:
    """Return the ids of the instructions that use the temporaries which the copies among `ids` load or store."""
    staged = {each.staged for each in kernel.instructions if each.written_id in ids and each.staged}
    return frozenset(each.written_id for each in kernel.instructions if staged & each.dependency_names())
