"""A call of a loopy program that runs on the CPU or through CUDA, though its arrays may be pyopencl's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.array import Array, to_device

from kernelgen.api.executor import named_outputs
from kernelgen.compat.real_loopy.host_views import on_host
from kernelgen.compat.real_loopy.scheduling import Versions
from kernelgen.ir.data import Scalar
from kernelgen.runtime import opencl_ordering
from kernelgen.runtime.binding import Binding, Shaped, scalar_value
from kernelgen.runtime.device import dense_strides_in_bytes
from kernelgen.runtime.opencl_device import device_for
from kernelgen.runtime.opencl_memory import Allocator
from kernelgen.runtime.parts import Parts, part_name, parts_by_position


class _Whole(NamedTuple):
    """Stands for an array that is passed in parts."""

    dtype: np.dtype
    shape: tuple[int, ...]

    @staticmethod
    def of(parts: Parts) -> _Whole:
        first = next(iter(parts.views.values()))
        shape = list(first.shape)
        for axis, count in zip(parts.array.separate_axes, parts.counts, strict=True):
            shape.insert(axis, count)
        return _Whole(first.dtype, tuple(shape))


class HostCall:
    def __init__(self, versions: Versions, values: Mapping[str, object]) -> None:
        self.versions, self.binder = versions, versions.binder
        self.values = self.binder.by_name((), values)
        separated = self.binder.separated.items()
        self.parts = {n: Parts.of(a, values[n]) for n, a in separated if parts_by_position(a, values.get(n))}
        # The arguments, with each part of an array under a name of its own.
        self.passed = {name: value for name, value in self.values.items() if name not in self.parts}
        for name, parts in self.parts.items():
            self.passed |= {part_name(name, position): view for position, view in parts.views.items()}

    def _binding(self) -> Binding:
        arrays: dict[str, Shaped] = {}
        scalars = {}
        for name, value in self.values.items():
            if isinstance(arg := self.binder.declared[name], Scalar):
                scalars[name] = scalar_value(arg, value)
            elif name in self.parts:
                arrays[name] = _Whole.of(self.parts[name])
            else:
                arrays[name] = value if isinstance(value, Array) else np.asarray(value)
        return self.binder.bind(arrays, scalars)

    def _with_views(self, views: Mapping[str, np.ndarray]) -> dict[str, object]:
        """Return the call's arguments, with these views in the place of pyopencl's arrays."""
        values = self.values | {name: view for name, view in views.items() if name in self.binder.declared}
        for name, parts in self.parts.items():
            values[name] = container = np.empty(parts.counts, object)
            for position, view in parts.views.items():
                container[position] = views.get(part_name(name, position), view)
        return values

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
        resident = {name: value for name, value in self.passed.items() if isinstance(value, Array)}
        if out_host is None:
            out_host = not resident and any(isinstance(value, np.ndarray) for value in self.passed.values())
        missing = (arg for arg in contract.arrays if arg.name not in self.values and not arg.separate_axes)
        new = [] if out_host else list(missing)
        for arg in new:
            shape, dtype = binding.shapes[arg.name], binding.types[arg.name].dtype
            strides = dense_strides_in_bytes(arg, shape, dtype.itemsize)
            resident[arg.name] = Array(queue, shape, dtype, allocator=allocator, strides=strides)
        written = {*self.binder.kernel.written_variables, *(arg.name for arg in new)}
        written.update(part_name(name, at) for name in written & self.parts.keys() for at in self.parts[name].views)

        device = device_for(queue)
        with device.entered():
            opencl_ordering.wait_for(device, wait_for or ())
            with opencl_ordering.ordered(device, resident.values()), on_host(queue, resident, written) as views:
                for name in {arg.name for arg in new} - contract.overwritten:
                    views[name].fill(0)
                outputs = named_outputs(contract, self.versions.run(binding.sizes, self._with_views(views)))
                for name, output in outputs.items():
                    if name in views:
                        outputs[name] = views[name].copy("K") if out_host else resident[name]
                    elif not (out_host or name in self.passed):
                        outputs[name] = to_device(queue, np.asarray(output).copy("A"), allocator=allocator)
            return cl.enqueue_marker(queue), outputs
