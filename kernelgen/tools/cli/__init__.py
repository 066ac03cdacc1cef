"""The `kernelgen` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from kernelgen.errors import KernelgenError
from kernelgen.runtime import host
from kernelgen.runtime.cpus import KNOWN_CPUS, flags_for, versions_for
from kernelgen.support.config import VERSION
from kernelgen.tools.cli import bench, files, profile
from kernelgen.tools.cli.devices import list_devices


def _print_cpu_flags(options: argparse.Namespace) -> None:
    cpus = [KNOWN_CPUS.get(name) or host.native_cpu() for name in versions_for(files.cpu_names(options))]
    print(*flags_for(cpus, is_gcc=not options.clang))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kernelgen", description="A code generator for loop kernels.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, text: str, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, parents=parents, allow_abbrev=False)

    cpu, kernels = argparse.ArgumentParser(add_help=False), files.kernel_options()
    choices = f"native (the default), {', '.join(KNOWN_CPUS)}"
    cpu.add_argument("--cpu", action="append", metavar="A,B", help=f"the CPU or CPUs to build for: {choices}")

    emit = command("emit", "write a file's kernels as source files that need no Python", kernels, cpu)
    emit.add_argument("-o", "--output", default=".", metavar="DIR", help="by default the current folder")
    emit.add_argument(
        "--fortran", action="store_true", help="add a module for iso_c_binding, or for a Fortran file its own routines"
    )
    emit.add_argument("--fortran-interfaces", action="store_true", help="add a module that takes arrays with shapes")
    emit.add_argument("--team", action="store_true", help="let a running OpenMP team share each call's work")
    emit.add_argument("--workspace", action="store_true", help="let the caller provide the memory for temporaries")
    emit.add_argument("--check", action="store_true", help="write nothing, and fail if the files are stale")
    emit.add_argument("--prefix", type=files.symbol_prefix, help="put this in front of each linker symbol")
    emit.add_argument("--print-flags", action="store_true", help="write nothing, and print the flags that results need")
    emit.add_argument("--depfile", type=Path, metavar="FILE", help="write a make rule with the Fortran files it read")
    emit.add_argument("--debug", action="store_true", help="add #line, so that gdb and perf show your lines")
    emit.add_argument("--check-finite", action="store_true", help="stop at the first NaN or infinity, in written order")
    emit.set_defaults(run=files.emit)

    listing = command("assembly", "show the assembly or PTX of a file's kernels, with your lines", kernels)
    listing.set_defaults(run=files.print_assembly)

    explain = command("explain", "show how a file's kernels run", kernels, cpu)
    explain.add_argument("--fortran", action="store_true", help="for a Fortran file, show what `emit --fortran` makes")
    explain.set_defaults(run=files.explain)

    calls = argparse.ArgumentParser(add_help=False)
    calls.add_argument("--args", metavar="[FILE:]FUNCTION", help="a Python function that returns the arguments")
    calls.add_argument("--fortran", action="store_true", help="for a Fortran file, run what `emit --fortran` makes")
    timing = command("bench", "time a file's kernels, beside this machine's limits", kernels, calls)
    timing.add_argument("--plot", type=Path, metavar="FILE", help="for the roofline; by default NAME-roofline.png")
    timing.add_argument("--no-plot", action="store_true")
    timing.set_defaults(run=bench.bench)

    nests = command("profile", "time each loop nest of a file's kernels, and say what holds it back", kernels, calls)
    nests.set_defaults(run=profile.print_profiles)

    flags = command("flags", "print the C compiler's flags for emitted files", cpu)
    flags.add_argument("--clang", action="store_true", help="for clang rather than gcc")
    flags.set_defaults(run=_print_cpu_flags)

    folder = Path(__file__).parents[2] / "cmake"
    command("cmake-dir", "print the folder for CMake's kernelgen_DIR").set_defaults(run=lambda _: print(folder))
    devices = command("devices", "list what each target can run on, and why the rest is not usable")
    devices.set_defaults(run=lambda _: list_devices())
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(argv)
    try:
        options.run(options)
    except KernelgenError as error:
        sys.exit(str(error))
    except BrokenPipeError:
        # As other commands do behind `| head`. Python would else complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
