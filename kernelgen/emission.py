"""Kernels as source text."""

from __future__ import annotations

from dataclasses import replace

from kernelgen.analysis.contract import make_contract
from kernelgen.analysis.types import infer_types
from kernelgen.codegen.nodes import Program
from kernelgen.codegen.pipeline import Machine, generate
from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.data import ArrayArgument, Scalar, strides_of
from kernelgen.ir.expr import substitute, variables
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.linear import simplify
from kernelgen.ir.numtype import INDEX
from kernelgen.polyhedra.budget import budget
from kernelgen.runtime.c import cpu_machine
from kernelgen.schedule.plan import completed
from kernelgen.signatures import checked
from kernelgen.target.c import CPrinter
from kernelgen.target.cuda import CudaPrinter
from kernelgen.target.names import is_reserved_globally
from kernelgen.target.opencl import OpenCLPrinter
from kernelgen.target.statements import Source
from kernelgen.transform.check import legal_plan
from kernelgen.transform.recording import require_kernel

_DEVICE_PRINTERS = {"opencl": OpenCLPrinter, "cuda": CudaPrinter}


def machine_for(kernel: Kernel, target: str) -> Machine:
    if target not in ("c", *_DEVICE_PRINTERS):
        raise KernelgenError(unknown("target for generated code", target, ("c", *_DEVICE_PRINTERS)))
    return cpu_machine(kernel) if target == "c" else Machine()


def emitted_program(kernel: Kernel, target: str) -> Program:
    """Its arguments are the declared ones, then the extents that nothing gives but the code needs."""
    machine = machine_for(kernel, target)
    legal_plan(kernel)
    kernel = completed(kernel)
    with budget("the bounds check"):
        contract = make_contract(kernel, exact=True)
    types = infer_types(kernel.written, {})
    known = {extent.name: extent.default for extent in contract.extents if extent.default is not None}
    args: list[ArrayArgument | Scalar] = []
    needed: set[str] = set()
    for arg in contract.args:
        arg = replace(arg, type=types[arg.name])
        if isinstance(arg, ArrayArgument):
            arg = replace(arg, shape=tuple(simplify(substitute(extent, known)) for extent in arg.shape or ()))
            needed |= variables(*strides_of(arg), *(arg.shape or () if kernel.options.check_bounds else ()))
        args.append(arg)
    args += [Scalar(extent.name, INDEX) for extent in contract.extents if extent.name in needed]
    return generate(kernel, args, machine)


def require_function_name(name: str) -> None:
    if is_reserved_globally(name) or not name.isidentifier():
        raise KernelgenError(f"{name!r} cannot be the name of a function in C; give the kernel another name")


@checked
def emit(kernel: Kernel, target: str = "c") -> Source:
    """A kernel's source for "c", "opencl" or "cuda", as `.code` and `.header`. It needs dtypes, but no device."""
    require_kernel(kernel, "emit")
    require_function_name(kernel.name)
    program = emitted_program(kernel, target)
    if target == "c":
        return CPrinter(program).source(kernel.name)
    return _DEVICE_PRINTERS[target](program).source(kernel.name)[0]
