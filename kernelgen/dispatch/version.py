"""One version of a function: a kernel for some types, overlaps and sizes, and the way to run it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol, cast

import numpy as np

from kernelgen.api.assembly import assembly
from kernelgen.api.blame import blaming_steps, require_legal
from kernelgen.api.compilation import compile as compile_kernel
from kernelgen.api.kernel import Kernel
from kernelgen.autoschedule.quick import with_array_schedules, with_parallel_loops, with_vector_math
from kernelgen.codegen.checks import AFTER_A_FAILURE
from kernelgen.dispatch.arguments import whole_memory
from kernelgen.dispatch.automatic import (
    hints_for,
    keeps_bits_when_scheduled,
    rounded,
    schedule_automatically,
    short_sizes,
    sizes_to_schedule_for,
)
from kernelgen.dispatch.padding import padded_array
from kernelgen.errors import ArgumentError, KernelgenError
from kernelgen.frontend.python.graph import Graph
from kernelgen.frontend.python.inputs import Input
from kernelgen.frontend.python.lowering.exits import FIRST_CAPACITY, Exit, TooSmall
from kernelgen.frontend.python.lowering.function import Lowered, lower
from kernelgen.frontend.python.lowering.recipes import FromOutput, Recipe, RuntimeValues, Switch
from kernelgen.frontend.python.lowering.sizes import derived_value
from kernelgen.frontend.python.lowering.writer import LoweringSettings, NestKind
from kernelgen.frontend.python.races import check_races, lower_without_races, with_array_reductions, with_promises
from kernelgen.ir.expr import variables
from kernelgen.ir.formulas import formula
from kernelgen.ir.isl_ast import condition_of
from kernelgen.ir.kernel import KernelIR, Options
from kernelgen.ir.tags import TagKind
from kernelgen.polyhedra.budget import budget
from kernelgen.runtime.c_entry import Returned
from kernelgen.runtime.c_function import CFunction, UnbuiltFunction
from kernelgen.runtime.executable import Executable
from kernelgen.runtime.faults import CheckFailed, Hot, NotRun
from kernelgen.runtime.parts import Results
from kernelgen.support.config import LARGEST_SIZE, timed

Schedule = Callable[[Kernel], Kernel]
_RAN_IN_ORDER = "calls with little work on large arrays have run in written order, rather than save those arrays"


@dataclass(frozen=True)
class VersionOptions:
    """What the arguments of `jit` ask of each version: of its lowering, of its kernel, and of its schedule."""

    settings: LoweringSettings
    options: Options
    schedule: Schedule | None
    # Whether small calls have added up to much work, so that they are scheduled like large ones.
    is_hot: bool = False


class Profiler(Protocol):
    """Runs versions in their own place, with timers."""

    def run(self, version: Version, arguments: Mapping[str, object]) -> Results: ...

    def outside_host(self) -> AbstractContextManager[None]:
        """Return a context whose time does not count as the host program's."""


# Set during a call under `profile`.
active_profiler: ContextVar[Profiler | None] = ContextVar("active_profiler", default=None)


def _raise(taken: Exit, outputs: RuntimeValues, values: RuntimeValues) -> NoReturn:
    assert taken.error
    error = taken.error(*taken.value(outputs, values))
    error.add_note(f"raised at {taken.place}")
    raise error


