"""OpenCL devices, through pyopencl."""

from __future__ import annotations

import functools
import importlib
import math
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelgen.codegen.nodes import Buffer
from kernelgen.errors import KernelgenError, ToolchainError
from kernelgen.ir.kernel import Options
from kernelgen.runtime.device_api import DeviceArray, DeviceLimits, Launcher
from kernelgen.runtime.opencl_memory import address_of, current_allocator, is_svm, svm_bytes
from kernelgen.support.config import cache_directory, timed
from kernelgen.support.forks import ForkSafeLock, no_fork
from kernelgen.target.device import DeviceFunction

if TYPE_CHECKING:
    from pyopencl import CommandQueue, Context, Device, Event, Kernel, Program
    from pyopencl.tools import MemoryPool

FASTMATH_FLAGS = ("-cl-no-signed-zeros", "-cl-unsafe-math-optimizations")
EXACT_DIVISION_FLAG = "-cl-fp32-correctly-rounded-divide-sqrt"
_INSTALL = "Install your GPU's OpenCL driver, or PoCL for the CPU (on Debian and Ubuntu: apt install pocl-opencl-icd)."


class _Process:
    """The state of the OpenCL drivers in this process, which decides what threads and forks may do."""

    def __init__(self) -> None:
        # Oclgrind keeps global state without locks, so only one thread at a time may enter it.
        self.oclgrind_lock = ForkSafeLock()
        # Oclgrind's kernel objects that nothing uses any more, each in a list that holds its only reference.
        self.unused_kernels: list[list[Kernel]] = []
        # Every other driver has threads of its own, without which a forked child would wait forever.
        self.has_started_driver = self.is_forked_from_driver = False

    def after_fork(self) -> None:
        self.is_forked_from_driver = self.has_started_driver

    def refuse_after_fork(self) -> None:
        if self.is_forked_from_driver:
            raise ToolchainError(
                "OpenCL was started before this process was forked, and its driver does not survive a fork. "
                'Start the process with multiprocessing\'s "spawn" method.'
            )


_process = _Process()
os.register_at_fork(after_in_child=_process.after_fork)


def _is_oclgrind(device: Device) -> bool:
    return "Oclgrind" in device.name


def pyopencl() -> ModuleType:
    """Return the module `pyopencl`. It is imported on first use, since importing kernelgen must load no driver."""
    try:
        with no_fork:
            importlib.import_module("pyopencl.array")
            importlib.import_module("pyopencl.tools")
    except ImportError as error:
        raise ToolchainError("the OpenCL target needs pyopencl. Install it with: pip install pyopencl") from error
    return sys.modules["pyopencl"]


def _build(context: Context, code: str, flags: Sequence[str] = ()) -> Program:
    cl = pyopencl()
    with warnings.catch_warnings(), timed("OpenCL compiler"):
        warnings.simplefilter("ignore", cl.CompilerWarning)
        # pyopencl keeps the binaries of those drivers that keep none themselves.
        directory = cache_directory()
        cache_dir = str(directory / "opencl") if directory else False
        program: Program = cl.Program(context, code).build(["-w", *flags], cache_dir=cache_dir)
    return program


def all_devices() -> list[Device]:
    """Return all devices, GPUs first. Oclgrind, a slow simulator that claims to be of every type, comes last."""
    cl = pyopencl()
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except (cl.Error, RuntimeError) as error:
        raise ToolchainError(f"no OpenCL device was found ({error}). {_INSTALL}") from error
    return sorted(
        devices, key=lambda device: (device.type & cl.device_type.CPU > 0, device.type & cl.device_type.GPU > 0)
    )


def trial_queue(device: Device) -> CommandQueue:
    """Return a new queue on a device, after a trial build. Some drivers list a device for which they build nothing."""
    cl = pyopencl()
    try:
        context = cl.Context([device])
        _build(context, "__kernel void trial(__global int *a) { *a = 1; }")
        queue: CommandQueue = cl.CommandQueue(context)
    except cl.Error as error:
        raise ToolchainError(f"it cannot build a program: {str(error).splitlines()[0]}") from error
    return queue


