"""The matrix product, scheduled by hand for the CPU. Run this file to compare it with NumPy's."""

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
    knl = kg.split_iname(knl, "k", 384, outer_iname="k_block")
    knl = kg.prioritize_loops(knl, "k_block,i_block,j_tile,i_tile_inner,k_inner,i_row,j_lane")
    # Pack both operands in the order in which the register tile reads them.
    knl = kg.add_prefetch(knl, "b", "j_tile,k_inner,j_lane", layout="loops", temporary_address_space="global")
    knl = kg.tag_inames(knl, "b_dim_0:g.0, b_dim_2:vec")
    knl = kg.add_prefetch(knl, "a", "i_tile_inner,k_inner,i_row", layout="loops")
    return kg.tag_inames(knl, "a_dim_2:unr")
