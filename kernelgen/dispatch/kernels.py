"""The versions of a function that are one kernel each, and the choice among them for a call."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

from kernelgen.dispatch.arguments import (
    argument_kind,
    describe,
    device_of,
    flattened,
    in_64_bits,
    require_native,
    version_key,
    with_overlaps,
)
from kernelgen.dispatch.padding import with_padding
from kernelgen.dispatch.shortcuts import Shortcut, shortcut_to
from kernelgen.dispatch.stored import Storable
from kernelgen.dispatch.version import Version, VersionOptions
from kernelgen.errors import ArgumentError, KernelgenError
from kernelgen.frontend.python.graph import Graph
from kernelgen.frontend.python.inputs import Input
from kernelgen.frontend.python.kinds import Kind
from kernelgen.frontend.python.markers import Jitted
from kernelgen.frontend.python.options import kernel_options, notes_on_options
from kernelgen.frontend.python.pipeline import typed_graph
from kernelgen.frontend.python.signatures import matching
from kernelgen.frontend.python.watching import Probe, Watched
from kernelgen.runtime.c_function import CFunction
from kernelgen.support.config import cache_bypassed

# A loop's step that is an argument is compiled as a constant, until one specialization has this many versions.
_MOST_PINNED_VERSIONS = 6
_MOST_HOT_VERSIONS = 3


def _captured_kinds(graph: Graph) -> list[Kind]:
    return [argument_kind(name, array) for name, array in graph.captured]


@dataclass
class _Specialization:
    """The function's graph for one combination of argument kinds, and the versions that are made from it."""

    graph: Graph
    watched: Watched
    # The kinds of the captured arrays, whose dtype and rank can be changed in place.
    captured_kinds: list[Kind]
    # By target and `version_key`. The versions in one list differ in the sizes that they are for.
    versions: dict[object, list[Version]] = field(default_factory=dict)


@dataclass(frozen=True)
class PreparedCall:
    """A version, with all that it needs to run one call."""

    version: Version
    inputs: Sequence[Input]
    values: Sequence[object]
    sizes: dict[str, int]

    def run(self) -> object:
        with caching(self.version):
            return self.version.run(self.inputs, self.values, self.sizes)


def _new_version(graph: Graph, inputs: Sequence[Input], target: str, options: VersionOptions) -> Version:
    """Make a version, with `fastmath` only if all the functions in the graph allow it."""
    version = Version(graph, inputs, target, replace(options, options=kernel_options(graph, options.options)))
    version.notes += notes_on_options(graph)
    return version


def caching(version: Version) -> AbstractContextManager[None]:
    """Return a context that keeps a version off the disk if it holds code of a function that says `cache=False`."""
    return nullcontext() if version.graph.uses_cache else cache_bypassed()


def schedule(version: Version) -> None:
    """Make a version check and schedule its kernel, if it has not done so yet."""
    with caching(version):
        _ = version.kernel


