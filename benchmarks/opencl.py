"""The same schedules on loopy and on kernelgen, on one OpenCL device.

python benchmarks/opencl.py PYTHON_WITH_LOOPY
"""

import importlib
import json
import subprocess
import sys
import timeit
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

ROUNDS = 3


def tiles(lp: Any, knl: Any) -> Any:
    knl = lp.split_iname(knl, "i", 16, outer_tag="g.1", inner_tag="l.1")
    return lp.split_iname(knl, "j", 16, outer_tag="g.0", inner_tag="l.0")


def cases(lp: Any) -> Iterator[tuple[str, Any, dict[str, Any], Any]]:
    """(name, kernel, inputs, what `y` should be)"""
    generator = np.random.default_rng(0)
    x, a = generator.random((2, 3001, 3001), np.float32)
    axpy = lp.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i] + a[i]")
    axpy = lp.split_iname(axpy, "i", 256, outer_tag="g.0", inner_tag="l.0")
    yield "launch", axpy, {"x": x[0, :8], "a": a[0, :8]}, 2 * x[0, :8] + a[0, :8]
    yield "axpy", axpy, {"x": x.ravel(), "a": a.ravel()}, (2 * x + a).ravel()

    knl = tiles(lp, lp.make_kernel("{[i,j]: 0<=i,j<n}", "y[i,j] = x[j,i]"))
    yield "transpose", lp.add_prefetch(knl, "x", "i_inner,j_inner", default_tag="l.auto"), {"x": x}, x.T

    text = "y[i,j] = x[i,j+1] + x[i+2,j+1] + x[i+1,j] + x[i+1,j+2] - 4*x[i+1,j+1]"
    knl = tiles(lp, lp.make_kernel("{[i,j]: 0<=i,j<n}", text))
    yield "stencil", knl, {"x": x}, x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]

    knl = lp.make_kernel("{[i,k]: 0<=i,k<n}", "y[i] = sum(k, x[i,k])")
    knl = lp.split_iname(lp.tag_inames(knl, "i:g.0"), "k", 64, inner_tag="l.0")
    yield "row sums", lp.split_reduction_outward(knl, "k_inner"), {"x": x}, x.sum(1)

    x, a = x[:601, :601], a[:601, :601]
    knl = lp.split_iname(tiles(lp, lp.make_kernel("{[i,j,k]: 0<=i,j,k<n}", "y[i,j] = sum(k, a[i,k]*x[k,j])")), "k", 16)
    for name, sweep in (("a", "i_inner,k_inner"), ("x", "k_inner,j_inner")):
        knl = lp.add_prefetch(knl, name, sweep, fetch_outer_inames="i_outer,j_outer,k_outer", default_tag="l.auto")
    yield "product", knl, {"x": x, "a": a}, a @ x


def measure(library: str) -> dict[str, float]:
    warnings.simplefilter("ignore")
    # Oclgrind, a simulator, comes last.
    platform = min(cl.get_platforms(), key=lambda platform: "Oclgrind" in platform.name)
    queue = cl.CommandQueue(cl.Context(platform.get_devices()[:1]))
    times = {}
    for name, knl, inputs, expected in cases(importlib.import_module(library)):
        arrays = {key: cl.array.to_device(queue, np.ascontiguousarray(value)) for key, value in inputs.items()}
        run = knl.executor(queue.context)
        _, (arrays["y"],) = run(queue, **arrays)
        np.testing.assert_allclose(arrays["y"].get(), expected, rtol=1e-4, atol=1e-5)
        count = 2000 if name == "launch" else 2

        def batch(run: Any = run, arrays: Any = arrays, count: int = count) -> None:
            for _ in range(count):
                run(queue, **arrays)
            queue.finish()

        times[name] = min(timeit.repeat(batch, number=1, repeat=10)) / count
    return times


if __name__ == "__main__":
    if sys.argv[1] in ("loopy", "kernelgen"):
        print(json.dumps(measure(sys.argv[1])))
        sys.exit()
    commands = ([sys.argv[1], __file__, "loopy"], [sys.executable, __file__, "kernelgen"])
    rounds = [[json.loads(subprocess.check_output(command)) for command in commands] for _ in range(ROUNDS)]
    for name in rounds[0][0]:
        theirs, ours = (min(found[side][name] for found in rounds) for side in (0, 1))
        print(f"{name:<10} {theirs / ours:5.2f} times as fast as loopy ({1e3 * ours:.3f} and {1e3 * theirs:.3f} ms)")
