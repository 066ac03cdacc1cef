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


def test_two_buffers_need_the_loop_cut_into_chunks_before_or_after_both(compiled_target):
    knl = small_kernel(["i: 0<=i<n"], "for i; p[i] = y[i]; end")

    def buffered(knl, *names, loops):
        for name in names:
            knl = kg.buffer_array(knl, name, loops, default_tag=None)
        return knl

    with pytest.raises(kg.KernelgenError, match="Call chunk_iname before or after both buffers"):
        buffered(kg.chunk_iname(buffered(knl, "p", loops="i"), "i", 3), "p_buf", loops="i_outer, i_inner")
    assert compare(knl, buffered(kg.chunk_iname(knl, "i", 3), "p", "p_buf", loops="i_outer, i_inner"), compiled_target)
    assert compare(knl, kg.chunk_iname(buffered(knl, "p", "p_buf", loops="i"), "i", 3), compiled_target)


@pytest.mark.parametrize("piece", [0, 1])
def test_a_buffer_of_some_chunks_keeps_the_elements_of_the_others(piece, compiled_target):
    knl = small_kernel(["i: 0<=i<n"], "for i; p[i] = y[i]; end")
    cut = kg.cut_iname(kg.chunk_iname(knl, "i", 3), "i_outer", "i_outer < 1", "head")
    write = cut.instructions[piece]
    buffered = kg.buffer_array(cut, "p", list(write.loops), within=f"id:{write.id}", default_tag=None)
    assert compare(knl, buffered, compiled_target)


@pytest.mark.parametrize("value", ["f(i) if i > 1 else 2", "1 if i > 1 or f(i) > 0 else 2", "y[f(i) if i > 1 else 2]"])
def test_an_integer_rule_that_is_used_in_a_branch_is_precomputed(value, compiled_target):
    knl = small_kernel(["i: 0<=i<n"], f"f(u) := 2*u - 1\nfor i; p[i] = {value}; end")
    assert compare(knl, kg.precompute(knl, "f", "i", default_tag=None), compiled_target)


@pytest.mark.parametrize("index", ["2*i - 1 if i > 1 else 2", "1 if i > 1 and 2*i - 1 > 3 else 0"])
def test_the_index_of_a_copy_may_be_precomputed_in_a_branch(index, compiled_target):
    args = [kg.GlobalArg("p", "float64", "n"), kg.GlobalArg("y", "float64", "2*n + 3"), ...]
    knl = kg.make_kernel("{[i]: 0<=i<n}", f"p[i] = y[{index}]", args)
    fetched = kg.extract_subst(kg.add_prefetch(knl, "y", "i", default_tag=None), "odd", "2*u - 1", parameters="u")
    assert compare(knl, kg.precompute(fetched, "odd", "i", default_tag=None), compiled_target)
