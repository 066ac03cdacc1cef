"""From a source file's exports to all its emitted files: the code, a header, and a Fortran module."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kernelgen.analysis.types import infer_types
from kernelgen.api.blame import blaming_steps
from kernelgen.api.emission import require_function_name
from kernelgen.api.emitted_program import emitted_program
from kernelgen.codegen.unused import without_outputs, without_unused
from kernelgen.errors import KernelgenError
from kernelgen.legality.plan import completed
from kernelgen.runtime import host
from kernelgen.runtime.cpus import Cpu, versions_for
from kernelgen.support.config import is_reproducible
from kernelgen.tools.offline import cpu_versions, fortran, fortran_interfaces
from kernelgen.tools.offline.c_files import c_files
from kernelgen.tools.offline.device_files import cuda_files, opencl_files
from kernelgen.tools.offline.entries import Entry
from kernelgen.tools.offline.exports import Export
from kernelgen.tools.offline.file_parts import compiler_flags_of, entries_of
from kernelgen.tools.offline.headers import builder_name, cpu_function_name, header
from kernelgen.tools.offline.layout import MARK
from kernelgen.tools.offline.loading import LocatedError, forgetting_imports
from kernelgen.tools.offline.options import BuildOptions, FortranModule
from kernelgen.tools.offline.overlaps import OVERLAP, disjoint_pairs
from kernelgen.tools.offline.routines import SIZE_SUFFIX, FunctionRoutine, Routine
from kernelgen.tools.offline.shaped_calls import ShapedCall


def required_flags(exports: Sequence[Export], target: str) -> list[str]:
    """Return the compiler flags that the results depend on. An OpenCL file passes its own to the driver."""
    if target == "opencl":
        return []
    forbids_fma = target == "cuda" and not all(export.kernel.options.fma for export in exports)
    return ["--fmad=false", *compiler_flags_of(exports)] if forbids_fma else compiler_flags_of(exports)


def _routine(export: Export, options: BuildOptions, variant: str) -> Routine:
    """Generate an export's program. For C, add the test that its arrays do not overlap."""
    target = options.target
    # A jitted function's entry tests the sizes itself.
    with blaming_steps(export.kernel):
        program = emitted_program(export.kernel.ir, target, checks_sizes=not export.version)
    if export.version and target == "c":
        program = without_outputs(program, export.version.lowered.only_for_exceptions)
    program = without_unused(program)
    general = export.otherwise and replace(export.otherwise, joins_team=export.joins_team)
    otherwise = _routine(general, options, variant) if general else None
    routine = (FunctionRoutine if export.version else Routine)(
        export, program, otherwise, options.prefix, variant=variant
    )
    if target != "c" or export.kernel.options.check_bounds is False:
        return routine
    disjoint = tuple(disjoint_pairs(completed(export.kernel.ir).written, program, routine.numbers))
    checks = (*program.checks, OVERLAP) if disjoint else program.checks
    return replace(routine, program=replace(program, checks=checks), disjoint=disjoint)


def _routines(
    exports: Sequence[Export], options: BuildOptions, reserved: Mapping[str, str], variant: str
) -> Iterator[Routine]:
    """Check each export's name and dtypes, and yield its routine, after the one that it falls back on.

    `reserved` has the other public names of the file, each with what its function does.
    """
    if options.has_workspace:
        names = (export.kernel.name for export in exports)
        reserved = {**reserved, **{name + SIZE_SUFFIX: f"gives the size of {name}'s workspace" for name in names}}
    seen: dict[str, Export] = {}
    for export in exports:
        with export.definition.blamed():
            name = export.kernel.name
            require_function_name(name)
            if name in reserved:
                raise KernelgenError(f"{name!r} is the name of the function that {reserved[name]}")
            if (other := seen.setdefault(name, export)) is not export:
                raise KernelgenError(
                    f"{other.definition.variable!r} is named {name!r} too. Pick one with --kernel, start the other's "
                    "variable with an underscore, or rename it by copy(name=...)."
                )
            # A program that is linked with such a function would call it in the place of the library's.
            if hasattr(ctypes.CDLL(None), name):
                raise KernelgenError(f"the C library has a function {name!r}; give the kernel another name")
            types = infer_types(completed(export.kernel.ir).written, {}, partial=True)
            if untyped := sorted(export.kernel.arg_dict.keys() - types.keys()):
                raise KernelgenError(f"it has no dtype for {', '.join(untyped)}. Give the inputs' with --dtype.")
            joins_team = export.joins_team or options.joins_team
            if joins_team and options.target != "c":
                raise KernelgenError(f"a team of threads can share its work on the target c, not on {options.target}")
            routine = _routine(replace(export, joins_team=joins_team), options, variant or "once" * joins_team)
            if routine.otherwise:
                yield routine.otherwise
            yield routine


@contextmanager
def scheduling_for(path: Path, cpu: str) -> Iterator[Cpu]:
    """Make all scheduling in a `with` block reproducible and for a CPU, even in what `path` imports."""
    token = is_reproducible.set(True)
    try:
        with host.building_for(cpu) as chosen, forgetting_imports(path):
            yield chosen
    finally:
        is_reproducible.reset(token)


def banner_for(path: Path) -> str:
    return f"{MARK} from {path.name}. Do not edit it; run `kernelgen emit` again."


def files_for(
    path: Path, make_exports: Callable[[], Sequence[Export]], options: BuildOptions
) -> tuple[dict[str, str], list[Entry]]:
    """Return the text of each file by its name, and the public functions, for the source file `path`.

    `make_exports` is called once for each CPU that gets a version, under `scheduling_for` that CPU.
    """
    stem, banner = path.stem, banner_for(path)
    if not stem.isprintable() or set(stem) & set('"\\') or "??" in stem:
        raise LocatedError(path, None, "its name cannot stand in an #include; rename it")
    names = versions_for(options.cpus)
    reserved = {builder_name(stem): "builds the program"} if options.target == "opencl" else {}
    if len(names) > 1:
        reserved[cpu_function_name(stem)] = "names the running CPU's version"
    versions: dict[Cpu, list[Routine]] = {}
    for name in names:
        with scheduling_for(path, name) as cpu:
            variant = f"on_{cpu_versions.label(cpu)}" if len(names) > 1 else ""
            versions[cpu] = list(_routines(make_exports(), options, reserved, variant))

    if options.target == "c":
        files, entries = c_files(banner, stem, versions, options)
    else:
        device_files = opencl_files if options.target == "opencl" else cuda_files
        files, printed = device_files(banner, stem, versions[cpu], options)
        entries = entries_of([printed])
    files[f"{stem}.h"] = header(banner, stem, entries, options)
    if options.fortran is FortranModule.BINDINGS:
        files[f"{stem}.f90"] = fortran.module(banner, stem, entries, options)
    elif options.fortran is FortranModule.INTERFACES:
        files[f"{stem}.f90"] = fortran_interfaces.module(banner, stem, list(map(ShapedCall, entries)), options)
    return files, entries
