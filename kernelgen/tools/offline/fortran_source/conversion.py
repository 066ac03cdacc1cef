"""`kernelgen emit --fortran` for a Fortran file: C for its loops, and the same Fortran with calls of that."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pytools import UniqueNameGenerator

from kernelgen.api.kernel import Kernel
from kernelgen.autoschedule.costs import THREAD_START
from kernelgen.autoschedule.entry import Threads, scheduled
from kernelgen.autoschedule.workbench import Choices
from kernelgen.errors import KernelgenError, unknown
from kernelgen.frontend.fortran.effects import Effects
from kernelgen.frontend.fortran.regions import Outcome, Partition, Region
from kernelgen.frontend.fortran.scopes import Scope
from kernelgen.frontend.fortran.source import LAST_COLUMN, Reading
from kernelgen.frontend.fortran.syntax import Other, OutsideSubset, statements_in
from kernelgen.ir.tags import TagKind
from kernelgen.runtime import host
from kernelgen.runtime.cpus import Cpu
from kernelgen.tools.offline.entries import Entry
from kernelgen.tools.offline.exports import Export, ExportSettings, exports_of
from kernelgen.tools.offline.fortran import comments
from kernelgen.tools.offline.fortran_source.calls import C_SUPPORT, RegionCall
from kernelgen.tools.offline.fortran_source.loading import read_files
from kernelgen.tools.offline.fortran_source.rewriting import Rewriting
from kernelgen.tools.offline.fortran_source.short_calls import is_border
from kernelgen.tools.offline.headers import identifier
from kernelgen.tools.offline.layout import c_file
from kernelgen.tools.offline.loading import Definition, LocatedError
from kernelgen.tools.offline.options import BuildOptions, FortranModule
from kernelgen.tools.offline.sources import banner_for, files_for

Result = TypeVar("Result")

_LONGEST_STEM = 40
# For the user's parallel loops. The loops around those leave the arrays in all threads' caches, so threads pay sooner.
_THREAD_THRESHOLD = 2000


class _Rejected(Exception):
    """A region must stay Fortran after all."""

    def __init__(self, region: Region, reason: str) -> None:
        self.region, self.reason = region, reason


@dataclass(frozen=True)
class _RegionDefinition(Definition):
    region: Region

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except KernelgenError as error:
            raise _Rejected(self.region, " ".join(str(error).split())) from error


def _has_lost_threads(region: Region, kernel: Kernel) -> bool:
    """Return whether a loop that OpenMP runs on threads has none in a schedule."""
    threaded = {
        i.written_id for i in kernel.ir.instructions if any(kernel.ir.tag(n).kind is TagKind.GROUP for n in i.all_loops)
    }
    present = {instruction.written_id for instruction in kernel.ir.instructions}
    bodies = ({i.id for i in region.kernel.instructions if loop in i.loops} & present for loop in region.parallel_loops)
    return any(body and body.isdisjoint(threaded) for body in bodies)


def _notes_on(routine: Scope, outcome: Outcome) -> Iterator[str]:
    """Yield what of a routine stays Fortran, with each reason once."""
    subject = f"a loop of {routine.name} stays Fortran" if outcome.regions else f"{routine.name} stays Fortran"
    reasons = {refusal.reason: refusal.place for refusal in reversed(outcome.refusals)}
    if not reasons and (other := next((s for s in statements_in(routine.body) if isinstance(s, Other)), None)):
        subject = f"{routine.name} stays Fortran{' around its loops' * bool(outcome.regions)}"
        reasons = {other.reason: other.line.place}
    elif not (reasons or outcome.regions) and routine.line:
        reasons = {"it has no long loop": routine.line.place}
    for reason, place in reversed(reasons.items()):
        assert place
        yield f"{place.source}:{place.line}: note: {subject}: {' '.join(reason.split())}"


class Conversion:
    """Converts the routines `names` of a file, or all of them if there are no names."""

    def __init__(self, path: Path, reading: Reading, names: Sequence[str], settings: ExportSettings) -> None:
        self.path, self.reading, self.settings = path, reading, settings
        # The directives stay in the emitted text, so the code that goes with them must stay too.
        self.sources = read_files(path, replace(reading, has_openmp=True))
        routines, effects = list(self.sources.main.routines()), Effects()
        known = [routine.name for routine in routines]
        if strays := [name for name in names if name not in known]:
            raise LocatedError(path, None, unknown("routine", strays[0], known))
        self.partitions = {each: Partition(each, effects) for each in routines if each.name in names or not names}
        self.outcomes: dict[Scope, Outcome] = {routine: each.outcome() for routine, each in self.partitions.items()}
        self._schedules: dict[tuple[Region, Cpu], Kernel] = {}
        for routine, outcome in self.outcomes.items():
            if outcome.dissolved and outcome.regions[1:] and not names and all(map(is_border, outcome.regions)):
                reason = "its loops are too short to gain, and one parallel region serves them all"
                self.outcomes[routine] = Outcome(refusals=[OutsideSubset(reason, outcome.regions[0].place)])

    @property
    def regions(self) -> list[Region]:
        return [region for outcome in self.outcomes.values() for region in outcome.regions]

    def _definitions(self) -> Iterator[_RegionDefinition]:
        fresh = UniqueNameGenerator()
        for region in self.regions:
            words = dict.fromkeys((self.path.stem.lower(), region.routine.name))
            stems = (identifier(word)[:_LONGEST_STEM] for word in words)
            name = fresh(f"{'_'.join(stems).removeprefix('kg_')}_line{region.place.line}")
            yield _RegionDefinition(
                region.routine.name, Kernel(replace(region.kernel, name=name)), self.path, region.place.line, region
            )

    def _scheduled(self, export: Export, region: Region) -> Kernel:
        if (key := (region, host.cpu())) not in self._schedules:
            threshold = _THREAD_THRESHOLD if region.parallel_loops else THREAD_START
            threads, sizes = Threads(requested=region.parallel_loops, threshold=threshold), export.sizes
            with export.definition.blamed():
                kernel = scheduled(export.kernel, "c", sizes, Choices(), threads=threads, may_be_cached=not sizes)
            if _has_lost_threads(region, kernel):
                why = next((each.text for each in kernel.decisions if each.rule in ("in order", "limit")), "")
                raise _Rejected(
                    region, f"OpenMP gives it threads, and kernelgen cannot prove that right{': ' * bool(why)}{why}"
                )
            self._schedules[key] = kernel
        return self._schedules[key]

    def _exports(self) -> list[Export]:
        definitions = list(self._definitions())
        if self.settings.dtypes or not all(type(value) is int for value in self.settings.fixed.values()):
            raise LocatedError(
                self.path, None, "Fortran's declarations give the dtypes, and --fix takes only integers here"
            )
        exports = exports_of(definitions, replace(self.settings, is_automatic=False)) if definitions else []
        return [
            replace(
                e,
                kernel=self._scheduled(e, d.region) if self.settings.is_automatic else e.kernel,
                joins_team=d.region.joins_team,
                may_be_short=True,
            )
            for d, e in zip(definitions, exports, strict=True)
        ]

    def _without_rejected(self, attempt: Callable[[], Result]) -> Result:
        """Repeat an attempt, each time with one more region left as Fortran, until it rejects none."""
        while True:
            try:
                return attempt()
            except _Rejected as rejected:
                partition = self.partitions[rejected.region.routine]
                partition.reject(rejected.region, rejected.reason)
                self.outcomes[rejected.region.routine] = partition.outcome()

    def exports(self) -> list[Export]:
        """Return the regions' kernels for the present CPU."""
        return self._without_rejected(self._exports)

    def _call(self, region: Region, entry: Entry) -> RegionCall:
        fixed = {}
        for name in region.kernel.arg_dict.keys() - entry.routine.export.kernel.arg_dict.keys():
            keys = (f"{entry.name}.{name}", f"{region.routine.name}.{name}", name)
            fixed[name] = next(self.settings.fixed[key] for key in keys if key in self.settings.fixed)
        return RegionCall(region, entry, dict(sorted(fixed.items())))

    def _fortran(self, calls: Sequence[RegionCall]) -> str:
        rewriting = Rewriting(self.sources.main.source, self.reading.line_length or LAST_COLUMN)
        for directive in (each for outcome in self.outcomes.values() for each in outcome.dissolved):
            rewriting.disable(directive)
        for statement in (each for outcome in self.outcomes.values() for each in outcome.team_calls):
            rewriting.insert_before(statement.line, (), ["!$omp parallel"])
            rewriting.insert_after(statement.end, 0, ["!$omp end parallel"], statement.line)
        for call in calls:
            (first, *_), last = call.region.statements, call.region.statements[-1]
            on_loop = self.partitions[call.region.routine].directives.on_loop
            rewriting.insert_before(first.line, [each.directive for each in on_loop(first)], call.opening())
            rewriting.insert_after(
                last.end, max((each.end for each in on_loop(last)), default=0), call.closing(), first.line
            )
        macros = [f"It is preprocessed, with: {' '.join(self.reading.macros)}"] if self.reading.macros else []
        return rewriting.text(comments(banner_for(self.path), f"Link it with {self.path.stem}.c.", *macros))

    def files(self, options: BuildOptions) -> dict[str, str]:
        """Return the text of each file by its name."""
        if options.joins_team or options.has_workspace or options.fortran is FortranModule.INTERFACES:
            raise KernelgenError(
                "--team, --workspace and --fortran-interfaces change how routines are called, and with --fortran the "
                "callers of a Fortran file stay as they are. A team shares the loops that have `!$omp do`."
            )
        c_only = replace(options, fortran=FortranModule.NONE)
        files, entries = self._without_rejected(lambda: files_for(self.path, self._exports, c_only))
        calls = list(map(self._call, self.regions, entries))
        functions = (function for call in calls for function in call.c_functions())
        files[f"{self.path.stem}.c"] += "\n" + c_file("#include <stdbool.h>", C_SUPPORT, *functions)
        return {**files, self.path.name: self._fortran(calls)}

    def notes(self) -> Iterator[str]:
        """Yield a line for all that stays Fortran, and a summary."""
        for routine, outcome in self.outcomes.items():
            yield from _notes_on(routine, outcome)
        with_loops = [each for each in self.outcomes.values() if each.regions or each.refusals]
        whole = sum(not each.refusals for each in with_loops)
        partly = sum(bool(each.refusals and each.regions) for each in with_loops)
        left = len(with_loops) - whole - partly
        yield f"{self.path}: note: routines with loops: {whole} converted, {partly} converted in part, {left} left"
