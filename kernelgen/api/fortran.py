"""`parse_fortran`: kernels from Fortran's routines."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from kernelgen.api.kernel import Kernel
from kernelgen.errors import KernelgenError
from kernelgen.frontend.fortran.source import Reading, decoded
from kernelgen.ir.kernel import KernelIR
from kernelgen.support.extras import library
from kernelgen.support.signatures import checked
from kernelgen.transform.programs import merge


@checked
def parse_fortran(
    source: str | bytes,
    filename: str | os.PathLike[str] = "Fortran",
    free_form: bool | None = None,
    strict: bool | None = None,
    seq_dependencies: bool | None = None,
    target: object = None,
    *,
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    defines: Iterable[str] = (),
    fixed_line_length: int | None = None,
) -> Kernel:
    """Return a program with a kernel for each routine of some Fortran. `program["name"]` is one of them.

    The program itself stands for the first. A routine outside the subset is left out with a warning that gives the
    line and the reason; if that leaves none, it is an error. `filename` is for messages, and its suffix and folder say
    how to read the text and where its modules are. `defines` are macros, as "NAME" or "NAME=VALUE".
    `strict` and `seq_dependencies` change nothing.
    """
    library("fparser", "fortran")
    from kernelgen.frontend.fortran.files import Files  # noqa: PLC0415
    from kernelgen.frontend.fortran.routines import routine_kernels  # noqa: PLC0415

    if not isinstance(source, (str, bytes)):
        raise KernelgenError(f"parse_fortran takes the text of a file, not a {type(source).__name__}")
    reading = Reading(free_form, fixed_line_length, tuple(map(Path, include_dirs)), tuple(defines))
    files = Files(decoded(source) if isinstance(source, bytes) else source, os.fspath(filename), reading)
    kernels, refusals = list[KernelIR](), list[str]()
    for name, result in routine_kernels(files.main).items():
        if isinstance(result.kernel, KernelIR):
            kernels.append(replace(result.kernel, target=target))
        else:
            refusals.append(f"{name} is no kernel, because {result.kernel}")
    if not kernels:
        raise KernelgenError("\n".join(refusals) or f"{os.fspath(filename)} has no subroutine or function")
    for refusal in refusals:
        warnings.warn(refusal, stacklevel=3)
    return Kernel(merge(kernels))
