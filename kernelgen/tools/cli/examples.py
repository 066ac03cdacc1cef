"""The calls that `bench` and `profile` make: a file's kernels, with random arguments or with those of `--args`."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from kernelgen.analysis.accesses import refs_by_variable
from kernelgen.api.compilation import compile as compile_kernel
from kernelgen.api.kernel import Kernel
from kernelgen.api.transforms import add_dtypes, infer_unknown_types
from kernelgen.autoschedule.entry import auto_schedule, typical_sizes
from kernelgen.autoschedule.timing import ExampleCall
from kernelgen.dispatch.function import JitFunction
from kernelgen.errors import KernelgenError, unknown
from kernelgen.frontend.python.lowering.sizes import derived_value
from kernelgen.ir.data import Scalar
from kernelgen.ir.expr import variables
from kernelgen.ir.formulas import formula
from kernelgen.tools.cli.files import settings_of, source_of
from kernelgen.tools.cli.sizes import guessed_sizes
from kernelgen.tools.cli.source_file import SourceFile
from kernelgen.tools.offline.exports import Export, exports_of
from kernelgen.tools.offline.loading import Definition, LocatedError, Module, load

T = TypeVar("T")
# A kernel's arguments by name, and a call's arguments as the user's `--args` function returns them.
Values = dict[str, object]
GivenArguments = Mapping[str, object] | Sequence[object]


@dataclass(frozen=True)
class Example:
    """A kernel with its arguments by name, or a jitted function with its arguments in order."""

    name: str
    subject: Kernel | JitFunction
    arguments: GivenArguments


_ExampleMaker = tuple[Definition, Callable[[], Example]]


def _random_arguments(kernel: Kernel, sizes: Mapping[str, int]) -> Values:
    """Return floats of about one, which keep most arithmetic finite. An array of integers gets zeros and ones."""
    refs = (ref for refs in refs_by_variable(kernel.ir.written).values() for ref in refs)
    if indirect := next((ref.name for ref in refs if ref.depends_on_data), None):
        raise KernelgenError(f"data says which elements of {indirect!r} it touches, so it needs real ones. Use --args.")
    values: Values = dict(sizes)
    generator = np.random.default_rng(0)
    # A run copies the arrays that it writes, and the machine has other work.
    room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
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
        room -= math.prod(shape) * max(8, dtype.itemsize)
        if room < 0:
            listed = ", ".join(f"{name}={size}" for name, size in sorted(sizes.items()))
            raise KernelgenError(f"its arrays would take over a quarter of the memory at {listed}. Use --size.")
        order = "F" if arg.axis_order(len(shape)) != tuple(range(len(shape))) else "C"
        array = np.asarray(0.5 + generator.random(shape)).astype(dtype)
        values[arg.name] = np.asfortranarray(array) if order == "F" else array
    return values


def _random_example(export: Export, keeps_functions: bool) -> Example:
    kernel, given = export.kernel, {**export.sizes, **export.fixed}
    # A jitted function's sizes come from its example arguments, and some from others.
    sizes = typical_sizes(kernel.ir) | given if export.version else guessed_sizes(kernel.ir, given)
    if export.version:
        for name, definition in export.version.lowered.derived.items():
            sizes[name] = derived_value(definition, sizes)
    sizes = {name: sizes[name] for name in kernel.ir.parameters}
    untyped = {arg.name: float for arg in kernel.args if not arg.type and arg.name not in kernel.ir.written_variables}
    kernel = infer_unknown_types(add_dtypes(kernel, untyped))
    values, function = _random_arguments(kernel, sizes), export.definition.value
    if not (keeps_functions and isinstance(function, JitFunction) and export.version and export.signature):
        return Example(kernel.name, kernel, values)
    by_name = {**export.fixed, **values}
    passed = {position: by_name[name] for name, position in export.version.lowered.passed.items()}
    declared = enumerate(export.signature.arguments)
    return Example(kernel.name, function, [passed[k] if k in passed else each.example() for k, each in declared])


def _given_example(
    definition: Definition, export: Export | None, given: object, options: argparse.Namespace
) -> Example:
    if not isinstance(given, (Mapping, tuple, list)):
        raise KernelgenError(f"{options.args} must return a dict or a tuple, not {type(given).__name__}")
    if not export:
        function = definition.value
        assert isinstance(function, JitFunction)
        args, kwargs = ((), given) if isinstance(given, Mapping) else (given, {})
        try:
            return Example(definition.name, function, function.bind_arguments(args, kwargs))
        except TypeError as error:
            raise KernelgenError(f"it does not take what {options.args} returns: {error}") from error
    kernel = export.kernel
    call = ExampleCall(compile_kernel(kernel, "reference"), given)
    if options.auto:
        kernel = auto_schedule(call.typed(kernel), options.target, call.sizes(kernel))
    return Example(kernel.name, kernel, {**call.arrays, **call.scalars})


def _argument_maker(module: Module, text: str) -> Callable[[], object]:
    """Return the function that `--args` names, as `NAME` or as `FILE:NAME`."""
    file, _, name = text.rpartition(":")
    owner = load(Path(file)) if file else module
    if callable(maker := owner.variables.get(name)):
        return maker
    if not owner.variables:
        raise LocatedError(owner.path, None, f"--args needs a function in Python, such as --args inputs.py:{name}")
    functions = (each for each, value in owner.variables.items() if callable(value))
    raise LocatedError(owner.path, None, unknown("function", name, functions))


def _region_example_makers(source: SourceFile, options: argparse.Namespace) -> Iterator[_ExampleMaker]:
    """Yield a maker for each kernel that replaces loops of a Fortran file. It takes from `--args` what it has."""
    make_arguments = options.args and _argument_maker(Module(source.path, {}, ()), options.args)

    def example_for(export: Export) -> Example:
        if not make_arguments:
            return _random_example(export, keeps_functions=False)
        if not isinstance(given := make_arguments(), Mapping):
            raise KernelgenError(f"with --fortran, {options.args} must return a dict of the variables by their names")
        taken = {name.lower(): value for name, value in given.items() if name.lower() in export.kernel.arg_dict}
        ir = export.kernel.ir
        sizes = guessed_sizes(ir, {name: int(taken[name]) for name in ir.parameters & taken.keys()})
        lower_bounds = variables(*(first for array in ir.arrays.values() for first in array.lower_bounds))
        taken = {name: sizes[name] for name in lower_bounds} | taken
        call = ExampleCall(compile_kernel(export.kernel, "reference"), taken)
        return Example(export.kernel.name, export.kernel, {**call.arrays, **call.scalars})

    for export in source.exports():
        region = export.definition
        yield Definition(region.variable, region.value, region.path, region.line), partial(example_for, export)


def _example_makers(options: argparse.Namespace, keeps_functions: bool) -> Iterator[_ExampleMaker]:
    source, settings = source_of(options), settings_of(options)
    if source.replaces_loops:
        yield from _region_example_makers(source, options)
        return
    module = source.module()
    if not (source.names or options.args):
        for note in module.left_out():
            print(note, file=sys.stderr)
    definitions = module.select(source.names, needs_signatures=not options.args)
    if not options.args:
        for export in exports_of(definitions, settings, on_refusal=_leave_out if len(definitions) > 1 else None):
            yield export.definition, partial(_random_example, export, keeps_functions)
        return
    make_arguments = _argument_maker(module, options.args)
    kernels = [each for each in definitions if isinstance(each.value, Kernel)]
    exports = exports_of(kernels, replace(settings, is_automatic=False)) if kernels else []
    export_of = {export.definition.variable: export for export in exports}

    def example_for(definition: Definition) -> Example:
        return _given_example(definition, export_of.get(definition.variable), make_arguments(), options)

    yield from ((definition, partial(example_for, definition)) for definition in definitions)


def _leave_out(error: KernelgenError) -> None:
    print(str(error).replace(": error: ", ": note: left out: ", 1), file=sys.stderr)


def measured(options: argparse.Namespace, measure: Callable[[Example], T], keeps_functions: bool) -> Iterator[T]:
    """Yield what `measure` makes of each kernel. One that cannot run is left out with a note, unless it was named.

    With `keeps_functions`, a jitted function gets random arguments itself, and else its kernel does.
    """
    makers = list(_example_makers(options, keeps_functions))
    has_results = False
    for definition, make_example in makers:
        try:
            with definition.blamed():
                result = measure(make_example())
        except KernelgenError as error:
            if options.kernel or len(makers) == 1:
                raise
            _leave_out(error)
        else:
            has_results = True
            yield result
    if not has_results:
        raise LocatedError(options.file, None, "none of its kernels could run")
