"""A loopy program as a `Kernel`."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import loopy as lp
import numpy as np

from kernelgen.api.kernel import Kernel
from kernelgen.errors import KernelgenError, unknown
from kernelgen.frontend.loopy.conversion import converted
from kernelgen.frontend.loopy.preparation import kernels_of


def converted_kernel(
    program: lp.TranslationUnit, entrypoint: str, keeps_tags: bool, dtypes: Mapping[str, np.dtype]
) -> Kernel:
    ir = converted(program, entrypoint, keeps_tags, dtypes)
    return Kernel(
        ir,
        convert_again=None
        if ir.has_typed_inputs
        else functools.partial(converted_kernel, program, entrypoint, keeps_tags),
    )


def converted_program(t_unit: object, keeps_tags: bool, entrypoint: str | None) -> Kernel:
    """Convert the entry point of a program, or a single kernel."""
    program = lp.make_program(t_unit) if isinstance(t_unit, lp.LoopKernel) else t_unit
    if not isinstance(program, lp.TranslationUnit):
        raise KernelgenError(f"from_loopy takes a program that loopy has made, not a {type(t_unit).__name__}")
    kernels = sorted(each.name for each in kernels_of(program))
    candidates = sorted(program.entrypoints) or kernels
    if entrypoint is None and len(candidates) > 1 and not program.entrypoints:
        raise KernelgenError(f"the program has no entry point; pass one of {', '.join(kernels)} as entrypoint=")
    name = candidates[0] if entrypoint is None else entrypoint
    if name not in kernels:
        raise KernelgenError(unknown("kernel", name, kernels))
    return converted_kernel(program.with_entrypoints(program.entrypoints | {name}), name, keeps_tags, {})
