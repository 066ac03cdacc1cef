"""Kernels compiled for OpenCL, through pyopencl."""

from __future__ import annotations

import functools
import importlib
import math
import os
import sys
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen.codegen.nodes import Buffer
from kernelgen.config import timed
from kernelgen.errors import KernelgenError, ToolchainError
from kernelgen.ir.kernel import Kernel, Options
from kernelgen.runtime.compiled import HostArray
from kernelgen.runtime.device import DeviceKernel
from kernelgen.runtime.device_api import DeviceArray, Launcher, Limits
from kernelgen.target.device import DeviceFunction, OpenCLPrinter

_INSTALL = "Install your GPU's OpenCL driver, or PoCL for the CPU (on Debian and Ubuntu: apt install pocl-opencl-icd)."


def _pyopencl() -> Any:
    """Imported on first use, since importing kernelgen must not load a driver."""
    try:
        importlib.import_module("pyopencl.array")
    except ImportError as error:
        raise ToolchainError("the OpenCL target needs pyopencl. Install it with: pip install pyopencl") from error
    return sys.modules["pyopencl"]


def _build(context: Any, code: str, flags: Sequence[str] = ()) -> Any:
    cl = _pyopencl()
    with warnings.catch_warnings(), timed("OpenCL compiler"):
        warnings.simplefilter("ignore", cl.CompilerWarning)
        return cl.Program(context, code).build(["-w", *flags], cache_dir=False)


@functools.cache
def _default_queue(choice: str | None) -> Any:
    """The device that PYOPENCL_CTX names; else the first one, GPUs before the rest, that can build a program."""
    cl = _pyopencl()
    try:
        if choice is not None:
            return cl.CommandQueue(cl.create_some_context(interactive=False, answers=choice.split(":")))
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except (cl.Error, RuntimeError) as error:
        raise ToolchainError(
            f"no OpenCL device was found{' for PYOPENCL_CTX' * (choice is not None)} ({error}). {_INSTALL}"
        ) from error
    failures = []
    # Oclgrind, a slow simulator, claims to be every type of device at once.
    for device in sorted(
        devices, key=lambda device: (device.type & cl.device_type.CPU > 0, device.type & cl.device_type.GPU > 0)
    ):
        try:
            context = cl.Context([device])
            _build(context, "__kernel void trial(__global int *a) { *a = 1; }")
            return cl.CommandQueue(context)
        except cl.Error as error:
            failures.append(f"\n  {device.name}: {str(error).splitlines()[0]}")
    raise ToolchainError(f"no OpenCL device can build a program. {_INSTALL}{''.join(failures)}")


