"""What keeps a nest from threads or vectors, and the change that would free it.

A change is advised only after it has been tried: the kernel is scheduled with it, and the nest must gain what it lacks.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from kernelgen.analysis.accesses import Ref
from kernelgen.api.emitted_program import emitted_program
from kernelgen.api.kernel import Kernel
from kernelgen.api.transforms import assume_independent
from kernelgen.autoschedule.entry import Threads, scheduled
from kernelgen.autoschedule.sums import updates_over
from kernelgen.autoschedule.survey import Survey
from kernelgen.autoschedule.workbench import Choices
from kernelgen.dispatch.automatic import schedule_automatically
from kernelgen.dispatch.version import Version
from kernelgen.errors import KernelgenError, Place
from kernelgen.frontend.fortran.source import SUFFIXES
from kernelgen.ir.expr import Code, Print
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.tags import TagKind
from kernelgen.polyhedra.budget import budget
from kernelgen.runtime.threads import get_num_threads
from kernelgen.tools.profiling.nests import TimedNest
from kernelgen.tools.profiling.timers import features_of

THREADS, VECTORS = "threads", "vectors"
CHECKS_FINITE = "check_finite runs it in written order; profile it without that option"
_RENAMED = re.compile(r"\b(\w+?)(?:_\d+|_now|_memory)+\b")
# The words for a change, and a function that returns the scheduled kernel with it.
Change = tuple[str, Callable[[], Kernel]]


def _with_fastmath(kernel: Kernel) -> Kernel:
    return Kernel(replace(kernel.ir, options=replace(kernel.options, fastmath=True, fma=True)))


def _in_users_names(text: str, lines: Collection[Place]) -> str:
    """Undo the renaming by which a front end has made `i_0` of a second loop over `i`, as far as `lines` show it."""
    words = {word.lower() for place in lines for word in re.findall(r"\w+", place.text)}

    def original(name: re.Match[str]) -> str:
        return name[1] if name[1].lower() in words and name[0].lower() not in words else name[0]

    return _RENAMED.sub(original, text)


class Adviser:
    """Advises on the nests of a scheduled and typed kernel. `version` is given if that is a jitted function's."""

    def __init__(
        self, kernel: Kernel, target: str, sizes: Mapping[str, int], notes: Collection[str], version: Version | None
    ) -> None:
        self._kernel, self._target, self._notes, self._version = kernel, target, notes, version
        self._written = Kernel(replace(kernel.ir.written, options=kernel.options))
        self._sizes = {name: size for name, size in sizes.items() if name in self._written.ir.parameters}
        # By the words for each change that was tried, the written instructions that have each feature after it.
        self._outcomes: dict[str, Mapping[str, frozenset[str]]] = {}

    @functools.cached_property
    def _survey(self) -> Survey:
        return Survey(self._written.ir, self._sizes)

    def causes_and_changes(self, nest: TimedNest, lines: Collection[Place]) -> tuple[list[str], list[str]]:
        """Return why a nest lacks threads or vectors, and the changes that give it some."""
        # A device's lanes are its vectors, and a launch always has the threads that it asks for.
        is_device = self._target != "c"
        causes = [] if is_device else list(self._declined_threads(nest))
        features = {THREADS: nest.has_threads, VECTORS: nest.has_vectors or is_device}
        missing = [name for name, has in features.items() if not has]
        with budget("profile"):
            ids = tuple(key for key in self._survey.position if key in nest.ids)
            loops = self._loops(ids, nest) if missing else {}
            if not loops:
                return causes, []
            heaviest = max(ids, key=self._survey.work)
            conflicts = {loop: pair for loop, pair in loops.items() if pair}
            # Any loop could have the threads, but vectors are usually the innermost loop's.
            relevant = list(loops) if THREADS in missing else list(loops)[-1:]
            conflicts = {loop: pair for loop, pair in conflicts.items() if loop in relevant}
            causes += (self._conflict_text(ids, loop, *pair) for loop, pair in conflicts.items())
            causes += self._effects(ids)
        causes += self._remarks(nest, missing)

        changes = []
        for words, attempt in self._changes(conflicts):
            if gained := [name for name in missing if heaviest in self._outcome(words, attempt).get(name, ())]:
                changes.append(f"for {' and '.join(gained)}: {words}")
                missing = [name for name in missing if name not in gained]
            if not missing:
                break
        if reason := self._reason_for_no_schedule():
            causes.append(reason)
        elif conflicts and not changes:
            causes.append("no change that was tried frees it")
        elif changes and not causes:
            causes.append("it has no schedule" if self._is_unscheduled() else "its schedule does not ask for them")
        elif not causes:
            causes.append(
                f"the scheduler chose no {' or '.join(missing)} here, though its iterations may run in any order"
            )
        # A change to a kernel must name its loops as transforms know them.
        changes = [_in_users_names(each, lines) for each in changes] if self._version or self._is_fortran else changes
        return list(dict.fromkeys(_in_users_names(each, lines) for each in causes)), changes

    def _is_unscheduled(self) -> bool:
        return not self._version and not self._kernel.iname_tags and not self._kernel.decisions

    @property
    def _is_fortran(self) -> bool:
        places = self._written.ir.loop_places.values()
        return any(Path(place.source).suffix.lower() in SUFFIXES for place in places)

    # Causes.

    def _declined_threads(self, nest: TimedNest) -> Iterator[str]:
        if nest.has_threads and get_num_threads() == 1:
            yield "OpenMP is set to one thread"
        elif nest.has_threads and not nest.ran_on_threads:
            reasons = (
                ["its work was under the option thread_threshold"] if self._kernel.options.thread_threshold else []
            )
            with budget("profile"):
                refs = (ref for key in self._survey.position if key in nest.ids for ref in self._survey.refs(key))
                if any(ref.is_write and ref.depends_on_data for ref in refs):
                    reasons.append("a test of the data found that iterations may share an element")
            yield f"this call started no threads, since {' or '.join(reasons) or 'its loops were empty'}"

    def _loops(self, ids: tuple[str, ...], nest: TimedNest) -> dict[str, tuple[Ref, Ref] | None]:
        """Return the written loops of a nest's heaviest instruction, each with a conflict that it carries, if any."""
        survey = self._survey
        loops = survey.loops(max(ids, key=survey.work)) if ids else ()
        return {
            loop: survey.graph.carried_conflict(survey.ids_in(ids, loop), loop, loops[:depth])
            for depth, loop in enumerate(loops)
            if loop not in nest.outer_loops
        }

    def _depends_on_data(self, first: Ref, second: Ref) -> bool:
        """Return whether data decides a conflict. One on a scalar is certain, whatever bounds its loops have."""
        return bool(self._survey.memory_index(first)) and (first.depends_on_data or second.depends_on_data)

    def _conflict_text(self, ids: tuple[str, ...], loop: str, first: Ref, second: Ref) -> str:
        survey = self._survey
        write, other = (first, second) if first.is_write else (second, first)
        if any(each.is_exit and each.loops[-1:] == (loop,) for each in map(survey.instruction, ids)):
            return "an iteration may end its loop, so the later ones must wait for it"
        if write.instruction.id in updates_over(survey, ids, loop) and other.index == write.index:
            return f"each iteration of {loop} updates {survey.shown(write)}, in the written order"
        if self._depends_on_data(write, other):
            return f"data decides whether two iterations of {loop} touch the same element of {write.name}"
        verb = "writes" if other.is_write else "reads"
        return f"one iteration of {loop} writes {survey.shown(write)}, which another {verb} as {survey.shown(other)}"

    def _effects(self, ids: tuple[str, ...]) -> Iterator[str]:
        for expression in (self._survey.instruction(key).expression for key in ids):
            if isinstance(expression, Print):
                yield "it prints, and the scheduler keeps its lines in order"
            elif isinstance(expression, Code):
                yield "it has C text, whose effects the scheduler cannot see"

    def _remarks(self, nest: TimedNest, missing: Collection[str]) -> Iterator[str]:
        """Yield what the scheduler and the code generator have said against threads or vectors for a nest."""
        loops = {loop for each in self._kernel.instructions if each.written_id in nest.ids for loop in each.all_loops}
        for decision in self._kernel.decisions:
            is_about_vectors = decision.rule == "short row" and VECTORS in missing and loops & set(decision.loops)
            if decision.rule == "limit" or is_about_vectors:
                yield decision.text
        if VECTORS in missing:
            yield from (note for note in self._notes if note.partition(" is scalar code")[0] in loops)

    def _reason_for_no_schedule(self) -> str | None:
        """Return why the call of a jitted function did not reach the automatic scheduler, whatever its options."""
        version = self._version
        if version and version.in_order:
            return "this call ran in written order, after a check had failed or to spare a copy of its arrays"
        if version and version.version_options.options.checks_finite:
            return CHECKS_FINITE
        if version and version.has_overlaps:
            return "its arguments overlap, so it is not scheduled automatically; pass arrays that do not"
        if version and version.hints is None and not version.version_options.schedule:
            return "the call has too little work to be worth a schedule; profile a larger one"
        return None

    # Changes.

    def _changes(self, conflicts: Mapping[str, tuple[Ref, Ref]]) -> Iterator[Change]:
        """Yield the changes that are worth a try, the most harmless first."""
        version, written = self._version, self._written
        if self._reason_for_no_schedule():
            return
        # The words for what must change as well, so that the automatic scheduler has a free hand.
        first = self._way_to_automatic_schedule()
        if first:
            yield first, lambda: self._scheduled(written)
        also = f", and {first}" if first else "" if version or self._is_fortran else ", before kg.auto_schedule"
        if conflicts and not written.options.fastmath:
            how = "give jit fastmath=True" if version else "use kg.set_options(knl, fastmath=True)"
            if self._is_fortran:
                updates = (one.name for one, other in conflicts.values() if one.index == other.index)
                names = ", ".join(dict.fromkeys(updates))
                how = f"give its loop the directive !$omp parallel do, with a reduction clause for {names}"
            yield f"if sums may round differently, {how}{also}", lambda: self._scheduled(_with_fastmath(written))
        for loop, (one, other) in conflicts.items():
            if self._depends_on_data(one, other):
                how = f'use kg.assume_independent(knl, "{loop}", "{one.name}")'
                how = f"loop over {loop} with kg.prange(..., assume_independent=True)" if version else how
                words = f"if no two iterations do touch the same element, {how}{also}"
                yield words, functools.partial(self._scheduled_as_independent, loop, one.name)

    def _way_to_automatic_schedule(self) -> str:
        if not self._version:
            if self._is_unscheduled():
                return "schedule it with kg.auto_schedule(knl), or with --auto on the command line"
            is_automatic = self._kernel.decisions or self._kernel.options.thread_threshold
            return "" if is_automatic else "schedule the written kernel with kg.auto_schedule(knl)"
        options = self._version.version_options
        given = ["schedule="] * bool(options.schedule) + ["parallel=False"] * (options.settings.parallel is False)
        return f"take {' and '.join(given)} out of jit's arguments" if given else ""

    def _scheduled(self, written: Kernel) -> Kernel:
        if self._version:
            return schedule_automatically(
                written, self._version.lowered, self._target, self._version.hints or self._sizes, None
            )
        return scheduled(written, self._target, self._sizes, Choices())

    def _scheduled_as_independent(self, loop: str, array: str) -> Kernel:
        threads = Threads(requested=frozenset([loop] if self._version else []))
        return scheduled(
            assume_independent(self._written, loop, array), self._target, self._sizes, Choices(), threads=threads
        )

    def _outcome(self, words: str, attempt: Callable[[], Kernel]) -> Mapping[str, frozenset[str]]:
        if words not in self._outcomes:
            try:
                self._outcomes[words] = _features(attempt().ir, self._target)
            except KernelgenError:
                # A change that is refused frees nothing.
                self._outcomes[words] = {}
        return self._outcomes[words]


def _features(kernel: KernelIR, target: str) -> dict[str, frozenset[str]]:
    """Return the written instructions that have threads in a kernel's code, and those that have vectors."""
    if not any(tag.kind in (TagKind.GROUP, TagKind.LANE) or tag.is_vector for tag in kernel.iname_tags.values()):
        return {}
    with_threads, with_vectors = features_of(emitted_program(kernel, target))
    return {THREADS: with_threads, VECTORS: with_vectors}
