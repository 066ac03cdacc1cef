"""A call of a loopy program that runs on the CPU or through CUDA, though its arrays may be pyopencl's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from kernelgen.api.executor import named_outputs
from kernelgen.compat.real_loopy.host_views import on_host
from kernelgen.compat.real_loopy.scheduling import Versions
from kernelgen.runtime import opencl_ordering
from kernelgen.runtime.binding import Binding, Shaped
from kernelgen.runtime.device import dense_strides_in_bytes
from kernelgen.runtime.opencl_device import device_for
from kernelgen.runtime.opencl_memory import Allocator


class HostCall:
    def __init__(self, versions: Versions, values: Mapping[str, object]) -> None:
        self.versions, self.binder = versions, versions.binder
        self.values = self.binder.by_name((), values)

    def _binding(self) -> Binding:
        """Return the sizes that choose a version, and the shapes of the outputs to allocate before it runs."""
        scalars = self.binder.scalars_among(self.values)
        arrays: dict[str, Shaped] = {
            name: value if isinstance(value, Array) else np.asarray(value)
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
        """Return the call's event and its outputs."""
        contract, binding = self.binder.contract, self._binding()
        if queue is None:
            return None, named_outputs(contract, self.versions.run(binding.sizes, self.values))
        resident = {name: value for name, value in self.values.items() if isinstance(value, Array)}
        if out_host is None:
            out_host = not resident and any(isinstance(value, np.ndarray) for value in self.values.values())
        new = [] if out_host else [arg for arg in contract.arrays if arg.name not in self.values]
        for arg in new:
            shape, dtype = binding.shapes[arg.name], binding.types[arg.name].dtype
            strides = dense_strides_in_bytes(arg, shape, dtype.itemsize)
            resident[arg.name] = Array(queue, shape, dtype, allocator=allocator, strides=strides)
        written = {*self.binder.kernel.written_variables, *(arg.name for arg in new)}

        device = device_for(queue)
        with device.entered():
            opencl_ordering.wait_for(device, wait_for or ())
            with opencl_ordering.ordered(device, resident.values()), on_host(queue, resident, written) as views:
                for name in {arg.name for arg in new} - contract.overwritten:
                    views[name].fill(0)
                outputs = named_outputs(contract, self.versions.run(binding.sizes, self.values | views))
                for name in outputs.keys() & views:
                    outputs[name] = views[name].copy("K") if out_host else resident[name]
            return cl.enqueue_marker(queue), outputs
