"""Schedules as loopy scripts write them: placed and reused tiles, parts of `l.auto` loops, and batches to fuse."""

import numpy as np
import pytest
from support import assert_keeps_meaning, assert_same, error_of, random, run

import kernelgen as kg
from kernelgen.analysis.tree import loops_in
from kernelgen.legality.verdict import legal_plan


@pytest.mark.parametrize(
    ("text", "sweep"),
    [
        ("<>w[c] = x[r,c] + 1; y[r,c] = w[c-1] {if=c>0}", "c"),
        ("for r; <>w[c] = x[r,c] + 1; y[r,d] = w[7-d]; end", "c,d"),
        ("for r; <>w[0] = 0.0 {id=a}; w[0] = w[0] + x[r,c] {id=b, dep=a}; y[r] = w[0] {dep=b}; end", ""),
    ],
)
def test_a_buffer_of_a_private_temporary(target, text, sweep):
    knl = kg.make_kernel("{[r,c,d]: 0<=r<n and 0<=c,d<8}", text)
    buffered = kg.buffer_array(knl, "w", sweep, default_tag=None)
    for each in (kg.buffer_array(knl, "w", sweep), kg.split_iname(buffered, "r", 2, outer_tag="g.0")):
        assert_keeps_meaning(knl, each, target, *({"x": random(n, 8)} for n in (0, 1, 5)))


def product():
    knl = kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "f(p) := 2*x[p]; y[i] = sum(j, a[i,j]*f(j) + z[j])")
    return knl, kg.split_iname(kg.split_iname(knl, "i", 4, outer_tag="g.0", inner_tag="l.0"), "j", 8)


def fetched(knl, name="x", **keywords):
    return kg.add_prefetch(knl, name, "j_inner", default_tag="l.auto", **keywords)


