"""`auto_test_vs_ref`, which compares two kernels on the same random data."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kernelgen.analysis.types import infer_types
from kernelgen.api.compilation import compile
from kernelgen.api.executor import target_name
from kernelgen.api.kernel import Kernel, require_kernel
from kernelgen.compat.targets import generate_code_v2
from kernelgen.compat.utilities import uses_c_text
from kernelgen.errors import KernelgenError
from kernelgen.ir.data import ArrayArgument
from kernelgen.ir.expr import variables
from kernelgen.ir.formulas import formula
from kernelgen.ir.numtype import PYTHON_TYPES, NumType
from kernelgen.legality.plan import completed
from kernelgen.support.signatures import checked, integer

_TIMING_ROUNDS = 3
# A kernel's arguments by name: the user's arrays and scalars, and random arrays.
_Arguments = Mapping[str, object]


class AutomaticTestFailure(KernelgenError):
    """Two kernels that should agree do not."""


def _random_array(generator: np.random.Generator, shape: Sequence[int], dtype: np.dtype, limit: int) -> np.ndarray:
    """Return an array with integers in `range(limit)`, or floats between 0 and 1."""
    values = np.zeros(shape, dtype)
    for name in dtype.names or ():
        values[name] = _random_array(generator, shape, dtype[name], limit)
    if dtype.kind in "biu":
        values[...] = generator.integers(0, 2 if dtype.kind == "b" else limit, shape)
    elif dtype.kind in "fc":
        values[...] = generator.random(shape) + (1j * generator.random(shape) if dtype.kind == "c" else 0)
    return values


def _shape_of(array: ArrayArgument, parameters: _Arguments) -> list[int]:
    shape = array.shape or ()
    extents = [extent for extent in shape if extent is not None]
    if len(extents) < len(shape) or not variables(*extents) <= parameters.keys():
        raise KernelgenError(f"auto_test_vs_ref needs the shape of {array.name!r}: declare it, and pass `parameters`")
    sizes = {name: integer(parameters[name], f"the size {name!r}") for name in variables(*extents)}
    return [max(0, formula(extent)(sizes)) for extent in extents]


def _random_arguments(kernel: Kernel, parameters: _Arguments) -> _Arguments:
    """Return `parameters`, with a random array for each array argument that they leave out."""
    arrays = [arg for arg in kernel.args if isinstance(arg, ArrayArgument) and arg.name not in parameters]
    shapes = {array.name: _shape_of(array, parameters) for array in arrays}
    # Integers may be indices, so they stay below the shortest axis that could take one.
    limit = min([100, *(extent for shape in shapes.values() for extent in shape if extent > 1)])

    given_types = {
        name: PYTHON_TYPES.get(type(value)) or NumType(np.asarray(value).dtype)
        for name, value in parameters.items()
        if name in kernel.arg_dict and not kernel.arg_dict[name].type
    }
    types = infer_types(kernel.ir.written, given_types)
    generator = np.random.default_rng(0)
    random = {name: _random_array(generator, shape, types[name].dtype, limit) for name, shape in shapes.items()}
    given = {name: np.asarray(parameters[name], types[name].dtype) for name in parameters.keys() & kernel.ir.arrays}
    return {**parameters, **given, **random}


def _poured(source: np.ndarray, destination: np.ndarray) -> np.ndarray:
    """Return a copy of `destination` whose first elements, in C order, are those of `source`."""
    poured, count = destination.copy(), min(source.size, destination.size)
    poured.flat[:count] = source.flat[:count]
    return poured


def _reshaped_arguments(kernel: Kernel, reference: Kernel, arguments: _Arguments) -> _Arguments:
    """Return the arrays to which `kernel` gives other axes than the reference does, with the same elements in C order.

    `split_array_axis` makes such a kernel.
    """
    reshaped = {}
    for array in kernel.args:
        if not isinstance(array, ArrayArgument) or array.name not in reference.ir.arrays:
            continue
        value = np.asarray(arguments[array.name])
        if value.ndim != len(array.shape or ()):
            reshaped[array.name] = _poured(value, np.zeros(_shape_of(array, arguments), value.dtype))
    return reshaped


def _compare(result: np.ndarray, expected: np.ndarray) -> tuple[bool, str | None]:
    """Return whether two arrays agree and, if they do not, where they first differ."""
    for name in expected.dtype.names or ():
        if not (verdict := _compare(result[name], expected[name]))[0]:
            return verdict
    same = np.array(True) if expected.dtype.names else result == expected
    if expected.dtype.kind in "fc":
        # Reductions may be regrouped, so an error scales with the largest element rather than with each.
        tolerance = np.finfo(expected.dtype).eps ** (2 / 3) * 4
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        same = np.isclose(result, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    if same.all():
        return True, None
    where = tuple(np.argwhere(~same)[0].tolist())
    message = f"{np.sum(~same)} of {same.size} differ; at {list(where)} it is {result[where]}, not {expected[where]}"
    return False, message


def _timed_run(
    function: Callable[..., object], kernel: Kernel, arguments: _Arguments
) -> tuple[dict[str, np.ndarray], float]:
    """Run a compiled kernel on copies of the arguments. Return the arrays' copies, and the seconds that it took."""
    copies = {
        name: value.copy() if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
        if name in kernel.arg_dict
    }
    start = time.perf_counter()
    function(**copies)
    seconds = time.perf_counter() - start
    return {name: value for name, value in copies.items() if isinstance(value, np.ndarray)}, seconds


