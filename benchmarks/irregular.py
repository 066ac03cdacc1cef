"""Elementwise math beside NumPy, and irregular kernels of the DSL beside their unscheduled selves.

    PYTHONPATH=examples python benchmarks/irregular.py [math | kernels]

A ratio is our speed over the peer's, so more is better. `automatic.py` has the irregular Python functions.
"""

import math
import statistics
import sys
from collections.abc import Callable
from functools import partial

import irregular_kernels
import numpy as np
import scipy.special
from timing import best_times

import kernelgen as kg

FUNCTIONS = (
    np.exp, np.expm1, np.log, np.log10, np.log1p, np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan, np.sinh,
    np.cosh, np.tanh, np.arcsinh, np.arctanh, np.cbrt, np.power, scipy.special.erf,
)  # fmt: skip
LENGTHS = (10_000, 1_000_000)


def applying(function: Callable[..., np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    return (lambda x: function(x, x)) if function is np.power else lambda x: function(x)


def error_function(x: np.ndarray) -> np.ndarray:
    """NumPy has none, and a jitted function would call SciPy's."""
    result = np.empty_like(x)
    for i in range(len(x)):
        result[i] = math.erf(x[i])
    return result


def math_functions() -> None:
    """On one thread, with default options. Both sides allocate the result."""
    for dtype in (np.float64, np.float32):
        ratios = {}
        for function in FUNCTIONS:
            plain = applying(function)
            ours = kg.jit(error_function if function is scipy.special.erf else plain, parallel=False)
            for length in LENGTHS:
                x = np.random.default_rng(0).uniform(0.05, 0.95, length).astype(dtype)
                np.testing.assert_allclose(ours(x), plain(x), rtol=8 * np.finfo(dtype).eps)
                times = best_times({"ours": partial(ours, x), "NumPy": partial(plain, x)}, rounds=5, pause=0)
                ratios[function.__name__, length] = times["NumPy"] / times["ours"]
        print(f"{dtype.__name__}: {statistics.geometric_mean(ratios.values()):.2f} in the geometric mean")
        for length in LENGTHS:
            print(
                f"  {length}:", ", ".join(f"{name} {ratio:.1f}" for (name, n), ratio in ratios.items() if n == length)
            )


def kernels() -> None:
    threads = kg.get_num_threads()
    for name, case in irregular_kernels.CASES.items():
        written = case.typed()
        calls = {}
        for label, kernel in (("unscheduled", written), ("scheduled", kg.auto_schedule(written))):
            arguments = case.arguments(case.large)
            calls[label] = partial(kg.compile(kernel), **arguments)
            calls[label]()
        np.testing.assert_allclose(*(call.keywords[case.output] for call in calls.values()), rtol=1e-9, atol=1e-9)
        ratios = []
        for count in (1, threads):
            kg.set_num_threads(count)
            times = best_times(calls, rounds=3)
            ratios.append(f"{times['unscheduled'] / times['scheduled']:.2f} on {count} of {threads} threads")
        print(f"{name}: {', '.join(ratios)}; unscheduled {times['unscheduled']:.4f} s")


if __name__ == "__main__":
    for part, run in (("math", math_functions), ("kernels", kernels)):
        if part in sys.argv[1:] or not sys.argv[1:]:
            run()