class Version:
    """A function's kernel for one target and for inputs like `inputs`. It is scheduled and compiled on demand.

    A version that is `in_order` runs its loops in written order, and stops at an error just where CPython does. Any
    other only flags some errors, and then falls back on such a version to raise them.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Input],
        target: str,
        version_options: VersionOptions,
        in_order: bool = False,
    ) -> None:
        self.graph, self.inputs, self.target, self.version_options = graph, inputs, target, version_options
        self.in_order = in_order
        self.has_overlaps = any(given.shared for given in inputs)
        # Remarks for `explain` and `annotate`.
        self.notes: list[str] = []
        # The `in_order` versions that calls have fallen back on, and those of them that later calls should try first.
        self._fallbacks: list[Version] = []
        self.preferred_fallbacks: list[Version] = []
        self._checks_finite = version_options.options.checks_finite and target == "c"
        settings = replace(version_options.settings, defers_errors=not in_order, is_eager=self._checks_finite)
        self._lower_with(settings)
        # The sizes to schedule for automatically, if any, and the largest sizes that this version takes.
        self.hints: dict[str, int] | None = None
        self.limits: dict[str, int] = {}
        self._may_become_hot = False
        is_unscheduled = in_order or target == "reference" or self.has_overlaps or self._checks_finite
        if not (is_unscheduled or version_options.schedule):
            self._choose_hints(settings)
        passed = self.lowered.passed
        # The positions of the inputs that the kernel writes.
        self.written = {passed[name] for name in self.lowered.kernel.written_variables if name in passed}
        # The parameters that the schedule has fixed.
        self.fixed: dict[str, int] = {}
        if self.lowered.checks_all_indices:
            self.notes.append("checks its indices despite boundscheck=False, since its loops run on after an error")

    def _lower_with(self, settings: LoweringSettings) -> None:
        graph, options = self.graph, self.version_options
        # A user's schedule may vouch for a loop, and a device or an emitted file would hide that one runs in order.
        if self.target == "c" and not (self.in_order or options.schedule or settings.is_emitted):
            self.lowered, ordered, self._is_race_free = lower_without_races(graph, settings, self._lower)
            # For the `in_order` versions that it falls back on.
            self.version_options = replace(options, settings=replace(options.settings, ordered_pranges=ordered))
        else:
            self.lowered, self._is_race_free = self._lower(settings), False
        with budget(f"jit of {graph.name!r}"):
            self.condition = formula(condition_of(self.lowered.kernel.assumed))
        # The room for each array whose size depends on data. It grows when a call needs more.
        self.capacities = dict.fromkeys(self.lowered.capacities, FIRST_CAPACITY)

    def _choose_hints(self, settings: LoweringSettings) -> None:
        """Decide whether to schedule the kernel. If so, lower it again with what only pays for a large call."""
        sizes = self.sizes(self.inputs) or {}
        with budget(f"jit of {self.graph.name!r}"):
            choose = hints_for if self.version_options.is_hot else sizes_to_schedule_for
            self.hints, self.limits = choose(self.lowered.kernel, sizes)
        if self.hints is None and not settings.is_emitted:
            self._may_become_hot = keeps_bits_when_scheduled(self.lowered.kernel, self.version_options.options)
        pinned = short_sizes(self.lowered, sizes) if settings.pins_steps else frozenset()
        defers_raises = self.lowered.could_defer_raises and not settings.is_emitted
        if self.hints is None or not (pinned or defers_raises):
            return
        self._lower_with(replace(settings, pinned_sizes=pinned, defers_raises=defers_raises))
        self.limits = {}
        sizes = self.sizes(self.inputs) or {}
        with budget(f"jit of {self.graph.name!r}"):
            self.hints, self.limits = hints_for(self.lowered.kernel, sizes)

    def _lower(self, settings: LoweringSettings) -> Lowered:
        with budget(f"jit of {self.graph.name!r}"), timed("lower"):
            lowered = lower(self.graph, self.inputs, settings)
        return with_array_reductions(with_promises(lowered, self.graph))

    @functools.cached_property
    def kernel(self) -> Kernel:
        """The kernel with its schedule. One is dropped if overlapping arguments or faulty sizes make it illegal."""
        has_updates = any(instruction.is_atomic for instruction in self.lowered.kernel.instructions)
        options = replace(self.version_options.options, reproducible=has_updates)
        written = Kernel(replace(self.lowered.kernel, options=options))
        if self._checks_finite and not self.version_options.schedule:
            return written
        if self.in_order:
            return with_array_schedules(written, self.lowered) if self.target == "c" else written
        if self.has_overlaps or (self.lowered.failures and self.version_options.schedule):
            try:
                kernel = self._scheduled(written)
                require_legal(kernel)
            except KernelgenError as error:
                cause = "its arguments overlap" if self.has_overlaps else "it may raise for these sizes"
                self.notes.append(f"runs in written order, because {cause}: {str(error).splitlines()[0]}")
                return written
        else:
            kernel = self._scheduled(written)
        self._check_arguments(kernel)
        return kernel

    def _scheduled(self, kernel: Kernel) -> Kernel:
        """Apply the user's schedule. If that leaves no parallel loop, apply the automatic or the quick one."""
        lowered, schedule = self.lowered, self.version_options.schedule
        if schedule:
            kernel = schedule(kernel)
            if not isinstance(kernel, Kernel):
                raise KernelgenError(
                    f"the schedule of {self.graph.name!r} must return a kernel, not {type(kernel).__name__}"
                )

        if not any(tag.kind in (TagKind.GROUP, TagKind.LANE) for tag in kernel.iname_tags.values()):
            if not (self._is_race_free or any(step.name == "assume_independent" for step in kernel.history)):
                check_races(lowered)
            parallel, is_device = self.version_options.settings.parallel, self.target in ("opencl", "cuda")
            if self.hints is not None and not (is_device and parallel is False):
                automatic = schedule_automatically(kernel, lowered, self.target, self.hints, parallel)
                # If the scheduler did nothing, the `prange` loops still get their threads below.
                if automatic.history or not any(nest.is_outer_prange for nest in lowered.nests):
                    return automatic
            kernel = with_parallel_loops(kernel, lowered, is_device, is_device if parallel is None else parallel)
        if schedule or self.target != "c":
            return kernel
        with budget(f"jit of {self.graph.name!r}"):
            return with_vector_math(with_array_schedules(kernel, lowered))

    def _check_arguments(self, kernel: Kernel) -> None:
        """Record the parameters that the schedule has fixed, and refuse any other change to the kernel's arguments."""
        for step in kernel.history:
            if step.name == "fix_parameters":
                self.fixed |= {name: cast("int", value) for name, value in step.kwargs.items() if name != "within"}
        expected = self.lowered.kernel.arg_dict.keys() - self.fixed.keys()
        if changed := expected ^ kernel.arg_dict.keys():
            raise KernelgenError(
                f"a schedule cannot add, remove or rename an argument, as this one does to {min(changed)!r}"
            )

    @property
    def repeated_loops(self) -> frozenset[str]:
        """The loops that run again in order after a failed check."""
        nests = (nest for nest in self.lowered.nests if nest.kind in (NestKind.FOR, NestKind.PRANGE))
        return frozenset(() if self.in_order else (loop for nest in nests for loop in nest.loops))

    def returned(self, may_become_hot: bool) -> Returned:
        """Return what the entry of its C code returns, and which calls it declines."""
        outputs, numbers = tuple(self.lowered.outputs), tuple(sorted(self.lowered.numbers))
        return Returned(outputs, numbers, tuple(self.limits.items()), may_become_hot)

    @functools.cached_property
    def compiled(self) -> Executable:
        if self.target == "c":
            return self._c_function(self.kernel.ir)
        compiled = compile_kernel(self.kernel, self.target).executable
        compiled.restores_device_arrays = True
        return compiled

    def _c_function(self, kernel: KernelIR) -> CFunction:
        with blaming_steps(self.kernel):
            return CFunction(kernel, self.returned(self._may_become_hot), self.repeated_loops)

    def assembly(self) -> str:
        if self.target != "c":
            return assembly(self.kernel, self.target)
        kernel = replace(self.kernel.ir, options=replace(self.kernel.options, debug=True))
        with blaming_steps(self.kernel):
            return UnbuiltFunction(kernel, self.returned(self._may_become_hot), self.repeated_loops).assembly()

    @property
    def notes_on_failures(self) -> list[str]:
        """How the compiled code keeps the arguments for the run in order after a failed check."""
        may_fail = self.target == "c" and self.written and self.lowered.defers_errors
        notes = (note for notes in self.compiled.notes_by_dtypes.values() for note in notes) if may_fail else ()
        return [note for note in notes if AFTER_A_FAILURE in note]

    def sizes(self, inputs: Sequence[Input]) -> dict[str, int] | None:
        """Return the values of the kernel's size parameters for a call, or None if this version is not for them."""
        sizes = dict(self.capacities)
        for name, (position, axis) in self.lowered.measured.items():
            given = inputs[position]
            if given.shared and axis is None:
                sizes[name] = given.shared.offset
            elif given.shared and axis == -1:
                sizes[name] = given.shared.span
            else:
                sizes[name] = (*given.sizes, *given.padded)[axis or 0]
        for name, definition in self.lowered.derived.items():
            sizes[name] = derived_value(definition, sizes)
        if any(sizes[name] > limit for name, limit in self.limits.items()):
            return None
        return sizes if all(abs(size) < LARGEST_SIZE for size in sizes.values()) and self.condition(sizes) else None

    @functools.cached_property
    def result(self) -> Recipe:
        """The recipe for the function's result, whichever exit it takes. It raises for an exit that does."""
        lowered = self.lowered
        cases = {
            status: functools.partial(_raise, taken) if taken.error else taken.value
            for status, taken in lowered.exits.items()
        }
        return Switch(FromOutput(len(lowered.outputs) - 1), cases) if lowered.has_status else cases[0]

    @property
    def scheduled_sizes(self) -> dict[tuple[int, int | None], int]:
        """The rounded sizes that the automatic schedule is for, by the (input, axis) that each comes from."""
        lowered, sizes = self.lowered, self.sizes(self.inputs) or {}
        names = set(self.hints or ())
        for name, definition in reversed(list(lowered.derived.items())):
            if name in names:
                names |= variables(definition)
        return {place: rounded(sizes[name]) for name, place in lowered.measured.items() if name in names}

    def _kernel_arguments(
        self, inputs: Sequence[Input], values: Sequence[object], sizes: Mapping[str, int]
    ) -> dict[str, object]:
        """Return the kernel's arguments by name: the inputs, the sizes, and an array for each scalar result."""
        arguments: dict[str, object] = {}
        for name, position in self.lowered.passed.items():
            given, value = inputs[position], values[position]
            if given.shared and given.shared.strides is not None:
                value = whole_memory(inputs, values, position)
            elif given.padded:
                value = padded_array(cast("np.ndarray", value), given.padded)
            arguments[name] = value
        arguments |= sizes
        for name, value in self.fixed.items():
            if (actual := arguments.pop(name)) != value:
                raise ArgumentError(
                    f"the schedule of {self.graph.name!r} has fixed {name} at {value}, but it is {actual}"
                )
        return arguments | {name: np.zeros((), self.kernel.ir.arrays[name].dtype) for name in self.lowered.numbers}

    def _run_once(self, inputs: Sequence[Input], values: Sequence[object], sizes: dict[str, int]) -> object:
        arguments, profiler = self._kernel_arguments(inputs, values, sizes), active_profiler.get()
        arrays = profiler.run(self, arguments) if profiler else self.compiled.run_by_name(arguments)
        numbers = self.lowered.numbers
        outputs = [arrays[name].item() if name in numbers else arrays[name] for name in self.lowered.outputs]
        return self.result(outputs, values)

    def run(self, inputs: Sequence[Input], values: Sequence[object], sizes: dict[str, int]) -> object:
        """Run a call. If a deferred check fails, the arguments are as they were, and the call runs again in order."""
        try:
            return self._run_with_capacities(inputs, values, sizes)
        except CheckFailed as failure:
            if self.in_order or isinstance(failure, Hot):
                raise
            fallback, fallback_sizes = self._fallback(inputs)
            if isinstance(failure, NotRun):
                if _RAN_IN_ORDER not in self.notes:
                    self.notes.append(_RAN_IN_ORDER)
                is_unscheduled = self.hints is None and not self.kernel.history
                if is_unscheduled and fallback not in self.preferred_fallbacks:
                    self.preferred_fallbacks.append(fallback)
        return fallback.run(inputs, values, fallback_sizes)

    def _fallback(self, inputs: Sequence[Input]) -> tuple[Version, dict[str, int]]:
        """Return an `in_order` version for these inputs, a new one if need be, with its size parameters."""
        for version in self._fallbacks:
            if (sizes := version.sizes(inputs)) is not None:
                return version, sizes
        version = Version(self.graph, inputs, self.target, self.version_options, in_order=True)
        version.limits = {name: limit for name, limit in self.limits.items() if name in version.lowered.measured}
        self._fallbacks.append(version)
        sizes = version.sizes(inputs)
        assert sizes is not None, "a version is for the call that it was made for"
        return version, sizes

    def _arrays_changed(self, inputs: Sequence[Input], values: Sequence[object]) -> list[Any]:
        """Return the arrays, of any target, that a run may change: those written, and those that overlap them."""
        groups = {shared.first for position in self.written if (shared := inputs[position].shared)}
        return [
            value
            for position, (given, value) in enumerate(zip(inputs, values, strict=True))
            if position in self.written or (given.shared and given.shared.first in groups)
        ]

    def _run_with_capacities(self, inputs: Sequence[Input], values: Sequence[object], sizes: dict[str, int]) -> object:
        """Run a call. If an array whose size depends on data is too small, restore the arguments and start over."""
        if not self.capacities:
            return self._run_once(inputs, values, sizes)
        changed = self._arrays_changed(inputs, values)
        saved = [array.clone() if hasattr(array, "clone") else array.copy() for array in changed]
        while True:
            try:
                return self._run_once(inputs, values, sizes)
            except TooSmall as shortage:
                if shortage.needed >= LARGEST_SIZE:
                    raise MemoryError(
                        f"{self.graph.name!r} asks for an array with an extent of {shortage.needed}"
                    ) from None
                sizes[shortage.capacity] = self.capacities[shortage.capacity] = max(
                    shortage.needed, 2 * sizes[shortage.capacity]
                )
                for array, old in zip(changed, saved, strict=True):
                    array[...] = old
