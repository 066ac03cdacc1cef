"""The executor that loopy's programs get while kernelgen runs them. It takes and returns what loopy's own does."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import loopy as lp
import numpy as np
import pyopencl as cl
from loopy.tools import LoopyKeyBuilder

from kernelgen.api.executor import Executor, Outputs, dtypes_of
from kernelgen.api.kernel import Kernel
from kernelgen.api.transforms import set_options
from kernelgen.compat.real_loopy.addressing import Addressing
from kernelgen.compat.real_loopy.host_calls import HostCall
from kernelgen.compat.real_loopy.scheduling import Versions
from kernelgen.compat.utilities import uses_c_text
from kernelgen.errors import KernelgenError
from kernelgen.frontend.loopy.conversion import converted
from kernelgen.frontend.loopy.preparation import untyped_arguments
from kernelgen.ir.kernel import KernelIR
from kernelgen.runtime.opencl_memory import Allocator
from kernelgen.support.cache import recall, remember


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
        self._addressing = Addressing(kernel)
        self._returns_dict = bool(kernel.options.return_dict)
        self._runners: dict[object, Executor | Versions] = {}

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels that its calls have run, with their schedules."""
        runners = self._runners.values()
        scheduled = (v.compiled.kernel for each in runners if isinstance(each, Versions) for v in each.versions)
        return [*(each.kernel for each in runners if isinstance(each, Executor)), *scheduled]

    def _runner(self, queue: cl.CommandQueue | None, values: Mapping[str, object]) -> Executor | Versions:
        dtypes = dtypes_of(values, self._untyped)
        key = queue and queue.device, *dtypes.items()
        if key not in self._runners:
            self._runners[key] = self._new_runner(queue, dtypes)
        return self._runners[key]

    def _kernel(self, keeps_tags: bool, dtypes: Mapping[str, np.dtype]) -> Kernel:
        """Convert the program, or take it from the disk cache where loopy would take its code from its own."""
        digest = LoopyKeyBuilder()(self.t_unit) if lp.CACHING_ENABLED else None
        key = "loopy program", lp.VERSION, digest, self.entrypoint, keeps_tags, sorted(dtypes.items())
        ir = recall(key) if digest else None
        if not isinstance(ir, KernelIR):
            program = self.t_unit.with_kernel(self._addressing.without_offsets())
            ir = converted(program, self.entrypoint, keeps_tags, dtypes, takes_parts=True).without_user_tags()
            # The classes of the user's functions might not unpickle in another process.
            if digest and not uses_c_text(ir):
                remember(key, ir)
        return set_options(Kernel(ir), **self._options) if self._options else Kernel(ir)

    def _new_runner(self, queue: cl.CommandQueue | None, dtypes: Mapping[str, np.dtype]) -> Executor | Versions:
        is_on_gpu = queue and not queue.device.type & cl.device_type.CPU
        if queue and (self._target == "opencl" or (self._target is None and is_on_gpu)):
            return Executor(self._kernel(True, dtypes))
        kernel = self._kernel(False, dtypes)
        if queue and not uses_c_text(kernel.ir):
            # They are OpenCL's C, and nothing calls them.
            kernel = replace(kernel, ir=kernel.ir.edited(lambda form: replace(form, preambles=())))
        elif queue and self._target is None:
            return Executor(self._kernel(True, dtypes))
        elif any("<pyopencl-" in text for _, text in kernel.ir.preambles):
            raise KernelgenError(
                f"kernel {kernel.name!r} calls functions from pyopencl's headers, which only OpenCL can compile. "
                "Without a target, run_loopy_kernels keeps such kernels on OpenCL."
            )
        return Versions(kernel, "cuda" if self._target == "cuda" else "c")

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
            originals = self._addressing.adjust(values)
            event, outputs = self._call(queue, allocator, wait_for, out_host, values)
        except KernelgenError as error:
            raise LoopyProgramError(str(error)) from error
        if not originals:
            return event, outputs
        if isinstance(outputs, dict):
            return event, {name: originals.get(id(each), each) for name, each in outputs.items()}
        return event, tuple(originals.get(id(each), each) for each in outputs)

    def _call(
        self,
        queue: cl.CommandQueue | None,
        allocator: Allocator | None,
        wait_for: Iterable[cl.Event] | None,
        out_host: bool | None,
        values: dict[str, object],
    ) -> tuple[object, Outputs]:
        runner = self._runner(queue, values)
        if self.packing_controller:
            values = self.packing_controller(values)
        if isinstance(runner, Executor):
            given = {"allocator": allocator, "wait_for": wait_for, "out_host": out_host}
            event, result = runner(queue, **values, **{key: value for key, value in given.items() if value is not None})
            return event, result
        event, outputs = HostCall(runner, values).run(queue, allocator, wait_for, out_host)
        return event, outputs if self._returns_dict else tuple(outputs.values())
