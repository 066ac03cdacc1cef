"""`kernelgen bench`, which times a file's kernels and compares them with the machine's limits."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kernelgen.analysis.accesses import refs_by_variable
from kernelgen.api.compilation import compile as compile_kernel
from kernelgen.api.kernel import Kernel
from kernelgen.api.transforms import add_dtypes, infer_unknown_types
from kernelgen.autoschedule.entry import auto_schedule, typical_sizes
from kernelgen.autoschedule.timing import ExampleCall, best_time
from kernelgen.dispatch.function import JitFunction
from kernelgen.dispatch.version import Version
from kernelgen.errors import KernelgenError, unknown
from kernelgen.frontend.python.lowering.sizes import derived_value
from kernelgen.ir.data import Scalar
from kernelgen.ir.formulas import formula
from kernelgen.tools.cli.files import kernel_names, settings_of, source_of
from kernelgen.tools.offline.exports import Export, exports_of
from kernelgen.tools.offline.loading import LocatedError, Module
from kernelgen.tools.pictures import roofline
from kernelgen.tools.pictures.limits import MachineRates, Measurement, measured_limits, work_of

# A kernel's arguments by name, and a call's arguments as the user's `--args` function returns them.
Values = dict[str, object]
GivenArguments = Mapping[str, object] | Sequence[object]


def _random_arguments(kernel: Kernel, sizes: Mapping[str, int]) -> Values:
    """Return floats of about one, which keep most arithmetic finite. An array of integers gets zeros and ones."""
    refs = (ref for refs in refs_by_variable(kernel.ir.written).values() for ref in refs)
    if indirect := next((ref.name for ref in refs if ref.depends_on_data), None):
        raise KernelgenError(f"data says which elements of {indirect!r} it touches, so it needs real ones. Use --args.")
    values: Values = dict(sizes)
    generator = np.random.default_rng(0)
    for arg in kernel.args:
        if arg.name in sizes:
            continue
        dtype = arg.type.dtype if arg.type else np.dtype(float)
        if isinstance(arg, Scalar):
            values[arg.name] = dtype.type(0.5 if dtype.kind in "fc" else 1)
            continue
        if arg.shape is None or None in arg.shape:
            raise KernelgenError(f"the shape of {arg.name!r} does not follow from its sizes. Use --args.")
        shape = [max(0, formula(extent)(sizes)) for extent in arg.shape if extent is not None]
        values[arg.name] = (0.5 + generator.random(shape)).astype(dtype)
    return values


def _measure(name: str, kernel: Kernel, target: str, values: Values) -> Measurement:
    compiled = compile_kernel(kernel, target)
    example = ExampleCall(compiled, values)
    arrays, scalars, binding = example.arrays, example.scalars, example.binding
    working = {**scalars, **compiled.executable.run_by_name({**scalars, **copy.deepcopy(arrays)})}
    updated_in_place = kernel.ir.written_variables.intersection(kernel.ir.read_variables, arrays)

    def run_once() -> float:
        # Restore the inputs, since a kernel's output may be no valid input.
        for key in updated_in_place:
            working[key][...] = arrays[key]
        return compiled.executable.timed_run(working)

    return Measurement(name, best_time(run_once), *work_of(kernel.with_types(binding.given), binding.sizes))


def _measure_on_random_arguments(export: Export, target: str) -> Measurement:
    kernel, sizes = export.kernel, typical_sizes(export.kernel.ir) | dict(export.sizes) | dict(export.fixed)
    if export.version:
        for name, definition in export.version.lowered.derived.items():
            sizes[name] = derived_value(definition, sizes)
    sizes = {name: sizes[name] for name in kernel.ir.parameters}
    untyped = {arg.name: float for arg in kernel.args if not arg.type and arg.name not in kernel.ir.written_variables}
    kernel = infer_unknown_types(add_dtypes(kernel, untyped))
    return _measure(kernel.name, kernel, target, _random_arguments(kernel, sizes))


def _measure_function(function: JitFunction, name: str, given: GivenArguments, target: str) -> Measurement:
    args = function.bind_arguments((), given) if isinstance(given, Mapping) else function.bind_arguments(given, {})
    inputs, values = function.describe_inputs(args)
    version: Version = function.detached_version(args, target)
    passed = {key: values[position] for key, position in version.lowered.passed.items()}
    passed |= {key: size for key, size in (version.sizes(inputs) or {}).items() if key not in version.fixed}
    return _measure(name, version.kernel, target, {k: v for k, v in passed.items() if k in version.kernel.arg_dict})


def _measure_kernel(export: Export, given: GivenArguments, options: argparse.Namespace) -> Measurement:
    kernel = export.kernel
    example = ExampleCall(compile_kernel(kernel, "reference"), given)
    if options.auto:
        kernel = auto_schedule(example.typed(kernel), options.target, example.sizes(kernel))
    return _measure(kernel.name, kernel, options.target, {**example.arrays, **example.scalars})


def _measurements(module: Module, options: argparse.Namespace) -> Iterator[Measurement]:
    settings, definitions = (
        settings_of(options),
        module.select(kernel_names(options), needs_signatures=not options.args),
    )
    if not options.args:
        for export in exports_of(definitions, settings):
            with export.definition.blamed():
                yield _measure_on_random_arguments(export, options.target)
        return
    make_arguments = module.variables.get(options.args)
    if not callable(make_arguments):
        functions = (name for name, value in module.variables.items() if callable(value))
        raise LocatedError(module.path, None, unknown("function", options.args, functions))
    for definition in definitions:
        with definition.blamed():
            given = make_arguments()
            if not isinstance(given, (Mapping, tuple, list)):
                raise KernelgenError(f"{options.args} must return a dict or a tuple, not {type(given).__name__}")
            if isinstance(definition.value, JitFunction):
                yield _measure_function(definition.value, definition.name, given, options.target)
            else:
                (export,) = exports_of([definition], replace(settings, is_automatic=False))
                yield _measure_kernel(export, given, options)


def _table_row(measurement: Measurement, limits: MachineRates, width: int) -> str:
    row = f"{measurement.name:<{width}} {1e3 * measurement.seconds:11.4f}"
    if measurement.operations is None or measurement.bytes is None:
        return f"{row}   its work depends on its data, and cannot be counted"
    limit, share = limits.share(measurement)
    rates = (f"{amount / measurement.seconds / 1e9:9.2f}" for amount in (measurement.operations, measurement.bytes))
    return f"{row} {' '.join(rates)}   {share:.0%} of the {limit} limit"


def bench(options: argparse.Namespace) -> None:
    measurements = list(_measurements(source_of(options).module(), options))
    limits = measured_limits(options.target, {measurement.dtype for measurement in measurements})
    width = max(len("kernel"), *(len(measurement.name) for measurement in measurements))
    print(f"{'kernel':<{width}} {'time (ms)':>11} {'GFLOP/s':>9} {'GB/s':>9}")
    print(*(_table_row(measurement, limits, width) for measurement in measurements), sep="\n")
    peaks = ", ".join(f"{rate / 1e9:.1f} GFLOP/s in {dtype}" for dtype, rate in limits.operations.items())
    print(f"limits measured on {limits.machine}: {peaks}, {limits.bandwidth / 1e9:.1f} GB/s")
    if not options.no_plot:
        path = options.plot or Path(f"{options.file.stem}-roofline.png")
        try:
            roofline.draw(measurements, limits).savefig(path)
        except (OSError, ValueError) as error:
            raise KernelgenError(f"{path}: error: cannot write the plot: {error}") from error
        print(f"roofline: {path}")
