"""The executor that loopy's programs get while kernelgen runs them. It takes and returns what loopy's own does."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import cast

import loopy as lp
import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from kernelgen.api.executor import Executor, Outputs, dtypes_of, named_outputs
from kernelgen.api.kernel import Kernel
from kernelgen.api.transforms import set_options
from kernelgen.compat.real_loopy.conversion import from_loopy
from kernelgen.compat.real_loopy.host_views import on_host
from kernelgen.compat.real_loopy.scheduling import Versions
from kernelgen.ir.data import Scalar
from kernelgen.runtime import opencl_ordering
from kernelgen.runtime.binding import Binding, Shaped, scalar_value
from kernelgen.runtime.device import dense_strides_in_bytes
from kernelgen.runtime.opencl_device import device_for
from kernelgen.runtime.opencl_memory import Allocator


class KernelgenExecutor(lp.ExecutorBase):  # type: ignore[misc]
    """Runs one entry point. `target` is None to choose by the queue's device, and `options` are `set_options`'s."""

    def __init__(
        self, t_unit: lp.TranslationUnit, entrypoint: str, target: str | None, options: Mapping[str, object]
    ) -> None:
        super().__init__(t_unit, entrypoint)
        self._target, self._options = target, options
        kernel = t_unit[entrypoint]
        self._untyped = frozenset(arg.name for arg in kernel.args if arg.dtype is None)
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
            program = (
                self.t_unit.with_kernel(lp.add_dtypes(self.t_unit[self.entrypoint], dtypes)) if dtypes else self.t_unit
            )
            kernel = from_loopy(program, tags=target == "opencl", entrypoint=self.entrypoint)
            kernel = set_options(kernel, **self._options) if self._options else kernel
            self._runners[key] = Executor(kernel) if target == "opencl" else Versions(kernel, target)
        return self._runners[key]

    def __call__(
        self,
        queue: cl.CommandQueue | None = None,
        *,
        allocator: Allocator | None = None,
        wait_for: Iterable[cl.Event] | None = None,
        out_host: bool | None = None,
        **values: object,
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
        event, outputs = _HostCall(runner, values).run(queue, allocator, wait_for, out_host)
        return event, outputs if self._returns_dict else tuple(outputs.values())


class _HostCall:
    """One call on the CPU or through CUDA, whose arrays may be pyopencl's."""

    def __init__(self, versions: Versions, values: Mapping[str, object]) -> None:
        self.versions, self.binder = versions, versions.binder
        self.values = self.binder.by_name((), values)
        # The pyopencl arrays, by their arguments' names, and those in parts by a name for each part.
        self.resident: dict[str, Array] = {}
        self.parts = {name: value for name, value in self.values.items() if name in self.binder.separated}
        for name, value in self.values.items():
            if isinstance(value, Array):
                self.resident[name] = value

    def _binding(self) -> Binding:
        declared = self.binder.declared
        scalars = {
            name: scalar_value(arg, self.values[name])
            for name, arg in declared.items()
            if isinstance(arg, Scalar) and name in self.values
        }
        arrays = {
            name: cast("Shaped", value if isinstance(value, (Array, np.ndarray)) else np.asarray(value))
            for name, value in self.values.items()
            if name not in scalars
        }
        return self.binder.bind(arrays, scalars)

    def run(
        self,
        queue: cl.CommandQueue | None,
        allocator: Allocator | None,
        wait_for: Iterable[cl.Event] | None,
        out_host: bool | None,
    ) -> tuple[object, dict[str, object]]:
        contract, binding = self.binder.contract, self._binding()
        if queue is None:
            return None, named_outputs(contract, self.versions.run(binding.sizes, self.values))
        if out_host is None:
            out_host = not self.resident and any(isinstance(value, np.ndarray) for value in self.values.values())
        new = [] if out_host else [arg for arg in contract.arrays if arg.name not in self.values]
        for arg in new:
            shape, dtype = binding.shapes[arg.name], binding.types[arg.name].dtype
            strides = dense_strides_in_bytes(arg, shape, dtype.itemsize)
            self.resident[arg.name] = Array(queue, shape, dtype, allocator=allocator, strides=strides)
        device = device_for(queue)
        with device.entered():
            opencl_ordering.wait_for(device, wait_for or ())
            written = self.binder.kernel.written_variables.union(arg.name for arg in new)
            with (
                opencl_ordering.ordered(device, self.resident.values()),
                on_host(queue, self.resident, written) as views,
            ):
                for name in {arg.name for arg in new} - contract.overwritten:
                    views[name].fill(0)
                outputs = named_outputs(contract, self.versions.run(binding.sizes, {**self.values, **views}))
                for name in outputs.keys() & views:
                    outputs[name] = views[name].copy("K") if out_host else self.resident[name]
            return cl.enqueue_marker(queue), outputs
