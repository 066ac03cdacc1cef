"""The text of emitted OpenCL and CUDA files, with their launchers."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from kernelgen.ir.traces import c_string
from kernelgen.runtime.opencl_device import EXACT_DIVISION_FLAG, FASTMATH_FLAGS
from kernelgen.target.cuda import CudaPrinter
from kernelgen.target.device import DevicePrinter
from kernelgen.target.large_tables import with_large_tables_in_buffers
from kernelgen.target.launchers import CudaLaunchPrinter, OpenCLLaunchPrinter
from kernelgen.target.opencl import OpenCLPrinter
from kernelgen.tools.offline.file_parts import (
    Printed,
    compiler_flags_of,
    helpers_of,
    kernel_comment,
    linkage,
    not_yet_in,
)
from kernelgen.tools.offline.headers import builder
from kernelgen.tools.offline.layout import c_file, comment
from kernelgen.tools.offline.options import BuildOptions
from kernelgen.tools.offline.routines import Routine

_BUILD = """{{
  const cl_uint lines = sizeof kg_source / sizeof *kg_source;
  const cl_program program = clCreateProgramWithSource(context, lines, kg_source, NULL, error);
  cl_device_fp_config floats = 0;
  if (!*error) *error = clGetDeviceInfo(device, CL_DEVICE_SINGLE_FP_CONFIG, sizeof floats, &floats, NULL);
  const char *options = floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT ? {exact} : {plain};
  if (!*error) *error = clBuildProgram(program, 1, &device, options, NULL, NULL);
  return program;
}}"""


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
            prelude = not_yet_in(printer.prelude(), blocks)
            if target == "opencl":
                blocks.append(f"#pragma OPENCL FP_CONTRACT {'ON' if routine.program.options.fma else 'OFF'}")
            blocks += prelude
            blocks += [kernel_comment(routine.export), *(f"{opening}\n{body}" for _, opening, body in functions)]
            launcher = launch_printer(printer.program, [function for function, *_ in functions], routine.numbers)
            launcher.has_workspace = options.has_workspace
            launchers += routine.definitions(launcher, linkage(routine, target))
            printed.append((routine, launcher))
    head = "\n".join(dict.fromkeys(line for printer in printers for line in printer.head()))
    host_helpers = helpers_of(launcher for _, launcher in printed)
    return [head, *helpers_of(printers).values(), *blocks], [*host_helpers.values(), *launchers], printed


def opencl_files(
    banner: str, stem: str, routines: Sequence[Routine], options: BuildOptions
) -> tuple[dict[str, str], Printed]:
    on_device, on_host, printed = _device_code(routines, options)
    code, flags = c_file(comment(banner), *on_device), compiler_flags_of(routine.export for routine in routines)
    is_fastmath = all(routine.program.options.fastmath for routine in routines)
    if is_fastmath:
        flags += FASTMATH_FLAGS
    # The options for devices that can divide exactly, and for the others.
    exact = json.dumps(" ".join(flags if is_fastmath else [*flags, EXACT_DIVISION_FLAG]))
    plain = json.dumps(" ".join(flags))
    strings = (f"  {c_string(line, hides_names=False)}," for line in re.findall(".*\n", code))
    source = "\n".join([comment(f"The text of {stem}.cl."), "static const char *kg_source[] = {", *strings, "};"])
    build = f"{builder(stem, routines[0].prefix)}\n{_BUILD.format(exact=exact, plain=plain)}"
    launcher = c_file(comment(banner), f'#include "{stem}.h"', *on_host, source, build)
    return {f"{stem}.cl": code, f"{stem}_host.c": launcher}, printed


def cuda_files(
    banner: str, stem: str, routines: Sequence[Routine], options: BuildOptions
) -> tuple[dict[str, str], Printed]:
    on_device, on_host, printed = _device_code(routines, options)
    flags = compiler_flags_of(routine.export for routine in routines)
    advice = [f"Build it with {' '.join(flags)}"] if flags else []
    # The host's helpers have the names of the device's.
    blocks = [*on_device, "namespace kg_host {", *on_host, "}"]
    return {f"{stem}.cu": c_file(comment(banner, *advice), f'#include "{stem}.h"', *blocks)}, printed
