"""Schedules that keep the meaning, some only once the compiler has mended them."""

import numpy as np
import pytest
from support import SIZES, assert_keeps_meaning, assert_same, random, run

import kernelgen as kg


def product():
    return kg.make_kernel("{[i,j,k]: 0<=i,j,k<n}", "c[i,j] = sum(k, a[i,k]*b[k,j])")


def squares(*names, sizes=(0, 1, 11)):
    return [{name: random(n, n, seed=seed) for seed, name in enumerate(names)} for n in sizes]


def vectors(*names, sizes=SIZES):
    return [{name: random(n, seed=seed) for seed, name in enumerate(names)} for n in sizes]


@pytest.mark.parametrize("length", [1, 5, 64])
def test_a_split_alone_and_any_renaming_keep_a_recurrence(compiled_target, length):
    knl = kg.make_kernel("{[i]: 1<=i<n}", "a[i] = a[i-1] + a[i]")
    split = kg.split_iname(knl, "i", length, outer_iname="z", inner_iname="b")
    assert_keeps_meaning(knl, kg.rename_iname(split, "b", "A"), compiled_target, *vectors("a"))


def test_a_skew_frees_the_inner_loop_and_allows_tiles(compiled_target):
    knl = kg.make_kernel("{[i,j]: 1<=i,j<n}", "a[i,j] = (a[i-1,j] + a[i,j-1])/2")
    wavefront = kg.tag_inames(kg.skew(knl, "i", "j"), "j:g.0")
    for transformed in (wavefront, kg.tile(kg.skew(knl, "j", "i"), {"i": 3, "j": 4})):
        assert_keeps_meaning(knl, transformed, compiled_target, *squares("a"))


def test_a_later_priority_overrides_an_earlier_one(compiled_target):
    knl = kg.make_kernel("{[i,j]: 1<=i<n and 0<=j<n-1}", "a[i,j] = a[i-1,j+1] + 1")
    restored = kg.prioritize_loops(kg.prioritize_loops(knl, "j,i"), "i,j")
    assert_keeps_meaning(knl, restored, compiled_target, *squares("a"))


@pytest.mark.parametrize("order", ["i,k,j", "k,j,i"])
def test_a_reduction_loop_moves_outwards(compiled_target, order):
    assert_keeps_meaning(product(), kg.prioritize_loops(product(), order), compiled_target, *squares("a", "b"))


def test_a_moved_reduction_does_not_overwrite_what_it_still_needs(compiled_target):
    knl = kg.make_kernel("{[i,j,k]: 0<=i,j,k<n}", "c[i,j] = 2*sum(k, a[i,k]*a[k,j]) + c[i,j]")
    assert_keeps_meaning(knl, kg.prioritize_loops(knl, "k,i,j"), compiled_target, *squares("a", "c"))


@pytest.mark.parametrize("operation", ["sum", "max", "product"])
@pytest.mark.parametrize("tags", [("g.0", "l.0"), ("g.0", "vec"), (None, "ilp"), ("g.0", None), ("l.0", None)])
def test_parallel_reductions(compiled_target, operation, tags):
    knl = kg.make_kernel("{[i]: 0<=i<n}", f"s = {operation}(i, a[i])")
    split = kg.split_iname(knl, "i", 12, outer_tag=tags[0], inner_tag=tags[1])
    assert_keeps_meaning(knl, split, compiled_target, *vectors("a", sizes=(0, 1, 37, 3100)))


@pytest.mark.parametrize("tags", ["i:g.0,k:l.0", "i:g.0,k:g.1", "i:l.1,k:l.0", "k:vec", "i:vec", "i:vec,k:g.0"])
def test_unsplit_loops_of_a_row_sum(compiled_target, tags):
    knl = kg.make_kernel("{[i,k]: 0<=i<n and 0<=k<=i}", "s[i] = 1 + sum(k, a[i,k])")
    bounded = kg.assume(knl, "n <= 4") if "l.1" in tags else knl
    sizes = (0, 1, 3) if "l.1" in tags else (0, 1, 70)
    assert_keeps_meaning(knl, kg.tag_inames(bounded, tags), compiled_target, *squares("a", sizes=sizes))


def test_only_one_of_two_loops_is_parallel(compiled_target):
    knl = kg.make_kernel("{[i,j]: 0<=i<n and 1<=j<n}", "b[i] = 2*a[i]\nc[j] = c[j-1] + b[j]")
    assert_keeps_meaning(knl, kg.tag_inames(knl, "i:g.0"), compiled_target, *vectors("a", "c"))


