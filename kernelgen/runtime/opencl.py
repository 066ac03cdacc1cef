"""Kernels compiled for OpenCL."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import numpy as np

from kernelgen.codegen.nodes import Buffer, Program
from kernelgen.errors import KernelgenError
from kernelgen.ir.data import Scalar
from kernelgen.ir.kernel import KernelIR
from kernelgen.runtime import opencl_ordering
from kernelgen.runtime.binding import Number, scalar_value
from kernelgen.runtime.device import DeviceExecutable, Outcome, are_launches_timed
from kernelgen.runtime.device_api import DeviceArray, DeviceLimits
from kernelgen.runtime.launches import Launches
from kernelgen.runtime.opencl_device import OpenCLDevice, default_queue, device_for, pyopencl
from kernelgen.runtime.opencl_memory import Allocator, address_of, allocating_with, is_svm
from kernelgen.runtime.parts import Arrays, Results
from kernelgen.target.device import DevicePrinter, needs_float64
from kernelgen.target.large_tables import with_large_tables_in_buffers
from kernelgen.target.opencl import OpenCLPrinter
from kernelgen.target.soft_float64 import NeedsFloat64, SoftFloat64Printer, has_float64

if TYPE_CHECKING:
    from pyopencl import CommandQueue, Event, MemoryObjectHolder
    from pyopencl.array import Array

_MOST_REPLAYS = 64
# All of it is one address space.
_SHARED_VIRTUAL_MEMORY = 0

# The event of a call, and its outputs by name.
Replayed: TypeAlias = tuple["Event", dict[str, "Array"]]


class _NewOutput(NamedTuple):
    """An output that a call does not pass, and that is therefore allocated."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]
    must_clear: bool


class _Replay(NamedTuple):
    """A call on device arrays that has passed all checks. A call with the same key can run it again without them."""

    launches: Launches
    new_outputs: tuple[_NewOutput, ...]


