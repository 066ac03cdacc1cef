"""A loop of a host program, run as a kernel."""

from __future__ import annotations

import ast

from kernelgen.dispatch.kernels import KernelVersions, PreparedCall, reason_in
from kernelgen.dispatch.shortcuts import Shortcut, first_result
from kernelgen.dispatch.stored import Restored, Slot
from kernelgen.dispatch.version import Version, VersionOptions, active_profiler
from kernelgen.errors import ArgumentError, KernelgenError, ToolchainError
from kernelgen.frontend.host.program import HostFunction
from kernelgen.frontend.host.regions import Region
from kernelgen.frontend.python.lowering.writer import LoweringSettings
from kernelgen.frontend.python.markers import JitDeclaration, Jitted
from kernelgen.ir.kernel import Options
from kernelgen.ir.tags import TagKind
from kernelgen.runtime.faults import Hot
from kernelgen.support.forks import ForkSafeLock
from kernelgen.support.progress import showing_progress


def region_declaration(owner: HostFunction, region: Region) -> JitDeclaration:
    callee, options = owner.callee, region.body.loop.options
    dtypes = callee.jitted.declaration.dtypes if callee.jitted else {}
    return JitDeclaration(callee.function, callee.source.lines, options, (), dtypes, None, region.definition)


def _identity(declaration: JitDeclaration) -> tuple[object, ...]:
    assert declaration.definition
    return declaration.function, declaration.options, ast.dump(declaration.definition, include_attributes=True)


def _description(version: Version) -> str:
    tags = {tag.kind for tag in version.kernel.iname_tags.values()}
    words = {TagKind.GROUP: "threads", TagKind.VECTOR: "vectors", TagKind.SIMD: "vectors"}
    features = dict.fromkeys(word for kind, word in words.items() if kind in tags)
    return f"runs as a kernel{' with ' * bool(features)}{' and '.join(features)} where its work is large"


class RegionKernel(Jitted):
    """A region as a function of its own, which is compiled when the host program first finds its work large.

    It needs no probes, since the host program watches all that it reads.
    """

    def __init__(self, declaration: JitDeclaration, parallel: bool | None, debug: bool = False) -> None:
        assert declaration.definition
        self._declaration, self._parallel, options = declaration, parallel, declaration.options
        settings = LoweringSettings(
            parallel=parallel if options.allows_threads else False,
            boundscheck=options.boundscheck,
            checks_arithmetic=options.checks_arithmetic,
            regroups=options.fastmath,
            keeps_result_types=True,
        )
        names = [parameter.arg for parameter in declaration.definition.args.args]
        kernel_options = Options(fastmath=options.fastmath, fma=options.fastmath, debug=debug)
        self._kernels = KernelVersions(self, names, "c", VersionOptions(settings, kernel_options, None))
        self._lock = ForkSafeLock()
        self._shortcuts: list[Shortcut] = []
        self._restored: dict[bytes, Restored] = {}
        self._description = "becomes a kernel if its work is large"
        self._refusal: str | None = None

    @property
    def declaration(self) -> JitDeclaration:
        return self._declaration

    def __reduce__(self) -> tuple[object, ...]:
        return RegionKernel, (self._declaration, self._parallel)

    def take_description(self, other: RegionKernel) -> None:
        """Describe itself as `other` does, if that is for the same loop and has run as a kernel."""
        if other._shortcuts and _identity(other.declaration) == _identity(self._declaration):
            self._description = other._description

    def __call__(self, /, *args: object) -> object:
        """Run the loop, and return its outputs. Return None, having done nothing, if it cannot be a kernel."""
        if self._refusal:
            return None
        if profiler := active_profiler.get():
            with profiler.outside_host():
                return self._call_slowly(args)
        if (result := first_result(self._shortcuts, args)) is not NotImplemented:
            return result
        if (result := first_result(self._restore(args), args)) is not NotImplemented:
            return result
        return self._call_slowly(args)

    def _call_slowly(self, args: tuple[object, ...]) -> object:
        try:
            call = self._compile(args)
        except ToolchainError:
            raise
        except KernelgenError as error:
            self._refusal = reason_in(error)
            return None
        try:
            return call.run()
        except Hot:
            with self._lock:
                self._kernels.promote(call)
                # No shortcut may take the call before the new version is compiled.
                self._shortcuts = []
            return self(*args)
        except ArgumentError:
            # Such as a read-only array that the loop may write. The kernel has not started.
            return None

    def _slot(self, args: tuple[object, ...]) -> Slot | None:
        return Slot.find(self, args, self._kernels.options)

    def _publish(self) -> None:
        self._shortcuts = [*self._kernels.shortcuts, *(each.shortcut for each in self._restored.values())]

    def _restore(self, args: tuple[object, ...]) -> list[Shortcut]:
        """Load the stored versions that may take a call, and return their shortcuts."""
        with self._lock:
            slot = None if self._kernels.has_specialization(args) else self._slot(args)
            restored = slot.restore(self._restored) if slot else {}
            for each in restored.values():
                self._description = str(each.extras[0])
            self._restored |= restored
            self._publish()
        return [each.shortcut for each in restored.values()]

    def _compile(self, args: tuple[object, ...]) -> PreparedCall:
        with self._lock, showing_progress(self._declaration.function.__name__):
            call = self._kernels.prepare(args)
            if reason := call.version.lowered.reason_for_host:
                raise KernelgenError(reason)
            is_new = not self._kernels.is_compiled(call.version)
            self._kernels.compile(call.version)
            self._description = _description(call.version)
            storable = self._kernels.storable(call.version, self._description) if is_new else None
            if storable and (slot := self._slot(args)):
                slot.store(storable)
            self._publish()
        return call

    def describe(self) -> str:
        return f"is no kernel, because {self._refusal}" if self._refusal else self._description