class OpenCLDevice:
    def __init__(self, queue: Any) -> None:
        self.cl = cl = _pyopencl()
        if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise KernelgenError("the OpenCL queue runs out of order; kernelgen needs one that runs in order")
        self.queue = queue
        device = queue.device
        self.limits = Limits(
            device.name,
            device.max_work_group_size,
            device.max_work_item_sizes,
            device.local_mem_size,
            bool(device.double_fp_config),
        )

    def build(self, code: str, functions: Sequence[DeviceFunction], options: Options) -> list[Launcher]:
        cl = self.cl
        flags = [*["-cl-no-signed-zeros", "-cl-unsafe-math-optimizations"] * options.fastmath, *options.build_options]
        if (
            self.queue.device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
            and not options.fastmath
        ):
            flags.append("-cl-fp32-correctly-rounded-divide-sqrt")
        try:
            program = _build(self.queue.context, code, flags)
        except cl.Error as error:
            raise ToolchainError(f"the OpenCL compiler of {self.limits.name} failed.\n{error}") from error
        return [self._launcher(cl.Kernel(program, function.symbol), function) for function in functions]

    def _launcher(self, kernel: Any, function: DeviceFunction) -> Launcher:
        cl, queue, lanes = self.cl, self.queue, function.lanes
        converters = [None if isinstance(argument, Buffer) else argument.dtype.type for argument in function.arguments]
        # A kernel object holds its arguments between two calls to the driver.
        lock = threading.Lock()

        def launch(groups: Sequence[int], arguments: Sequence[Any]) -> None:
            with lock:
                for position, (convert, value) in enumerate(zip(converters, arguments, strict=True)):
                    kernel.set_arg(position, convert(value) if convert else value)
                try:
                    cl.enqueue_nd_range_kernel(queue, kernel, tuple(map(int.__mul__, groups, lanes)), lanes)
                except cl.Error as error:
                    raise ToolchainError(
                        f"{self.limits.name} cannot launch {groups} groups of {lanes} lanes: {error}"
                    ) from error

        return launch

    def _buffer(self, size: int) -> Any:
        try:
            return self.cl.Buffer(self.queue.context, self.cl.mem_flags.READ_WRITE, max(size, 16))
        except self.cl.Error as error:
            raise KernelgenError(f"{self.limits.name} cannot allocate {size} bytes: {error}") from error

    def empty(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...], like: Any = None
    ) -> DeviceArray:
        memory = self._buffer(math.prod(shape) * dtype.itemsize)
        owner = None if like is None else self.cl.array.Array(self.queue, shape, dtype, data=memory, strides=strides)
        return DeviceArray(owner, memory, 0, dtype, shape, strides, memory.int_ptr, 0)

    def clear(self, array: DeviceArray) -> None:
        self.cl.enqueue_fill_buffer(self.queue, array.memory, np.uint8(0), 0, array.memory.size)

    def upload(self, array: DeviceArray, source: HostArray) -> None:
        if source.size:
            self.cl.enqueue_copy(self.queue, array.memory, source.ravel("K"))

    def download(self, array: DeviceArray, target: HostArray) -> None:
        if target.size:
            self.cl.enqueue_copy(self.queue, target.ravel("K"), array.memory)

    def copy(self, array: DeviceArray) -> DeviceArray:
        span = array.span()
        memory = self._buffer(len(span))
        self.cl.enqueue_copy(self.queue, memory, array.memory, src_offset=span.start, byte_count=len(span))
        offset = array.offset - span.start
        return DeviceArray(None, memory, offset, array.dtype, array.shape, array.strides, memory.int_ptr, offset)


_device_for = functools.lru_cache(maxsize=16)(OpenCLDevice)


class OpenCLKernel(DeviceKernel):
    """It runs on `queue`; else on the queue of the pyopencl arrays that it is given; else on the default device."""

    target = "opencl"
    printer = OpenCLPrinter

    def __init__(self, kernel: Kernel, queue: Any = None) -> None:
        super().__init__(kernel)
        self._cl = _pyopencl()
        if queue is not None and not isinstance(queue, self._cl.CommandQueue):
            raise KernelgenError(f"queue must be a pyopencl.CommandQueue, not {type(queue).__name__}")
        self._queue = queue
        self._default = queue or _default_queue(os.environ.get("PYOPENCL_CTX"))

    def _run(self, arrays: Mapping[str, Any], scalars: Mapping[str, Any]) -> Mapping[str, Any]:
        resident = {name: value for name, value in arrays.items() if isinstance(value, self._cl.array.Array)}
        queue = self._queue or next((array.queue for array in resident.values() if array.queue), self._default)
        for name, array in resident.items():
            if array.context != queue.context:
                raise self._binder.error(
                    f"argument {name!r} is in another OpenCL context than the queue or the other arrays"
                )
        if events := [event for array in resident.values() if array.queue != queue for event in array.events]:
            self._cl.enqueue_barrier(queue, wait_for=events)
        adopted = {
            name: DeviceArray(
                a, a.base_data, a.offset, a.dtype, a.shape, a.strides, a.base_data and a.base_data.int_ptr, a.offset
            )
            for name, a in resident.items()
        }
        results = self._run_on(_device_for(queue), adopted, arrays, scalars)
        if resident:
            done = self._cl.enqueue_marker(queue)
            for array in (value for value in results.values() if isinstance(value, self._cl.array.Array)):
                array.add_event(done)
        return results