class OpenCLExecutable(DeviceExecutable):
    """A kernel compiled for OpenCL.

    It runs on `queue`; else on the queue of the pyopencl arrays that it is given; else on the default device.
    A call may give a `queue` of its own, events to `wait_for`, and an `allocator`. It waits for the queues and the
    events of its arrays. Those queues wait for it in turn, and its own event goes to the arrays' `events`.
    """

    target = "opencl"
    printer = OpenCLPrinter
    keywords = ("queue", "wait_for", "allocator")

    def __init__(self, kernel: KernelIR, queue: CommandQueue | None = None) -> None:
        super().__init__(kernel)
        self._cl = pyopencl()
        self._queue = self.checked_queue(queue)
        self.own_queue = queue or default_queue(os.environ.get("PYOPENCL_CTX"))
        # The kinds of SVM that are whole allocations, so that two of them cannot overlap.
        self._svm_types = (self._cl.SVMAllocation, self._cl.tools.PooledSVM)
        self._replays: dict[Hashable, _Replay] = {}
        self._scalars = {arg.name: arg for arg in self.kernel.args if isinstance(arg, Scalar)}

    def _compile_another(self, kernel: KernelIR) -> OpenCLExecutable:
        return OpenCLExecutable(kernel, self._queue)

    def device_name(self) -> str:
        return self.own_queue.device.name

    def _adapt_to_device(self, program: Program, limits: DeviceLimits) -> tuple[Program, type[DevicePrinter]]:
        (program,) = with_large_tables_in_buffers([program])
        if limits.has_float64:
            return program, OpenCLPrinter
        # Whole arrays of float64 would run many times slower than their user expects.
        for array in program.arguments:
            if isinstance(array, Buffer) and array.shape and has_float64(array.dtype):
                raise NeedsFloat64(f"the array {array.name!r}")
        if needs_float64(program):
            program = replace(program, notes=(*program.notes, "float64 is computed in software: the device has none"))
        return program, SoftFloat64Printer

    def checked_queue(self, queue: CommandQueue | None) -> CommandQueue | None:
        if queue is not None and not isinstance(queue, self._cl.CommandQueue):
            raise KernelgenError(f"queue must be a pyopencl.CommandQueue, not {type(queue).__name__}")
        return queue

    def _replay_key(self, queue: CommandQueue, values: Mapping[str, object], passed: dict[str, object]) -> Hashable:
        """Return all that the checks of a call depend on, and put its buffers and scalars in `passed`.

        Return None unless each array is in a buffer of its own, on this queue, and no other queue is working on it.
        """
        key: list[object] = [queue]
        array_type: type[Array] = self._cl.array.Array
        buffer_type: type[MemoryObjectHolder] = self._cl.MemoryObjectHolder
        parent = self._cl.mem_info.ASSOCIATED_MEMOBJECT
        buffers = set()
        for name, value in values.items():
            if isinstance(value, array_type):
                passed[name] = buffer = value.base_data
                if isinstance(buffer, buffer_type):
                    is_whole, flags = buffer.get_info(parent) is None, buffer.flags
                else:
                    is_whole, flags = isinstance(buffer, self._svm_types), None
                if not is_whole or address_of(buffer) in buffers or value.queue not in (queue, None):
                    return None
                if value.events and opencl_ordering.pending_elsewhere(value.events, queue):
                    return None
                buffers.add(address_of(buffer))
                key += name, value.dtype, value.shape, value.strides, value.offset, flags
            elif name in self._scalars and value is not None:
                passed[name] = number = scalar_value(self._scalars[name], value)
                key += name, number if name in self.kernel.parameters else type(number)
            else:
                return None
        return tuple(key)

    def try_replay(self, queue: object, values: Mapping[str, object], allocator: Allocator | None) -> Replayed | None:
        """Run a call without checks if an earlier one was just like it. Otherwise do nothing, and return None."""
        if not (self._replays and isinstance(queue, self._cl.CommandQueue)):
            return None
        device = device_for(queue)
        with device.entered(), allocating_with(allocator):
            return self._replay(device, values)

    def _replay(self, device: OpenCLDevice, values: Mapping[str, object]) -> Replayed | None:
        queue = device.queue
        passed: dict[str, object] = {}
        replay = self._replays.get(self._replay_key(queue, values, passed))
        if not replay:
            return None
        # The key has shown that the arrays are pyopencl's.
        arguments: dict[str, Any] = dict(values)
        for name, shape, dtype, strides, must_clear in replay.new_outputs:
            array = device.empty(shape, dtype, strides, like=True)
            arguments[name], passed[name] = array.owner, array.memory
            if must_clear:
                device.clear(array)
        event: Any = replay.launches.run(passed) or self._cl.enqueue_marker(queue)
        opencl_ordering.record_use(device, [arguments[array.name] for array in self.contract.arrays], event)
        return event, {name: arguments[name] for name in self.contract.outputs}

    def _record_replay(self, queue: CommandQueue, values: Mapping[str, object], outcome: Outcome) -> None:
        """Keep a call for replay, unless each such call must save its arrays or check its scalars' values."""
        if self._saves_arrays(outcome.launches):
            return
        key = self._replay_key(queue, values, {})
        if not key or outcome.binding.narrowings:
            return
        new_outputs = []
        for name in self.contract.outputs:
            if name not in values:
                array, must_clear = outcome.arrays[name], name not in self.contract.overwritten
                new_outputs.append(_NewOutput(name, array.shape, array.dtype, array.strides, must_clear))
        if len(self._replays) >= _MOST_REPLAYS:
            self._replays = {}
        self._replays[key] = _Replay(outcome.launches, tuple(new_outputs))

    def _device_array(self, name: str, array: Array) -> DeviceArray:
        """Describe a pyopencl array. A sub-buffer gets an address in its parent, so that overlaps are seen."""
        buffer, space, address, is_writable = array.base_data, None, array.offset, True
        buffer_type: type[MemoryObjectHolder] = self._cl.MemoryObjectHolder
        if is_svm(buffer):
            space, address = _SHARED_VIRTUAL_MEMORY, address + address_of(buffer)
        elif isinstance(buffer, buffer_type):
            parent = cast("MemoryObjectHolder | None", buffer.get_info(self._cl.mem_info.ASSOCIATED_MEMOBJECT))
            space = (parent or buffer).int_ptr
            address += cast("int", buffer.get_info(self._cl.mem_info.OFFSET))
            is_writable = not buffer.flags & self._cl.mem_flags.READ_ONLY
            if buffer.flags & self._cl.mem_flags.WRITE_ONLY and name in self.kernel.read_variables:
                raise self.binder.error(f"argument {name!r} is read, but its buffer is write-only")
        return DeviceArray(
            array, buffer, array.offset, array.dtype, array.shape, array.strides, space, address, is_writable
        )

    def _run_whole(
        self,
        arrays: Arrays,
        scalars: Mapping[str, Number],
        queue: CommandQueue | None = None,
        wait_for: Iterable[Event] | None = None,
        allocator: Allocator | None = None,
    ) -> Results:
        array_type: type[Array] = self._cl.array.Array
        resident = {name: value for name, value in arrays.items() if isinstance(value, array_type)}
        queue = self.checked_queue(queue) or self._queue
        if not queue:
            queue = next((array.queue for array in resident.values() if array.queue), self.own_queue)
        device = device_for(queue)
        with device.entered(), allocating_with(allocator):
            if wait_for:
                opencl_ordering.wait_for(device, wait_for)
            if resident and not are_launches_timed() and (replayed := self._replay(device, {**arrays, **scalars})):
                return replayed[1]
            return self._check_and_run(device, resident, arrays, scalars)

    def _check_and_run(
        self, device: OpenCLDevice, resident: Mapping[str, Array], arrays: Arrays, scalars: Mapping[str, Number]
    ) -> Results:
        """Run a call that cannot be replayed. `resident` are those of the `arrays` that are pyopencl's."""
        for name, array in resident.items():
            if array.context != device.queue.context:
                raise self.binder.error(
                    f"argument {name!r} is in another OpenCL context than the queue or the other arrays"
                )
        views = {name: self._device_array(name, array) for name, array in resident.items()}
        with opencl_ordering.ordered(device, resident.values()):
            outcome = self._run_on(device, views, arrays, scalars)
        if resident:
            allocated = [outcome.arrays[name] for name in self.contract.outputs if name not in arrays]
            opencl_ordering.record_use(device, allocated, self._cl.enqueue_marker(device.queue))
            self._record_replay(device.queue, {**arrays, **scalars}, outcome)
        return outcome.arrays
