"""The executor that loopy's programs get while kernelgen runs them. It takes and returns what loopy's own does."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import loopy as lp
import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from kernelgen.api.executor import Executor, Outputs, dtypes_of
from kernelgen.api.kernel import Kernel
from kernelgen.api.transforms import set_options
from kernelgen.compat.real_loopy.conversion import converted_kernel
from kernelgen.compat.real_loopy.host_calls import HostCall
from kernelgen.compat.real_loopy.scheduling import Versions
from kernelgen.errors import KernelgenError
from kernelgen.frontend.loopy.preparation import untyped_arguments
from kernelgen.runtime.opencl_memory import Allocator


class LoopyProgramError(KernelgenError, lp.LoopyError):  # type: ignore[misc]
    """An error of kernelgen's that reaches a caller who expects loopy's."""


class KernelgenExecutor(lp.ExecutorBase):  # type: ignore[misc]
    """Runs one entry point. `target` is None to choose by the queue's device, and `options` are `set_options`'s."""

    def __init__(
        self, t_unit: lp.TranslationUnit, entrypoint: str, target: str | None, options: Mapping[str, object]
    ) -> None:
        super().__init__(t_unit, entrypoint)
        self._target, self._options = target, options
        kernel = t_unit[entrypoint]
        self._untyped = untyped_arguments(kernel)
        # To loopy these are bare pointers, so an array of any rank will do.
        self._flat = [arg.name for arg in kernel.args if getattr(arg, "shape", ()) is None]
        self._returns_dict = bool(kernel.options.return_dict)
        self._runners: dict[object, Executor | Versions] = {}

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels that its calls have run, with their schedules."""
        runners = self._runners.values()
        scheduled = (v.compiled.kernel for each in runners if isinstance(each, Versions) for v in each.versions)
        return [*(each.kernel for each in runners if isinstance(each, Executor)), *scheduled]

    def _runner(self, target: str, values: Mapping[str, object]) -> Executor | Versions:
        dtypes = dtypes_of(values, self._untyped)
        key = target, *sorted(dtypes.items())
        if key not in self._runners:
            self._runners[key] = self._new_runner(target, dtypes)
        return self._runners[key]

    def _new_runner(self, target: str, dtypes: Mapping[str, np.dtype]) -> Executor | Versions:
        kernel = converted_kernel(self.t_unit, self.entrypoint, target == "opencl", dtypes)
        kernel = set_options(kernel, **self._options) if self._options else kernel
        return Executor(kernel) if target == "opencl" else Versions(kernel, target)

    def __call__(
        self,
        queue: cl.CommandQueue | None = None,
        *,
        allocator: Allocator | None = None,
        wait_for: Iterable[cl.Event] | None = None,
        out_host: bool | None = None,
        **values: object,
    ) -> tuple[object, Outputs]:
        try:
            return self._call(queue, allocator, wait_for, out_host, values)
        except KernelgenError as error:
            raise LoopyProgramError(str(error)) from error

    def _call(
        self,
        queue: cl.CommandQueue | None,
        allocator: Allocator | None,
        wait_for: Iterable[cl.Event] | None,
        out_host: bool | None,
        values: dict[str, object],
    ) -> tuple[object, Outputs]:
        for name in self._flat:
            if isinstance(array := values.get(name), (np.ndarray, Array)) and array.ndim > 1:
                values[name] = array.reshape(-1, order="C" if array.flags.c_contiguous else "F")
        is_cpu = queue is None or bool(queue.device.type & cl.device_type.CPU)
        target = self._target or ("c" if is_cpu else "opencl")
        runner = self._runner(target if queue or target != "opencl" else "c", values)
        if isinstance(runner, Executor):
            given = {"allocator": allocator, "wait_for": wait_for, "out_host": out_host}
            event, result = runner(queue, **values, **{key: value for key, value in given.items() if value is not None})
            return event, result
        event, outputs = HostCall(runner, values).run(queue, allocator, wait_for, out_host)
        return event, outputs if self._returns_dict else tuple(outputs.values())
