"""`double_buffer`, against the interpreter."""

import numpy as np
import pytest
from support import assert_keeps_meaning, error_of, random

import kernelgen as kg


def prefetched(text="y[i] = sum(k, a[i,k] * x[k])"):
    knl = kg.add_dtypes(kg.make_kernel("{[i,k]: 0<=i<m and 0<=k<n}", text), {"a,x": np.float64})
    tiled = kg.split_iname(kg.split_iname(knl, "i", 4, outer_tag="g.0", inner_tag="l.0"), "k", 4)
    return knl, kg.add_prefetch(tiled, "x", "k_inner,i_inner", default_tag="l.0")


def test_tiles_take_turns(compiled_target):
    knl, tiled = prefetched()
    buffered = kg.double_buffer(tiled, "x_fetch", "k_outer")
    calls = ({"a": random(m, n), "x": random(n)} for m, n in ((3, 0), (1, 1), (5, 4), (9, 19)))
    assert_keeps_meaning(knl, buffered, compiled_target, *calls)
    before, after = (kg.emit(each, "cuda").code.count("__syncthreads") for each in (tiled, buffered))
    assert after < before


@pytest.mark.parametrize(
    ("loop", "cause"), [("i_outer", "a loop that runs in order"), ("k_inner", "anew in each turn of 'k_inner'")]
)
def test_the_loop_must_load_the_tile(loop, cause):
    assert cause in error_of(kg.double_buffer, prefetched()[1], "x_fetch", loop)


def test_a_source_that_the_loop_writes_is_refused():
    knl = kg.split_iname(kg.make_kernel("{[i]: 0<=i<n}", "x[i+4] = 2*x[i]"), "i", 4)
    knl = kg.add_prefetch(knl, "x", "i_inner")
    assert "'i_outer' writes 'x'" in error_of(kg.double_buffer, knl, "x_fetch", "i_outer")


def test_a_load_without_a_loop_of_its_own():
    fetched = kg.add_prefetch(kg.make_kernel("{[k]: 0<=k<n}", "y[k] = 2*x[k]"), "x", "")
    np.testing.assert_array_equal(kg.compile(kg.double_buffer(fetched, "x_fetch", "k"))(x=np.arange(3.0)), [0, 2, 4])
