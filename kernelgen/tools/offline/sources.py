"""The text of the emitted files: C, OpenCL or CUDA sources, their header, and a Fortran module."""

from __future__ import annotations

import ctypes
import json
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from kernelgen.runtime.cpus import Cpu, flags_for, versions_for
from kernelgen.runtime.opencl_device import EXACT_DIVISION_FLAG, FASTMATH_FLAGS
from kernelgen.support.config import is_reproducible
from kernelgen.target.c import CPrinter
from kernelgen.target.cuda import CudaPrinter
from kernelgen.target.device import DevicePrinter
from kernelgen.target.gcc_faults import gcc_faults
from kernelgen.target.large_tables import with_large_tables_in_buffers
from kernelgen.target.launchers import CudaLaunchPrinter, OpenCLLaunchPrinter
from kernelgen.target.opencl import OpenCLPrinter
from kernelgen.target.outlining import OutliningPrinter
from kernelgen.target.statements import Printer
from kernelgen.tools.offline import cpu_versions, fortran, fortran_interfaces
from kernelgen.tools.offline.entries import TEAM_WITHOUT_OPENMP, Entry
from kernelgen.tools.offline.exports import Export
from kernelgen.tools.offline.headers import builder, builder_name, cpu_function_name, header
from kernelgen.tools.offline.layout import MARK, c_file, comment
from kernelgen.tools.offline.loading import LocatedError, forgetting_imports
from kernelgen.tools.offline.options import BuildOptions, FortranModule
from kernelgen.tools.offline.overlaps import OVERLAP, disjoint_pairs, overlap_lines, sizes_in
from kernelgen.tools.offline.routines import SIZE_SUFFIX, FunctionRoutine, Routine
from kernelgen.tools.offline.shaped_calls import ShapedCall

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
# Helpers are printed with the options that the file started with.
_PLAIN_OPTIONS = """#ifdef __clang__
#pragma clang fp contract(off) reassociate(off)
#else
#pragma GCC reset_options
#endif"""
_NATIVE_NOTE = (
    "It is tuned for the machine that emitted it, and a build with {flag} may not run on another CPU. "
    "For other machines, name their CPUs with --cpu."
)
# Routines, each with the printer of its host code, which knows the names that the header must use.
Printed = list[tuple[Routine, CPrinter]]


class _SharedFilePrinter(OutliningPrinter):
    """Prints one function of a C file that holds several, with its test for overlapping arguments."""

    # gcc inlines nothing else into a function that has other floating-point options.
    helper_attributes = " __attribute__((always_inline, unused))"

    def __init__(self, routine: Routine, options: BuildOptions, attributes: str) -> None:
        super().__init__(with_shared_bodies(routine.program))
        self.disjoint = routine.disjoint
        self.has_workspace, self.function_attributes = options.has_workspace, attributes
        if (
            attributes
            or routine.export.joins_team
            or (routine.export.may_be_short and not routine.program.options.is_plain)
        ):
            self.outline(f"kg_{routine.stem}", routine.export.joins_team)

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


def _helpers(printers: Iterable[Printer]) -> dict[str, str]:
    """Return the helper functions that these printers defined, by name."""
    helpers: dict[str, str] = {}
    for printer in printers:
        helpers |= {name: text for name, text in printer.definitions.items() if name not in helpers}
    return helpers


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
    if _is_internal(routine) or routine.variant:
        return "static "
    return 'extern "C" ' if target == "cuda" else ""


def _not_yet_in(blocks: Iterable[str], earlier: Sequence[str]) -> list[str]:
    return [block for block in blocks if block not in earlier]


def _c_version(
    routines: Sequence[Routine], options: BuildOptions, cpu: Cpu | None, earlier: Sequence[str]
) -> tuple[list[str], Printed]:
    """Return the blocks of C for some routines, which are the version for `cpu` if the file has several.

    What the `earlier` blocks define is not defined again.
    """
    attributes = cpu_versions.attributes(cpu) if cpu else ""
    printers = [_SharedFilePrinter(routine, options, attributes) for routine in routines]
    parts = []
    for routine, printer in zip(routines, printers, strict=True):
        with routine.export.definition.blamed():
            printer.prefix_tables(routine.stem if cpu else routine.name)
            first, *others = routine.definitions(printer, _linkage(routine, "c"))
            parts.append((printer.prelude(), [f"{_kernel_comment(routine.export)}\n{first}", *others]))
    helpers = _helpers(printers)
    subroutines = [subroutine.name for routine in routines for subroutine in routine.program.subroutines]
    text = cpu_versions.VersionText(cpu, helpers, subroutines) if cpu else None
    blocks = _not_yet_in(map(text.helper, helpers.values()), earlier) if text else list(helpers.values())
    for routine, (prelude, functions) in zip(routines, parts, strict=True):
        if text:
            prelude = [each if each in routine.program.preambles else text.helper(each) for each in prelude]
            functions = list(map(text.renamed, functions))
        blocks += [_floating_point_pragmas(routine.program), *_not_yet_in(prelude, [*earlier, *blocks]), *functions]
    return blocks, list(zip(routines, printers, strict=True))


def native_note(cpu: Cpu) -> str:
    """Return what a user must know of a C file for the CPU `native`."""
    return _NATIVE_NOTE.format(flag=next(flag for flag in cpu.flags(is_gcc=True) if flag.endswith("=native")))


def _advice(cpus: Sequence[Cpu], routines: Sequence[Routine], has_threads: bool) -> Iterator[str]:
    """Yield the lines of a C file's first comment that say how to build it, and where it runs."""
    flags = [*flags_for(cpus, is_gcc=True), *["-fopenmp"] * has_threads]
    yield "Link it with -lm. For speed, build it with these flags; clang needs no --param:"
    yield f"  {' '.join([*flags, *_build_options(routine.export for routine in routines)])}"
    if len(cpus) > 1:
        names = ", ".join(cpu.name for cpu in cpus)
        yield f"It has versions for {names}, and picks one as it runs. Built without -march, it runs on any x86-64 CPU."
    elif cpus[0].name == "native":
        yield native_note(cpus[0])


