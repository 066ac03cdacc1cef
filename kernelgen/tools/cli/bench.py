"""`kernelgen bench`, which times a file's kernels and compares them with the machine's limits."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelgen.api.compilation import compile as compile_kernel
from kernelgen.api.kernel import Kernel
from kernelgen.autoschedule.timing import ExampleCall, best_time
from kernelgen.dispatch.function import JitFunction
from kernelgen.errors import KernelgenError
from kernelgen.tools.cli.examples import Example, GivenArguments, Values, measured
from kernelgen.tools.counts.work import WorkCounter
from kernelgen.tools.pictures import roofline
from kernelgen.tools.pictures.limits import MachineRates, Measurement, measured_limits


def _kernel_call(function: JitFunction, args: Sequence[object], target: str) -> tuple[Kernel, Values]:
    """Return a function's kernel for some arguments, and the kernel's own arguments."""
    inputs, values = function.describe_inputs(args)
    version = function.detached_version(args, target)
    passed = {key: values[position] for key, position in version.lowered.passed.items()}
    passed |= {key: size for key, size in (version.sizes(inputs) or {}).items() if key not in version.fixed}
    return version.kernel, {key: value for key, value in passed.items() if key in version.kernel.arg_dict}


def _measure(example: Example, target: str) -> Measurement:
    values: GivenArguments
    kernel, values = example.subject, example.arguments
    if isinstance(kernel, JitFunction):
        assert not isinstance(values, Mapping)
        kernel, values = _kernel_call(kernel, values, target)
    compiled = compile_kernel(kernel, target)
    call = ExampleCall(compiled, values)
    arrays, scalars = call.arrays, call.scalars
    working = {**scalars, **compiled.executable.run_by_name({**scalars, **copy.deepcopy(arrays)})}
    updated_in_place = kernel.ir.written_variables.intersection(kernel.ir.read_variables, arrays)

    def run_once() -> float:
        # Restore the inputs, since a kernel's output may be no valid input.
        for key in updated_in_place:
            working[key][...] = arrays[key]
        return compiled.executable.timed_run(working)

    sizes = call.sizes(kernel)
    work = WorkCounter(compiled.executable.kernel, call.binding.types).work({**kernel.ir.fixed_parameters, **sizes})
    return Measurement(example.name, best_time(run_once), work, sizes)


def _table_row(measurement: Measurement, limits: MachineRates, width: int) -> str:
    work, seconds = measurement.work, measurement.seconds
    row = f"{measurement.name:<{width}} {1e3 * seconds:11.4f}"
    sizes = f", at {measurement.sizes_text}" if measurement.sizes else ""
    if work.operations is None or work.bytes is None:
        return f"{row}   its work depends on its data, and cannot be counted{sizes}"
    limit, share = limits.share(work, seconds)
    rates = (f"{amount / seconds / 1e9:9.2f}" for amount in (work.operations, work.bytes))
    return f"{row} {' '.join(rates)}   {share:.0%} of the {limit} limit{sizes}"


def bench(options: argparse.Namespace) -> None:
    measurements = list(measured(options, lambda example: _measure(example, options.target), keeps_functions=False))
    limits = measured_limits(options.target, {measurement.work.dtype for measurement in measurements})
    width = max(len("kernel"), *(len(measurement.name) for measurement in measurements))
    print(f"{'kernel':<{width}} {'time (ms)':>11} {'GFLOP/s':>9} {'GB/s':>9}")
    print(*(_table_row(measurement, limits, width) for measurement in measurements), sep="\n")
    print(limits)
    if not options.no_plot:
        path = options.plot or Path(f"{options.file.stem}-roofline")
        path = path if options.plot and path.suffix else Path(f"{path}.png")
        try:
            roofline.draw(measurements, limits).savefig(path)
        except (OSError, ValueError) as error:
            raise KernelgenError(f"{path}: error: cannot write the plot: {error}") from error
        print(f"roofline: {path}")
