"""Kernels that gcc 12, PoCL 3 or NVRTC 13 get wrong unless the printers avoid their faults."""

import numpy as np
import pytest
from differential import compare
from random_kernels import small_kernel

import kernelgen as kg


def test_a_loop_with_barriers_may_run_no_iteration(compiled_target):
    # PoCL 3 miscompiles this without a barrier before the loop.
    text = """
        for i
            b[4,i+5] += max(h, y[h%2]) if x[2,i+4] > 0 else a[4,n-i+4] - p[i+4]
            for j
                a[i+4,j+4] = q[j+2] + y[j+4] if i > 1 else y[j+2]
                b[i+4,j+5] += sum(k, a[j+4,k+4]) ^ (b[n-i+4,j+4] ^ x[j+4,i+4])
                b[i+2,j+5] = sum(m, y[m])
            end
            b[3,n-i+4], a[4,i+4] = a[4,i+4], q[i+4] ^ b[5,i+4]
        end"""
    knl = small_kernel(["i: 0<=i<n", "h: 0<=h<n", "j: 1<=j<n-1", "k: 0<=k<n", "m: 0<=m<n"], text)
    assert compare(knl, kg.tag_inames(knl, "m:l.1"), compiled_target)


def test_gcc_does_not_distribute_dependent_statements():
    text = """
        for i, j
            if b[i+3,j+4] > 0; b[i+4,j+2] = a[at[i],j+4]; end
            <>t = x[i+4,j//2]
            p[n-j+3] += b[i+4,j+4]
        end"""
    written = small_kernel(["i: 1<=i<n-1", "j: i<j<n"], text, x=np.int16, p=np.int32)
    knl = kg.split_iname(kg.split_iname(kg.skew(written, "j", "i", 2), "i", 16), "j", 230)
    assert compare(written, kg.prioritize_loops(knl, "i_outer,j_outer,i_inner,j_inner"), "c", seed=1)


def test_one_lane_works_alone_in_a_loop_with_barriers(compiled_target):
    # PoCL 3 repeats an update here if it can see that the test of the lane never changes.
    text = """
        for i
            for j, k
                <>t = a[j+5,k+2]
                p[j+4] += t + k if i > 1 else q[k+4] % t
            end
            p[i+3] += max(m, m)
        end"""
    knl = small_kernel(
        ["i: 0<=i<3", "j: 0<=j<n and j mod 2 = 0", "k: 0<=k<n", "m: 0<=m<n"], text, p=np.int32, q=np.int32
    )
    assert compare(knl, kg.split_iname(knl, "m", 9, inner_tag="l.1"), compiled_target)


def test_one_lane_works_alone_in_loops_ahead_of_a_barrier(compiled_target):
    # PoCL 3 puts barriers of its own into these loops, and then repeats the update.
    text = """
        for i
            <>t = p[2*i+5]
            for h; <>u = t; end
            for j
                q[j+2] += y[j+4]
                for k; <>row[k] = k; end
            end
        end
        for e, f
            for g; <>v = g; end
            for l; <>long_row[l] = b[f,l]; end
        end
        p[3] = max(m, x[4,m+5])"""
    loops = ["i,k: 0<=i,k<3", "h: 0<=h<ends[i+1]", "j: 0<=j<=i", "e,f,g: 0<=g<=e<f<n", "l,m: 0<=l,m<n"]
    knl = small_kernel(loops, text, q=np.int32)
    assert compare(knl, kg.split_iname(knl, "m", 9, inner_tag="l.1"), compiled_target)


def test_a_loop_with_barriers_is_not_copied(compiled_target):
    # PoCL 3 compiles for minutes if it is.
    knl = small_kernel(["i,j,k: 0<=i,j,k<n"], "for i, j; a[i,j] += max(k, x[j,k]); end")
    scheduled = kg.split_iname(kg.split_iname(knl, "k", 4, inner_tag="l.0"), "i", 9, inner_tag="unr")
    assert kg.emit(scheduled, "opencl").code.count("for (long j ") <= 2
    assert "unr: kept as a loop" in kg.explain(scheduled, "opencl")
    assert compare(knl, scheduled, compiled_target)


@pytest.mark.parametrize(
    "text",
    [
        "<int64>s = 0; <int64>t = 0; for i; s = s + y[2*i]; t = t + y[2*i+1]; end; p[0] = s + t",
        "<int64>s[k] = 0; for i; s[j] = s[j] + y[2*i+j]; end; p[0] = s[0] + s[1]",
        "for i; q[0] += y[2*i]; q[1] += y[2*i+1]; end; p[0] = q[0] + q[1]",
        "for i; q[0] += y[2*i] {atomic}; q[1] += y[2*i+1] {atomic}; end; p[0] = q[0] + q[1]",
        "p[0] = sum(i, y[2*i]) + sum(i, y[2*i+1])",
    ],
)
def test_integer_sums_side_by_side(text):
    knl = small_kernel(["i: 0<=2i<n-1", "j: 0<=j<2", "k: 0<=k<2"], text)
    assert compare(knl, knl, "c", seed=1)


@pytest.mark.parametrize("dtype", [np.int16, np.int32])
def test_an_integer_sum_in_two_halves(dtype):
    knl = small_kernel(["i: 0<=i<n"], "p[0] = sum(i, y[i])", y=dtype, p=dtype)
    assert compare(knl, kg.split_iname(knl, "i", 2, inner_tag="ilp"), "c", seed=1)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "uint64", "float32"])
def test_a_vector_picks_by_each_comparison(dtype, vector_bytes):
    # With AVX-512, gcc 12 drops the negation from some masks of a blend of bytes.
    relations = ["<", "<=", ">", ">=", "==", "!="]
    lines = [
        f"out[{k},i] = x[{k},i] + y[{k},i] if x[{k},i] {relation} y[{k},i] else x[{k},i]*y[{k},i]"
        for k, relation in enumerate(relations)
    ]
    knl = kg.make_kernel("{[i]: 0<=i<n}", "\n".join(lines))
    knl = kg.set_options(kg.tag_inames(knl, "i:simd"), vector_bytes=vector_bytes)
    x, y = np.random.default_rng(0).integers(-2, 6, (2, len(relations), 131)).astype(dtype)
    kg.compile(knl)(x=x, y=y, out=(actual := np.zeros_like(x)))
    kg.compile(knl, "reference")(x=x, y=y, out=(expected := np.zeros_like(x)))
    np.testing.assert_array_equal(actual, expected)


def test_the_edge_of_a_skewed_tile_compiles(compiled_target):
    # NVRTC 13 never finishes unrolling its inner loop.
    text = "for i, j; a[n-i+4,j+4] = (y[j//2] + a[i+4,j+4])//x[i+4,j+4]; end"
    knl = small_kernel(["i: 0<=i<n", "j: 1<=j<n-1"], text)
    assert compare(knl, kg.skew(kg.tile(knl, ["i", "j"], 4), "i_inner", "j_inner", 2), compiled_target)
