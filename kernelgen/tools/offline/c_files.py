"""The text of an emitted C file, with a version for each CPU."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from kernelgen.codegen.nodes import FIRST_CHECK, Program
from kernelgen.codegen.shared_bodies import with_shared_bodies
from kernelgen.runtime.cpus import Cpu, flags_for
from kernelgen.target.gcc_faults import gcc_faults
from kernelgen.target.outlining import OutliningPrinter
from kernelgen.tools.offline import cpu_versions
from kernelgen.tools.offline.entries import TEAM_WITHOUT_OPENMP, Entry
from kernelgen.tools.offline.file_parts import (
    Printed,
    compiler_flags_of,
    entries_of,
    helpers_of,
    kernel_comment,
    linkage,
    not_yet_in,
)
from kernelgen.tools.offline.headers import cpu_function_name
from kernelgen.tools.offline.layout import c_file, comment
from kernelgen.tools.offline.options import BuildOptions, FortranModule
from kernelgen.tools.offline.overlaps import OVERLAP, overlap_lines, sizes_in
from kernelgen.tools.offline.routines import Routine
from kernelgen.tools.offline.shaped_calls import ShapedCall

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
# Helpers are printed with the options that the file started with.
_PLAIN_OPTIONS = """#ifdef __clang__
#pragma clang fp contract(off) reassociate(off)
#else
#pragma GCC reset_options
#endif"""
_NATIVE_NOTE = (
    "It is tuned for the machine that emitted it, and a build with {flag} may not run on another CPU. "
    "For other machines, give `emit` and `flags` their CPUs with --cpu."
)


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
            first, *others = routine.definitions(printer, linkage(routine, "c"))
            parts.append((printer.prelude(), [f"{kernel_comment(routine.export)}\n{first}", *others]))
    helpers = helpers_of(printers)
    subroutines = [subroutine.name for routine in routines for subroutine in routine.program.subroutines]
    text = cpu_versions.VersionText(cpu, helpers, subroutines) if cpu else None
    blocks = not_yet_in(map(text.helper, helpers.values()), earlier) if text else list(helpers.values())
    for routine, (prelude, functions) in zip(routines, parts, strict=True):
        if text:
            prelude = [each if each in routine.program.preambles else text.helper(each) for each in prelude]
            functions = list(map(text.renamed, functions))
        blocks += [_floating_point_pragmas(routine.program), *not_yet_in(prelude, [*earlier, *blocks]), *functions]
    return blocks, list(zip(routines, printers, strict=True))


def native_note(cpu: Cpu) -> str:
    """Return what a user must know of a C file for the CPU `native`."""
    return _NATIVE_NOTE.format(flag=next(flag for flag in cpu.flags(is_gcc=True) if flag.endswith("=native")))


def _advice(cpus: Sequence[Cpu], routines: Sequence[Routine], has_threads: bool) -> Iterator[str]:
    """Yield the lines of a C file's first comment that say how to build it, and where it runs."""
    flags = [*flags_for(cpus, is_gcc=True), *["-fopenmp"] * has_threads]
    yield "Link it with -lm. For speed, build it with these flags; clang needs no --param:"
    yield f"  {' '.join([*flags, *compiler_flags_of(routine.export for routine in routines)])}"
    if len(cpus) > 1:
        names = ", ".join(cpu.name for cpu in cpus)
        yield f"It has versions for {names}, and picks one as it runs. Built without -march, it runs on any x86-64 CPU."
    elif cpus[0].name == "native":
        yield native_note(cpus[0])


def c_files(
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
    entries = entries_of([printed[cpu] for cpu in cpus])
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
    return [*not_yet_in(printer.definitions.values(), earlier), *functions]
