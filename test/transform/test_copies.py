"""Prefetches and buffers where they meet calls, barriers and lanes."""

import pytest
from differential import compare
from random_kernels import small_kernel

import kernelgen as kg


def test_the_part_of_an_array_that_a_call_takes_is_not_packed():
    double = kg.make_function("{[j]: 0<=j<3}", "v[j] = 2*u[j]", name="double_row")
    knl = kg.merge([kg.make_kernel("{[i,k]: 0<=i<n and 0<=k<3}", "[k]: b[i,k] = double_row([k]: a[i,k])"), double])
    with pytest.raises(kg.KernelgenError, match="inline it first"):
        kg.add_prefetch(knl, "a", "i", layout="loops")


@pytest.mark.parametrize("copy", [kg.add_prefetch, kg.buffer_array])
def test_one_copy_cannot_serve_the_temporaries_that_iterations_keep_across_a_barrier(copy):
    text = "for i; <>t[j] = y[i] + j; p[i] = t[0] {id=before}; q[i] = t[1] + p[n-1-i] {id=after}; end"
    knl = kg.add_barrier(
        small_kernel(["i: 0<=i<n", "j: 0<=j<2"], text), "id:before", "id:after", within_inames=frozenset()
    )
    with pytest.raises(kg.IllegalTransformError, match="keeps its own t across a barrier"):
        kg.check(copy(knl, "t", "i", within="id:after", default_tag=None))


def test_a_copy_is_made_anew_for_each_iteration_though_the_writer_has_other_loops(compiled_target):
    text = "for i; <>t[j] = y[i] + j {id=fill}; q[k] = q[k] + t[k] {id=use}; end"
    knl = kg.add_barrier(
        small_kernel(["i: 0<=i<n", "j, k: 0<=j,k<3"], text),
        "id:fill",
        "id:use",
        synchronization_kind="local",
        within_inames=[],
    )
    skewed = kg.map_domain(knl, "{[i, j] -> [u, v]: u = j + i and v = i}")
    assert compare(knl, kg.add_prefetch(skewed, "t", "k", default_tag=None), compiled_target)


def test_a_copy_follows_a_temporary_whose_writer_has_a_duplicate_of_the_loop(compiled_target):
    text = "for i; <>t[j] = y[i] + j {id=fill}; a[i,k] = t[k]; end"
    knl = small_kernel(["i: 0<=i<n", "j, k: 0<=j,k<3"], text)
    apart = kg.duplicate_inames(knl, "i", "id:fill")
    assert compare(knl, kg.add_prefetch(apart, "t", "k", default_tag=None), compiled_target)


def test_a_copy_has_a_group_loop_within_its_users_lane_loop(compiled_target):
    knl = small_kernel(["e, i, j: 0<=e<2 and 0<=i,j<7"], "for e, i, j; a[i,j] = a[i,j] + b[i+e,j]; end")
    fetched = kg.add_prefetch(kg.tag_inames(knl, "i:l.0"), "b", "j", dim_arg_names=["r", "s"], default_tag=None)
    assert compare(knl, kg.split_iname(fetched, "s", 3, outer_tag="g.0"), compiled_target)


@pytest.mark.parametrize("sweep", ["i_outer, i_inner", "i_inner"])
def test_a_buffer_of_chunks_that_only_write_is_loaded_unless_it_spans_them_all(sweep, compiled_target):
    knl = small_kernel(["i: 0<=i<n"], "for i; p[i] = y[i]; end")
    buffered = kg.buffer_array(kg.chunk_iname(knl, "i", 3), "p", sweep, default_tag=None)
    assert ("init_p" in buffered.id_to_insn) == (sweep == "i_inner")
    assert compare(knl, buffered, compiled_target)


def test_a_buffer_may_be_buffered_again_once_its_loop_is_cut_into_chunks(compiled_target):
    knl = small_kernel(["i: 0<=i<n"], "for i; p[i] = y[i]; end")
    chunked = kg.chunk_iname(kg.buffer_array(knl, "p", "i", default_tag=None), "i", 3)
    assert compare(knl, kg.buffer_array(chunked, "p_buf", "i_outer, i_inner", default_tag=None), compiled_target)
