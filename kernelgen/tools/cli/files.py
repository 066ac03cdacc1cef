"""`kernelgen emit` and `kernelgen explain`, and the options that pick and prepare a file's kernels."""

from __future__ import annotations

import argparse
import re
import shlex
import sys
from collections.abc import Collection
from contextlib import redirect_stdout
from pathlib import Path

from kernelgen.api import explanation
from kernelgen.api.assembly import assembly
from kernelgen.errors import KernelgenError
from kernelgen.frontend.fortran.source import Reading
from kernelgen.ir.kernel import STYLES
from kernelgen.runtime import host
from kernelgen.runtime.cpus import versions_for
from kernelgen.target.source_lines import with_pinned_lines
from kernelgen.tools.cli import values
from kernelgen.tools.cli.source_file import SourceFile
from kernelgen.tools.offline import outputs
from kernelgen.tools.offline.c_files import native_note
from kernelgen.tools.offline.exports import Export, ExportSettings
from kernelgen.tools.offline.options import BuildOptions, FortranModule
from kernelgen.tools.offline.sources import required_flags, scheduling_for

_SOURCE_SUFFIXES = {".c", ".h", ".cc", ".cpp", ".hpp", ".cl", ".cu", ".f", ".f90", ".o", ".so", ".py"}


def kernel_options() -> argparse.ArgumentParser:
    """Return a parent parser with the options that `emit`, `explain`, `bench` and `profile` share."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("file", type=Path, metavar="FILE", help="a Python or Fortran file")
    parser.add_argument("--target", choices=("c", "opencl", "cuda"), default="c")
    parser.add_argument("-k", "--kernel", action="append", default=[], metavar="NAME", help="take only this one")
    for flag, convert, example, text in (
        ("--dtype", values.dtype_name, "a,b=float32", "give arguments a dtype"),
        ("--fix", values.number, "n=8", "make a scalar argument a constant"),
        ("--size", values.whole_number, "n=1000", "the value that a size is expected to have"),
    ):
        kind = values.assignment_parser(convert, example)
        parser.add_argument(flag, type=kind, action="extend", default=[], metavar=example, help=text)
    parser.add_argument("--auto", action="store_true", help="schedule kernels automatically, as jitted functions are")
    parser.add_argument("--style", choices=STYLES, help="for C: plain keeps the schedule's loops, with omp simd")
    fortran = parser.add_argument_group("for a Fortran file")
    fortran.add_argument(
        "-I", type=Path, action="append", default=[], metavar="DIR", help="look here for modules and includes"
    )
    fortran.add_argument("-D", action="append", default=[], metavar="NAME[=VALUE]", help="define a macro")
    fortran.add_argument("--form", choices=("free", "fixed"), help="by default, the file's suffix decides")
    fortran.add_argument("--fixed-line-length", type=int, metavar="N", help="the last column of fixed form")
    return parser


def settings_of(options: argparse.Namespace) -> ExportSettings:
    dtypes, fixed, sizes = dict(options.dtype), dict(options.fix), dict(options.size)
    switches = tuple(name for name in ("debug", "check_finite") if getattr(options, name, False))
    return ExportSettings(options.target, dtypes, fixed, sizes, options.auto, options.style, switches)


def kernel_names(options: argparse.Namespace) -> list[str]:
    return [name.strip() for names in options.kernel for name in names.split(",")]


def cpu_names(options: argparse.Namespace) -> tuple[str, ...]:
    return tuple(name.strip() for names in options.cpu or ["native"] for name in names.split(","))


def source_of(options: argparse.Namespace) -> SourceFile:
    reading = Reading(
        options.form and options.form == "free", options.fixed_line_length, tuple(options.I), tuple(options.D)
    )
    replaces_loops = getattr(options, "fortran", False) and options.target == "c"
    return SourceFile(options.file, kernel_names(options), settings_of(options), reading, replaces_loops)


def symbol_prefix(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", text):
        raise argparse.ArgumentTypeError(f"{text!r} should be a C identifier of at most 40 characters, such as single_")
    return text


def _print_flags(options: argparse.Namespace) -> None:
    # Scheduling changes no flag, and what the file prints must not be taken for one.
    options.auto = False
    exports: list[Export] = []
    source = source_of(options)
    for cpu in () if source.is_fortran else versions_for(cpu_names(options)):
        with redirect_stdout(sys.stderr), scheduling_for(options.file, cpu):
            exports += source.exports()
    print(shlex.join(required_flags(exports, options.target)))


def build_options(options: argparse.Namespace) -> BuildOptions:
    fortran = FortranModule.BINDINGS if options.fortran else FortranModule.NONE
    return BuildOptions(
        options.target,
        cpu_names(options),
        options.prefix or "",
        FortranModule.INTERFACES if options.fortran_interfaces else fortran,
        joins_team=options.team,
        has_workspace=options.workspace,
    )


def _output_folder(text: str, names: Collection[str]) -> Path:
    """Return the folder that `-o` names. The path of one of the emitted files stands for the folder that it is in."""
    path = Path(text)
    if text.endswith("/") or path.is_dir() or not (path.is_file() or path.suffix.lower() in _SOURCE_SUFFIXES):
        return path
    if path.name in names:
        return path.parent
    raise KernelgenError(
        f"{text}: error: -o takes a folder, or the path of one of the files that are written: {', '.join(names)}. "
        "They are named after the source file. For a folder of this name, end it with a slash."
    )


def emit(options: argparse.Namespace) -> None:
    if options.print_flags:
        _print_flags(options)
        return
    build, source = build_options(options), source_of(options)
    files = source.files(build)
    folder = _output_folder(options.output, files)
    files = {name: with_pinned_lines(text, str((folder / name).absolute())) for name, text in files.items()}
    if not options.check:
        outputs.write(folder, files)
        if options.depfile:
            outputs.write_make_rule(options.depfile, folder / next(iter(files)), source.inputs)
        if build.target == "c" and "native" in build.cpus:
            path = folder / f"{options.file.stem}.c"
            print(f"{path}: note: {native_note(host.native_cpu())}", file=sys.stderr)
    elif stale := outputs.stale(folder, files):
        raise KernelgenError(
            "\n".join(f"{path}: error: it is {'stale' if path.exists() else 'missing'}" for path in stale)
        )


def print_assembly(options: argparse.Namespace) -> None:
    for export in source_of(options).exports():
        with export.definition.blamed():
            print(assembly(export.kernel, options.target))


def explain(options: argparse.Namespace) -> None:
    cpus, separator, source = versions_for(cpu_names(options)), "", source_of(options)
    for cpu in cpus:
        with scheduling_for(options.file, cpu):
            for export in source.exports():
                with export.definition.blamed():
                    title = f"On {cpu}:\n" if len(cpus) > 1 else ""
                    print(separator + title + explanation.explain(export.kernel, options.target))
                separator = "\n"
