"""The text of the emitted files: C, OpenCL or CUDA sources, their header, and a Fortran module."""

from __future__ import annotations

import ctypes
import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from kernelgen.analysis.types import infer_types
from kernelgen.api.blame import blaming_steps
from kernelgen.api.emission import require_function_name
from kernelgen.api.emitted_program import emitted_program
from kernelgen.codegen.nodes import FIRST_CHECK, Program
from kernelgen.codegen.shared_bodies import with_shared_bodies
from kernelgen.codegen.unused import without_outputs, without_unused
from kernelgen.errors import KernelgenError
from kernelgen.legality.plan import completed
from kernelgen.runtime import host
from kernelgen.runtime.opencl_device import EXACT_DIVISION_FLAG, FASTMATH_FLAGS
from kernelgen.target.c import CPrinter
from kernelgen.target.cuda import CudaPrinter
from kernelgen.target.device import DevicePrinter
from kernelgen.target.gcc_faults import gcc_faults
from kernelgen.target.large_tables import with_large_tables_in_buffers
from kernelgen.target.launchers import CudaLaunchPrinter, OpenCLLaunchPrinter
from kernelgen.target.opencl import OpenCLPrinter
from kernelgen.target.statements import Printer
from kernelgen.tools.offline import fortran
from kernelgen.tools.offline.exports import Export
from kernelgen.tools.offline.headers import builder, builder_name, header
from kernelgen.tools.offline.layout import MARK, c_file, comment
from kernelgen.tools.offline.loading import LocatedError
from kernelgen.tools.offline.overlaps import OVERLAP, disjoint_pairs, overlap_lines, sizes_in
from kernelgen.tools.offline.routines import FunctionRoutine, Routine

_MOST_INSTRUCTIONS_SHOWN = 24
_FEATURES = "#ifndef _DEFAULT_SOURCE\n#define _DEFAULT_SOURCE\n#endif"
_VECTOR_ABI = """/* Vectors pass only between inlined helpers, so their calling convention does not matter. */
#pragma GCC diagnostic ignored "-Wpsabi"
"""
_DIAGNOSTICS = """/* A kernel may compute what it does not use, or compare what its types already decide. */
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"
#ifdef __clang__
#pragma clang fp contract(off)
#else
#pragma GCC diagnostic ignored "-Wbool-compare"
#endif"""
_BUILD = """{{
  const cl_uint lines = sizeof kg_source / sizeof *kg_source;
  const cl_program program = clCreateProgramWithSource(context, lines, kg_source, NULL, error);
  cl_device_fp_config floats = 0;
  if (!*error) *error = clGetDeviceInfo(device, CL_DEVICE_SINGLE_FP_CONFIG, sizeof floats, &floats, NULL);
  const char *options = floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT ? {exact} : {plain};
  if (!*error) *error = clBuildProgram(program, 1, &device, options, NULL, NULL);
  return program;
}}"""
# Routines, each with the printer of its host code, which knows the names that the header must use.
Printed = list[tuple[Routine, CPrinter]]


class _SharedFilePrinter(CPrinter):
    """Prints one function of a C file that holds several, with its test for overlapping arguments."""

    # gcc inlines nothing else into a function that has other floating-point options.
    helper_attributes = " __attribute__((always_inline, unused))"

    def __init__(self, routine: Routine) -> None:
        super().__init__(with_shared_bodies(routine.program))
        self.disjoint = routine.disjoint

    def opening_lines(self, used: set[str]) -> Iterator[str]:
        return super().opening_lines(used | sizes_in(self.disjoint))

    def entry_checks(self) -> Iterator[str]:
        yield from super().entry_checks()
        if self.disjoint:
            yield from overlap_lines(self.disjoint, self, FIRST_CHECK + self.program.checks.index(OVERLAP))


def _is_internal(routine: Routine) -> bool:
    """Return whether only other emitted functions call a routine."""
    return routine.name.startswith("kg_")


def _floating_point_pragmas(program: Program) -> str:
    """Return the pragmas that give a function its own floating-point rules, whatever flags the file is built with."""
    options, faults = program.options, gcc_faults(program)
    contract, regroups = "fast" if options.fma else "off", "on" if options.fastmath else "off"
    loose = ["associative-math", "reciprocal-math", "no-signed-zeros", "no-trapping-math"] if options.fastmath else []
    switches = ", ".join(map(json.dumps, [f"fp-contract={contract}", *loose, *chain(*faults.values())]))
    clang = f"#pragma clang fp contract({contract}) reassociate({regroups})"
    optimize = textwrap.wrap(f"#pragma GCC optimize({switches})", 118, subsequent_indent="  ", break_on_hyphens=False)
    gcc = [*map(comment, faults), "#pragma GCC reset_options", " \\\n".join(optimize)]
    return "\n".join(["#ifdef __clang__", clang, "#else", *gcc, "#endif"])


