"""Kernels compiled for CUDA. They run in the device's primary context, which other libraries use too."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen.codegen.nodes import Buffer
from kernelgen.errors import KernelgenError, ToolchainError
from kernelgen.ir.kernel import Kernel, Options
from kernelgen.runtime import cuda_driver
from kernelgen.runtime.compiled import HostArray
from kernelgen.runtime.device import DeviceKernel
from kernelgen.runtime.device_api import DeviceArray, Launcher, Limits
from kernelgen.target.cuda import CudaPrinter
from kernelgen.target.device import DeviceFunction


def _adopted(owner: Any, interface: Mapping[str, Any]) -> DeviceArray:
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    address, is_read_only = interface["data"]
    dense = (dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    strides = tuple(interface.get("strides") or dense)
    return DeviceArray(owner, address, 0, dtype, shape, strides, None, address, not is_read_only)


class CudaDevice:
    def __init__(self, ordinal: int, stream: Any) -> None:
        self.driver = cuda_driver.driver()
        device, attribute = self.driver.Device(ordinal), self.driver.device_attribute
        self.context = device.retain_primary_context()
        self.stream = stream
        self.stream_handle = stream.handle if stream else cuda_driver.LEGACY_STREAM
        self.architecture = "sm_{}{}".format(*device.compute_capability())
        self.limits = Limits(
            device.name(),
            device.get_attribute(attribute.MAX_THREADS_PER_BLOCK),
            [device.get_attribute(getattr(attribute, f"MAX_BLOCK_DIM_{axis}")) for axis in "XYZ"],
            device.get_attribute(attribute.MAX_SHARED_MEMORY_PER_BLOCK),
            has_float64=True,
        )

    @functools.cached_property
    def pool(self) -> Any:
        """One for each stream, since a block goes back to it while the stream may still be using it."""
        return self.driver.DeviceMemoryPool()

    def build(self, code: str, functions: Sequence[DeviceFunction], options: Options) -> list[Launcher]:
        flags = [f"--gpu-architecture={self.architecture}", f"--fmad={str(options.fma).lower()}"]
        flags += ["--prec-div=false", "--prec-sqrt=false"] * options.fastmath
        module = self.driver.module_from_buffer(cuda_driver.compile_to_cubin(code, [*flags, *options.build_options]))
        return [self._launcher(module.get_function(function.symbol), function) for function in functions]

    def _launcher(self, kernel: Any, function: DeviceFunction) -> Launcher:
        arguments = function.arguments
        is_complex = [not isinstance(a, Buffer) and a.dtype.kind == "c" for a in arguments]
        codes = {"b": "B", "c": ""}
        kernel.prepare(
            "".join(
                "P" if isinstance(a, Buffer) else codes.get(a.dtype.kind, a.dtype.char) or 2 * a.dtype.char.lower()
                for a in arguments
            )
        )
        converters = [int if isinstance(a, Buffer) or a.dtype.kind in "biu" else float for a in arguments]

        def launch(groups: Sequence[int], values: Sequence[Any]) -> None:
            flat: list[Any] = []
            for value, convert, has_parts in zip(values, converters, is_complex, strict=True):
                flat += (float(value.real), float(value.imag)) if has_parts else (convert(value),)
            kernel.prepared_async_call(tuple(groups), function.lanes, self.stream, *flat)

        return launch

    def _allocate(self, size: int) -> Any:
        try:
            return self.pool.allocate(max(size, 16))
        except (self.driver.MemoryError, OverflowError) as error:
            raise KernelgenError(f"{self.limits.name} cannot allocate {size} bytes: {error}") from error

    def empty(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...], like: Any = None
    ) -> DeviceArray:
        if like is None:
            block = self._allocate(math.prod(shape) * dtype.itemsize)
            return DeviceArray(None, block, 0, dtype, shape, strides, None, int(block))
        library = type(like).__module__.partition(".")[0]
        if library == "cupy":
            with like.device:
                owner = sys.modules["cupy"].empty(shape, dtype)
        elif library == "torch":
            owner = like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))
        else:
            owner = cuda_driver.load("pycuda.gpuarray").empty(shape, dtype)
        return _adopted(owner, owner.__cuda_array_interface__)

    def clear(self, array: DeviceArray) -> None:
        if size := len(array.span()):
            self.driver.memset_d8_async(array.address, 0, size, self.stream)

    def upload(self, array: DeviceArray, source: HostArray) -> None:
        # From pageable memory, this returns only when the source has been read.
        if source.size:
            self.driver.memcpy_htod_async(array.address, source.ravel("K"), self.stream)

    def download(self, array: DeviceArray, target: HostArray) -> None:
        if target.size:
            self.driver.memcpy_dtoh_async(target.ravel("K"), array.address, self.stream)
            self.finish()

    def finish(self) -> None:
        (self.stream or self.context).synchronize()

    def copy(self, array: DeviceArray) -> DeviceArray:
        span = array.span()
        block = self._allocate(len(span))
        self.driver.memcpy_dtod_async(int(block), span.start, len(span), self.stream)
        offset = array.address - span.start
        return DeviceArray(None, block, offset, array.dtype, array.shape, array.strides, None, int(block) + offset)

    def foreign_streams(self, interfaces: Iterable[Mapping[str, Any]]) -> set[int]:
        """An interface from before version 3 names no stream; its producer is taken to use the default one."""
        streams = {interface.get("stream", cuda_driver.LEGACY_STREAM) for interface in interfaces}
        return streams - {None, self.stream_handle}


_device_for = functools.lru_cache(maxsize=16)(CudaDevice)


class CudaKernel(DeviceKernel):
    """It runs on the device that holds its arrays, or else on the first, and on `stream` or the default stream.

    It waits for the streams that its arrays name, and they wait for it in turn. A call may give a
    `stream` of its own, and pycuda events to `wait_for`.
    """

    target = "cuda"
    printer = CudaPrinter
    keywords = ("stream", "wait_for")

    def __init__(self, kernel: Kernel, stream: Any = None) -> None:
        super().__init__(kernel)
        self._driver = cuda_driver.driver()
        self._stream = self._checked(stream)

    def _device_name(self) -> str:
        return str(self._driver.Device(0).name())

    def _checked(self, stream: Any) -> Any:
        if stream is not None and not isinstance(stream, self._driver.Stream):
            raise KernelgenError(f"stream must be a pycuda.driver.Stream, not {type(stream).__name__}")
        return stream

    def _run_with(
        self,
        arrays: Mapping[str, Any],
        scalars: Mapping[str, Any],
        stream: Any = None,
        wait_for: Iterable[Any] | None = None,
    ) -> Mapping[str, Any]:
        interfaces = {n: i for n, a in arrays.items() if (i := getattr(a, "__cuda_array_interface__", None))}
        for name in (name for name, interface in interfaces.items() if interface.get("mask") is not None):
            raise self._binder.error(f"argument {name!r} has a mask, which kernels do not take")
        resident = {name: _adopted(arrays[name], interface) for name, interface in interfaces.items()}
        ordinals = {name: cuda_driver.device_of(a.address) for name, a in resident.items() if a.address}
        if len(set(ordinals.values())) > 1:
            raise self._binder.error(f"the arguments are on different devices: {ordinals}")
        device = _device_for(max(ordinals.values(), default=0), self._checked(stream) or self._stream)
        streams = device.foreign_streams(interfaces.values())
        device.context.push()
        try:
            for event in wait_for or ():
                if device.stream:
                    device.stream.wait_for_event(event)
                else:
                    # pycuda has no object for the default stream, so the host waits in its place.
                    event.synchronize()
            for other in streams:
                cuda_driver.order_streams(other, device.stream_handle)
            results = self._run_on(device, resident, arrays, scalars).arrays
            for other in streams:
                cuda_driver.order_streams(device.stream_handle, other)
            return results
        except self._driver.Error as error:
            raise ToolchainError(f"kernel {self.kernel.name!r} failed on {device.limits.name}: {error}") from error
        finally:
            self._driver.Context.pop()
