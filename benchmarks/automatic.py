"""Plain loops under the automatic scheduler, beside OpenBLAS, numba, gcc and the bandwidth of memory.

    PYTHONPATH=examples python benchmarks/automatic.py [SECTION | PROGRAM ...]

A ratio is our speed over the best peer's, so more is better. A first call's time is that of scheduling and compiling.
"""

import argparse
import ctypes
import inspect
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import FunctionType

import application_loops
import irregular_loops
import more_loops
import numpy as np
import numpy_style
import polybench
from functions import Function, Times, assert_same, fill, numba_jit, outcome, run_times
from matplotlib.figure import Figure
from polybench.program import Program, arrays
from timing import best_times, wall_time

import kernelgen as kg


@dataclass(frozen=True)
class Result:
    ours: float
    peers: Times
    first_call: float
    remark: str = ""

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.ours

    def __str__(self) -> str:
        times = ", ".join(f"{name} {time:.4f} s" for name, time in {"ours": self.ours, **self.peers}.items())
        return f"{self.ratio:6.2f}  first call {self.first_call:5.2f} s  {times}  {self.remark}".rstrip()


@dataclass(frozen=True)
class Settings:
    rounds: int
    keep: Path | None

    def kept_times(self) -> dict[str, Times]:
        return json.loads(self.keep.read_text()) if self.keep and self.keep.exists() else {}

    def keep_times(self, key: str, times: Times) -> None:
        if self.keep:
            self.keep.write_text(json.dumps(self.kept_times() | {key: times}, indent=2) + "\n")


@dataclass(frozen=True)
class Section:
    baseline: str
    benchmarks: Mapping[str, Callable[[Settings], Result]]


def without_prange(function: Function) -> Function:
    namespace = function.__globals__ | {"prange": range}
    return FunctionType(function.__code__, namespace, argdefs=function.__defaults__)


def unscheduled(function: Function, **options: object) -> Function:
    return kg.jit(without_prange(function), schedule=lambda kernel: kernel, parallel=False, **options)


def first_call(function: Function, program: Program) -> tuple[float, list[np.ndarray]]:
    """The sizes are large, since a call with little work is not scheduled."""
    arguments, returned = program.arguments(*program.large), []
    time = wall_time(lambda: returned.append(function(*arguments)))
    return time, outcome(returned[0], arguments)


