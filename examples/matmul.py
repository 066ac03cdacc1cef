"""The matrix product, scheduled by hand for the CPU. Run this file to compare it with NumPy's."""

import sys
import time
import timeit
from collections.abc import Callable

import numpy as np

import kernelgen as kg


def tuned_product(dtype: type[np.floating]) -> kg.Kernel:
    lanes = kg.vector_bytes() // np.dtype(dtype).itemsize
    # A register tile that leaves a few registers free: AVX-512 has 32, and AVX2 has 16.
    rows, vectors = (8, 3) if kg.vector_bytes() == 64 else (6, 2)

    knl = kg.make_kernel("{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}", "c[i,j] = sum(k, a[i,k]*b[k,j])", name="matmul")
    knl = kg.add_dtypes(knl, {"a,b": dtype})
    knl = kg.split_iname(knl, "i", rows, outer_iname="i_tile", inner_iname="i_row", inner_tag="unr")
    knl = kg.split_iname(knl, "j", vectors * lanes, outer_iname="j_tile", inner_iname="j_lane", inner_tag="vec")
    knl = kg.split_iname(knl, "i_tile", 12, outer_iname="i_block", inner_iname="i_tile_inner", outer_tag="g.0")
    knl = kg.split_iname(knl, "k", 512, outer_iname="k_block")
    knl = kg.prioritize_loops(knl, "k_block,i_block,j_tile,i_tile_inner,k_inner,i_row,j_lane")
    # Pack both operands in the order in which the register tile reads them.
    knl = kg.add_prefetch(knl, "b", "j_tile,k_inner,j_lane", layout="loops", temporary_address_space="global")
    knl = kg.tag_inames(knl, "b_dim_0:g.0, b_dim_2:vec")
    knl = kg.add_prefetch(knl, "a", "i_tile_inner,k_inner,i_row", layout="loops")
    return kg.tag_inames(knl, "a_dim_2:unr")


def best_time(function: Callable[[], object]) -> float:
    time.sleep(0.3)  # Lets the other library's idle threads stop spinning.
    return min(timeit.repeat(function, number=1, repeat=10))


if __name__ == "__main__":
    n = 1501
    a, b, c = np.random.default_rng(0).random((3, n, n))
    product = kg.compile(tuned_product(np.float64))
    print(kg.explain(product))
    error = abs(product(a=a, b=b) / (a @ b) - 1).max()
    print(f"\ncheck: {'passed' if error < 1e-12 else 'FAILED'}, largest relative difference from NumPy {error:.1e}")
    ours, numpys = best_time(lambda: product(a=a, b=b, c=c)), best_time(lambda: np.matmul(a, b, out=c))
    print(f"kernelgen {2e-9 * n**3 / ours:6.1f} GFLOP/s, {numpys / ours:.2f} times NumPy's speed")
    print(f"NumPy     {2e-9 * n**3 / numpys:6.1f} GFLOP/s (float64, n = {n})")
    sys.exit(not error < 1e-12)
