"""The hook by which loopy hands its programs to kernelgen."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Self

import loopy as lp

from kernelgen.api.kernel import Kernel
from kernelgen.compat.real_loopy.executors import KernelgenExecutor
from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.kernel import Options

# The targets whose programs can be called. loopy asks each for a program's executor.
_EXECUTABLE_TARGETS = (lp.PyOpenCLTarget, lp.ExecutableCTarget)
_TARGETS = ("c", "opencl", "cuda")
_MOST_PROGRAMS_KEPT = 256


class Takeover:
    """While it lasts, each executor that loopy makes runs through kernelgen. It is a context manager too."""

    def __init__(self, target: str | None, options: Mapping[str, object]) -> None:
        if target not in (None, *_TARGETS):
            raise KernelgenError(unknown("target", target, _TARGETS))
        known = [option.name for option in fields(Options)]
        if strays := sorted(options.keys() - known):
            raise KernelgenError(f"run_loopy_kernels: {unknown('option', strays[0], known)}")
        self._target, self._options = target, options
        # By the identity of the program, which each executor keeps alive. The latest are last.
        self._executors: dict[tuple[int, str], KernelgenExecutor] = {}
        self._replaced = {each: each.get_kernel_executor for each in _EXECUTABLE_TARGETS}
        for each in _EXECUTABLE_TARGETS:
            each.get_kernel_executor = self._executor

    def _executor(self, t_unit: lp.TranslationUnit, /, *_: object, entrypoint: str, **__: object) -> KernelgenExecutor:
        """Return a program's executor. It is kept, since calling a program directly asks for one each time."""
        key = id(t_unit), entrypoint
        executor = self._executors.pop(key, None) or KernelgenExecutor(t_unit, entrypoint, self._target, self._options)
        self._executors[key] = executor
        if len(self._executors) > _MOST_PROGRAMS_KEPT:
            del self._executors[next(iter(self._executors))]
        return executor

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels that the latest programs have run as, with their schedules, for `explain`."""
        return [kernel for executor in self._executors.values() for kernel in executor.kernels]

    def stop(self) -> None:
        """Give loopy its own executors back. Those that libraries hold already stay kernelgen's."""
        for each, method in self._replaced.items():
            each.get_kernel_executor = method
        self._replaced = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
