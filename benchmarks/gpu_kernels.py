"""The schedules in examples/gpu.py beside CuPy, in float32. It needs a GPU and CuPy."""

from collections.abc import Callable

import cupy
import gpu
from timing import best_times

import kernelgen as kg

REPEATS = 10


def device_time(function: Callable[[], object]) -> float:
    start, stop = cupy.cuda.Event(), cupy.cuda.Event()
    function()
    start.record()
    for _ in range(REPEATS):
        function()
    stop.record()
    stop.synchronize()
    return cupy.cuda.get_elapsed_time(start, stop) / 1e3 / REPEATS


def race(**contestants: Callable[[], object]) -> dict[str, float]:
    return best_times(contestants, rounds=3, pause=0.02, measure=device_time)


def memory_bound(name: str, knl: kg.Kernel, side: int = 16384) -> None:
    x = cupy.random.random((side, side), cupy.float32)
    y = cupy.zeros_like(x)
    flat_x, flat_y, s = x.ravel(), y.ravel(), cupy.zeros((), cupy.float32)
    inner, function = slice(1, -1), kg.compile(knl, "cuda")

    def five_points() -> cupy.ndarray:
        return 0.2 * (x[inner, inner] + x[inner, :-2] + x[inner, 2:] + x[:-2, inner] + x[2:, inner])

    ours, theirs, expected, arrays = {
        "copy": (lambda: function(x=flat_x, y=flat_y), lambda: cupy.copyto(y, x), lambda: flat_x, 2),
        "transpose": (lambda: function(x=x, y=y), lambda: cupy.copyto(y, x.T), lambda: x.T, 2),
        "total": (lambda: function(x=flat_x, s=s), flat_x.sum, lambda: x.sum(dtype=cupy.float64), 1),
        "stencil": (lambda: function(u=x, v=y), five_points, lambda: cupy.pad(five_points(), 1), 2),
    }[name]
    assert cupy.allclose(ours(), expected(), rtol=1e-5)
    times = race(ours=ours, cupy=theirs, copy=lambda: cupy.copyto(y, x))
    rate, copy_rate = arrays * x.nbytes / times["ours"], 2 * x.nbytes / times["copy"]
    print(
        f"{name:<10} {rate / 1e9:5.0f} GB/s, {rate / copy_rate:.2f} of a device copy, "
        f"{times['cupy'] / times['ours']:.2f} times as fast as CuPy"
    )


def product(name: str, knl: kg.Kernel, n: int) -> None:
    a, b, c = cupy.random.random((3, n, n), cupy.float32)
    function = kg.compile(knl, "cuda")
    assert cupy.allclose(function(a=a, b=b), a @ b, rtol=1e-4)
    # CuPy leaves tensor cores off for float32 unless CUPY_TF32 is set.
    times = race(ours=lambda: function(a=a, b=b, c=c), cublas=lambda: cupy.matmul(a, b, out=c))
    rate = 2 * n**3 / times["ours"]
    print(f"{name}, n = {n}: {rate / 1e12:.1f} TFLOP/s, {times['cublas'] / times['ours']:.2f} of cuBLAS")


if __name__ == "__main__":
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    for kernel in ("copy", "transpose", "total", "stencil"):
        memory_bound(kernel, getattr(gpu, kernel)())
    for kernel in ("product", "pipelined_product"):
        for size in (4096, 4001):
            product(kernel, getattr(gpu, kernel)(), size)