def _kernel_comment(export: Export) -> str:
    """Return a comment with a kernel's instructions as they were written, and the scheduler's decisions."""
    kernel = export.kernel.ir.written
    lines = [f"  {kernel.shown(instruction)}" for instruction in kernel.instructions]
    more = ["  ..."] if len(lines) > _MOST_INSTRUCTIONS_SHOWN else []
    return comment(export.kernel.name, *lines[:_MOST_INSTRUCTIONS_SHOWN], *more, *map(str, export.kernel.decisions))


def _helpers(printers: Iterable[Printer]) -> Iterable[str]:
    """Return the helper functions that these printers defined, each once."""
    helpers: dict[str, str] = {}
    for printer in printers:
        helpers |= {name: text for name, text in printer.definitions.items() if name not in helpers}
    return helpers.values()


def _build_options(exports: Iterable[Export]) -> list[str]:
    """Return the kernels' compiler flags. Each kernel's stay together, since a flag may take several words."""
    return list(chain(*dict.fromkeys(export.kernel.options.build_options for export in exports)))


def required_flags(exports: Sequence[Export], target: str) -> list[str]:
    """Return the compiler flags that the results depend on. An OpenCL file passes its own to the driver."""
    if target == "opencl":
        return []
    forbids_fma = target == "cuda" and not all(export.kernel.options.fma for export in exports)
    return ["--fmad=false", *_build_options(exports)] if forbids_fma else _build_options(exports)


def _linkage(routine: Routine, target: str) -> str:
    if _is_internal(routine):
        return "static "
    return 'extern "C" ' if target == "cuda" else ""


def _not_yet_in(blocks: Iterable[str], earlier: Sequence[str]) -> list[str]:
    return [block for block in blocks if block not in earlier]


def _c_files(banner: str, stem: str, routines: Sequence[Routine]) -> tuple[dict[str, str], Printed]:
    printed: Printed = [(routine, _SharedFilePrinter(routine)) for routine in routines]
    blocks: list[str] = []
    for routine, printer in printed:
        with routine.export.definition.blamed():
            printer.prefix_tables(routine.name)
            first, *others = routine.definitions(printer, _linkage(routine, "c"))
            blocks += [_floating_point_pragmas(routine.program), *_not_yet_in(printer.prelude(), blocks)]
            blocks += [f"{_kernel_comment(routine.export)}\n{first}", *others]
    includes = dict.fromkeys(line for _, printer in printed for line in printer.includes())
    threads = ["-fopenmp"] if any("_OPENMP" in line for line in includes) else []
    flags = " ".join(
        [*host.cpu().flags(is_gcc=True), *threads, *_build_options(routine.export for routine in routines)]
    )
    advice = comment(
        banner, "", "Link it with -lm. For speed, build it with these flags; clang needs no --param:", f"  {flags}"
    )
    helpers = _helpers(printer for _, printer in printed)
    diagnostics = _VECTOR_ABI * any(not routine.program.options.is_plain for routine in routines) + _DIAGNOSTICS
    return {f"{stem}.c": c_file(advice, _FEATURES, "\n".join(includes), diagnostics, *helpers, *blocks)}, printed


def _device_code(routines: Sequence[Routine], target: str) -> tuple[list[str], list[str], Printed]:
    """Return the blocks of the device's code, those of the host's, and the printers of the host's."""
    device_printer = OpenCLPrinter if target == "opencl" else CudaPrinter
    launch_printer = OpenCLLaunchPrinter if target == "opencl" else CudaLaunchPrinter
    printers: list[DevicePrinter] = []
    printed: Printed = []
    blocks, launchers = list[str](), list[str]()
    programs = [routine.program for routine in routines]
    programs = with_large_tables_in_buffers(programs) if target == "opencl" else programs
    for routine, program in zip(routines, programs, strict=True):
        with routine.export.definition.blamed():
            printer: DevicePrinter = device_printer(program)
            printers.append(printer)
            printer.prefix_tables(routine.name)
            functions = list(printer.functions(f"kg_{routine.symbol.removeprefix('kg_')}_launch"))
            prelude = _not_yet_in(printer.prelude(), blocks)
            if target == "opencl":
                blocks.append(f"#pragma OPENCL FP_CONTRACT {'ON' if routine.program.options.fma else 'OFF'}")
            blocks += prelude
            blocks += [_kernel_comment(routine.export), *(f"{opening}\n{body}" for _, opening, body in functions)]
            launcher = launch_printer(printer.program, [function for function, *_ in functions], routine.numbers)
            launchers += routine.definitions(launcher, _linkage(routine, target))
            printed.append((routine, launcher))
    head = "\n".join(dict.fromkeys(line for printer in printers for line in printer.head()))
    return [head, *_helpers(printers), *blocks], [*_helpers(launcher for _, launcher in printed), *launchers], printed


