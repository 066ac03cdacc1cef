"""Kernels as source text."""

from __future__ import annotations

from dataclasses import replace

from kernelgen.api.blame import blaming_steps
from kernelgen.api.emitted_program import emitted_program
from kernelgen.api.kernel import Kernel, require_kernel
from kernelgen.codegen.shared_bodies import with_shared_bodies
from kernelgen.errors import KernelgenError
from kernelgen.support.signatures import checked
from kernelgen.target.c import CPrinter
from kernelgen.target.cuda import CudaPrinter
from kernelgen.target.names import is_reserved_globally
from kernelgen.target.opencl import OpenCLPrinter
from kernelgen.target.statements import Source
from kernelgen.transform.declare import set_options

_DEVICE_PRINTERS = {"opencl": OpenCLPrinter, "cuda": CudaPrinter}


def require_function_name(name: str) -> None:
    if is_reserved_globally(name) or not name.isidentifier():
        raise KernelgenError(f"{name!r} cannot be the name of a function in C; give the kernel another name")


def in_style(kernel: Kernel, target: str, style: str | None) -> Kernel:
    """Return the kernel with this `style` among its options, or as it is for None."""
    if style is None:
        return kernel
    styled = replace(kernel, ir=set_options(kernel.ir, style=style))
    if styled.options.is_plain and target != "c":
        raise KernelgenError(f"the plain style is for the target 'c', not for {target!r}")
    return styled


@checked
def emit(kernel: Kernel, target: str = "c", *, style: str | None = None) -> Source:
    """Return a kernel's source for "c", "opencl" or "cuda", as `.code` and `.header`.

    It needs dtypes, but no device. For C, `style="plain"` keeps the schedule's loops and uses `omp simd`, where the
    default, "tuned", has vectors of its own.
    """
    require_kernel(kernel, "emit")
    require_function_name(kernel.name)
    kernel = in_style(kernel.for_dtypes({}), target, style)
    with blaming_steps(kernel):
        program = emitted_program(kernel.ir, target, has_host_code=target == "c")
    if target == "c":
        return CPrinter(with_shared_bodies(program)).source(kernel.name)
    return _DEVICE_PRINTERS[target](program).source(kernel.name)[0]
