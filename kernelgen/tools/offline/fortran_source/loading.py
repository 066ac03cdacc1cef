"""Reading a Fortran file for the command line."""

from __future__ import annotations

from pathlib import Path

from kernelgen.api.kernel import Kernel
from kernelgen.errors import KernelgenError
from kernelgen.frontend.fortran.files import Files
from kernelgen.frontend.fortran.routines import routine_kernels
from kernelgen.frontend.fortran.source import Reading, decoded
from kernelgen.ir.kernel import KernelIR
from kernelgen.tools.offline.loading import Definition, LocatedError, Module


def read_files(path: Path, reading: Reading) -> Files:
    try:
        return Files(decoded(path.read_bytes()), str(path), reading)
    except OSError as error:
        raise LocatedError(error.filename or path, None, error.strerror) from error
    except KernelgenError as error:
        raise LocatedError(path, None, error) from error


def load(path: Path, reading: Reading) -> Module:
    """Return the routines that are kernels as a whole, and the reasons why the others are not."""
    definitions, refused = [], {}
    files = read_files(path, reading)
    for name, (routine, kernel) in routine_kernels(files.main).items():
        if isinstance(kernel, KernelIR):
            definitions.append(
                Definition(name, Kernel(kernel), path, routine.line.place.line if routine.line else None)
            )
        else:
            assert kernel.place
            refused[name] = LocatedError(
                kernel.place.source, kernel.place.line, f"{name} is no kernel: {kernel.reason}"
            )
    return Module(path, {}, definitions, refused, files.paths_read())