def _c_strings(text: str) -> Iterator[str]:
    """Yield each line as a C string literal. Octal escapes have a fixed length, and also break up trigraphs."""
    for line in text.encode().splitlines():
        spelled = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\{byte:03o}" for byte in line)
        yield '  "' + "".join(spelled).replace("??", "?\\077") + '\\n",'


def _opencl_files(banner: str, stem: str, routines: Sequence[Routine]) -> tuple[dict[str, str], Printed]:
    on_device, on_host, printed = _device_code(routines, "opencl")
    code, flags = c_file(comment(banner), *on_device), _build_options(routine.export for routine in routines)
    is_fastmath = all(routine.program.options.fastmath for routine in routines)
    if is_fastmath:
        flags += FASTMATH_FLAGS
    # The options for devices that can divide exactly, and for the others.
    exact = json.dumps(" ".join(flags if is_fastmath else [*flags, EXACT_DIVISION_FLAG]))
    plain = json.dumps(" ".join(flags))
    source = "\n".join(
        [comment(f"The text of {stem}.cl."), "static const char *kg_source[] = {", *_c_strings(code), "};"]
    )
    build = f"{builder(stem, routines[0].prefix)}\n{_BUILD.format(exact=exact, plain=plain)}"
    launcher = c_file(comment(banner), f'#include "{stem}.h"', *on_host, source, build)
    return {f"{stem}.cl": code, f"{stem}_host.c": launcher}, printed


def _cuda_files(banner: str, stem: str, routines: Sequence[Routine]) -> tuple[dict[str, str], Printed]:
    on_device, on_host, printed = _device_code(routines, "cuda")
    flags = _build_options(routine.export for routine in routines)
    advice = [f"Build it with {' '.join(flags)}"] if flags else []
    # The host's helpers have the names of the device's.
    blocks = [*on_device, "namespace kg_host {", *on_host, "}"]
    return {f"{stem}.cu": c_file(comment(banner, *advice), f'#include "{stem}.h"', *blocks)}, printed


def _routine(export: Export, target: str, prefix: str) -> Routine:
    """Generate an export's program. For C, add the test that its arrays do not overlap."""
    # A jitted function's entry tests the sizes itself.
    with blaming_steps(export.kernel):
        program = emitted_program(export.kernel.ir, target, checks_sizes=not export.version)
    if export.version and target == "c":
        program = without_outputs(program, export.version.lowered.only_for_exceptions)
    program = without_unused(program)
    otherwise = _routine(export.otherwise, target, prefix) if export.otherwise else None
    routine = (FunctionRoutine if export.version else Routine)(export, program, otherwise, prefix)
    if target != "c" or export.kernel.options.check_bounds is False:
        return routine
    disjoint = tuple(disjoint_pairs(completed(export.kernel.ir).written, program, routine.numbers))
    checks = (*program.checks, OVERLAP) if disjoint else program.checks
    return replace(routine, program=replace(program, checks=checks), disjoint=disjoint)


def _routines(exports: Sequence[Export], target: str, reserved: str, prefix: str) -> Iterator[Routine]:
    """Check each export's name and dtypes, and yield its routine, after the one that it falls back on."""
    seen: dict[str, Export] = {}
    for export in exports:
        with export.definition.blamed():
            name = export.kernel.name
            require_function_name(name)
            if name == reserved:
                raise KernelgenError(f"{name!r} is the name of the function that builds the program")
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
            routine = _routine(export, target, prefix)
            if routine.otherwise:
                yield routine.otherwise
            yield routine


def files_for(
    path: Path, exports: Sequence[Export], target: str, has_fortran: bool, prefix: str = ""
) -> dict[str, str]:
    """Return the text of each file by its name, for the exports of the Python file `path`."""
    stem, banner = path.stem, f"{MARK} from {path.name}. Do not edit it; run `kernelgen emit` again."
    if not stem.isprintable() or set(stem) & set('"\\') or "??" in stem:
        raise LocatedError(path, None, "its name cannot stand in an #include; rename it")
    reserved = builder_name(stem) if target == "opencl" else ""
    routines = list(_routines(exports, target, reserved, prefix))
    files, printed = {"c": _c_files, "opencl": _opencl_files, "cuda": _cuda_files}[target](banner, stem, routines)
    printed = [(routine, printer) for routine, printer in printed if not _is_internal(routine)]
    files[f"{stem}.h"] = header(banner, stem, target, printed, prefix)
    if has_fortran:
        files[f"{stem}.f90"] = fortran.module(banner, stem, target, printed, prefix)
    return files
