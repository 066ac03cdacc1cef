"""Reductions over lanes end in warp shuffles on CUDA."""

import numpy as np
import pytest
from support import random

import kernelgen as kg


@pytest.mark.parametrize(
    ("lanes", "rows", "dtype", "has_shuffles"),
    [
        (128, 1, np.float32, True),
        (8, 4, np.int64, True),
        (32, 3, np.float64, True),
        # A row of these would straddle two warps, and those leave a warp partly empty.
        (24, 4, np.float32, False),
        (16, 1, np.float32, False),
    ],
)
def test_shuffles_keep_the_bits(compiled_target, lanes, rows, dtype, has_shuffles):
    knl = kg.make_kernel("{[i,j,k]: 0<=i<m and 0<=j,k<n}", "total[i] = sum(j, a[i,j]); least[i] = min(k, a[i,k])")
    knl = kg.split_iname(kg.add_dtypes(knl, {"a": dtype}), "i", rows, outer_tag="g.0", inner_tag="l.1")
    for loop in "jk":
        knl = kg.split_iname(knl, loop, lanes, inner_tag="l.0")
    assert ("__shfl_down_sync" in kg.emit(knl, "cuda").code) == has_shuffles
    if compiled_target == "cuda":
        on_device, on_host = kg.compile(knl, "cuda"), kg.compile(knl)
        for shape in ((1, 1), (7, 211)):
            a = random(*shape, dtype=dtype)
            np.testing.assert_array_equal(on_device(a=a).total, on_host(a=a).total)
            np.testing.assert_array_equal(on_device(a=a).least, a.min(axis=1))
