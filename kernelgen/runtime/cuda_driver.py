"""The CUDA driver through pycuda, and the compiler through NVRTC."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Sequence
from typing import Any

from kernelgen.cache import cached_binary
from kernelgen.config import timed
from kernelgen.errors import ToolchainError

_EXTRA = "Install kernelgen's cuda extra: pip install '.[cuda]' in its folder."
# The handle of the default stream, in the driver, in DLPack and in __cuda_array_interface__.
LEGACY_STREAM = 1
_POINTER_DEVICE_ORDINAL = 9
_EVENT_DISABLE_TIMING = 2


def load(module: str) -> Any:
    """Imported on first use, since importing kernelgen must not load a driver."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ToolchainError(f"the CUDA target needs {module}: {error}. {_EXTRA}") from error


@functools.cache
def _library() -> ctypes.CDLL:
    advice = "The CUDA target needs an NVIDIA GPU; install its driver to run kernels. kg.emit needs neither."
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise ToolchainError(f"no CUDA driver was found ({error}). {advice}") from error
    # pycuda's own init crashes on the toolkit's stub of this library.
    if status := library.cuInit(0):
        raise ToolchainError(f"the CUDA driver does not start (cuInit gives {status}). {advice}")
    return library


@functools.cache
def driver() -> Any:
    _library()
    module = load("pycuda.driver")
    module.init()
    return module


def _call(function: str, *arguments: Any) -> None:
    """For the few calls that pycuda lacks: it cannot name another library's streams or pointers."""
    if status := getattr(_library(), function)(*arguments):
        raise ToolchainError(f"the CUDA driver's {function} failed with status {status}")


def device_of(pointer: int) -> int:
    ordinal = ctypes.c_int()
    _call("cuPointerGetAttribute", ctypes.byref(ordinal), _POINTER_DEVICE_ORDINAL, ctypes.c_uint64(pointer))
    return ordinal.value


def order_streams(earlier: int, later: int) -> None:
    """Make what is put on one stream from now on wait for what is on another already."""
    event = ctypes.c_void_p()
    _call("cuEventCreate", ctypes.byref(event), _EVENT_DISABLE_TIMING)
    _call("cuEventRecord", event, ctypes.c_void_p(earlier))
    _call("cuStreamWaitEvent", ctypes.c_void_p(later), event, 0)
    _call("cuEventDestroy_v2", event)


def compile_to_cubin(code: str, flags: Sequence[str]) -> bytes:
    """It needs no driver."""
    nvrtc = load("cuda.bindings.nvrtc")
    try:
        version = tuple(nvrtc.nvrtcVersion()[1:])
    except (OSError, RuntimeError) as error:
        raise ToolchainError(f"the CUDA target needs NVRTC: {error}. {_EXTRA}") from error

    def build() -> bytes:
        _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernel.cu", 0, [], [])
        try:
            with timed("NVRTC"):
                (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
                nvrtc.nvrtcGetProgramLog(program, log)
                raise ToolchainError(f"NVRTC failed.\n{log[:-1].decode(errors='replace')[-4000:]}")
            cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, cubin)
            return bytes(cubin)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return cached_binary(code, flags, ("NVRTC", version), build)
