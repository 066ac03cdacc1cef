"""Kernels compiled for CUDA. They run in the context of their arrays and stream, or else in the primary one."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelgen.codegen.nodes import Buffer
from kernelgen.errors import KernelgenError, ToolchainError
from kernelgen.ir.kernel import KernelIR, Options
from kernelgen.runtime import cuda_arrays, cuda_driver
from kernelgen.runtime.binding import Number
from kernelgen.runtime.cuda_arrays import CudaArray
from kernelgen.runtime.device import DeviceExecutable
from kernelgen.runtime.device_api import DeviceArray, DeviceLimits, Launcher
from kernelgen.runtime.parts import Arrays, Results
from kernelgen.target.cuda import CudaPrinter
from kernelgen.target.device import DeviceFunction

if TYPE_CHECKING:
    from pycuda.driver import Context, DeviceMemoryPool, Event, Function, PooledDeviceAllocation, Stream


def _struct_code(dtype: np.dtype) -> str:
    """Return the format in which pycuda packs a scalar argument. A complex number is passed as its two parts."""
    if dtype.kind == "c":
        return 2 * dtype.char.lower()
    return "B" if dtype.kind == "b" else dtype.char


class CudaDevice:
    """A `Device` for a stream in a pycuda `context`, or else in the primary context of the device `ordinal`."""

    def __init__(self, ordinal: int, stream: Stream | None, context: Context | None = None) -> None:
        self.driver = cuda_driver.driver()
        attribute = self.driver.device_attribute
        device = context.get_device() if context else self.driver.Device(ordinal)
        self.context = context or device.retain_primary_context()
        self.stream = stream
        self.stream_handle = stream.handle if stream else cuda_driver.LEGACY_STREAM
        self.architecture = cuda_driver.architecture_for(device.name(), *device.compute_capability())
        self.limits = DeviceLimits(
            device.name(),
            device.get_attribute(attribute.MAX_THREADS_PER_BLOCK),
            [device.get_attribute(getattr(attribute, f"MAX_BLOCK_DIM_{axis}")) for axis in "XYZ"],
            device.get_attribute(attribute.MAX_SHARED_MEMORY_PER_BLOCK),
            has_float64=True,
        )

    @functools.cached_property
    def pool(self) -> DeviceMemoryPool:
        """The memory pool. Each stream has its own, since a block is freed while the stream may still be using it."""
        return self.driver.DeviceMemoryPool()

    def build(self, code: str, functions: Sequence[DeviceFunction], options: Options) -> list[Launcher]:
        flags = [f"--gpu-architecture={self.architecture}", *cuda_driver.kernel_flags(options)]
        module = self.driver.module_from_buffer(cuda_driver.compile_to_cubin(code, flags))
        return [self._launcher(module.get_function(function.symbol), function) for function in functions]

    def _launcher(self, kernel: Function, function: DeviceFunction) -> Launcher:
        arguments = function.arguments
        is_complex = [not isinstance(a, Buffer) and a.dtype.kind == "c" for a in arguments]
        kernel.prepare("".join("P" if isinstance(a, Buffer) else _struct_code(a.dtype) for a in arguments))
        converters = [int if isinstance(a, Buffer) or a.dtype.kind in "biu" else float for a in arguments]

        def launch(groups: Sequence[int], values: Sequence[Any]) -> None:
            flat: list[float] = []
            for value, convert, has_parts in zip(values, converters, is_complex, strict=True):
                flat += (float(value.real), float(value.imag)) if has_parts else (convert(value),)
            kernel.prepared_async_call(tuple(groups), function.lanes, self.stream, *flat)

        return launch

    def _allocate(self, size: int) -> PooledDeviceAllocation:
        try:
            return self.pool.allocate(max(size, 16))
        except (self.driver.MemoryError, OverflowError) as error:
            raise KernelgenError(f"{self.limits.name} cannot allocate {size} bytes: {error}") from error

    def empty(
        self, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...], like: object = None
    ) -> DeviceArray:
        if like is None:
            block = self._allocate(math.prod(shape) * dtype.itemsize)
            return DeviceArray(None, block, 0, dtype, shape, strides, None, int(block))
        fresh = cuda_arrays.empty_like(like, shape, dtype)
        # The library may have started work on it: PyTorch fills new tensors in its deterministic mode.
        fresh.order_before(self.stream_handle)
        return fresh.view

    def clear(self, array: DeviceArray) -> None:
        if size := len(array.span()):
            self.driver.memset_d8_async(array.address, 0, size, self.stream)

    def upload(self, array: DeviceArray, source: np.ndarray) -> None:
        if source.size:
            self.driver.memcpy_htod_async(array.address, source.ravel("K"), self.stream)
            # Pinned memory is read only when the stream gets there, and the caller may change it after the call.
            self.finish()

    def download(self, array: DeviceArray, target: np.ndarray) -> None:
        if target.size:
            self.driver.memcpy_dtoh_async(target.ravel("K"), array.address, self.stream)
            self.finish()

    def finish(self) -> None:
        (self.stream or self.context).synchronize()

    def copy(self, array: DeviceArray) -> DeviceArray:
        span = array.span()
        block = self._allocate(len(span))
        offset = array.address - span.start
        copy = DeviceArray(None, block, offset, array.dtype, array.shape, array.strides, None, int(block) + offset)
        self.overwrite(copy, array)
        return copy

    def overwrite(self, array: DeviceArray, source: DeviceArray) -> None:
        span = source.span()
        self.driver.memcpy_dtod_async(array.span().start, span.start, len(span), self.stream)


_device_for = functools.lru_cache(maxsize=16)(CudaDevice)


class CudaExecutable(DeviceExecutable):
    """A kernel compiled for CUDA.

    It runs on the device that holds its arrays, or else on the first, and on `stream` or the default stream.
    It waits for its arrays' streams, and they wait for it in turn. Where an array's stream is unknown, the call
    itself waits for the kernel. A call may give a `stream` of its own, and pycuda events to `wait_for`.
    """

    target = "cuda"
    printer = CudaPrinter
    keywords = ("stream", "wait_for")

    def __init__(self, kernel: KernelIR, stream: Stream | None = None) -> None:
        super().__init__(kernel)
        self._driver = cuda_driver.driver()
        self._stream = self._checked_stream(stream)

    def _compile_another(self, kernel: KernelIR) -> CudaExecutable:
        return CudaExecutable(kernel, self._stream)

    def device_name(self) -> str:
        return str(self._driver.Device(0).name())

    def _checked_stream(self, stream: Stream | None) -> Stream | None:
        if stream is not None and not isinstance(stream, self._driver.Stream):
            raise KernelgenError(f"stream must be a pycuda.driver.Stream, not {type(stream).__name__}")
        return stream

    def _device_of(self, arrays: Mapping[str, CudaArray], stream: Stream | None) -> CudaDevice:
        """Return the device and context that hold the arrays and the stream. Streams order work only inside one."""
        addresses = {name: array.view.address for name, array in arrays.items() if array.view.address}
        ordinals = {name: cuda_driver.device_of(address) for name, address in addresses.items()}
        if len(set(ordinals.values())) > 1:
            raise self.binder.error(f"the arguments are on different devices: {ordinals}")
        ordinal = max(ordinals.values(), default=0)

        contexts = {f"argument {name!r}": cuda_driver.context_of(address) for name, address in addresses.items()}
        if stream:
            contexts["the stream"] = cuda_driver.context_of_stream(stream.handle)
        contexts = {what: context for what, context in contexts.items() if context}
        current = self._driver.Context.get_current() if contexts else None
        is_in_current = current is not None and current.handle in contexts.values()
        device = _device_for(ordinal, stream, current if is_in_current else None)
        if outside := [what for what, context in contexts.items() if context != device.context.handle]:
            raise self.binder.error(
                f"{outside[0]} is in another CUDA context than the call. The arrays and the stream must all be in the "
                "primary context, or all in pycuda's current one. To share the primary context with other libraries, "
                "import pycuda.autoprimaryctx and not pycuda.autoinit."
            )
        return device

    @contextmanager
    def _ordered(self, device: CudaDevice, arrays: Mapping[str, CudaArray], allocates: bool) -> Iterator[None]:
        """Order the work of the block after all earlier work on `arrays`, and before their next use or release."""
        for name, array in arrays.items():
            try:
                array.order_before(device.stream_handle)
            except (BufferError, RuntimeError, TypeError, ValueError) as error:
                raise self.binder.error(f"argument {name!r} cannot be taken through DLPack: {error}") from error
        streams = {array.stream() for array in arrays.values()}
        first = next(iter(arrays.values()), None)
        if allocates and first and not cuda_arrays.allocates_in_own_library(first.owner):
            # The new outputs are pycuda's, which tell their consumers that they are ready.
            streams.add(None)
        try:
            yield
        finally:
            # A call that fails may have enqueued launches already.
            if None in streams:
                device.finish()
            else:
                for later in filter(None, streams - {device.stream_handle}):
                    cuda_driver.order_streams(device.stream_handle, later)

    def _run_whole(
        self,
        arrays: Arrays,
        scalars: Mapping[str, Number],
        stream: Stream | None = None,
        wait_for: Iterable[Event] | None = None,
    ) -> Results:
        interfaces = {}
        for name, array in arrays.items():
            if interface := getattr(array, "__cuda_array_interface__", None):
                if interface.get("mask") is not None:
                    raise self.binder.error(f"argument {name!r} has a mask, which kernels do not take")
                interfaces[name] = interface
        resident = {name: CudaArray(arrays[name], interface) for name, interface in interfaces.items()}
        device = self._device_of(resident, self._checked_stream(stream) or self._stream)

        device.context.push()
        try:
            for event in wait_for or ():
                if device.stream:
                    device.stream.wait_for_event(event)
                else:
                    # pycuda has no object for the default stream, so the host waits in its place.
                    event.synchronize()
            views = {name: array.view for name, array in resident.items()}
            with self._ordered(device, resident, allocates=not arrays.keys() >= set(self.contract.outputs)):
                return self._run_on(device, views, arrays, scalars).arrays
        except self._driver.Error as error:
            raise ToolchainError(f"kernel {self.kernel.name!r} failed on {device.limits.name}: {error}") from error
        finally:
            self._driver.Context.pop()
