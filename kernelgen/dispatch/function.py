"""The `jit` decorator, and the function that it returns, which finds the right version for each call."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np

from kernelgen.api.explanation import explain
from kernelgen.api.kernel import Kernel
from kernelgen.dispatch.annotation import Annotation, annotate
from kernelgen.dispatch.arguments import device_of, flattened
from kernelgen.dispatch.declared import declared_dtype, signatures_from
from kernelgen.dispatch.fast_path import binder, fast_path
from kernelgen.dispatch.hosted import HostVersion
from kernelgen.dispatch.kernels import KernelVersions, PreparedCall, caching, reason_in
from kernelgen.dispatch.kernels import schedule as schedule_version
from kernelgen.dispatch.pickling import reduce_jitted
from kernelgen.dispatch.regions import RegionKernel, region_declaration
from kernelgen.dispatch.shortcuts import Shortcut, first_result
from kernelgen.dispatch.stored import Restored, Slot, Storable
from kernelgen.dispatch.typed_containers import PlainCopies
from kernelgen.dispatch.version import Schedule, Version, VersionOptions
from kernelgen.errors import ArgumentError, IllegalTransformError, KernelgenError, ToolchainError, unknown
from kernelgen.frontend.host.program import HostFunction
from kernelgen.frontend.host.regions import Region
from kernelgen.frontend.python.graph import FunctionOptions, Graph
from kernelgen.frontend.python.inputs import Input
from kernelgen.frontend.python.lowering.writer import LoweringSettings
from kernelgen.frontend.python.markers import JitDeclaration, Jitted
from kernelgen.frontend.python.numba_objects import converted_locals, is_numbas
from kernelgen.frontend.python.pipeline import TooLarge, typed_graph
from kernelgen.frontend.python.signatures import Declared, Signature, matching, mismatch
from kernelgen.frontend.python.source import lines_of, source_of, variables_of
from kernelgen.frontend.python.watching import Probe, Watched
from kernelgen.ir.kernel import Options
from kernelgen.runtime.exchange import adopted
from kernelgen.runtime.faults import Hot
from kernelgen.runtime.targets import TARGETS
from kernelgen.support.config import cache_bypassed
from kernelgen.support.forks import ForkSafeLock
from kernelgen.support.progress import showing_progress
from kernelgen.support.signatures import checked

_ConstructorArguments = tuple[
    types.FunctionType, Sequence[Signature], Mapping[str, np.dtype], str | None, str | None, VersionOptions, bool
]
_NO_KEYWORDS: dict[str, object] = {}
# Sizes of 1, strides and overlaps each call for a kernel of their own. Past this many, one host program takes the rest.
_MOST_VERSIONS = 12
_HAS_MOST_VERSIONS = f"it has {_MOST_VERSIONS} kernels for other shapes and strides"


def _parameter_names(function: types.FunctionType) -> tuple[str, ...]:
    return tuple(inspect.signature(function, follow_wrapped=False).parameters)


class JitFunction(Jitted):
    """A Python function that runs as one kernel, or else as a host program. `py_func` is the function as it was."""

    # Each function has a `__call__` of its own, so that a call reaches its fast path without a frame of Python's.
    __slots__ = ("__call__",)
    __call__: Callable[..., Any]

    def __init__(
        self,
        function: types.FunctionType,
        signatures: Sequence[Signature],
        dtypes: Mapping[str, np.dtype],
        target: str | None,
        inline: str | None,
        version_options: VersionOptions,
        uses_cache: bool,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.py_func = function
        self._signatures = tuple(signatures)
        self._target = target
        self._version_options = version_options
        settings = version_options.settings
        options = FunctionOptions(
            boundscheck=settings.boundscheck,
            checks_arithmetic=settings.checks_arithmetic,
            fastmath=settings.regroups,
            allows_threads=settings.parallel is not False,
            uses_cache=uses_cache,
        )
        self._declaration = JitDeclaration(function, lines_of(function), options, self._signatures, dtypes, inline)

        code = function.__code__
        self.parameter_names = _parameter_names(function)
        self._bind = binder(function)
        self._bind_quickly = binder(function, signatures[0]) if len(signatures) == 1 else self._bind
        # A call with this many positional arguments, and no others, needs no binding.
        is_plain = len(self.parameter_names) == code.co_argcount and len(signatures) != 1
        self._plain_count = code.co_argcount if is_plain else -1

        self._lock = ForkSafeLock()
        self._kernels = KernelVersions(self, self.parameter_names, target, version_options)
        self._programs: list[HostVersion] = []
        self._restored: dict[bytes, Restored] = {}
        self._latest: Version | HostVersion | Restored | None = None
        # Each call reads these two without the lock, so they are only ever replaced whole.
        self._probes: tuple[Probe, ...] = ()
        self._shortcuts: tuple[Shortcut, ...] = ()
        self.__call__ = self._call_in_python

    @property
    def declaration(self) -> JitDeclaration:
        return self._declaration

    def __repr__(self) -> str:
        return f"<jitted function {self.py_func.__qualname__}>"

    def _repr_html_(self) -> str | None:
        latest = self._version_for((), {}) if isinstance(self._latest, Restored) else self._latest
        return latest.kernel._repr_html_() if isinstance(latest, Version) else None

    def _constructor_arguments(self, options: VersionOptions) -> _ConstructorArguments:
        declared = self._declaration
        given = self.py_func, self._signatures, declared.dtypes, self._target, declared.inline
        return *given, options, declared.options.uses_cache

    def checking_finite(self) -> JitFunction:
        """Return the function as it would be with `check_finite=True`."""
        old = self._version_options
        return JitFunction(*self._constructor_arguments(replace(old, options=replace(old.options, check_finite=True))))

    def __reduce__(self) -> str | tuple[object, ...]:
        return reduce_jitted(self, self._constructor_arguments(self._version_options))

    def __get__(self, instance: object, owner: type | None = None) -> JitFunction | types.MethodType:
        return self if instance is None else types.MethodType(self, instance)

    def _call_in_python(self, /, *args: object, **kwargs: object) -> object:
        """Run a call that the fast path has not taken. Converted arguments may yet suit a shortcut."""
        copies = PlainCopies()
        values = copies.of(self.bind_arguments(args, kwargs))
        if any(read() is not value for read, value in self._probes):
            self._renew()
        try:
            result = first_result(self._shortcuts, values)
            return copies.original(self._call_slowly(values) if result is NotImplemented else result)
        finally:
            copies.write_back()

    def _call_after_failure(self, /, *args: object, **kwargs: object) -> object:
        """Run a call whose check has failed. Its arguments are as they were, and `Version.run` finds the exception."""
        return self._call_slowly(self.bind_arguments(args, kwargs))

    def _call_slowly(self, args: tuple[object, ...]) -> object:
        if (result := first_result(self._restore(args), args)) is not NotImplemented:
            return result
        with self._lock, showing_progress(self.py_func.__name__):
            try:
                chosen = self._choose(args, functools.partial(self._compile, args))
                if isinstance(chosen, HostVersion):
                    # Only a program that compiles is kept.
                    _ = chosen.entry
                    self._programs = [chosen, *self._programs]
                    # In another process, calls that this one's kernels take must not go to the program.
                    if chosen.reason != _HAS_MOST_VERSIONS:
                        self._store(args, chosen.storable())
            finally:
                self._renew()
        if isinstance(chosen, PreparedCall):
            try:
                return chosen.run()
            except Hot:
                with self._lock:
                    self._kernels.promote(chosen)
            return self._call_slowly(args)
        result = chosen.entry(args, _NO_KEYWORDS)
        assert result is not NotImplemented, "a program takes the call that it was made for"
        return result

    @contextmanager
    def prepared(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Iterator[tuple[PreparedCall | HostVersion, tuple[object, ...], Callable[[object], object]]]:
        """Yield what runs a call without a shortcut, the parameters' values, and the conversion of its result."""
        copies = PlainCopies()
        values = copies.of(self.bind_arguments(args, kwargs))
        with self._lock:
            self._renew()
            chosen = self._program_for(values) or self._choose(values, schedule_version)
        try:
            yield chosen, values, copies.original
        finally:
            copies.write_back()

    def _program_for(self, values: Sequence[object]) -> HostVersion | None:
        # With a third operand, an entry only says whether it takes a call.
        takers = (each for each in self._programs if each.entry(values, _NO_KEYWORDS, None) is not NotImplemented)
        return next(takers, None)

    def _slot(self, args: Sequence[object]) -> Slot | None:
        """Return the place in the disk cache for a call. There is none with a schedule, which may do anything."""
        return Slot.find(self, args, self._version_options) if self._may_be_hosted(args) else None

    def _restore(self, args: Sequence[object]) -> list[Shortcut]:
        """Load the stored versions that may take a call, and return their shortcuts."""
        with self._lock:
            slot = None if self._kernels.has_specialization(args) else self._slot(args)
            if restored := slot.restore(self._restored) if slot else {}:
                self._restored = self._restored | restored
                self._latest = next(iter(restored.values()))
                self._renew()
        return [each.shortcut for each in restored.values()]

    def _store(self, args: Sequence[object], storable: Storable | None) -> None:
        if storable and (slot := self._slot(args)):
            slot.store(storable)

    def _compile(self, args: Sequence[object], version: Version) -> None:
        is_new = not self._kernels.is_compiled(version)
        self._kernels.compile(version)
        if is_new:
            self._store(args, self._kernels.storable(version))

    def _region_kernel(self, owner: HostFunction, region: Region) -> RegionKernel:
        """Return a new kernel for a region. `explain` says of it what a restored program's kernel has done."""
        options = self._version_options
        kernel = RegionKernel(region_declaration(owner, region), options.settings.parallel, options.options.debug)
        for restored in self._restored.values():
            for earlier in restored.extras:
                kernel.take_description(cast("RegionKernel", earlier))
        return kernel

    def _may_be_hosted(self, args: Sequence[object]) -> bool:
        """Return whether a call may run as a host program, which has no schedule and only the CPU's arrays."""
        on_device = any(device_of(leaf) for arg in args for _, leaf in flattened("", arg))
        return self._target in (None, "c") and not (on_device or self._version_options.schedule)

    def _hosted(self, args: Sequence[object], reason: str) -> HostVersion:
        self._latest = HostVersion(self, args, reason, self._region_kernel, self._version_options.options)
        return self._latest

    def _choose(self, args: Sequence[object], finish: Callable[[Version], None]) -> PreparedCall | HostVersion:
        """Return a call of a kernel, whose version has been through `finish`, or else a new host program."""
        if not self._may_be_hosted(args):
            return self._as_kernel(self._kernels.prepare(args), finish)
        try:
            try:
                self._kernels.require_small(args)
            except TooLarge as reason:
                with suppress(KernelgenError):
                    return self._hosted(args, str(reason))
            if self._kernels.count(args) >= _MOST_VERSIONS and not self._kernels.has_version_for(args):
                with suppress(KernelgenError):
                    return self._hosted(args, _HAS_MOST_VERSIONS)
            call = self._kernels.prepare(args)
            if reason_for_host := call.version.lowered.reason_for_host:
                with suppress(KernelgenError):
                    return self._hosted(args, reason_for_host)
            return self._as_kernel(call, finish)
        except (IllegalTransformError, ToolchainError, OverflowError):
            raise
        except KernelgenError as error:
            refusal = error.with_traceback(None)
        try:
            return self._hosted(args, reason_in(refusal))
        except ArgumentError:
            # A kernel takes some arguments that a host program does not, such as arrays in foreign byte order.
            if isinstance(refusal, ArgumentError):
                raise
            raise refusal from None

    def _as_kernel(self, call: PreparedCall, finish: Callable[[Version], None]) -> PreparedCall:
        self._latest = call.version
        finish(call.version)
        return call

    def _renew(self) -> None:
        """Forget the versions that took a value for a constant which has since changed, and publish the others."""
        with self._lock:
            probes = self._kernels.drop_stale()

            def is_current(watched: Watched) -> bool:
                renewed = watched.probes()
                probes.update(renewed or {})
                return renewed is not None

            self._programs = [program for program in self._programs if is_current(program.watched)]
            self._restored = {key: each for key, each in self._restored.items() if is_current(each.watched)}
            latest = self._latest
            if latest and not (
                self._kernels.has(latest) if isinstance(latest, Version) else latest.watched.probes() is not None
            ):
                self._latest = None
            self._shortcuts = (
                *self._kernels.shortcuts,
                *(program.entry for program in self._programs),
                *(each.shortcut for each in self._restored.values()),
            )
            self._probes = tuple(probes.values())
            self.__call__ = self._fast_path() if self._shortcuts else self._call_in_python

    def _fast_path(self) -> Callable[..., object]:
        slow_paths = self._call_in_python, self._call_after_failure
        with nullcontext() if self._declaration.options.uses_cache else cache_bypassed():
            return fast_path(self._plain_count, self._bind_quickly, self._probes, self._shortcuts, *slow_paths)

    def bind_arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[object, ...]:
        """Return one value for each parameter, converted to its declared type if there are signatures."""
        values = tuple(map(adopted, self.parameter_names, self._bind(*args, **kwargs)))
        if not self._signatures:
            return values
        if not (signature := matching(self._signatures, values)):
            raise ArgumentError(mismatch(self.py_func.__name__, self._signatures, self._kernels.kinds(values)))
        return tuple(map(Declared.converted, signature.arguments, self.parameter_names, values))

    def detached_version(self, args: Sequence[object], target: str, is_general: bool = False) -> Version:
        """Return a kernel to emit or to measure, which calls of this function do not use.

        A general version is for all sizes, and is not scheduled.
        """
        with self._lock:
            return self._kernels.detached(args, target, is_general)

    def describe_inputs(self, args: Sequence[object]) -> tuple[list[Input], list[object]]:
        """Return the description and the value of each input of the function's kernel."""
        with self._lock:
            return self._kernels.describe_inputs(args)[1:]

    def _arguments_to_inspect(self, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[object, ...]:
        """Return the values of the parameters. Without arguments, those are examples for the first signature."""
        if not (args or kwargs):
            if isinstance(self._latest, Restored):
                return cast("tuple[object, ...]", self._latest.example_arguments())
            if self._signatures:
                args = [declared.example() for declared in self._signatures[0].arguments]
            elif self.parameter_names:
                raise KernelgenError(f"{self.py_func.__name__} has no types yet. Call it, or pass its arguments here.")
        return PlainCopies().of(self.bind_arguments(args, kwargs))

    def _version_for(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Version | HostVersion:
        """Return the version that a call runs. Without arguments that is the latest, if there is one."""
        with self._lock:
            self._renew()
            if isinstance(self._latest, (Version, HostVersion)) and not (args or kwargs):
                return self._latest
            values = self._arguments_to_inspect(args, kwargs)
            chosen = self._program_for(values) or self._choose(values, schedule_version)
            return chosen.version if isinstance(chosen, PreparedCall) else chosen

    def _kernel_version_for(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Version:
        """Do what `_version_for` does, but as one kernel even where calls run a host program."""
        with self._lock:
            self._renew()
            if isinstance(self._latest, Restored) and not (args or kwargs):
                self._version_for((), {})
            if isinstance(self._latest, HostVersion) and self.parameter_names and not (args or kwargs):
                name, reason = self.py_func.__name__, self._latest.reason
                raise KernelgenError(f"{name} runs as a host program and not as one kernel, because {reason}")
            if isinstance(self._latest, Version) and not (args or kwargs):
                return self._latest
            return self._as_kernel(
                self._kernels.prepare(self._arguments_to_inspect(args, kwargs)), schedule_version
            ).version

    def kernel(self, /, *args: object, **kwargs: object) -> Kernel:
        """Return the function as one kernel for these arguments, with its schedule."""
        return self._kernel_version_for(args, kwargs).kernel

    def annotate(self, /, *args: object, **kwargs: object) -> Annotation:
        """Return the source with its types and what became of each loop. It is text; its `html` is a table."""
        return annotate(source_of(self.py_func, self._declaration.lines), self._version_for(args, kwargs))

    def explain(self, /, *args: object, **kwargs: object) -> str:
        """Return what `explain` says of the kernel, and why a parallel loop or a schedule was given up, if one was."""
        version = self._version_for(args, kwargs)
        if isinstance(version, HostVersion):
            return version.explain()
        with caching(version):
            text = explain(version.kernel, version.target)
        loops = (f"{nest.loops[0]} {note}" for nest in version.lowered.nests for note in nest.notes if nest.loops)
        return "\n".join([text, *version.notes_on_failures, *version.notes, *dict.fromkeys(loops)])

    def assembly(self, /, *args: object, **kwargs: object) -> str:
        """Return the assembly that a call runs, or the PTX for CUDA, with the source's lines as comments."""
        return self._version_for(args, kwargs).assembly()

    def passes(self, /, *args: object, **kwargs: object) -> dict[str, str]:
        """Return the function as each pass leaves it, by the name of the pass."""
        version = self._version_for(args, kwargs)
        if isinstance(version, HostVersion):
            graphs = (str(function.graph) for function in version.planned.program.users_functions)
            return {"infer host types": "\n\n".join(graphs), "print host program": version.printed.code}
        shown: dict[str, str] = {}

        def show(name: str, graph: Graph) -> None:
            shown[name] = str(graph)

        options = self._version_options
        typed_graph(self, version.graph.arguments, Watched(), options.settings, options.options, show)
        return shown | {"lower": str(version.lowered.kernel), "schedule": str(version.kernel)}


def _check_choice(keyword: str, value: object, options: Sequence[str]) -> None:
    if value is not None and value not in options:
        raise KernelgenError(f"jit: {unknown(keyword, value, options)}")


def _check_declarations(
    function: types.FunctionType, signatures: Sequence[Signature], dtypes: Mapping[str, np.dtype]
) -> None:
    """Check that the declared variables exist, and that each signature has one type for each parameter."""
    code = function.__code__
    if missing := dtypes.keys() - variables_of(function):
        raise KernelgenError(f"jit of {function.__name__!r}: {unknown('variable', min(missing), code.co_varnames)}")
    count = len(_parameter_names(function))
    for signature in signatures:
        if len(signature.arguments) != count:
            raise KernelgenError(
                f"{function.__name__} has {count} parameters, "
                f"but the signature {signature} has {len(signature.arguments)}"
            )


@checked
def jit(
    function_or_signature: object = None,
    /,
    *,
    signature: object = None,
    locals: Mapping[str, object] | None = None,
    target: str | None = None,
    schedule: Schedule | None = None,
    parallel: bool | None = None,
    fastmath: bool = False,
    boundscheck: bool | None = None,
    error_model: str | None = None,
    inline: str | None = None,
    cache: bool | None = None,
    debug: bool = False,
    check_finite: bool = False,
    nopython: bool | None = None,
    nogil: bool | None = None,
) -> Any:
    """Compile a Python function when it is called. It does what CPython with NumPy does, or refuses.

    `target` follows the arrays unless it is given. `schedule` takes the kernel and returns it
    transformed. `parallel=False` runs `prange` in order, and `parallel=True` makes threads of
    operations on whole arrays too. `boundscheck=False` trusts the indices that come from data.
    `error_model="numpy"` gives infinities and NaNs where Python's arithmetic would raise.
    `cache=False` keeps the function's code out of the disk cache. A jitted callee keeps its own options.
    `debug=True` keeps the code with your lines, for gdb and perf.
    `check_finite=True` runs in written order, and stops at the first NaN or infinity.
    `nopython` and `nogil` are accepted for numba's sake; both always hold.
    """
    _check_choice("target", target, list(TARGETS))
    _check_choice("error_model", error_model, ("python", "numpy"))
    _check_choice("value for inline", inline, ("always", "never"))
    if schedule is not None and not callable(schedule):
        raise KernelgenError(f"jit: schedule must be a function from a kernel to a kernel, not {schedule!r:.60}")
    has_function = callable(function_or_signature) and not is_numbas(function_or_signature, "Signature")
    signatures = signatures_from(signature if has_function or function_or_signature is None else function_or_signature)
    settings = LoweringSettings(
        parallel=None if parallel is None else bool(parallel),
        boundscheck=boundscheck is None or bool(boundscheck),
        checks_arithmetic=error_model != "numpy",
        regroups=bool(fastmath),
    )
    options = Options(fastmath=bool(fastmath), fma=bool(fastmath), debug=bool(debug), check_finite=bool(check_finite))
    version_options = VersionOptions(settings, options, schedule)
    uses_cache = cache is None or bool(cache)

    def decorate(function: object) -> JitFunction:
        if isinstance(function, JitFunction) or is_numbas(function, "Dispatcher"):
            function = vars(function)["py_func"]
        if not isinstance(function, types.FunctionType):
            raise KernelgenError(f"jit takes a function that is written in Python, not {function!r:.60}")
        declared = converted_locals(function, locals or {})
        dtypes = {name: declared_dtype(spec, f"the variable {name!r}") for name, spec in declared.items()}
        _check_declarations(function, signatures, dtypes)
        return JitFunction(function, signatures, dtypes, target, inline, version_options, uses_cache)

    return decorate(function_or_signature) if has_function else decorate


njit = jit
