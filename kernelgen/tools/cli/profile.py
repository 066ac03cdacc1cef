"""`kernelgen profile`, which prints the profile of each of a file's kernels."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from dataclasses import replace

from kernelgen.api.compilation import compile as compile_kernel
from kernelgen.api.kernel import Kernel
from kernelgen.errors import KernelgenError
from kernelgen.tools.cli.examples import Example, measured
from kernelgen.tools.profiling.entry import profile
from kernelgen.tools.profiling.report import Profile


def _profile(example: Example, target: str) -> Profile:
    subject, given = example.subject, example.arguments
    args, kwargs = ((), given) if isinstance(given, Mapping) else (given, {})
    if target == "c":
        return replace(profile(subject, *args, **kwargs), name=example.name)
    if not isinstance(subject, Kernel):
        raise KernelgenError(f'with --args, a jitted function runs on its own target. Give jit target="{target}".')
    return replace(profile(compile_kernel(subject, target), *args, **kwargs), name=example.name)


def print_profiles(options: argparse.Namespace) -> None:
    # Only a function's kernel can be given another target, fixed parameters or a style.
    keeps_functions = options.target == "c" and not (options.fix or options.style)
    profiles = measured(options, lambda example: _profile(example, options.target), keeps_functions)
    for position, each in enumerate(profiles):
        print("\n" * bool(position) + str(each), flush=True)
