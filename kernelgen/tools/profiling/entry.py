"""`profile`, which makes one call with timers, and reports on it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from kernelgen.api.blame import blaming_steps
from kernelgen.api.compilation import CompiledKernel
from kernelgen.api.executor import dtypes_of
from kernelgen.api.kernel import Kernel
from kernelgen.dispatch.function import JitFunction
from kernelgen.dispatch.hosted import HostVersion
from kernelgen.dispatch.version import Version, active_profiler
from kernelgen.errors import KernelgenError
from kernelgen.runtime.executable import Executable
from kernelgen.runtime.parts import Results
from kernelgen.tools.pictures.limits import measured_limits
from kernelgen.tools.profiling.report import NestProfile, Profile
from kernelgen.tools.profiling.rows import KernelRuns
from kernelgen.tools.profiling.runs import TimedExecutable, TimedFunction, timed_on_device

_OUTSIDE_NESTS = "outside the nests: single statements, checks, saved copies and memory for temporaries"
_HOST = "the host program, without the nests that ran as kernels"


def _require_machine(target: str) -> None:
    if target == "reference":
        raise KernelgenError('profile times compiled code, and the target "reference" is an interpreter. Use "c".')


class _FunctionProfiler:
    """Collects the runs of the kernels of one call of a jitted function."""

    def __init__(self) -> None:
        self.kernels: dict[Version, KernelRuns] = {}
        # The time of the kernels, with that of compiling and repeating them.
        self.seconds_outside_host = 0.0

    @contextmanager
    def outside_host(self) -> Iterator[None]:
        before, start = self.seconds_outside_host, time.perf_counter()
        try:
            yield
        finally:
            self.seconds_outside_host = before + time.perf_counter() - start

    def run(self, version: Version, arguments: Mapping[str, object]) -> Results:
        _require_machine(version.target)
        with self.outside_host(), blaming_steps(version.kernel):
            if version not in self.kernels:
                self.kernels[version] = self._new_runs(version)
            runs = self.kernels[version]
            with timed_on_device(runs.runs):
                return runs.executable.run_by_name(arguments)

    def _new_runs(self, version: Version) -> KernelRuns:
        if version.target != "c":
            return KernelRuns(version.kernel, version.compiled, version)
        timed = TimedFunction(version.kernel.ir, version.returned(may_become_hot=False), version.repeated_loops)
        return KernelRuns(version.kernel, timed, version, timed.runs)


def _sizes_note(runs: KernelRuns) -> list[str]:
    hidden = {*runs.version.lowered.derived, *runs.version.capacities} if runs.version else set()
    names = sorted(runs.executable.kernel.parameters - hidden)
    sizes = ", ".join(f"{name}={run.sizes[name]}" for run in runs.runs[:1] for name in names)
    return [f"with {sizes}"] if sizes else []


def _report(
    name: str, result: object, kernels: Sequence[KernelRuns], notes: Sequence[str], host: NestProfile | None = None
) -> Profile:
    target = kernels[0].executable.target if kernels and not host else "c"
    kernels = [each for each in kernels if each.runs]
    in_kernels = sum(each.seconds for each in kernels)
    nests = [row for each in kernels for row in each.rows(in_kernels + (host.seconds if host else 0))]
    rest = [host] if host else []
    if kernels and target == "c":
        rest.append(NestProfile((), max(0.0, in_kernels - sum(row.seconds for row in nests)), title=_OUTSIDE_NESTS))
    limits = measured_limits(target, {row.work.dtype for row in nests if row.work})
    return Profile(name, target, result, tuple(nests), tuple(rest), limits, tuple(notes))


def _profile_function(function: JitFunction, args: Sequence[object], kwargs: Mapping[str, object]) -> Profile:
    profiler = _FunctionProfiler()
    with function.prepared(args, kwargs) as (version, call):
        token, start = active_profiler.set(profiler), time.perf_counter()
        try:
            result = call()
        finally:
            seconds = time.perf_counter() - start
            active_profiler.reset(token)
    name, kernels = function.py_func.__name__, list(profiler.kernels.values())
    if not isinstance(version, HostVersion):
        return _report(name, result, kernels, [*_sizes_note(kernels[-1]), *version.notes])
    remarks = sorted(version.remarks_on_speed(), key=lambda remark: (remark[0].source, remark[0].line))
    notes = dict.fromkeys(f"line {place.line}, `{place.text.strip()}`: {text}" for place, text in remarks)
    host = NestProfile((), seconds - profiler.seconds_outside_host, title=_HOST, notes=tuple(notes))
    return _report(name, result, kernels, [f"it is a host program, because {version.reason}"], host)


def _profile_kernel(
    kernel: Kernel, on_device: Executable | None, args: Sequence[object], kwargs: dict[str, object]
) -> Profile:
    with blaming_steps(kernel):
        if on_device:
            runs = KernelRuns(kernel, on_device)
        else:
            if kernel.convert_again or kernel.ir.has_typed_inputs:
                values = dict(zip(kernel.arg_dict, args, strict=False)) | kwargs
                kernel = kernel.for_dtypes(dtypes_of(values, kernel.untyped_arguments))
            timed = TimedExecutable(kernel.ir)
            runs = KernelRuns(kernel, timed, runs=timed.runs)
        with timed_on_device(runs.runs):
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
