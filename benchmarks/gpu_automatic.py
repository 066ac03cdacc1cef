"""Plain loops under the automatic scheduler on a GPU, beside CuPy. It needs a GPU and CuPy.

    PYTHONPATH=examples python benchmarks/gpu_automatic.py [PROGRAM ...]

Each result is compared with that of the same function on the CPU, whose time is shown too. A program has a peer where
CuPy says the same in a few calls.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import application_loops
import cupy
import more_loops
import numpy as np
import polybench
from functions import assert_same, outcome
from polybench.program import Program, arrays
from timing import best_times, wall_time

import kernelgen as kg


def product(a, b, c) -> None:
    for i in range(c.shape[0]):
        for j in range(c.shape[1]):
            total = np.float32(0)
            for k in range(len(b)):
                total += a[i, k] * b[k, j]
            c[i, j] = total


def triad(a, b, c) -> None:
    for i in range(len(a)):
        a[i] = b[i] + np.float32(3) * c[i]


def transpose(a, b) -> None:
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            b[j, i] = a[i, j]


def total(a, out) -> None:
    result = np.float32(0)
    for i in range(len(a)):
        result += a[i]
    out[0] = result


def five_points(new, old) -> None:
    for i in range(1, old.shape[0] - 1):
        for j in range(1, old.shape[1] - 1):
            new[i, j] = np.float32(0.2) * (old[i, j] + old[i, j - 1] + old[i, j + 1] + old[i - 1, j] + old[i + 1, j])


def _singles(*shapes: int | tuple[int, ...]) -> tuple[np.ndarray, ...]:
    return arrays(*shapes, dtype=np.float32)


BASIC = {
    "product": Program(product, lambda n: _singles(*[(n, n)] * 3), (19,), (4001,)),
    "product-4096": Program(product, lambda n: _singles(*[(n, n)] * 3), (19,), (4096,)),
    "triad": Program(triad, lambda n: _singles(n, n, n), (37,), (2**27,)),
    "transpose": Program(transpose, lambda m, n: _singles((m, n), (n, m)), (19, 23), (11_000, 12_000)),
    "total": Program(total, lambda n: (_singles(n)[0] / n, *_singles(1)), (37,), (2**27,)),
    "five-points": Program(five_points, lambda m, n: _singles((m, n), (m, n)), (11, 13), (11_000, 12_000)),
}
PROGRAMS = BASIC | polybench.PROGRAMS | application_loops.PROGRAMS | more_loops.PROGRAMS


def _five_points(new, old) -> None:
    new[1:-1, 1:-1] = 0.2 * (old[1:-1, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:] + old[:-2, 1:-1] + old[2:, 1:-1])


def _jacobi(steps, a, b) -> None:
    for _ in range(steps):
        _five_points(b, a)
        _five_points(a, b)


def _floyd_warshall(path) -> None:
    for k in range(len(path)):
        cupy.minimum(path, path[:, k, None] + path[k], out=path)


def _forces(softening, position, mass, force) -> None:
    apart = position[None] - position[:, None]
    force[:] = mass[:, None] * cupy.einsum("ij,ijk->ik", mass / ((apart**2).sum(2) + softening) ** 1.5, apart)


PEERS: dict[str, Callable[..., object]] = {
    "product": lambda a, b, c: cupy.matmul(a, b, out=c),
    "product-4096": lambda a, b, c: cupy.matmul(a, b, out=c),
    "triad": lambda a, b, c: cupy.add(b, 3 * c, out=a),
    "transpose": lambda a, b: cupy.copyto(b, a.T),
    "total": lambda a, out: a.sum(),
    "five-points": _five_points,
    "gemm": lambda alpha, beta, c, a, b: cupy.add(beta * c, alpha * (a @ b), out=c),
    "gesummv": lambda alpha, beta, a, b, x, y: cupy.add(alpha * (a @ x), beta * (b @ x), out=y),
    "atax": lambda a, x, y, ax: cupy.matmul(cupy.matmul(a, x, out=ax), a, out=y),
    "bicg": lambda a, s, q, p, r: (cupy.matmul(r, a, out=s), cupy.matmul(a, p, out=q)),
    "mvt": lambda a, x1, x2, y1, y2: (cupy.add(x1, a @ y1, out=x1), cupy.add(x2, y2 @ a, out=x2)),
    "doitgen": lambda a, c: cupy.copyto(a, a @ c),
    "jacobi-2d": _jacobi,
    "floyd-warshall": _floyd_warshall,
    "n-body": _forces,
    "contract-one-axis": lambda a, b, c: cupy.copyto(c, cupy.einsum("jmi,mk->ijk", a, b)),
    "contract-two-axes": lambda t, v, out: cupy.copyto(out, cupy.einsum("aeim,mbej->abij", t, v)),
    "min-plus": lambda a, b, c: cupy.min(a[:, :, None] + b, axis=1, out=c),
    "row-sums": lambda a, sums: a.sum(axis=1, out=sums),
    "column-sums": lambda a, sums: a.sum(axis=0, out=sums),
}


def on_device(arguments: Sequence[object]) -> list[object]:
    return [cupy.asarray(value) if isinstance(value, np.ndarray) else value for value in arguments]


def on_host(arguments: Sequence[object]) -> list[object]:
    return [value.get() if isinstance(value, cupy.ndarray) else value for value in arguments]


def race(name: str) -> float | None:
    """Prints the times, and gives our speed over CuPy's."""
    program = PROGRAMS[name]
    ours = kg.jit(program.function, fastmath=True)
    expected = program.arguments(*program.large)
    initial, arguments = on_device(expected), on_device(expected)
    first = wall_time(partial(ours, *arguments))
    ours(*expected)
    assert_same(outcome(None, on_host(arguments)), outcome(None, expected))

    def measure(contestant: Callable[[], object]) -> float:
        # The programs work in place, and their own output could be no valid input.
        for argument, value in zip(arguments, initial, strict=True):
            if isinstance(argument, cupy.ndarray):
                argument[...] = value
        cupy.cuda.Device().synchronize()
        return wall_time(lambda: (contestant(), cupy.cuda.Device().synchronize()))

    contestants = {"ours": ours} | ({"CuPy": PEERS[name]} if name in PEERS else {})
    times = best_times({key: partial(f, *arguments) for key, f in contestants.items()}, 1, 0.02, measure)
    times["our C"] = wall_time(partial(ours, *on_host(initial)))
    ratio = times["CuPy"] / times["ours"] if name in PEERS else None
    shown = ", ".join(f"{key} {1e3 * time:.3f} ms" for key, time in times.items())
    print(f"{name:18} {f'{ratio:6.2f}' if ratio else ' ' * 6}  first call {first:5.2f} s  {shown}", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="PROGRAM", help=f"any of {', '.join(PROGRAMS)}; all by default")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in PROGRAMS]:
        parser.error(f"no such program: {', '.join(unknown)}")
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    if ratios := list(filter(None, map(race, names or PROGRAMS))):
        print(f"against CuPy, geometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
