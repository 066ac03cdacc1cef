"""The rows of a profile for one kernel, from its runs."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from kernelgen.api.kernel import Kernel
from kernelgen.dispatch.version import Version
from kernelgen.errors import Place
from kernelgen.ir.expr import variables
from kernelgen.runtime.device import timing_launches
from kernelgen.runtime.executable import Executable
from kernelgen.tools.counts.work import Work, WorkCounter
from kernelgen.tools.profiling.advice import Adviser
from kernelgen.tools.profiling.launches import LaunchTimers
from kernelgen.tools.profiling.nests import TimedNest, timed_nests
from kernelgen.tools.profiling.report import NestProfile, in_order_of_text
from kernelgen.tools.profiling.runs import Run, TimedExecutable
from kernelgen.tools.profiling.timers import OUTSIDE

# A nest with less than this share of the time gets no advice.
_LEAST_ADVISED = 0.01


@dataclass
class KernelRuns:
    """A kernel that ran under a profile. `version` is given if it is a jitted function's."""

    kernel: Kernel
    executable: Executable
    timed: TimedExecutable | LaunchTimers
    version: Version | None = None

    @property
    def runs(self) -> list[Run]:
        return self.timed.runs

    def timing(self) -> AbstractContextManager[None]:
        """Return a context in which the executable's calls add to `runs`."""
        return timing_launches(self.timed) if isinstance(self.timed, LaunchTimers) else nullcontext()

    @property
    def seconds(self) -> float:
        return sum(run.seconds for run in self.runs)

    @property
    def seconds_outside_nests(self) -> float:
        return sum(run.readings[OUTSIDE].seconds for run in self.runs if OUTSIDE in run.readings)

    @functools.cached_property
    def _counter(self) -> WorkCounter:
        return WorkCounter(self.executable.kernel, self.runs[0].types)

    def rows(self, total_seconds: float) -> list[NestProfile]:
        """Return a row for each nest, as part of a call that took `total_seconds`."""
        executable = self.executable
        longest = max(self.runs, key=lambda run: run.seconds)
        typed = replace(self.kernel, ir=executable.kernel).with_types(longest.types)
        adviser = Adviser(typed, executable.target, longest.sizes, self.timed.notes, self.version)
        rows = []
        for nest in timed_nests(executable.kernel, self.timed.timers, self.runs):
            row = self._row(nest, list(dict.fromkeys(self._decisions(nest))))
            if nest.seconds >= _LEAST_ADVISED * total_seconds:
                causes, changes = adviser.causes_and_changes(nest, row.lines)
                row = replace(row, causes=tuple(causes), changes=tuple(changes))
            rows.append(row)
        return rows

    def _row(self, nest: TimedNest, notes: Sequence[str]) -> NestProfile:
        work = self._work(nest)
        if work.operations is None:
            notes = [*notes, "data decides how long its loops run, so its work is not counted"]
        elif work.bytes is None:
            notes = [*notes, "data decides which elements it touches, so its bytes are not counted"]
        elif work.is_upper_bound:
            notes = [*notes, "conditions on data are counted as true, so its rates are upper bounds"]
        lines = self._lines(nest)
        title = "" if lines else f"the instructions {', '.join(sorted(nest.ids))}"
        return NestProfile(lines, nest.seconds, work, title, nest.ran_on_threads, nest.has_vectors, notes=tuple(notes))

    def _work(self, nest: TimedNest) -> Work:
        """Count a nest's work in all runs. Its bytes are those of arguments, and of arrays that other nests use too."""
        kernel = self.executable.kernel
        others = (each.dependency_names() for each in kernel.instructions if each.written_id not in nest.ids)
        arrays = set(kernel.arg_dict).union(*others)
        # How often the counted work was done at each set of sizes: once in a run, or in each step of a while loop.
        repeats: Counter[tuple[tuple[str, int], ...]] = Counter()
        steps = nest.steps if len(nest.outer_loops) == 1 else ()
        for position, run in enumerate(self.runs):
            repeats[tuple(run.sizes.items())] += steps[position] if steps else 1
        count = functools.partial(self._counter.work, ids=nest.ids, outer_loops=nest.outer_loops, arrays=arrays)
        works = (
            count({**kernel.fixed_parameters, **dict(sizes)}, is_one_step=bool(steps)) * times
            for sizes, times in repeats.items()
        )
        return functools.reduce(operator.add, works)

    def _lines(self, nest: TimedNest) -> tuple[Place, ...]:
        """Return the lines of a nest's instructions, and those of its loops' headers where a front end has any."""
        instructions = [each for each in self._counter.kernel.instructions if each.id in nest.ids]
        loops = {loop for each in instructions for loop in each.all_loops} - nest.outer_loops
        # A scheduled kernel may have come from the cache, with the places of another function's headers.
        written = self.version.lowered.kernel if self.version else self.kernel.ir.written
        headers = (place for loop, place in written.loop_places.items() if loop in loops)
        return in_order_of_text([*headers, *(each.place for each in instructions if each.place)])

    def _decisions(self, nest: TimedNest) -> Iterator[str]:
        """Yield how the scheduler has fused, tiled or reordered a nest."""
        loops = set[str]()
        for each in self.executable.kernel.instructions:
            if each.written_id in nest.ids:
                loops |= {*each.all_loops, *each.origin, *each.term_origin, *variables(*each.origin.values())}
        for decision in self.kernel.decisions:
            if decision.rule not in ("in order", "short row") and (loops - nest.outer_loops) & set(decision.loops):
                yield "the scheduler has fused its loops" if decision.rule == "fusion" else decision.text