def c_library(code: str, *flags: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as directory:
        run = partial(subprocess.run, cwd=directory, check=True)
        Path(directory, "peer.c").write_text(code)
        run(["gcc", "-O3", "-march=native", "-ffast-math", "-fPIC", *flags, "-c", "peer.c"])
        # Linking with -ffast-math can make the whole process flush subnormal numbers to zero.
        run(["gcc", "-shared", *flags, "peer.o", "-o", "peer.so", "-lm"])
        return ctypes.CDLL(str(Path(directory, "peer.so")))


# The matrix product

PRODUCT_SIZES = {np.float64: (1501, 1499, 1511), np.float32: (1487, 1523, 1493)}

# A second thread pool can slow OpenBLAS down, so it is also timed in a process of its own.
OPENBLAS_ALONE = """
import sys, timeit, numpy as np
dtype, transposed, m, n, p = *sys.argv[1:3], *map(int, sys.argv[3:])
a, b, c = (
    np.random.rand(*shape).astype(dtype, order="F" if name == transposed else "C")
    for name, shape in zip("abc", ((m, p), (p, n), (m, n)))
)
print(min(timeit.repeat(lambda: np.matmul(a, b, out=c), number=1, repeat=20)))
"""


def product(dtype: type[np.floating], transposed: str, settings: Settings) -> Result:
    m, n, p = PRODUCT_SIZES[dtype]
    a, b, c = arrays(
        (p, m) if transposed == "a" else (m, p), (n, p) if transposed == "b" else (p, n), (m, n), dtype=dtype
    )
    left, a_indices = (a.T, "k,i") if transposed == "a" else (a, "i,k")
    right, b_indices = (b.T, "j,k") if transposed == "b" else (b, "k,j")
    kernel = kg.make_kernel(
        "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}", f"c[i,j] = sum(k, a[{a_indices}]*b[{b_indices}])"
    )
    kernel = kg.add_dtypes(kernel, {"a": dtype, "b": dtype})
    compiled = cache(lambda: kg.compile(kg.auto_schedule(kernel, target="c")))
    first = wall_time(lambda: compiled()(a=a, b=b, c=c))
    np.testing.assert_allclose(c, left @ right, rtol=200 * np.finfo(dtype).eps)
    times = best_times(
        {"ours": partial(compiled(), a=a, b=b, c=c), "OpenBLAS": partial(np.matmul, left, right, out=c)},
        # The two are close, and the machine's speed drifts. Ours gets about as many runs as OpenBLAS alone does.
        4 * settings.rounds,
    )
    command = [sys.executable, "-c", OPENBLAS_ALONE, dtype.__name__, transposed, *map(str, (m, n, p))]
    ours, theirs = times["ours"], min(times["OpenBLAS"], float(subprocess.check_output(command)))
    work = 2e-9 * m * n * p
    return Result(ours, {"OpenBLAS": theirs}, first - ours, f"({work / ours:.0f} and {work / theirs:.0f} GFLOP/s)")


# PolyBench and the applications


def parallel_numba(program: Program, fastmath: bool = True) -> Function:
    function = program.for_numba or program.function
    # numba warns of `parallel=True` where there is nothing to run in parallel.
    return numba_jit(function, parallel="prange" in function.__code__.co_names, fastmath=fastmath)


def plain_c(program: Program) -> Function:
    """The loops as written, with `restrict` and without checks, and all of their optimisation left to gcc."""
    function = unscheduled(program.function, fastmath=True, error_model="numpy")
    kernel = function.kernel(*program.arguments(*program.large))
    code = re.sub(r"(?m)^\s*#pragma GCC optimize.*$", "", kg.emit(kernel).code)
    entry = c_library(code)[kernel.name]
    entry.argtypes = [
        ctypes.c_void_p if hasattr(arg, "shape") else np.ctypeslib.as_ctypes_type(arg.type.dtype) for arg in kernel.args
    ]
    parameters = list(inspect.signature(program.function).parameters)
    size_names = [
        [f"{name}_size{axis}" for axis in range(np.ndim(value))]
        for name, value in zip(parameters, program.arguments(*program.small), strict=True)
    ]

    def call(*arguments: object) -> None:
        values = {}
        for name, sizes, value in zip(parameters, size_names, arguments, strict=True):
            if isinstance(value, np.ndarray):
                values[name] = value.ctypes.data
                values.update(zip(sizes, value.shape, strict=True))
            else:
                values[name] = value
        if status := entry(*(values[arg.name] for arg in kernel.args)):
            raise RuntimeError(f"{kernel.name} in C failed with status {status}")

    return call


def loops(
    program: Program, makers: Mapping[str, Callable[[Program], Function]], settings: Settings, fastmath: bool
) -> Result:
    # The sizes are in the key, so that a kept time is never compared with other work.
    key = f"{program.function.__name__}{list(program.large)}{'' if fastmath else ' without fastmath'}"
    kept = settings.kept_times().get(key, {})
    peers = {} if kept else {name: make(program) for name, make in makers.items()}
    ours = kg.jit(without_prange(program.function), fastmath=fastmath)
    first, actual = first_call(ours, program)
    for reference in peers.values() or [unscheduled(program.function)]:
        assert_same(actual, first_call(reference, program)[1])
    del actual
    times = dict(run_times(program, {"ours": ours, **peers}, settings.rounds))
    time = times.pop("ours")
    if not kept:
        settings.keep_times(key, times)
    return Result(time, kept or times, first - time, "(peers' times kept from another run)" if kept else "")


def against(
    programs: Mapping[str, Program], fastmath: bool = True, **makers: Callable[[Program], Function]
) -> dict[str, Callable]:
    return {name: partial(loops, program, makers, fastmath=fastmath) for name, program in programs.items()}


# Kernels that memory bounds

# 256 MB an array, which is far more than caches hold.
STREAM_LENGTH = 32_000_000
GRID = (5000, 6400)

C_TRIAD = """
void triad(long n, double scale, double *restrict a, const double *restrict b, const double *restrict c)
{
#pragma omp parallel for schedule(static)
  for (long i = 0; i < n; ++i)
    a[i] = b[i] + scale * c[i];
}
"""


def triad(a, b, c) -> None:
    for i in range(len(a)):
        a[i] = b[i] + 3.0 * c[i]


def copy(a, b) -> None:
    for i in range(len(a)):
        a[i] = b[i]


def total(a) -> float:
    result = 0.0
    for i in range(len(a)):
        result += a[i]
    return result


def five_points(new, old) -> None:
    m, n = old.shape
    for i in range(1, m - 1):
        for j in range(1, n - 1):
            new[i, j] = 0.2 * (old[i, j] + old[i, j - 1] + old[i, j + 1] + old[i - 1, j] + old[i + 1, j])


STREAMS = {
    "triad": Program(triad, lambda n: arrays(n, n, n), (37,), (STREAM_LENGTH,)),
    "copy": Program(copy, lambda n: arrays(n, n), (37,), (STREAM_LENGTH,)),
    "sum": Program(total, arrays, (37,), (STREAM_LENGTH,)),
    "five-points": Program(five_points, lambda m, n: arrays((m, n), (m, n)), (11, 13), GRID),
}


@cache
def c_triad() -> Callable[..., None]:
    entry = c_library(C_TRIAD, "-fopenmp").triad
    entry.argtypes = [ctypes.c_long, ctypes.c_double, *[np.ctypeslib.ndpointer(np.float64, flags="C")] * 3]
    entry.restype = None
    return entry


def bandwidth(program: Program, settings: Settings) -> Result:
    """As in STREAM, each array counts once, although a store may first read its cache line."""
    ours = kg.jit(program.function, fastmath=True)
    first, actual = first_call(ours, program)
    assert_same(actual, first_call(unscheduled(program.function), program)[1])
    del actual
    arguments, (a, b, c) = program.arguments(*program.large), arrays(*[STREAM_LENGTH] * 3)
    peer = partial(c_triad(), STREAM_LENGTH, 3.0, a, b, c)
    peer()
    assert np.allclose(a, b + 3.0 * c, rtol=1e-14, atol=0)
    times = best_times({"ours": partial(ours, *arguments), "triad": peer}, settings.rounds)
    moved = sum(array.nbytes for array in arguments)
    rate, limit = moved / times["ours"], 3 * a.nbytes / times["triad"]
    remark = f"({rate / 1e9:.1f} and {limit / 1e9:.1f} GB/s)"
    return Result(times["ours"], {"at the triad's rate": moved / limit}, first - times["ours"], remark)


SECTIONS = {
    "product": Section(
        "OpenBLAS",
        {
            f"{dtype.__name__}{suffix}": partial(product, dtype, transposed)
            for dtype in PRODUCT_SIZES
            for transposed, suffix in (("", "-ab"), ("a", "-atb"), ("b", "-abt"))
        },
    ),
    "polybench": Section(
        "the better of parallel numba and gcc", against(polybench.PROGRAMS, numba=parallel_numba, gcc=plain_c)
    ),
    "applications": Section("parallel numba", against(application_loops.PROGRAMS, numba=parallel_numba)),
    "more": Section("parallel numba", against(more_loops.PROGRAMS, numba=parallel_numba)),
    "arrays": Section(
        "the better of NumPy and numba, with default options",
        against(
            numpy_style.PROGRAMS,
            fastmath=False,
            numpy=lambda program: program.function,
            numba=lambda program: numba_jit(program.for_numba or program.function),
        ),
    ),
    "irregular": Section("parallel numba", against(irregular_loops.PROGRAMS, numba=parallel_numba)),
    "irregular-exact": Section(
        "parallel numba, without fastmath on either side",
        against(irregular_loops.PROGRAMS, fastmath=False, numba=partial(parallel_numba, fastmath=False)),
    ),
    "memory": Section(
        "the bandwidth of a triad in C", {name: partial(bandwidth, program) for name, program in STREAMS.items()}
    ),
}


def summary(results: Mapping[str, Result]) -> str:
    ratios = {name: result.ratio for name, result in results.items()}
    slowest = min(ratios, key=ratios.__getitem__)
    return (
        f"geometric mean of {len(ratios)}: {statistics.geometric_mean(ratios.values()):.2f}; "
        f"minimum {ratios[slowest]:.2f} ({slowest}); {first_call_summary(results.values())}"
    )


def first_call_summary(results: Iterable[Result]) -> str:
    times = [result.first_call for result in results]
    return f"first call: median {statistics.median(times):.2f} s, maximum {max(times):.2f} s"


def draw(ratios: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """Bars start at 1, so a loss points to the left."""
    heights = [len(section) + 1 for section in ratios.values()]
    figure = Figure(figsize=(8, 0.19 * sum(heights) + 0.4 * len(heights) + 0.6), layout="constrained")
    panels = figure.subplots(len(ratios), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, section) in zip(panels, ratios.items(), strict=True):
        names = sorted(section, key=section.__getitem__)
        values = np.array([section[name] for name in names])
        bars = panel.barh(names, values - 1, left=1, color=np.where(values < 1, "tab:orange", "tab:blue"))
        panel.bar_label(bars, [f"{value:.2f}" for value in values], padding=3, fontsize=8)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(f"{title}: against {SECTIONS[title].baseline}", loc="left", fontsize=10)
        panel.set_ylim(-1, len(names))
        panel.tick_params(labelsize=8)
    everything = [1.0, *(ratio for section in ratios.values() for ratio in section.values())]
    panels[-1].set_xscale("log", base=2)
    panels[-1].set_xlim(min(everything) / 1.6, max(everything) * 1.6)
    panels[-1].xaxis.set_major_formatter("{x:g}")
    panels[-1].set_xlabel("kernelgen's speed over the peer's")
    figure.savefig(path)


def warm_up() -> None:
    """No program's first call should pay for imports, or for starting the thread pool."""
    kg.jit(fill, fastmath=True)(np.empty(1 << 24))


def selection(names: Sequence[str]) -> dict[str, list[str]]:
    chosen = {
        title: [name for name in section.benchmarks if not names or title in names or name in names]
        for title, section in SECTIONS.items()
    }
    return {title: programs for title, programs in chosen.items() if programs}


def main() -> None:
    known = [*SECTIONS, *(name for section in SECTIONS.values() for name in section.benchmarks)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--rounds", type=int, default=2, help="each runs every contestant three times")
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FILE",
        help="for development: take numba's and gcc's times from this JSON file, and add those that it lacks",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the ratios")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the ratios")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no such section or program: {', '.join(unknown)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    os.environ["KERNELGEN_NO_CACHE"] = "1"
    settings = Settings(options.rounds, options.keep)

    warm_up()
    results: dict[str, dict[str, Result]] = {}
    for title, names in selection(options.names).items():
        print(f"{title}: speed against {SECTIONS[title].baseline}")
        section = results[title] = {}
        for name in names:
            print(f"  {name:18}", end=" ", flush=True)
            section[name] = SECTIONS[title].benchmarks[name](settings)
            print(section[name], flush=True)
        print(f"  {summary(section)}")
    if len(results) > 1:
        print(f"all sections, {first_call_summary(result for each in results.values() for result in each.values())}")

    ratios = {title: {name: result.ratio for name, result in section.items()} for title, section in results.items()}
    if options.json:
        options.json.write_text(json.dumps(ratios, indent=2) + "\n")
    if options.chart:
        draw(ratios, options.chart)


if __name__ == "__main__":
    main()
