"""Plain Python under `kg.jit`, beside the specialists: OpenBLAS, LAPACK, Halide with a hand schedule, and Devito.

    PYTHONPATH=examples python benchmarks/specialists.py [NAME ...]

A ratio is our speed over the peer's. Each contestant runs in a process of its own, since thread pools disturb each
other. The products have default options, and the loops `fastmath`, as Halide and Devito have.
"""

# A peer is imported only in its own process.
# ruff: noqa: PLC0415

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import specialist_programs as programs
import spellings
from polybench.program import Program
from timing import wall_time

import kernelgen as kg

# Runs a contestant on the arguments that it was made for, and returns the array to compare.
Run = Callable[[], np.ndarray]
SECONDS = 0.5


def openblas(*arguments: np.ndarray) -> Run:
    return lambda: np.matmul(*arguments)


def openblas_transposed(a: np.ndarray, x: np.ndarray) -> Run:
    return lambda: a.T @ x


def lapack_cholesky(a: np.ndarray) -> Run:
    from scipy.linalg.lapack import dpotrf

    return lambda: dpotrf(a.T, lower=False, clean=False, overwrite_a=True)[0].T


def lapack_lu(a: np.ndarray) -> Run:
    """The matrix is symmetric and needs no exchange of rows, though LAPACK looks for one."""
    from scipy.linalg.lapack import dgetrf

    return lambda: dgetrf(a.T, overwrite_a=True)[0]


def halide_chain(image: np.ndarray, out: np.ndarray) -> Run:
    """Overlapped tiles on threads, with vectors. The best of a few tile sizes counts."""
    import halide as hl

    x, y, xi, yi = map(hl.Var, ("x", "y", "xi", "yi"))
    is_separable = len(image) - len(out) == 8
    pipelines = []
    for width, height in ((256, 64), (512, 64), (1024, 32), (512, 128)):
        stages = [hl.Buffer(image)]
        for number in range(8):
            old, new = stages[-1], hl.Func()
            if not is_separable:
                new[x, y] = sum(old[x + dx, y + dy] for dx in range(3) for dy in range(3)) * hl.f32(1 / 9)
            else:
                new[x, y] = sum(old[x + d, y] if number % 2 else old[x, y + d] for d in range(3)) / 3
            stages.append(new)
        last = stages[-1].tile(x, y, xi, yi, width, height).parallel(y).vectorize(xi, 16)
        for stage in stages[1:-1]:
            stage.compute_at(last, x).vectorize(x, 16)
        pipelines.append(last.compile_to_callable([]))
    target = hl.Buffer(out)
    best = min(pipelines, key=lambda run: min(wall_time(lambda: run(target)) for _ in range(5)))
    return lambda: (best(target), out)[1]


def devito_wave(steps: int, u: np.ndarray, speed: np.ndarray) -> Run:
    os.environ.update(DEVITO_LANGUAGE="openmp", DEVITO_LOGGING="ERROR")
    import devito

    shape = tuple(n - 8 for n in speed.shape)
    grid = devito.Grid(shape, extent=tuple(n - 1.0 for n in shape))
    field, factor = (
        devito.TimeFunction(name="u", grid=grid, time_order=2, space_order=8),
        devito.Function(name="c", grid=grid),
    )
    field.data[:], factor.data[:] = u[:, 4:-4, 4:-4, 4:-4], speed[4:-4, 4:-4, 4:-4]
    operator = devito.Operator(devito.Eq(field.forward, 2 * field - field.backward + factor * field.laplace))
    return lambda: (operator.apply(time_m=1, time_M=steps), field.data)[1]


class Contest(NamedTuple):
    program: Program
    peer: Callable[..., Run]
    fastmath: bool = True
    # Picks the array to compare from our arguments, if the function returns none.
    output: Callable[..., np.ndarray] = lambda *arguments: arguments[-1]


CONTESTS = {
    **{
        name: Contest(program, openblas_transposed if name == "vector-matrix" else openblas, fastmath=False)
        for name, program in programs.PRODUCTS.items()
    },
    "cholesky": Contest(replace(spellings.PROGRAMS["cholesky:right"], large=(2000,)), lapack_cholesky),
    "lu": Contest(replace(spellings.PROGRAMS["lu:right"], large=(2000,)), lapack_lu),
    **{name: Contest(program, halide_chain) for name, program in programs.CHAINS.items()},
    "wave": Contest(programs.WAVE, devito_wave, output=lambda steps, u, speed: u[:, 4:-4, 4:-4, 4:-4]),
}


def measure(name: str, is_ours: bool) -> tuple[float, float, np.ndarray]:
    """Return the times of the first and of the best run, and the first result."""
    program, peer, fastmath, output = CONTESTS[name]
    initial, arguments = program.arguments(*program.large), program.arguments(*program.large)
    jitted = kg.jit(program.function, fastmath=fastmath)

    def ours() -> np.ndarray:
        return output(*arguments) if (returned := jitted(*arguments)) is None else returned

    run, results = ours if is_ours else peer(*arguments), []
    first = wall_time(lambda: results.append(np.array(run())))
    pairs = zip(arguments, initial, strict=True)
    changed = [(array, old) for array, old in pairs if not np.array_equal(array, old)]
    times, end = [], time.perf_counter() + SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        for array, old in changed:
            array[...] = old
        times.append(wall_time(run))
    return first, min(times), results[0]


def alone(name: str, is_ours: bool) -> tuple[float, float, np.ndarray]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, name, is_ours).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CONTESTS)}; all by default")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in CONTESTS]:
        parser.error(f"no such program: {', '.join(unknown)}")
    ratios = {}
    for name in options.names or CONTESTS:
        ours, theirs = zip(*((alone(name, True), alone(name, False)) for _ in range(options.rounds)), strict=True)
        actual, expected = ours[0][2], theirs[0][2]
        tolerance = 1e-3 if expected.dtype == np.float32 else 1e-9
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * np.abs(expected).mean())
        our_time, their_time = (min(best for _, best, _ in runs) for runs in (ours, theirs))
        ratios[name] = their_time / our_time
        print(f"{name:20}{ratios[name]:6.2f}  ours {our_time:.6f} s, peer {their_time:.6f} s", flush=True)
    slowest = min(ratios, key=ratios.__getitem__)
    print(f"geometric mean {statistics.geometric_mean(ratios.values()):.2f}; minimum {ratios[slowest]:.2f} ({slowest})")


if __name__ == "__main__":
    main()
