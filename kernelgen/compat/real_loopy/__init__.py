"""Running the programs that loopy itself has built. loopy is optional, so only this package's modules import it."""

from __future__ import annotations

import importlib
import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING

from kernelgen.errors import KernelgenError
from kernelgen.support.forks import no_fork

if TYPE_CHECKING:
    from kernelgen.api.kernel import Kernel
    from kernelgen.compat.real_loopy.takeover import Takeover


def _module(name: str, user: str) -> ModuleType:
    if not importlib.util.find_spec("loopy"):
        raise KernelgenError(f"{user} needs loopy, which kernelgen's extra `loopy` installs")
    with no_fork:
        return importlib.import_module(f"{__name__}.{name}")


def from_loopy(t_unit: object, *, tags: bool = True, entrypoint: str | None = None) -> Kernel:
    """Convert a loopy program, transformed or not, to a kernel with loopy's meaning.

    With `tags=False` its loops lose their tags, for `auto_schedule`. `entrypoint` picks one of several kernels.
    What cannot be carried over raises an error that names it.
    """
    kernel: Kernel = _module("conversion", "from_loopy").converted_program(t_unit, bool(tags), entrypoint)
    return kernel


def run_loopy_kernels(target: str | None = None, **options: object) -> Takeover:
    """From now on, run through kernelgen the loopy programs that this process calls, whichever library made them.

    With "opencl" a program keeps its tags, and runs on the caller's queue. With "c" or "cuda" it gets an automatic
    schedule in their place. By default that is "c" for a queue on the CPU, and else "opencl". `options` are those of
    `set_options`.
    """
    takeover: Takeover = _module("takeover", "run_loopy_kernels").Takeover(target, options)
    return takeover
