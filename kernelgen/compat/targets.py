"""loopy's functions that generate code."""

from __future__ import annotations

import re
from dataclasses import dataclass

from kernelgen.api.emission import emit
from kernelgen.api.executor import target_name
from kernelgen.api.kernel import Kernel, require_kernel
from kernelgen.errors import KernelgenError
from kernelgen.support.signatures import checked
from kernelgen.target.statements import Source


@dataclass(frozen=True)
class CodeGenerationResult:
    sources: tuple[Source, ...]

    def device_code(self) -> str:
        return "\n".join(source.code for source in self.sources)

    all_code = device_code

    def host_code(self) -> str:
        raise KernelgenError("host code is not supported. Run the kernel by calling it, or see kernelgen.emit.")


@checked
def generate_code_v2(t_unit: Kernel) -> CodeGenerationResult:
    """Emit each entry point, for the kernel's own target or else for OpenCL."""
    require_kernel(t_unit, "generate_code_v2")
    target = target_name(t_unit.ir, "opencl")
    names = sorted(t_unit.entrypoints) or [t_unit.name]
    return CodeGenerationResult(tuple(emit(t_unit[name], target) for name in names))


def generate_code(kernel: Kernel, device: object = None) -> tuple[str, None]:
    return generate_code_v2(kernel).device_code(), None


@checked
def generate_header(kernel: Kernel, codegen_result: CodeGenerationResult | None = None) -> list[str]:
    """Return the declarations of the generated functions."""
    sources = (codegen_result or generate_code_v2(kernel)).sources
    return [
        declaration for source in sources for declaration in re.findall(r"^\w[^;{}#/]*\);", source.header, re.MULTILINE)
    ]
