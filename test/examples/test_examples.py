import gpu
import jacobi
import matmul
import numpy as np
import pytest
from support import assert_keeps_meaning, assert_refused, assert_same, random

import kernelgen as kg


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_tuned_product(dtype):
    function = kg.compile(matmul.tuned_product(dtype))
    for m, n, p in ((0, 0, 0), (1, 1, 1), (3, 2, 0), (101, 53, 517)):
        a, b = random(m, p, dtype=dtype), random(p, n, dtype=dtype)
        assert_same(function(a=a, b=b), a @ b)
    assert "j_lane runs as vectors" in kg.explain(function)
    assert "c is kept in registers across k_inner" in kg.explain(function)


def test_jacobi_needs_its_skew(compiled_target):
    knl = jacobi.jacobi()
    assert_refused(jacobi.tiled(knl), "At (t=1,", "Skewing i by t and j by t")
    calls = ({"u": random(2, n, n), "steps": steps} for n, steps in ((0, 2), (1, 1), (5, 0), (23, 7)))
    assert_keeps_meaning(knl, jacobi.tiled(jacobi.skewed(knl), (3, 4, 10)), compiled_target, *calls)


@pytest.mark.slow
def test_the_gpu_schedules(compiled_target):
    copy, total, transpose, stencil, *products = (
        kg.compile(make(), compiled_target)
        for make in (gpu.copy, gpu.total, gpu.transpose, gpu.stencil, gpu.product, gpu.pipelined_product)
    )
    if "Oclgrind" in copy.executable.device_name():
        # The products' tiles take a little more than its 32 KiB of local memory.
        small = gpu.product(size=64, depth=16)
        products = [
            kg.compile(k, compiled_target) for k in (small, kg.double_buffer(small, "a_fetch,b_fetch", "k_outer"))
        ]
    for shape in ((0, 0), (1, 1), (131, 67)):
        x = random(*shape, dtype=np.float32)
        assert_same(copy(x=x.ravel()), x.ravel())
        assert_same(total(x=x.ravel().astype(float)), x.sum(dtype=float))
        assert_same(transpose(x=x), x.T)
        for product in products:
            assert_same(product(a=x, b=x.T), x @ x.T)
        expected = np.zeros_like(x)
        expected[1:-1, 1:-1] = 0.2 * (x[1:-1, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] + x[:-2, 1:-1] + x[2:, 1:-1])
        assert_same(stencil(u=x), expected)
