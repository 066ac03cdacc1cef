"""`kernelgen emit` and `kernelgen explain`, and the options that pick and prepare a file's kernels."""

from __future__ import annotations

import argparse
import ast
import importlib
import re
import shlex
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

from kernelgen.api import explanation
from kernelgen.errors import KernelgenError
from kernelgen.frontend.fortran.source import SUFFIXES, Reading
from kernelgen.ir.kernel import STYLES
from kernelgen.runtime import host
from kernelgen.runtime.cpus import versions_for
from kernelgen.support.extras import library
from kernelgen.tools.offline import outputs
from kernelgen.tools.offline.exports import Export, ExportSettings, exports_of
from kernelgen.tools.offline.loading import Module, load
from kernelgen.tools.offline.options import BuildOptions, FortranModule
from kernelgen.tools.offline.sources import files_for, native_note, required_flags, scheduling_for


def _number(text: str) -> complex:
    try:
        value = ast.literal_eval(text)
    except SyntaxError as error:
        raise ValueError(text) from error
    if not isinstance(value, (int, float, complex)):
        raise ValueError(text)
    return value


def _assignment_parser(convert: Callable[[str], object], example: str) -> Callable[[str], list[tuple[str, object]]]:
    """Return a parser of text such as `a,b=1,c=2`, in which a name without a value takes the next one."""

    def parse(text: str) -> list[tuple[str, object]]:
        assignments: list[tuple[str, object]] = []
        names: list[str] = []
        try:
            for item in text.split(","):
                name, equals, value = item.partition("=")
                names.append(name.strip())
                if equals:
                    assignments += [(name, convert(value.strip())) for name in names]
                    names = []
            if names:
                raise ValueError(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} should read like {example}") from error
        return assignments

    return parse


def kernel_options() -> argparse.ArgumentParser:
    """Return a parent parser with the options that `emit`, `explain` and `bench` share."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("file", type=Path, metavar="FILE", help="a Python or Fortran file")
    parser.add_argument("--target", choices=("c", "opencl", "cuda"), default="c")
    parser.add_argument("-k", "--kernel", action="append", default=[], metavar="NAME", help="take only this one")
    for flag, convert, example, text in (
        ("--dtype", str, "a,b=float32", "give arguments a dtype"),
        ("--fix", _number, "n=8", "make a scalar argument a constant"),
        ("--size", int, "n=1000", "the value that a size is expected to have"),
    ):
        kind = _assignment_parser(convert, example)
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
    return ExportSettings(options.target, dtypes, fixed, sizes, options.auto, style=options.style)


def kernel_names(options: argparse.Namespace) -> list[str]:
    return [name.strip() for names in options.kernel for name in names.split(",")]


def cpu_names(options: argparse.Namespace) -> tuple[str, ...]:
    return tuple(name.strip() for names in options.cpu or ["native"] for name in names.split(","))


def _is_fortran(options: argparse.Namespace) -> bool:
    return bool(options.form) or options.file.suffix.lower() in SUFFIXES


def _reading(options: argparse.Namespace) -> Reading:
    is_free = options.form and options.form == "free"
    return Reading(is_free, options.fixed_line_length, tuple(options.I), tuple(options.D))


def _fortran_source() -> ModuleType:
    """Import what reads Fortran, which needs an extra."""
    library("fparser", "fortran")
    return importlib.import_module("kernelgen.tools.offline.fortran_source")


def module_of(options: argparse.Namespace) -> Module:
    if not _is_fortran(options):
        return load(options.file)
    options.kernel = [names.lower() for names in options.kernel]
    module: Module = _fortran_source().load(options.file, _reading(options))
    return module


def _note(options: argparse.Namespace, notes: Iterable[str]) -> None:
    """Print notes, each once, though the file is loaded for each CPU."""
    printed = vars(options).setdefault("printed_notes", set())
    for note in (each for each in notes if each not in printed):
        printed.add(note)
        print(note, file=sys.stderr)


def _exports(options: argparse.Namespace) -> list[Export]:
    module = module_of(options)
    _note(options, () if options.kernel else module.left_out())
    return exports_of(module.select(kernel_names(options)), settings_of(options))


def symbol_prefix(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", text):
        raise argparse.ArgumentTypeError(f"{text!r} should be a C identifier of at most 40 characters, such as single_")
    return text


def _print_flags(options: argparse.Namespace) -> None:
    # Scheduling changes no flag, and what the file prints must not be taken for one.
    options.auto = False
    exports: list[Export] = []
    for cpu in () if _is_fortran(options) else versions_for(cpu_names(options)):
        with redirect_stdout(sys.stderr), scheduling_for(options.file, cpu):
            exports += _exports(options)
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


def _replaces_loops(options: argparse.Namespace) -> bool:
    """Return whether the command is about a Fortran file whose loops become calls of C, in the same routines."""
    return _is_fortran(options) and options.fortran and options.target == "c"


def emit(options: argparse.Namespace) -> None:
    if options.print_flags:
        _print_flags(options)
        return
    build = build_options(options)
    if _replaces_loops(options):
        names = [name.lower() for name in kernel_names(options)]
        conversion = _fortran_source().Conversion(options.file, _reading(options), names, settings_of(options))
        files = conversion.files(build)
        _note(options, conversion.notes())
    else:
        files, _ = files_for(options.file, lambda: _exports(options), build)
    if not options.check:
        outputs.write(options.output, files)
        if build.target == "c" and "native" in build.cpus:
            path = options.output / f"{options.file.stem}.c"
            print(f"{path}: note: {native_note(host.native_cpu())}", file=sys.stderr)
    elif stale := outputs.stale(options.output, files):
        raise KernelgenError(
            "\n".join(f"{path}: error: it is {'stale' if path.exists() else 'missing'}" for path in stale)
        )


def explain(options: argparse.Namespace) -> None:
    cpus, separator = versions_for(cpu_names(options)), ""
    for cpu in cpus:
        with scheduling_for(options.file, cpu):
            if _replaces_loops(options):
                names = [name.lower() for name in kernel_names(options)]
                conversion = _fortran_source().Conversion(options.file, _reading(options), names, settings_of(options))
                exports = conversion.exports()
                _note(options, conversion.notes())
            else:
                exports = _exports(options)
            for export in exports:
                with export.definition.blamed():
                    title = f"On {cpu}:\n" if len(cpus) > 1 else ""
                    print(separator + title + explanation.explain(export.kernel, options.target))
                separator = "\n"
