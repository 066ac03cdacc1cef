"""The CUDA driver through pycuda, and the compiler through NVRTC."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Sequence
from types import ModuleType

from kernelgen.errors import ToolchainError
from kernelgen.ir.kernel import Options
from kernelgen.support.cache import cached_binary
from kernelgen.support.config import timed
from kernelgen.support.forks import no_fork

_INSTALL = "Install kernelgen's cuda extra: pip install '.[cuda]' in its folder."
_INSTALL_CUDA_12 = "Install kernelgen's cuda12 extra: pip install '.[cuda12]' in its folder."
_OLDEST_CUDA = 12
# The handle of the default stream, in the driver, in DLPack and in __cuda_array_interface__.
LEGACY_STREAM = 1
_POINTER_CONTEXT, _POINTER_DEVICE_ORDINAL = 1, 9
_EVENT_DISABLE_TIMING = 2


def load(module: str) -> ModuleType:
    """Import a module of the CUDA target.

    That waits for its first use, since importing kernelgen must load no driver.
    """
    try:
        with no_fork:
            return importlib.import_module(module)
    except ImportError as error:
        raise ToolchainError(f"the CUDA target needs {module}: {error}. {_INSTALL}") from error


@functools.cache
def _library() -> ctypes.CDLL:
    """Return the driver's shared library, initialised."""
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
def driver() -> ModuleType:
    """Return the module `pycuda.driver`, initialised."""
    _check_driver_version()
    module = load("pycuda.driver")
    module.init()
    return module


def _check_driver_version() -> None:
    """Raise unless the driver can load what NVRTC builds: that of its own major release, or of an older one."""
    version = ctypes.c_int()
    _call("cuDriverGetVersion", ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    if major < _OLDEST_CUDA:
        raise ToolchainError(f"the driver is for CUDA {major}.{minor}; update it to one for {_OLDEST_CUDA} or later")
    compiler_major, compiler_minor = nvrtc_version()
    if compiler_major > major:
        raise ToolchainError(
            f"the driver is for CUDA {major}.{minor}, and cannot load what NVRTC {compiler_major}.{compiler_minor} "
            f"builds. Update the driver, or use NVRTC {major}. {_INSTALL_CUDA_12}"
        )


def _call(function: str, *arguments: object) -> None:
    """Call a function of the driver directly, since pycuda cannot name another library's streams or pointers."""
    if status := getattr(_library(), function)(*arguments):
        raise ToolchainError(f"the CUDA driver's {function} failed with status {status}")


def device_of(pointer: int) -> int:
    """Return the ordinal of the device that holds some memory."""
    ordinal = ctypes.c_int()
    _call("cuPointerGetAttribute", ctypes.byref(ordinal), _POINTER_DEVICE_ORDINAL, ctypes.c_uint64(pointer))
    return ordinal.value


def context_of(pointer: int) -> int | None:
    """Return the handle of the context that allocated some memory, or None if it belongs to the device as a whole."""
    context = ctypes.c_void_p()
    status = _library().cuPointerGetAttribute(ctypes.byref(context), _POINTER_CONTEXT, ctypes.c_uint64(pointer))
    return None if status else context.value


def context_of_stream(stream: int) -> int | None:
    context = ctypes.c_void_p()
    _call("cuStreamGetCtx", ctypes.c_void_p(stream), ctypes.byref(context))
    return context.value


def order_streams(earlier: int, later: int) -> None:
    """Make all future work on the stream `later` wait for the work that is on `earlier` already."""
    event = ctypes.c_void_p()
    _call("cuEventCreate", ctypes.byref(event), _EVENT_DISABLE_TIMING)
    _call("cuEventRecord", event, ctypes.c_void_p(earlier))
    _call("cuStreamWaitEvent", ctypes.c_void_p(later), event, 0)
    _call("cuEventDestroy_v2", event)


def nvrtc_version() -> tuple[int, int]:
    try:
        _, major, minor = load("cuda.bindings.nvrtc").nvrtcVersion()
    except (OSError, RuntimeError) as error:
        raise ToolchainError(f"the CUDA target needs NVRTC: {error}. {_INSTALL}") from error
    return major, minor


def architecture_for(device: str, major: int, minor: int) -> str:
    """Return the newest architecture that NVRTC builds for and that a device of this compute capability runs."""
    compiler = "NVRTC {}.{}".format(*nvrtc_version())
    _, known = load("cuda.bindings.nvrtc").nvrtcGetSupportedArchs()
    capability = 10 * major + minor
    # Machine code also runs on the later minor revisions of its architecture.
    if usable := [number for number in known if 10 * major <= number <= capability]:
        return f"sm_{max(usable)}"
    fact = f"{device} has compute capability {major}.{minor}"
    if capability > min(known):
        raise ToolchainError(f"{fact}, which {compiler} does not know yet. Install a newer NVRTC.")
    advice = f" NVRTC 12 builds for 5.0 and later. {_INSTALL_CUDA_12}" if major >= 5 else ""
    raise ToolchainError(f"{fact}, but {compiler} builds only for {min(known) / 10} and later.{advice}")


def kernel_flags(options: Options) -> list[str]:
    """Return NVRTC's flags for a kernel's options."""
    loose = ["--prec-div=false", "--prec-sqrt=false"] * options.fastmath
    lines = ["--generate-line-info"] * options.is_debug
    return [f"--fmad={str(options.fma).lower()}", *loose, *lines, *options.build_options]


def compile_to_cubin(code: str, flags: Sequence[str]) -> bytes:
    """Compile CUDA source to machine code. It needs no driver."""
    return _compile(code, flags, "CUBIN")


def compile_to_ptx(code: str, flags: Sequence[str]) -> str:
    return _compile(code, flags, "PTX").decode(errors="replace")


def _compile(code: str, flags: Sequence[str], form: str) -> bytes:
    nvrtc, version = load("cuda.bindings.nvrtc"), nvrtc_version()

    def build() -> bytes:
        _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernel.cu", 0, [], [])
        try:
            with timed("NVRTC"):
                (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
                nvrtc.nvrtcGetProgramLog(program, log)
                raise ToolchainError(f"NVRTC failed.\n{log[:-1].decode(errors='replace')[-4000:]}")
            result = bytearray(getattr(nvrtc, f"nvrtcGet{form}Size")(program)[1])
            getattr(nvrtc, f"nvrtcGet{form}")(program, result)
            return bytes(result)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return cached_binary(code, flags, ("NVRTC", version, form), build)