def test_a_bulk_and_a_tail_loop_share_an_axis(compiled_target):
    knl = kg.make_kernel(
        ["{[i]: 0<=i<n-3}", "{[j]: n-3<=j<n and j>=0}"], "b[i] = 2*a[i]\nb[j] = -a[j]", [kg.GlobalArg("a,b", shape="n")]
    )
    assert_keeps_meaning(knl, kg.tag_inames(knl, "i:g.0,j:g.0"), compiled_target, *vectors("a"))


def test_a_prefetch_of_an_array_that_is_written_elsewhere(compiled_target):
    knl = kg.make_kernel("{[i]: 0<=i<16}", "a[16+i] = 2*a[i]")
    assert_keeps_meaning(knl, kg.add_prefetch(knl, "a", "i"), compiled_target, {"a": random(32)})


def test_a_prefetch_frees_a_loop_from_an_anti_dependence(compiled_target):
    knl = kg.make_kernel("{[i]: 0<=i<n-1}", "a[i] = a[i+1]")
    fetched = kg.add_prefetch(kg.split_iname(knl, "i", 8, inner_tag="l.0"), "a", "i_inner", default_tag="l.auto")
    assert_keeps_meaning(knl, fetched, compiled_target, *vectors("a"))


def test_a_barrier_between_lane_loops(compiled_target):
    knl = kg.make_kernel("{[e,i,j]: 0<=e<n and 0<=i,j<8}", "b[e,i] = 2*a[e,i]\nc[e,j] = b[e,7-j]")
    calls = [{"a": random(n, 8)} for n in (0, 1, 5)]
    assert_keeps_meaning(knl, kg.tag_inames(knl, "e:g.0, i:l.0, j:l.0"), compiled_target, *calls)


@pytest.mark.parametrize("tag", ["g.0", "l.0", "vec"])
def test_a_shared_loop_is_cut_where_its_iterations_exchange(compiled_target, tag):
    knl = kg.make_kernel("{[i]: 1<=i<n}", "<>t = 2*a[i]\nb[i] = t\nc[i] = b[i-1] + t")
    assert_keeps_meaning(knl, kg.tag_inames(knl, {"i": tag}), compiled_target, *vectors("a", "b"))


def test_lanes_give_an_unwritten_read_its_value(target):
    knl = kg.make_kernel("{[e,i]: 0<=e<n and 0<=i<8}", "<>t[i] = a[e,i]\nout[e,i] = t[7-i]")
    a = random(5, 8)
    assert_same(run(kg.tag_inames(knl, "e:g.0, i:l.0"), target, a=a), a[:, ::-1])


def test_launches_inside_a_time_loop(compiled_target):
    knl = kg.make_kernel(
        "{[t,i,j]: 0<=t<steps and 1<=i,j<n-1}",
        "for t\n b[i] = (a[i-1] + a[i+1])/2\n a[j] = b[j]\nend",
        [kg.GlobalArg("a,b", shape="n"), ...],
    )
    split = kg.split_iname(
        kg.split_iname(knl, "i", 8, outer_tag="g.0", inner_tag="l.0"), "j", 4, outer_tag="g.0", inner_tag="l.0"
    )
    assert_keeps_meaning(knl, split, compiled_target, *({**call, "steps": 3} for call in vectors("a")))
    assert_keeps_meaning(knl, kg.tag_inames(knl, "i:l.0,j:l.0"), compiled_target, {"a": random(300), "steps": 3})


def test_temporaries_are_privatised_branch_by_branch(compiled_target):
    text = """
    for i
        if a[i] > 0
            <>t = a[i]
            <>u = 3*t
            c[i] = u
        else
            t = -a[i]
        end
        b[i] = t
    end
    """
    knl = kg.make_kernel("{[i]: 0<=i<n}", text)
    for inner in ("l.0", "vec", "ilp"):
        assert_keeps_meaning(
            knl, kg.split_iname(knl, "i", 8, outer_tag="g.0", inner_tag=inner), compiled_target, *vectors("a")
        )


def test_a_temporary_that_two_loops_reuse(compiled_target):
    text = "for i\n <>t = a[i]\n b[i] = t\nend\nfor j\n t = b[n-1-j]\n c[j] = t*t\nend"
    knl = kg.make_kernel("{[i,j]: 0<=i,j<n}", text)
    assert_keeps_meaning(knl, kg.tag_inames(knl, "i:g.0,j:g.0"), compiled_target, *vectors("a"))


