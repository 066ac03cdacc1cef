"""`kg.jit` beside numba, on PolyBench and on programs in NumPy's style, with no schedule.

    PYTHONPATH=examples python benchmarks/functions.py [--fastmath] [NAME ...]

A speed is numba's time over kernelgen's, so more is better. A cost is the inverse.
"""

import argparse
import os
import statistics
import timeit
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FunctionType

import array_programs
import numba
import numpy as np
import polybench
from polybench import Program
from timing import best_times, wall_time

import kernelgen as kg
from kernelgen import prange

PROGRAMS = polybench.PROGRAMS | array_programs.PROGRAMS

Function = Callable[..., object]
Times = Mapping[str, float]


def numba_jit(function: Function, **options: bool) -> Function:
    """numba needs its own `prange`, and compiled helpers, in the function's globals."""
    namespace = dict(function.__globals__)
    for name in function.__code__.co_names:
        if name == "prange":
            namespace[name] = numba.prange
        elif isinstance(namespace.get(name), FunctionType):
            namespace[name] = numba_jit(namespace[name], **options | {"parallel": False})
    return numba.njit(**options)(FunctionType(function.__code__, namespace, argdefs=function.__defaults__))


def contestants(program: Program, **options: bool) -> dict[str, Function]:
    return {
        "ours": kg.jit(program.function, **options),
        "numba": numba_jit(program.for_numba or program.function, **options),
    }


def outcome(returned: object, arguments: Sequence[object]) -> list[np.ndarray]:
    return [np.asarray(value) for value in (returned, *arguments) if value is not None]


def assert_same(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        # Most arrays are inputs, and this is much cheaper than a comparison with tolerances.
        if np.array_equal(ours, theirs):
            continue
        if theirs.dtype.kind in "fc":
            tolerance = 1e-4 if theirs.dtype == np.float32 else 1e-8
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * np.abs(theirs).mean())
        else:
            np.testing.assert_array_equal(ours, theirs)


def check(program: Program, functions: Mapping[str, Function]) -> None:
    outcomes = []
    for name in ("ours", "numba"):
        arguments = program.arguments(*program.large)
        outcomes.append(outcome(functions[name](*arguments), arguments))
    assert_same(*outcomes)


def first_calls(program: Program, functions: Mapping[str, Function]) -> Times:
    """The sizes are small, so this is the time to compile."""
    return {name: wall_time(partial(f, *program.arguments(*program.small))) for name, f in functions.items()}


def run_times(program: Program, functions: Mapping[str, Function], rounds: int) -> Times:
    initial, arguments = program.arguments(*program.large), program.arguments(*program.large)

    def measure(contestant: Callable[[], object]) -> float:
        # The programs work in place, and their own output could overflow or be no valid input.
        for argument, value in zip(arguments, initial, strict=True):
            if isinstance(argument, np.ndarray):
                argument[...] = value
        return wall_time(contestant)

    return best_times({name: partial(f, *arguments) for name, f in functions.items()}, rounds, measure=measure)


def compare(program: Program, fastmath: bool, rounds: int) -> dict[str, Times]:
    figures = {}
    for mode in ("serial", "parallel") if "prange" in program.function.__code__.co_names else ("serial",):
        functions = contestants(program, parallel=mode == "parallel", fastmath=fastmath)
        compilation = first_calls(program, functions)
        check(program, functions)
        figures[f"{mode} speed"] = run_times(program, functions, rounds)
        figures[f"{mode} first-call cost"] = compilation
    return figures


def add(a, b, c) -> None:
    for i in range(a.size):
        c[i] = a[i] + b[i]


def later_call() -> Times:
    """This also warms both libraries, so that no program's first call pays for their imports."""
    a, b, c = np.random.default_rng(0).random((3, 8))
    functions = {"ours": kg.jit(add), "numba": numba_jit(add)}
    for function in functions.values():
        c[:] = 0
        function(a, b, c)
        np.testing.assert_array_equal(c, a + b)
    return best_times(
        {name: partial(f, a, b, c) for name, f in functions.items()},
        measure=lambda contestant: timeit.timeit(contestant, number=50_000) / 50_000,
    )


def fill(a) -> None:
    for i in prange(a.size):
        a[i] = 1.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(PROGRAMS)}; all by default")
    parser.add_argument("--fastmath", action="store_true", help="on both sides")
    parser.add_argument("--rounds", type=int, default=2, help="each runs every contestant three times")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in PROGRAMS]:
        parser.error(f"no such program: {', '.join(unknown)}")
    os.environ["KERNELGEN_NO_CACHE"] = "1"

    call = later_call()
    print(
        f"call with three small arrays: {call['ours'] / call['numba']:.2f} times numba's cost "
        f"({1e6 * call['ours']:.2f} and {1e6 * call['numba']:.2f} microseconds)"
    )
    # Nor should a first call pay for starting the thread pools.
    for jit in (kg.jit, numba_jit):
        jit(fill, parallel=True)(np.empty(1 << 20))

    print("Ratios to numba, with kernelgen's and numba's seconds")
    ratios = defaultdict(list)
    for name in options.names or PROGRAMS:
        cells = []
        for figure, times in compare(PROGRAMS[name], options.fastmath, options.rounds).items():
            cost = times["ours"] / times["numba"]
            ratios[figure].append(1 / cost if figure.endswith("speed") else cost)
            cells.append(f"{figure} {ratios[figure][-1]:5.2f} ({times['ours']:.4f}, {times['numba']:.4f})")
        print(f"{name:15}", " | ".join(cells), flush=True)
    for figure, values in ratios.items():
        print(f"{figure}, geometric mean of {len(values)}: {statistics.geometric_mean(values):.2f} times numba's")


if __name__ == "__main__":
    main()