def _code_for(kernel: Kernel, arguments: _Arguments, target: str) -> str:
    """Return the code of a kernel for the dtypes of these arguments."""
    types = {
        name: NumType(np.asarray(value).dtype)
        for name, value in arguments.items()
        if name in kernel.ir.arrays or (name in kernel.arg_dict and not kernel.arg_dict[name].type)
    }
    return generate_code_v2(kernel.with_types(types).copy(target=target)).device_code()


def _completed(kernel: Kernel) -> Kernel:
    return replace(kernel, ir=completed(kernel.ir))


@checked
def auto_test_vs_ref(
    ref_prog: Kernel,
    ctx: object = None,
    test_prog: Kernel | None = None,
    op_count: Sequence[float] = (),
    op_label: Sequence[str] = (),
    parameters: _Arguments | None = None,
    print_ref_code: bool = False,
    print_code: bool = True,
    warmup_rounds: int = 2,
    dump_binary: bool = False,
    fills_entire_output: bool | None = None,
    do_check: bool = True,
    check_result: Callable[[np.ndarray, np.ndarray], tuple[bool, object]] | None = None,
    max_test_kernel_count: int = 1,
    quiet: bool = False,
    blacklist_ref_vendors: object = (),
    ref_entrypoint: str | None = None,
    test_entrypoint: str | None = None,
) -> dict[str, float | None]:
    """Run two kernels on the same random arrays, and raise unless all that either writes agrees.

    `test_prog` runs in the OpenCL context `ctx`, or as C without one. `ref_prog` runs as C, unless it has
    C text of its own. `parameters` gives the scalars, and any array that must not be random.
    Other names in it are ignored. An array with other axes in `test_prog` has the same elements in C order.
    The times that it returns are of whole calls, with their copies to and from the device.
    """
    for kernel in (ref_prog, test_prog or ref_prog):
        require_kernel(kernel, "auto_test_vs_ref")
    if not (ctx is None or hasattr(ctx, "devices")):
        raise KernelgenError(f"auto_test_vs_ref takes a pyopencl context or None second, not {type(ctx).__name__}")
    reference = _completed(ref_prog[ref_entrypoint or ref_prog.name])
    tested = _completed((test_prog or ref_prog)[test_entrypoint or (test_prog or ref_prog).name])
    target = target_name(tested.ir, "c" if ctx is None else "opencl")
    queue_option = (
        {"queue": importlib.import_module("pyopencl").CommandQueue(ctx)} if ctx and target == "opencl" else {}
    )
    # The user's C may compile for one target only.
    needs_same_target = reference.preambles or reference.preamble_generators or uses_c_text(reference.ir)
    arguments = _random_arguments(reference, parameters or {})

    if needs_same_target:
        compiled_reference = compile(reference, target, **queue_option)
    else:
        compiled_reference = compile(reference, "c")
        _timed_run(compile(reference, "c", check_bounds=True), reference, arguments)
    # The first call compiles, so the second is the one to time.
    _timed_run(compiled_reference, reference, arguments)
    expected, reference_time = _timed_run(compiled_reference, reference, arguments)
    compiled_test = compile(tested, target, **queue_option)
    reshaped = _reshaped_arguments(tested, reference, arguments)
    test_arguments = {**arguments, **reshaped}
    results, _ = _timed_run(compiled_test, tested, test_arguments)
    results = {**results, **{name: _poured(results[name], np.asarray(arguments[name])) for name in reshaped}}

    for kernel, is_wanted in ((reference, print_ref_code), (tested, print_code)):
        if is_wanted and not quiet:
            print(_code_for(kernel, arguments, target))
    if do_check:
        compare = check_result or _compare
        outputs = (reference.ir.written_variables | tested.ir.written_variables) & expected.keys()
        for name in sorted(outputs):
            agrees, message = compare(results[name], expected[name]) if name in results else (False, "it is missing")
            if not agrees:
                raise AutomaticTestFailure(f"{name!r} of kernel {tested.name!r} differs from the reference: {message}")

    elapsed = min(
        _timed_run(compiled_test, tested, test_arguments)[1] for _ in range(max(warmup_rounds, 0) + _TIMING_ROUNDS)
    )
    if not quiet:
        rates = "".join(f", {count / elapsed:g} {label}/s" for count, label in zip(op_count, op_label, strict=False))
        print(f"elapsed: {elapsed:g} s{rates}; the reference took {reference_time:g} s")
    return {
        "elapsed_wall": elapsed,
        "elapsed_event": None,
        "timing_rounds": _TIMING_ROUNDS,
        "ref_elapsed_wall": reference_time,
    }
