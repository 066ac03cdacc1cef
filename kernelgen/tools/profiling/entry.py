"""`profile`, which makes one call with timers, and reports on it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from kernelgen.api.blame import blaming_steps
from kernelgen.api.compilation import CompiledKernel
from kernelgen.api.executor import dtypes_of
from kernelgen.api.kernel import Kernel
from kernelgen.dispatch.function import JitFunction
from kernelgen.dispatch.hosted import HostVersion
from kernelgen.dispatch.kernels import PreparedCall
from kernelgen.dispatch.version import Version, active_profiler
from kernelgen.errors import KernelgenError
from kernelgen.runtime.executable import Executable
from kernelgen.runtime.parts import Results
from kernelgen.tools.pictures.limits import measured_limits
from kernelgen.tools.profiling.host_rows import HostRows
from kernelgen.tools.profiling.launches import LaunchTimers
from kernelgen.tools.profiling.report import NestProfile, Profile
from kernelgen.tools.profiling.rows import KernelRuns
from kernelgen.tools.profiling.runs import TimedExecutable, TimedFunction
from kernelgen.tools.profiling.sampling import SampledProgram

_OUTSIDE_NESTS = "outside the nests: single statements, checks, saved copies and memory for temporaries"


def _require_machine(target: str) -> None:
    if target == "reference":
        raise KernelgenError('profile times compiled code, and the target "reference" is an interpreter. Use "c".')


class _FunctionProfiler:
    """Collects the runs of the kernels of one call of a jitted function."""

    def __init__(self) -> None:
        self.kernels: dict[Version, KernelRuns] = {}
        # The time of the kernels, with that of compiling and repeating them.
        self.seconds_outside_host = 0.0
        self.sampled: SampledProgram | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        token = active_profiler.set(self)
        try:
            yield
        finally:
            active_profiler.reset(token)

    @contextmanager
    def outside_host(self) -> Iterator[None]:
        before, start = self.seconds_outside_host, time.perf_counter()
        try:
            with self.sampled.paused() if self.sampled else nullcontext():
                yield
        finally:
            self.seconds_outside_host = before + time.perf_counter() - start

    def run(self, version: Version, arguments: Mapping[str, object]) -> Results:
        _require_machine(version.target)
        with self.outside_host(), blaming_steps(version.kernel):
            if version not in self.kernels:
                self.kernels[version] = self._new_runs(version)
            runs = self.kernels[version]
            with runs.timing():
                return runs.executable.run_by_name(arguments)

    def _new_runs(self, version: Version) -> KernelRuns:
        if version.target != "c":
            return KernelRuns(version.kernel, version.compiled, LaunchTimers(version.compiled.kernel), version)
        timed = TimedFunction(version.kernel.ir, version.returned(may_become_hot=False), version.repeated_loops)
        return KernelRuns(version.kernel, timed, timed, version)


def _sizes_note(runs: KernelRuns) -> list[str]:
    hidden = {*runs.version.lowered.derived, *runs.version.capacities} if runs.version else set()
    names = sorted(runs.executable.kernel.parameters - hidden)
    sizes = ", ".join(f"{name}={run.sizes[name]}" for run in runs.runs[:1] for name in names)
    return [f"with {sizes}"] if sizes else []


def _report(
    name: str, result: object, kernels: Sequence[KernelRuns], notes: Sequence[str], host: Sequence[NestProfile] = ()
) -> Profile:
    """`host` has the rows of a host program, of which the last is for what is outside its nests."""
    target = kernels[0].executable.target if kernels else "c"
    kernels = [each for each in kernels if each.runs]
    in_kernels = sum(each.seconds for each in kernels)
    nests = [row for each in kernels for row in each.rows(in_kernels + sum(row.seconds for row in host))]
    rest = list(host[-1:])
    if kernels and target == "c":
        rest.append(NestProfile((), max(0.0, in_kernels - sum(row.seconds for row in nests)), title=_OUTSIDE_NESTS))
    elif in_tests := sum(each.seconds_outside_nests for each in kernels):
        rest.append(NestProfile((), in_tests, title="the launches that test index arrays"))
    if host:
        nests = sorted([*nests, *host[:-1]], key=lambda row: [(place.source, place.line) for place in row.lines[:1]])
    limits = measured_limits(target, {row.work.dtype for row in nests if row.work and row.work.operations is not None})
    return Profile(name, target, result, tuple(nests), tuple(rest), limits, tuple(notes))


def _profile_host_program(name: str, version: HostVersion, values: tuple[object, ...]) -> Profile:
    profiler, host_rows = _FunctionProfiler(), HostRows(version, values)
    sampled = profiler.sampled = SampledProgram(version)
    with profiler.active(), sampled.sampling():
        start = time.perf_counter()
        result = sampled.entry(values, {})
        seconds = time.perf_counter() - start
    nests, rest = host_rows.rows(sampled, seconds - profiler.seconds_outside_host)
    notes = [f"it is a host program, because {version.reason}"]
    notes += ["work is counted only in the nests that run as kernels"] * bool(nests)
    return _report(name, result, list(profiler.kernels.values()), notes, [*nests, rest])


def _profile_kernel_call(name: str, call: PreparedCall) -> Profile:
    profiler = _FunctionProfiler()
    with profiler.active():
        result = call.run()
    kernels = list(profiler.kernels.values())
    return _report(name, result, kernels, [*_sizes_note(kernels[-1]), *call.version.notes])


def _profile_function(function: JitFunction, args: Sequence[object], kwargs: Mapping[str, object]) -> Profile:
    name = function.py_func.__name__
    with function.prepared(args, kwargs) as (chosen, values, as_returned):
        if isinstance(chosen, HostVersion):
            report = _profile_host_program(name, chosen, values)
        else:
            report = _profile_kernel_call(name, chosen)
        return replace(report, result=as_returned(report.result))


def _profile_kernel(
    kernel: Kernel, on_device: Executable | None, args: Sequence[object], kwargs: dict[str, object]
) -> Profile:
    with blaming_steps(kernel):
        if on_device:
            runs = KernelRuns(kernel, on_device, LaunchTimers(on_device.kernel))
        else:
            if kernel.convert_again or kernel.ir.has_typed_inputs:
                values = dict(zip(kernel.arg_dict, args, strict=False)) | kwargs
                kernel = kernel.for_dtypes(dtypes_of(values, kernel.untyped_arguments))
            timed = TimedExecutable(kernel.ir)
            runs = KernelRuns(kernel, timed, timed)
        with runs.timing():
            result = runs.executable.bind_and_run(args, kwargs)
    return _report(kernel.name, result, [runs], _sizes_note(runs))


def profile(f: Kernel | CompiledKernel | JitFunction, /, *args: object, **kwargs: object) -> Profile:
    """Call a kernel or a jitted function, and return the time and the rates of each of its loop nests.

    The profile also says what keeps a nest from threads or vectors, and which change would free it. The arguments end
    as after one plain call, and the profile's `result` is what that returns. A kernel that is not compiled runs as C.
    """
    if isinstance(f, JitFunction):
        return _profile_function(f, args, kwargs)
    if isinstance(f, CompiledKernel):
        _require_machine(f.target)
        return _profile_kernel(f.kernel, None if f.target == "c" else f.executable, args, kwargs)
    if isinstance(f, Kernel):
        return _profile_kernel(f, None, args, kwargs)
    hint = " Put @kg.jit in front of its definition." if hasattr(f, "__code__") else ""
    raise KernelgenError(f"profile takes a kernel, a compiled kernel or a jitted function, not {f!r:.60}.{hint}")
