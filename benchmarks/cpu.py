"""The hand-scheduled examples and the cost of a call, beside OpenBLAS and numba."""

import subprocess
import sys
import timeit

import jacobi
import matmul
import numba
import numpy as np
import threadpoolctl
from timing import best_times

import kernelgen as kg

RANDOM = np.random.default_rng(0)

# A second thread pool can slow OpenBLAS down, so it is also timed in a process of its own.
OPENBLAS_ALONE = """
import sys, timeit, numpy as np
m, n, p = map(int, sys.argv[2:])
a, b, c = (np.random.rand(*shape).astype(sys.argv[1]) for shape in ((m, p), (p, n), (m, n)))
print(min(timeit.repeat(lambda: np.matmul(a, b, out=c), number=1, repeat=20)))
"""


def product(dtype: type[np.floating], m: int, n: int, p: int) -> None:
    a, b, c = (RANDOM.random(shape).astype(dtype) for shape in ((m, p), (p, n), (m, n)))
    function = kg.compile(matmul.tuned_product(dtype))
    np.testing.assert_allclose(function(a=a, b=b), a @ b, rtol=200 * np.finfo(dtype).eps)
    times = best_times({"ours": lambda: function(a=a, b=b, c=c), "openblas": lambda: np.matmul(a, b, out=c)})
    alone = subprocess.check_output([sys.executable, "-c", OPENBLAS_ALONE, dtype.__name__, *map(str, (m, n, p))])
    ours, theirs = (2e-9 * m * n * p / time for time in (times["ours"], min(times["openblas"], float(alone))))
    print(
        f"product {dtype.__name__} {m}x{n}x{p}: {ours / theirs:.2f} of OpenBLAS ({ours:.0f} and {theirs:.0f} GFLOP/s)"
    )


@numba.njit(parallel=True, fastmath=True)
def numba_jacobi(u: np.ndarray, steps: int) -> None:
    n = u.shape[1]
    for t in range(steps):
        old, new = u[t % 2], u[(t + 1) % 2]
        for i in numba.prange(1, n - 1):
            for j in range(1, n - 1):
                new[i, j] = 0.2 * (old[i, j] + old[i, j - 1] + old[i, j + 1] + old[i - 1, j] + old[i + 1, j])


def stencil(n: int = 4000, steps: int = 40) -> None:
    u = np.stack([RANDOM.random((n, n))] * 2)
    function, expected = kg.compile(jacobi.tiled(jacobi.skewed(jacobi.jacobi()))), u.copy()
    numba_jacobi(expected, steps)
    np.testing.assert_allclose(function(u=u, steps=steps), expected, rtol=1e-12)
    times = best_times({"ours": lambda: function(u=u, steps=steps), "numba": lambda: numba_jacobi(u, steps)}, rounds=3)
    print(
        f"Jacobi {n}x{n}, {steps} sweeps: {times['numba'] / times['ours']:.2f} times as fast as parallel numba "
        f"({times['ours']:.3f} and {times['numba']:.3f} s)"
    )


@numba.njit
def numba_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    for i in range(a.size):
        c[i] = a[i] + b[i]


def call() -> None:
    a, b, c = RANDOM.random((3, 8))
    function = kg.compile(kg.make_kernel("{[i]: 0<=i<n}", "c[i] = a[i] + b[i]"))
    numba_add(a, b, c)
    np.testing.assert_array_equal(function(a=a, b=b), c)
    times = best_times(
        {"ours": lambda: function(a=a, b=b, c=c), "numba": lambda: numba_add(a, b, c)},
        measure=lambda contestant: timeit.timeit(contestant, number=50_000) / 50_000,
    )
    print(
        f"call with three small arrays: {times['ours'] / times['numba']:.2f} times numba's cost "
        f"({1e6 * times['ours']:.2f} and {1e6 * times['numba']:.2f} microseconds)"
    )


if __name__ == "__main__":
    for pool in threadpoolctl.threadpool_info():
        print(pool["internal_api"], pool["version"], pool.get("architecture"), pool["num_threads"], "threads")
    for float_type in (np.float64, np.float32):
        product(float_type, 1501, 1499, 1511)
        product(float_type, 1487, 1523, 1493)
    stencil()
    call()