class KernelVersions:
    """The kernels of one function. Whoever calls a method must keep other threads out meanwhile."""

    def __init__(
        self, function: Jitted, parameter_names: Sequence[str], target: str | None, options: VersionOptions
    ) -> None:
        self._function, self._names, self._target, self.options = function, parameter_names, target, options
        self._specializations: dict[tuple[Kind, ...], _Specialization] = {}
        self._shortcuts: dict[Version, Shortcut | None] = {}

    @property
    def shortcuts(self) -> list[Shortcut]:
        """The shortcuts for calls to try, the newest first."""
        return list(filter(None, reversed(self._shortcuts.values())))

    def drop_stale(self) -> dict[object, Probe]:
        """Forget the versions that took a value for a constant which has since changed. Return the others' probes."""
        current: dict[tuple[Kind, ...], _Specialization] = {}
        probes: dict[object, Probe] = {}
        for kinds, specialization in self._specializations.items():
            if (renewed := specialization.watched.probes()) is not None:
                current[kinds] = specialization
                probes |= renewed
        self._specializations = current
        self._shortcuts = {version: shortcut for version, shortcut in self._shortcuts.items() if self.has(version)}
        return probes

    def has(self, version: Version) -> bool:
        return any(version.graph is specialization.graph for specialization in self._specializations.values())

    def kinds(self, args: Sequence[object]) -> tuple[Kind, ...]:
        return tuple(argument_kind(name, value) for name, value in zip(self._names, args, strict=False))

    def has_specialization(self, args: Sequence[object]) -> bool:
        """Return whether the front end has run for arguments of these kinds."""
        try:
            return self.kinds(args) in self._specializations
        except ArgumentError:
            return False

    def require_small(self, args: Sequence[object]) -> None:
        """Raise TooLarge if a kernel for these arguments would take long to compile."""
        self._specialize(self.kinds(args), must_be_small=True)

    def count(self, args: Sequence[object]) -> int:
        """Return the number of versions for arguments of these kinds."""
        specialization = self._specializations.get(self.kinds(args))
        return sum(map(len, specialization.versions.values())) if specialization else 0

    def has_version_for(self, args: Sequence[object]) -> bool:
        """Return whether a version for the CPU takes these arguments, if they do not overlap."""
        specialization, inputs, _ = self.describe_inputs(args)
        versions = specialization.versions.get(("c", version_key(inputs)), [])
        return any(version.sizes(inputs) is not None for version in versions)

    def _specialize(self, kinds: tuple[Kind, ...], must_be_small: bool = False) -> _Specialization:
        """Return the specialization for these kinds. A change of a captured array's kind calls for a new one."""
        specialization = self._specializations.get(kinds)
        if specialization and specialization.captured_kinds == _captured_kinds(specialization.graph):
            return specialization
        watched = Watched()
        settings, options = self.options.settings, self.options.options
        graph = typed_graph(self._function, kinds, watched, settings, options, must_be_small=must_be_small)
        self._specializations[kinds] = specialization = _Specialization(graph, watched, _captured_kinds(graph))
        return specialization

    def describe_inputs(self, args: Sequence[object]) -> tuple[_Specialization, list[Input], list[object]]:
        """Return the specialization for some arguments, and the description and the value of each input."""
        specialization = self._specialize(self.kinds(args))
        graph = specialization.graph
        named = [leaf for name, value in zip(self._names, args, strict=True) for leaf in flattened(name, value)]
        named += graph.captured
        if graph.dtype_tests:
            require_native(named, graph.dtype_tests[0])
        return specialization, [describe(name, value) for name, value in named], [value for _, value in named]

    def _select_version(
        self, specialization: _Specialization, target: str, inputs: Sequence[Input]
    ) -> tuple[Version, dict[str, int]]:
        """Return a version that takes these inputs, a new one if need be, with the values of its size parameters."""
        versions = specialization.versions.setdefault((target, version_key(inputs)), [])
        for version in versions:
            if (sizes := version.sizes(inputs)) is not None:
                return version, sizes
        settings = replace(self.options.settings, pins_steps=len(versions) < _MOST_PINNED_VERSIONS)
        version = _new_version(specialization.graph, inputs, target, replace(self.options, settings=settings))
        sizes = version.sizes(inputs)
        assert sizes is not None, "a version is for the call that it was made for"
        versions.append(version)
        return version, sizes

    def prepare(self, args: Sequence[object]) -> PreparedCall:
        """Choose the target and the version for a call."""
        specialization, inputs, values = self.describe_inputs(args)
        target = self._target or next(filter(None, map(device_of, values)), "c")
        version, sizes = self._select_version(specialization, target, inputs)
        overlapping = with_overlaps(inputs, values, version.written)
        if overlapping != inputs:
            # A race that exists without the overlap is an error, which only the version without it reports.
            schedule(version)
            inputs = overlapping
            version, sizes = self._select_version(specialization, target, inputs)
        elif target == "c" and version.hints is not None:
            # A small call shares its version with other layouts, since its copies take next to no time.
            inputs = with_padding(inputs, values, version.lowered, version.written)
            version, sizes = self._select_version(specialization, target, inputs)
        return PreparedCall(version, inputs, in_64_bits(inputs, values, version.lowered.whole_integers), sizes)

    def promote(self, call: PreparedCall) -> None:
        """Put a scheduled version in front of a small one whose calls have added up, if there are few so far."""
        version = call.version
        if not self.has(version):
            return
        versions = self._specializations[version.graph.arguments].versions[version.target, version_key(call.inputs)]
        if sum(each.version_options.is_hot for each in versions) < _MOST_HOT_VERSIONS:
            options = replace(self.options, is_hot=True)
            versions.insert(0, _new_version(version.graph, call.inputs, version.target, options))

    def detached(self, args: Sequence[object], target: str, is_general: bool = False) -> Version:
        """Return a version to emit or to measure, which calls of this function do not use.

        A general version is for all sizes, and is not scheduled.
        """
        specialization, inputs, _ = self.describe_inputs(args)
        signature = matching(self._function.declaration.signatures, args)
        declared_order = signature.result.order if signature and signature.result else ""
        settings = replace(
            self.options.settings,
            pins_steps=False,
            assumes_sizes=not is_general,
            is_emitted=True,
            result_order=declared_order or "C",
        )
        options = replace(
            self.options, settings=settings, schedule=(lambda knl: knl) if is_general else self.options.schedule
        )
        return _new_version(specialization.graph, inputs, target, options)

    def compile(self, version: Version) -> None:
        """Compile a version, and add its shortcut."""
        for each in (version, *version.preferred_fallbacks):
            if each not in self._shortcuts:
                with caching(each):
                    self._shortcuts[each] = shortcut_to(each)

    def is_compiled(self, version: Version) -> bool:
        return version in self._shortcuts

    def storable(self, version: Version, *extras: object) -> Storable | None:
        """Return what another process needs to run a compiled version, or None if that is more than its shortcut."""
        shortcut, compiled = self._shortcuts[version], version.compiled
        if not (shortcut and isinstance(compiled, CFunction)):
            return None
        watched = self._specializations[version.graph.arguments].watched
        return Storable(shortcut, compiled.direct, compiled.recipe, watched, version.scheduled_sizes, extras)


def reason_in(error: KernelgenError) -> str:
    """Return in one line why a function is not a kernel, with the line of its source if the error has one."""
    reason, *rest = str(error).removeprefix("jit cannot compile this: ").splitlines()
    line = next((match[0] for text in rest if (match := re.search(r"line \d+(?=:$)", text))), None)
    return f"{reason} ({line})" if line else reason