SCHEDULES = {
    "a swept outer loop": lambda knl: fetched(knl, fetch_outer_inames="i_outer,j_outer,j_inner"),
    "the same for a rule": lambda knl: kg.precompute(knl, "f", "j_inner", precompute_outer_inames="j_outer,j_inner"),
    "a tag on a part": lambda knl: kg.tag_inames(fetched(knl), "x_dim_0_outer:unr"),
    "a priority on parts": lambda knl: kg.prioritize_loops(
        fetched(fetched(knl), "z"), "j_outer, x_dim_0_outer, z_dim_0_outer"
    ),
    "a split that names the parts": lambda knl: kg.split_iname(fetched(knl), "x_dim_0", 3, outer_iname="x_dim_0_outer"),
    "one temporary": lambda knl: fetched(fetched(knl, temporary_name="t"), "z", temporary_name="t"),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_prefetches(target, name):
    knl, tiled = product()
    calls = [{"a": random(n, m), "x": random(m), "z": random(m, seed=1)} for n, m in ((0, 1), (1, 0), (7, 19))]
    assert_keeps_meaning(knl, SCHEDULES[name](tiled), target, *calls)


def test_the_parts_of_an_automatic_loop_fit_the_lanes():
    knl = SCHEDULES["a tag on a part"](product()[1])
    extents = legal_plan(knl.ir).extents
    assert (extents["x_dim_0_outer"].size, extents["x_dim_0_inner"].size) == (2, 4)
    assert "unknown loop 'x_dim_1_outer'" in error_of(kg.tag_inames, fetched(product()[1]), "x_dim_1_outer:unr")


def test_a_second_tile_takes_the_address_space_of_its_namesake_but_no_name_of_the_user():
    first = fetched(product()[1], temporary_name="t", temporary_address_space="local")
    spaces = {name: t.address_space for name, t in fetched(first, "z", temporary_name="t").temporary_variables.items()}
    assert spaces == dict.fromkeys(("t", "t_0"), kg.AddressSpace.LOCAL)
    knl = kg.make_kernel("{[i]: 0<=i<n}", "<>t = x[i]; y[i] = t")
    assert "in use already" in error_of(kg.add_prefetch, knl, "x", temporary_name="t")


def test_data_flow_orders_two_writes():
    kernels = [kg.make_kernel("{[i]: 0<=i<n}", f"y[i] = {factor}*x[i]") for factor in (2, 3)]
    for flow, factor in ((("y", 0, 1), 3), (("y", 1, 0), 2)):
        assert_same(run(kg.fuse_kernels(kernels, data_flow=[flow]), x=random(5)), factor * random(5))
    assert "'x' is not written by kernel 0" in error_of(kg.fuse_kernels, kernels, data_flow=[("x", 0, 1)])


@pytest.mark.parametrize(
    ("text", "batches", "loop_count"),
    [
        ("a[i] = x[i]; b[j] = a[j]; c[k] = b[n-1-k]", ["ij", "k"], 2),
        # A loop leaves its perfect nest to be shared, unless that would change the result.
        ("a[i] = x[i]; b[o,j] = a[j] + o; c[k] = 2*x[k]", ["ijk"], 1),
        ("a[i] = x[i]; b[o+j] = b[o+j]*a[j] + o", ["i", "j"], 2),
        ("for o; a[o] = 1; b[o,i] = x[i]; end; c[j] = x[j]", ["i", "j"], 2),
        ("a[i,j] = x[i]*x[j]", ["i", "j"], 2),
        ("s = sum(i, x[i]) + max(j, x[j]); t = sum(k, 2*x[k])", ["ijk"], 1),
        ("s = sum(i, x[i]); t = sum(j, s*x[j])", ["ij"], 2),
        ("a[o] = sum(i, o*x[i]); t = sum(j, x[j])", ["i", "j"], 2),
    ],
)
def test_batches_to_fuse(target, text, batches, loop_count):
    knl = kg.make_kernel("{[o,i,j,k]: 0<=o<3 and 0<=i,j,k<n}", text)
    found = kg.get_kennedy_unweighted_fusion_candidates(knl, knl.all_inames() - {"o"})
    assert ["".join(sorted(batch)) for batch in found.values()] == batches
    fused = kg.rename_inames_in_batch(knl, found)
    assert sum(loop.name in found for loop in loops_in(legal_plan(fused.ir).tree)) == loop_count
    assert_keeps_meaning(knl, fused, target, *({"x": random(n)} for n in (1, 5)))


def test_loops_with_different_parallel_tags_are_not_batched():
    knl = kg.make_kernel("{[i,j,k]: 0<=i,j,k<8}", "a[i] = 1; b[j] = 2; c[k] = 3")
    found = kg.get_kennedy_unweighted_fusion_candidates(kg.tag_inames(knl, "i:g.0, k:g.0"), "i,j,k")
    assert list(found.values()) == [{"i", "k"}, {"j"}]


def scaled(factor=2):
    text = f"y[i,j] = {factor}*x[i,j] + j"
    return kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", text, [kg.GlobalArg("x,y", np.float64, shape="n,m"), ...])


@pytest.mark.parametrize(
    "change",
    [
        lambda knl: knl,
        lambda knl: kg.tag_array_axes(knl, "x,y", "f,f"),
        lambda knl: kg.split_array_axis(knl, "x,y", 1, 3),
        lambda knl: kg.split_array_dim(knl, [("x", 0), ("y", 0)], 4),
    ],
)
def test_a_comparison_with_a_fixed_parameter_and_another_layout(change):
    reference, wrong = (kg.fix_parameters(scaled(factor), m=6) for factor in (2, 3))
    options = {"parameters": {"n": 5, "m": 6}, "quiet": True}
    assert kg.auto_test_vs_ref(reference, None, change(reference), **options)["elapsed_wall"] > 0
    assert "'y' of kernel" in error_of(kg.auto_test_vs_ref, reference, None, change(wrong), **options)