def _c_files(
    banner: str, stem: str, versions: Mapping[Cpu, Sequence[Routine]], options: BuildOptions
) -> tuple[dict[str, str], list[Entry]]:
    cpus, has_versions = list(versions), len(versions) > 1
    blocks: list[str] = []
    printed: dict[Cpu, Printed] = {}
    # The baseline comes first, so that the user's preambles are built for it.
    for cpu in reversed(cpus):
        own, printed[cpu] = _c_version(versions[cpu], options, cpu if has_versions else None, blocks)
        if has_versions:
            own = [
                f"{comment(f'The version for {cpu.name}.')}\n{_PLAIN_OPTIONS}",
                cpu_versions.attribute_macro(cpu),
                *own,
            ]
        blocks += own
    entries = _entries([printed[cpu] for cpu in cpus])
    if has_versions:
        blocks += [cpu_versions.picker(cpus), cpu_versions.namer(options.prefix + cpu_function_name(stem), cpus)]
    if any(entry.routine.export.joins_team for entry in entries):
        blocks.append(TEAM_WITHOUT_OPENMP)
    blocks += (definition for entry in entries for definition in entry.definitions())
    if options.fortran is FortranModule.INTERFACES:
        for entry in entries:
            blocks += _shaped_call(entry, options, blocks)
    includes = dict.fromkeys(line for each in printed.values() for _, printer in each for line in printer.includes())
    advice = _advice(cpus, versions[cpus[0]], has_threads=any("_OPENMP" in line for line in includes))
    head = [comment(banner, "", *advice), cpu_versions.ONLY_X86 * has_versions, _FEATURES, "\n".join(includes)]
    has_vectors = any(not routine.program.options.is_plain for routine in chain(*versions.values()))
    return {f"{stem}.c": c_file(*head, _VECTOR_ABI * has_vectors + _DIAGNOSTICS, *blocks)}, entries


def _shaped_call(entry: Entry, options: BuildOptions, earlier: Sequence[str]) -> list[str]:
    """Return the C behind a function's Fortran interface, after those of its helpers that are new."""
    printer = _SharedFilePrinter(entry.routine, options, attributes="")
    printer.names = entry.printer.names
    functions = list(ShapedCall(entry).definitions(printer))
    return [*_not_yet_in(printer.definitions.values(), earlier), *functions]


def _entries(versions: Sequence[Printed]) -> list[Entry]:
    """Return the public functions, from the routines of each CPU."""
    by_name = [{routine.name: routine for routine, _ in printed if not _is_internal(routine)} for printed in versions]
    for routine in chain.from_iterable(routines.values() for routines in by_name):
        if not all(routine.name in routines for routines in by_name):
            with routine.export.definition.blamed():
                raise KernelgenError("the file defines it for some of the CPUs only")
    entries = []
    for routine, printer in versions[-1]:
        if not _is_internal(routine):
            with routine.export.definition.blamed():
                entries.append(Entry([routines[routine.name] for routines in by_name], printer))
    return entries


def _device_code(routines: Sequence[Routine], options: BuildOptions) -> tuple[list[str], list[str], Printed]:
    """Return the blocks of the device's code, those of the host's, and the printers of the host's."""
    target = options.target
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
            launcher.has_workspace = options.has_workspace
            launchers += routine.definitions(launcher, _linkage(routine, target))
            printed.append((routine, launcher))
    head = "\n".join(dict.fromkeys(line for printer in printers for line in printer.head()))
    host_helpers = _helpers(launcher for _, launcher in printed)
    return [head, *_helpers(printers).values(), *blocks], [*host_helpers.values(), *launchers], printed


def _c_strings(text: str) -> Iterator[str]:
    """Yield each line as a C string literal. Octal escapes have a fixed length, and also break up trigraphs."""
    for line in text.encode().splitlines():
        spelled = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\{byte:03o}" for byte in line)
        yield '  "' + "".join(spelled).replace("??", "?\\077") + '\\n",'


def _opencl_files(
    banner: str, stem: str, routines: Sequence[Routine], options: BuildOptions
) -> tuple[dict[str, str], Printed]:
    on_device, on_host, printed = _device_code(routines, options)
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


def _cuda_files(
    banner: str, stem: str, routines: Sequence[Routine], options: BuildOptions
) -> tuple[dict[str, str], Printed]:
    on_device, on_host, printed = _device_code(routines, options)
    flags = _build_options(routine.export for routine in routines)
    advice = [f"Build it with {' '.join(flags)}"] if flags else []
    # The host's helpers have the names of the device's.
    blocks = [*on_device, "namespace kg_host {", *on_host, "}"]
    return {f"{stem}.cu": c_file(comment(banner, *advice), f'#include "{stem}.h"', *blocks)}, printed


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
        files, entries = _c_files(banner, stem, versions, options)
    else:
        device_files = _opencl_files if options.target == "opencl" else _cuda_files
        files, printed = device_files(banner, stem, versions[cpu], options)
        entries = _entries([printed])
    files[f"{stem}.h"] = header(banner, stem, entries, options)
    if options.fortran is FortranModule.BINDINGS:
        files[f"{stem}.f90"] = fortran.module(banner, stem, entries, options)
    elif options.fortran is FortranModule.INTERFACES:
        files[f"{stem}.f90"] = fortran_interfaces.module(banner, stem, list(map(ShapedCall, entries)), options)
    return files, entries
