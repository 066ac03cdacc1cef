"""Kernels as source text."""

from __future__ import annotations

from kernelgen.api.blame import blaming_steps
from kernelgen.api.emitted_program import emitted_program
from kernelgen.api.kernel import Kernel, require_kernel
from kernelgen.errors import KernelgenError
from kernelgen.support.signatures import checked
from kernelgen.target.c import CPrinter
from kernelgen.target.cuda import CudaPrinter
from kernelgen.target.names import is_reserved_globally
from kernelgen.target.opencl import OpenCLPrinter
from kernelgen.target.statements import Source

_DEVICE_PRINTERS = {"opencl": OpenCLPrinter, "cuda": CudaPrinter}


def require_function_name(name: str) -> None:
    if is_reserved_globally(name) or not name.isidentifier():
        raise KernelgenError(f"{name!r} cannot be the name of a function in C; give the kernel another name")


@checked
def emit(kernel: Kernel, target: str = "c") -> Source:
    """Return a kernel's source for "c", "opencl" or "cuda", as `.code` and `.header`.

    It needs dtypes, but no device.
    """
    require_kernel(kernel, "emit")
    require_function_name(kernel.name)
    kernel = kernel.for_dtypes({})
    with blaming_steps(kernel):
        program = emitted_program(kernel.ir, target, has_host_code=target == "c")
    if target == "c":
        return CPrinter(program).source(kernel.name)
    return _DEVICE_PRINTERS[target](program).source(kernel.name)[0]
