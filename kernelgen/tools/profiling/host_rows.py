"""The rows of a profile for a host program's own code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from kernelgen.dispatch.hosted import HostVersion
from kernelgen.errors import Place
from kernelgen.frontend.host.loops import loops_of
from kernelgen.frontend.host.pipeline import PlannedProgram, plan_program
from kernelgen.frontend.python.graph import SourceLoop
from kernelgen.frontend.python.watching import Watched
from kernelgen.tools.counts.work import Work
from kernelgen.tools.profiling.advice import CHECKS_FINITE
from kernelgen.tools.profiling.report import NestProfile, in_order_of_text
from kernelgen.tools.profiling.sampling import HostNest, SampledProgram, nest_of

# With fewer samples in all, or a smaller share of them, a nest has no row of its own.
_FEWEST_SAMPLES, _LEAST_SHARE = 20, 0.01
_REST = "the rest of the host program"


def _as_notes(remarks: Iterable[tuple[Place, str]]) -> tuple[str, ...]:
    ordered = sorted(remarks, key=lambda remark: (remark[0].source, remark[0].line))
    return tuple(dict.fromkeys(f"line {place.line}, `{place.text.strip()}`: {text}" for place, text in ordered))


def _loops_in(lines: Sequence[str]) -> str:
    return f"each loop in lines {', '.join(lines)}" if len(lines) > 1 else f"the loop in line {lines[0]}"


class HostRows:
    """Makes the rows for a call with the arguments `values`, which must not have run yet."""

    def __init__(self, version: HostVersion, values: Sequence[object]) -> None:
        self._version = version
        callee, watched = version.planned.program.entry.callee, Watched(lists_are_constant=False)
        self._with_pranges: PlannedProgram | None = None
        if not version.is_as_written:
            self._with_pranges = plan_program(callee, values, watched, takes_range_for_prange=True)

    def rows(self, sampled: SampledProgram, seconds: float) -> tuple[list[NestProfile], NestProfile]:
        """Divide the host program's `seconds` into rows for its nests, and a row for the rest."""
        shares = sampled.shares()
        is_divided = sampled.sample_count >= _FEWEST_SAMPLES
        shown = [nest for nest, share in shares.items() if is_divided and share >= _LEAST_SHARE]
        rows = [self._row(nest, shares, seconds * shares[nest]) for nest in shown]
        lines = {(place.source, place.line) for row in rows for place in row.lines}
        remarks = (each for each in self._version.remarks_on_speed() if (each[0].source, each[0].line) not in lines)
        rest = seconds - sum(row.seconds for row in rows)
        return rows, NestProfile((), max(0.0, rest), title=_REST, notes=_as_notes(remarks))

    def _row(self, nest: HostNest, nests: Mapping[HostNest, object], seconds: float) -> NestProfile:
        function, planned = nest.function, self._version.planned
        blocks = [block for block in function.graph.blocks if nest_of(block, function, nests) == nest]
        loops = [block.loop for block in blocks if block.loop and block.is_header]
        lines = in_order_of_text([*(loop.place for loop in loops), *(op.place for each in blocks for op in each.ops)])
        own = {(place.source, place.line) for place in lines}
        calls = (each for each in self._version.remarks_on_calls(function) if (each[0].source, each[0].line) in own)
        has_threads = any(loop in planned.parallel_loops for loop in loops)
        causes, changes = ([], []) if has_threads else self._causes_and_changes(loops)
        return NestProfile(
            lines,
            seconds,
            Work(),
            title="" if nest.loop else f"the recursive function {function.graph.name}, outside its loops",
            threads=has_threads,
            causes=tuple(causes),
            changes=tuple(changes),
            notes=_as_notes(calls),
        )

    def _causes_and_changes(self, loops: Sequence[SourceLoop]) -> tuple[list[str], list[str]]:
        """Return why the loops of a nest run in order, from the outermost up to one that `prange` would free."""
        if not self._with_pranges:
            return [CHECKS_FINITE], []
        # The loops' lines, by their cause.
        lines: dict[str, list[str]] = defaultdict(list)
        changes = []
        for loop in loops:
            line = str(loop.place.line)
            if description := self._version.description_of_kernel(loop):
                lines[description].append(line)
            trial = self._trial_of(loop, self._with_pranges)
            if trial is None:
                kind = "does not run over a range" if loop.is_counted else "is a while loop"
                trial = f"{kind}, so it runs in order"
            lines[trial or "runs in order, as a range loop of a host program does"].append(line)
            if not trial:
                changes.append(f"for threads: write kg.prange in place of range in line {line}")
                break
        return [f"{_loops_in(its_lines)} {cause}" for cause, its_lines in lines.items()], changes

    def _trial_of(self, loop: SourceLoop, trial: PlannedProgram) -> str | None:
        """Return why a loop runs in order even as a `prange`, "" if it has threads, and None if it can be none."""
        functions = trial.program.users_functions
        twins = [(each, twin) for each in functions for twin in loops_of(each) if twin.place == loop.place]
        for function, twin in twins:
            if twin not in trial.parallel_loops:
                return next(iter(function.notes.get(twin, ())), None)
        return "" if twins else None