@pytest.mark.parametrize("tags", ["i:g.0,j:l.0", "i:g.0,j:g.1", "j:g.0", "i:vec"])
def test_an_instruction_outside_a_parallel_loop_runs_once(compiled_target, tags):
    knl = kg.make_kernel("{[i,j]: 0<=i,j<n}", "d[i] = d[i] + 1\n<>t = 2*d[i]\nc[i,j] = t*a[i,j]")
    calls = [{"d": random(n), "a": random(n, n)} for n in (0, 1, 11)]
    assert_keeps_meaning(knl, kg.tag_inames(knl, tags), compiled_target, *calls)


def test_a_tiled_product_with_local_memory(compiled_target):
    knl = kg.split_iname(product(), "i", 4, outer_tag="g.1", inner_tag="l.1")
    knl = kg.split_iname(kg.split_iname(knl, "j", 8, outer_tag="g.0", inner_tag="l.0"), "k", 5)
    knl = kg.add_prefetch(knl, "a", "i_inner,k_inner", default_tag="l.auto")
    knl = kg.add_prefetch(knl, "b", "j_inner,k_inner", default_tag="l.auto")
    assert "a_fetch[4, 5]: local" in kg.explain(knl, "opencl")
    assert_keeps_meaning(product(), knl, compiled_target, *squares("a", "b", sizes=(0, 1, 19)))


def test_assume_independent_allows_a_permutation(compiled_target):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "out[to[i]] = out[to[i]] + a[i]")
    vouched = kg.split_iname(kg.assume_independent(knl, "i", "out"), "i", 8, outer_tag="g.0", inner_tag="vec")
    assert "not proven" in kg.explain(vouched)
    assert_keeps_meaning(
        knl, vouched, compiled_target, {"a": random(37), "out": random(37), "to": np.argsort(random(37))}
    )


def test_redefine_takes_the_present_order(target):
    knl = kg.redefine(kg.reverse(kg.make_kernel("{[i]: 1<=i<n}", "a[i] = a[i-1]"), "i"))
    assert "redefine" in kg.explain(knl)
    assert run(kg.split_iname(knl, "i", 2), target, a=[1, 2, 3, 4]).tolist() == [1, 1, 2, 3]


def test_a_flattened_index_is_parallel_while_its_digits_stay_apart(compiled_target):
    knl = kg.make_kernel("{[i,j,k]: 0<=i<n and 0<=j<m and 0<=k<p}", "y[(i*m + j)*p + k] = x[i*m + j] + k")
    with pytest.raises(kg.IllegalTransformError):
        kg.check(kg.tag_inames(kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<=m}", "y[i*m + j] = i"), "i:l.0"))
    calls = ({"x": random(n * m), "n": n, "m": m, "p": 5} for n, m in ((0, 2), (1, 1), (3, 7)))
    assert_keeps_meaning(
        knl, kg.split_iname(kg.tag_inames(knl, "i:g.0"), "k", 4, inner_tag="vec"), compiled_target, *calls
    )


def test_branches_on_several_conditions_cover_a_temporary(compiled_target):
    text = "for i\n if i > 2 and a[i] > 0 or a[i] < -0.5\n  <>t = 1\n else\n  t = a[i]\n end\n b[i] = t\nend"
    knl = kg.make_kernel("{[i]: 0<=i<n}", text)
    assert_keeps_meaning(knl, kg.tag_inames(knl, "i:g.0"), compiled_target, *vectors("a"))


def test_a_group_loop_of_one_iteration_with_a_large_temporary(compiled_target):
    knl = kg.make_kernel("{[e,i,j]: 0<=e<1 and 0<=i,j<n}", "for e\n <>t[i] = a[i] + e\n b[e,j] = t[n-1-j]\nend")
    assert_keeps_meaning(knl, kg.tag_inames(knl, "e:g.0"), compiled_target, *vectors("a"))


@pytest.mark.parametrize("times", ["0<=t<3", "t=2"])
def test_launches_whose_size_follows_a_short_host_loop(compiled_target, times):
    knl = kg.make_kernel(
        f"{{[t,i,j]: {times} and t<=i,j<n}}",
        "for t\n b[i] = a[n-1-i] + t\n a[j] = b[j]\nend",
        [kg.GlobalArg("a,b", shape="n")],
    )
    assert_keeps_meaning(knl, kg.tag_inames(knl, "t:unr,i:g.0,j:g.0"), compiled_target, *vectors("a"))


def test_the_updates_of_a_redefined_sum_follow_its_start():
    knl = kg.redefine(kg.make_kernel("{[i,k]: 0<=i,k<n}", "y[i] = sum(k, a[i,k]) {id=total}\nz = 1 {id=last}"))
    updates = [instruction for instruction in knl.ir.instructions if instruction.accumulates]
    assert [update.depends_on for update in updates] == [{"total_k_init"}]