def default_queue(choice: str | None) -> CommandQueue:
    """Return a queue on the device that PYOPENCL_CTX names; else on the first that can build a program."""
    _process.refuse_after_fork()
    # The choice may fall on Oclgrind, and all threads must get the same queue.
    with _process.oclgrind_lock:
        queue = _make_default_queue(choice)
        _process.has_started_driver |= not _is_oclgrind(queue.device)
        return queue


@functools.cache
def _make_default_queue(choice: str | None) -> CommandQueue:
    cl = pyopencl()
    if choice is not None:
        try:
            queue: CommandQueue = cl.CommandQueue(cl.create_some_context(interactive=False, answers=choice.split(":")))
            return queue
        except (cl.Error, RuntimeError) as error:
            raise ToolchainError(f"no OpenCL device was found for PYOPENCL_CTX ({error}). {_INSTALL}") from error
    failures = []
    for device in all_devices():
        try:
            return trial_queue(device)
        except ToolchainError as error:
            failures.append(f"\n  {device.name}: {error}")
    raise ToolchainError(f"no OpenCL device can build a program. {_INSTALL}{''.join(failures)}")


class OpenCLDevice:
    """A `device_api.Device` for an in-order command queue."""

    def __init__(self, queue: CommandQueue) -> None:
        self.cl = cl = pyopencl()
        if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise KernelgenError("the OpenCL queue runs out of order; kernelgen needs one that runs in order")
        self.queue = queue
        device = queue.device
        if device.endian_little != (sys.byteorder == "little"):
            raise ToolchainError(f"{device.name} has another byte order than this machine")
        self.is_oclgrind = _is_oclgrind(device)
        _process.has_started_driver |= not self.is_oclgrind
        self.limits = DeviceLimits(
            device.name,
            device.max_work_group_size,
            device.max_work_item_sizes,
            device.local_mem_size,
            bool(device.double_fp_config),
            is_cpu=device.type == cl.device_type.CPU,
        )

    @functools.cached_property
    def pool(self) -> MemoryPool:
        pool: MemoryPool = self.cl.tools.MemoryPool(self.cl.tools.ImmediateAllocator(self.queue))
        return pool

    def entered(self) -> AbstractContextManager[object]:
        """Return the context manager inside which this thread may use the driver."""
        if self.is_oclgrind:
            return _process.oclgrind_lock
        _process.refuse_after_fork()
        return nullcontext()

    def flush(self, queue: CommandQueue) -> None:
        """Submit the commands of a queue in this device's context."""
        # Oclgrind runs a command when something waits for it. Its flush would spin on an unset user event.
        if not self.is_oclgrind:
            queue.flush()

    def _build_flags(self, options: Options) -> list[str]:
        flags = list(FASTMATH_FLAGS) if options.fastmath else []
        flags += options.build_options
        divides_exactly = self.queue.device.single_fp_config & self.cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        if divides_exactly and not options.fastmath:
            flags.append(EXACT_DIVISION_FLAG)
        if self.is_oclgrind:
            # Oclgrind cannot run all that its own optimiser makes.
            flags.append("-cl-opt-disable")
        return flags

    def build(self, code: str, functions: Sequence[DeviceFunction], options: Options) -> list[Launcher]:
        cl, flags = self.cl, self._build_flags(options)
        while self.is_oclgrind and _process.unused_kernels:
            _process.unused_kernels.pop().clear()
        try:
            program = _build(self.queue.context, code, flags)
            kernels = [cl.Kernel(program, function.symbol) for function in functions]
        except cl.Error as error:
            raise ToolchainError(f"the OpenCL compiler of {self.limits.name} failed.\n{error}") from error
        return list(map(self._launcher, kernels, functions))

    def _launcher(self, kernel: Kernel, function: DeviceFunction) -> Launcher:
        cl, queue, lanes = self.cl, self.queue, function.lanes
        dtypes = [None if isinstance(argument, Buffer) else argument.dtype for argument in function.arguments]
        # OpenCL has no arguments of type bool, so those are passed as bytes.
        booleans = [k for k, dtype in enumerate(dtypes) if dtype is not None and dtype.kind == "b"]
        kernel.set_scalar_arg_dtypes([np.uint8 if k in booleans else dtype for k, dtype in enumerate(dtypes)])
        width, height, depth = lanes
        # A kernel object holds its arguments between two calls to the driver, so threads take turns.
        lock = threading.Lock()
        # The only reference to the kernel object; see `_Process.unused_kernels`.
        held = [kernel]

        def launch(groups: Sequence[int], arguments: Sequence[Any]) -> Event:
            if booleans:
                arguments = [int(value) if k in booleans else value for k, value in enumerate(arguments)]
            try:
                with lock:
                    return held[0](queue, (groups[0] * width, groups[1] * height, groups[2] * depth), lanes, *arguments)
            except cl.Error as error:
                raise ToolchainError(
                    f"{self.limits.name} cannot launch {groups} groups of {lanes} lanes: {error}"
                ) from error

        if self.is_oclgrind:
            # Any thread may collect the launcher, so its kernel is released by the next build, under the lock.
            weakref.finalize(launch, _process.unused_kernels.append, held)
        return launch

    def _allocate(self, size: int, is_returned: bool = False) -> object:
        """Allocate memory by the caller's allocator, or else a buffer.

        Unless that is returned to the caller, it comes from a pool, as an in-order queue allows.
        """
        try:
            if allocator := current_allocator.get():
                # pyopencl copies SVM only to and from arrays of just its size.
                buffer = allocator(size or 16)
            elif is_returned:
                buffer = self.cl.Buffer(self.queue.context, self.cl.mem_flags.READ_WRITE, max(size, 16))
            else:
                buffer = self.pool.allocate(max(size, 16))
        except (self.cl.Error, TypeError) as error:
            raise KernelgenError(f"{self.limits.name} cannot allocate {size} bytes: {error}") from error
        return buffer

    def empty(
        self, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...], like: object = None
    ) -> DeviceArray:
        memory = self._allocate(math.prod(shape) * dtype.itemsize, is_returned=like is not None)
        keywords = {"data": memory, "strides": strides, "allocator": current_allocator.get()}
        owner = None if like is None else self.cl.array.Array(self.queue, shape, dtype, **keywords)
        return DeviceArray(owner, memory, 0, dtype, shape, strides, address_of(memory), 0)

    def _part(self, array: DeviceArray, offset: int, size: int) -> object:
        """Return some bytes of an array's memory if that is SVM, whose commands take no offset; else its buffer."""
        return self.cl.SVM(svm_bytes(array.memory, offset, size)) if is_svm(array.memory) else array.memory

    def clear(self, array: DeviceArray) -> None:
        size = len(array.span())
        if size and is_svm(array.memory):
            self.cl.enqueue_svm_memfill(self.queue, array.memory, np.uint8(0), size)
        elif size:
            self.cl.enqueue_fill_buffer(self.queue, array.memory, np.uint8(0), 0, size)

    def upload(self, array: DeviceArray, source: np.ndarray) -> None:
        if source.size:
            self.cl.enqueue_copy(self.queue, self._part(array, 0, source.nbytes), source.ravel("K"))

    def download(self, array: DeviceArray, target: np.ndarray) -> None:
        if target.size:
            self.cl.enqueue_copy(self.queue, target.ravel("K"), self._part(array, 0, target.nbytes))

    def finish(self) -> None:
        self.queue.finish()

    def copy(self, array: DeviceArray) -> DeviceArray:
        span = array.span()
        # No command copies between the two kinds of memory.
        size, flags = max(len(span), 16), self.cl.svm_mem_flags.READ_WRITE
        is_shared = is_svm(array.memory)
        memory = (
            self.cl.SVMAllocation(self.queue.context, size, 0, flags, self.queue)
            if is_shared
            else self.pool.allocate(size)
        )
        offset = array.address - span.start
        copy = DeviceArray(None, memory, offset, array.dtype, array.shape, array.strides, address_of(memory), offset)
        self.overwrite(copy, array)
        return copy

    def overwrite(self, array: DeviceArray, source: DeviceArray) -> None:
        span = source.span()
        # With negative strides, the span starts before the first element.
        lead = source.address - span.start
        if is_svm(source.memory):
            parts = (self._part(each, each.offset - lead, len(span)) for each in (array, source))
            self.cl.enqueue_copy(self.queue, *parts, is_blocking=False)
            return
        offsets = {"dst_offset": array.offset - lead, "src_offset": source.offset - lead}
        self.cl.enqueue_copy(self.queue, array.memory, source.memory, byte_count=len(span), **offsets)


device_for = functools.lru_cache(maxsize=16)(OpenCLDevice)
