"""`kernelgen emit` and `kernelgen explain`, and the options that pick and prepare a file's kernels."""

from __future__ import annotations

import argparse
import ast
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from kernelgen.api import explanation
from kernelgen.errors import KernelgenError
from kernelgen.ir.kernel import STYLES
from kernelgen.runtime import host
from kernelgen.support.config import is_reproducible
from kernelgen.tools.offline import outputs
from kernelgen.tools.offline.exports import Export, ExportSettings, exports_of
from kernelgen.tools.offline.loading import load
from kernelgen.tools.offline.sources import files_for, required_flags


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
    parser.add_argument("file", type=Path, metavar="FILE", help="a Python file")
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
    return parser


def settings_of(options: argparse.Namespace) -> ExportSettings:
    dtypes, fixed, sizes = dict(options.dtype), dict(options.fix), dict(options.size)
    return ExportSettings(options.target, dtypes, fixed, sizes, options.auto, style=options.style)


def kernel_names(options: argparse.Namespace) -> list[str]:
    return [name.strip() for names in options.kernel for name in names.split(",")]


@contextmanager
def _exported(options: argparse.Namespace) -> Iterator[list[Export]]:
    """Load the file's kernels, while all scheduling is reproducible and for the chosen CPU, the file's own too."""
    token = is_reproducible.set(True)
    try:
        with host.building_for(options.cpu):
            yield exports_of(load(options.file).select(kernel_names(options)), settings_of(options))
    finally:
        is_reproducible.reset(token)


def symbol_prefix(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", text):
        raise argparse.ArgumentTypeError(f"{text!r} should be a C identifier of at most 40 characters, such as single_")
    return text


def _print_flags(options: argparse.Namespace) -> None:
    # Scheduling changes no flag, and what the file prints must not be taken for one.
    options.auto = False
    with redirect_stdout(sys.stderr), _exported(options) as exports:
        flags = required_flags(exports, options.target)
    print(shlex.join(flags))


def emit(options: argparse.Namespace) -> None:
    if options.print_flags:
        _print_flags(options)
        return
    with _exported(options) as exports:
        files = files_for(options.file, exports, options.target, options.fortran, options.prefix or "")
    if not options.check:
        outputs.write(options.output, files)
    elif stale := outputs.stale(options.output, files):
        raise KernelgenError(
            "\n".join(f"{path}: error: it is {'stale' if path.exists() else 'missing'}" for path in stale)
        )


def explain(options: argparse.Namespace) -> None:
    with _exported(options) as exports:
        for export in exports:
            with export.definition.blamed():
                separator = "" if export is exports[0] else "\n"
                print(separator + explanation.explain(export.kernel, options.target))
