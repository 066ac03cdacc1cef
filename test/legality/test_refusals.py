"""Transforms that would change a result. The refusal is asserted, never a lucky run."""

import numpy as np
import pytest
from support import assert_refused, error_of

import kernelgen as kg
from kernelgen.polyhedra import budget


def recurrence():
    return kg.make_kernel("{[i]: 1<=i<n}", "a[i] = a[i-1] + b[i]")


def wave():
    return kg.make_kernel("{[i,j]: 1<=i<n and 0<=j<n-1}", "a[i,j] = a[i-1,j+1] + 1", name="wave")


@pytest.mark.parametrize("tag", ["g.0", "l.0", "vec", "ilp", "ilp.seq"])
@pytest.mark.parametrize("is_split", [False, True])
def test_a_recurrence_is_not_parallel(tag, is_split):
    knl = kg.split_iname(recurrence(), "i", 4, inner_tag=tag) if is_split else kg.tag_inames(recurrence(), {"i": tag})
    assert_refused(knl, "At (i=2) this reads a[1], which (i=1) has written by then")


def test_a_recurrence_is_not_reversed():
    assert_refused(kg.reverse(recurrence(), "i"), 'reverse("i")', "the read comes first")


def test_the_message_names_the_step_the_iterations_and_a_way_out():
    assert error_of(kg.check, kg.prioritize_loops(wave(), "j,i")) == (
        "prioritize_loops(\"j,i\") changes the result of kernel 'wave'\n"
        "  a[i,j] = a[i-1,j+1] + 1\n"
        "At (i=2, j=0) this reads a[1,1], which (i=1, j=1) has written by then.\n"
        "In the new order the read comes first.\n"
        "Skewing j by i first would allow it."
    )


def test_the_step_to_blame_is_the_one_after_the_last_legal_state():
    knl = kg.prioritize_loops(kg.prioritize_loops(wave(), "j,i"), "i,j")
    knl = kg.split_iname(kg.reverse(kg.split_iname(knl, "j", 4), "i"), "j_inner", 2)
    assert error_of(kg.check, knl).startswith('reverse("i") changes')


@pytest.mark.parametrize("use", [kg.check, kg.compile, kg.emit, kg.explain, lambda k: kg.compile(k, "reference")])
def test_every_use_of_a_kernel_checks_it(use):
    with pytest.raises(kg.IllegalTransformError):
        use(kg.add_dtypes(kg.prioritize_loops(wave(), "j,i"), {"a": float}))


def test_gauss_seidel_has_no_rectangular_time_tiles():
    knl = kg.make_kernel("{[t,i]: 0<=t<steps and 1<=i<n-1}", "for t\n a[i] = (a[i-1] + a[i] + a[i+1])/3\nend")
    assert_refused(kg.tile(knl, "t,i", (4, 8)), "Skewing i by t")


def test_an_illegal_order_that_only_large_sizes_show():
    knl = kg.make_kernel("{[i]: 0<=i<n}", "a[i+100000] = a[i] + 1")
    assert_refused(kg.tag_inames(knl, "i:g.0"), "i=100000")
    kg.check(kg.tag_inames(kg.assume(knl, "n <= 100000"), "i:g.0"))


def test_writes_keep_their_order():
    assert_refused(kg.reverse(kg.make_kernel("{[i]: 0<=i<n}", "last[0] = x[i]"), "i"), "two writes")


def test_a_read_stays_ahead_of_a_write():
    assert_refused(kg.reverse(kg.make_kernel("{[i]: 0<=i<n}", "a[i] = a[i+1]"), "i"), "the write comes first")


def test_a_sum_that_is_no_reduction_is_not_regrouped():
    knl = kg.make_kernel("{[i]: 0<=i<n}", "<>s = 0 {id=start}\ns = s + a[i] {id=add, dep=start}\nout = s {dep=add}")
    assert_refused(kg.split_iname(knl, "i", 8, inner_tag="vec"))


def test_indirect_indices_may_alias():
    knl = kg.make_kernel("{[i]: 0<=i<n}", "h[bin[i]] = h[bin[i]] + 1")
    assert_refused(kg.tag_inames(knl, "i:l.0"), "a limit of the check", "assume_independent")
    assert_refused(kg.tag_inames(kg.assume_independent(knl, "i", "bin"), "i:l.0"))


def test_a_prefetch_must_not_be_stale():
    knl = kg.add_prefetch(kg.split_iname(recurrence(), "i", 8), "a", "i_inner")
    assert_refused(knl, "add_prefetch", "At (i=2) this reads a[1]", "a_fetch")


def test_a_precompute_must_not_be_stale():
    knl = kg.make_kernel("{[i]: 1<=i<n}", "f(x) := 2*a[x]\na[i] = f(i-1)")
    assert_refused(kg.precompute(kg.split_iname(knl, "i", 8), "f", "i_inner"), "precompute")


def test_a_precompute_must_not_narrow():
    knl = kg.add_dtypes(kg.make_kernel("{[i]: 0<=i<8}", "f(x) := 2*a[x]\nb[i] = f(i)"), {"a": float})
    with pytest.raises(kg.IllegalTransformError, match="float32"):
        kg.compile(kg.precompute(knl, "f", "i", dtype=np.float32))


def test_a_buffer_must_not_hide_a_write_from_another_reader():
    knl = kg.make_kernel("{[i]: 0<=i<8}", "a[i] = a[i] + 1 {id=update}\nb[i] = a[i] {dep=update}")
    assert_refused(kg.tag_inames(kg.make_kernel("{[i]: 0<=i<8}", "a[0] = a[0] + x[i]"), "i:l.0"))
    knl = kg.make_kernel("{[i]: 1<=i<8}", "a[i] = b[i-1] {id=update}\nb[i] = a[i] + 1 {dep=update}")
    assert_refused(kg.buffer_array(knl, "a", "i", within="id:update"))


def test_a_buffer_must_start_from_what_is_read():
    knl = kg.make_kernel("{[i,k]: 0<=i,k<8}", "c[i] = c[i] + a[i,k]")
    assert_refused(kg.buffer_array(knl, "c", "i,k", init_expression="0"), "c_buf")
    with pytest.raises(kg.IllegalTransformError):
        kg.buffer_array(kg.make_kernel("{[i]: 0<=i<8}", "c[i] = 2*c[i]"), "c", "i", "0", "base+buffer")


def test_fusion_must_not_read_ahead():
    knl = kg.make_kernel(["{[i]: 0<=i<n}", "{[j]: 0<=j<n-1}"], "b[i] = a[i]\nc[j] = b[j+1]")
    assert_refused(kg.rename_iname(knl, "j", "i", existing_ok=True), "rename_iname", "b[1]")


def test_distribution_must_not_cut_a_cycle():
    knl = kg.make_kernel("{[i]: 1<=i<n}", "a[i] = b[i-1] {id=first}\nb[i] = a[i] + 1")
    assert_refused(kg.duplicate_inames(knl, "i", "id:first"))


def test_lanes_cannot_exchange_through_private_memory():
    knl = kg.tag_inames(kg.make_kernel("{[i]: 0<=i<8}", "<>t[i] = a[i]\nout[i] = t[7-i]"), "i:l.0")
    kg.check(knl)
    assert_refused(kg.set_temporary_address_space(knl, "t", "private"), "set_temporary_address_space", "lane")
    assert_refused(kg.privatize_temporaries_with_inames(knl, "i"), "privatize_temporaries_with_inames")


def test_groups_cannot_exchange_through_local_memory():
    knl = kg.make_kernel("{[i,j]: 0<=i,j<8}", "<>t[i] = a[i]\nout[j] = t[7-j]")
    assert_refused(kg.set_temporary_address_space(kg.tag_inames(knl, "i:g.0,j:g.0"), "t", "local"), "group")


def test_a_carried_temporary_is_not_privatised():
    knl = kg.make_kernel("{[i]: 0<=i<n}", "<>t = 0\nfor i\n out[i] = t\n t = a[i]\nend")
    assert_refused(kg.privatize_temporaries_with_inames(knl, "i"))
    assert_refused(kg.tag_inames(knl, "i:g.0"))


def test_a_temporary_that_is_only_sometimes_written_is_carried():
    knl = kg.make_kernel("{[i]: 0<=i<n}", "<>t = 0.0\nfor i\n if a[i] > 0\n  t = a[i]\n end\n out[i] = t\nend")
    assert_refused(kg.tag_inames(knl, "i:g.0"))


@pytest.mark.parametrize(
    "relation", ["{[i] -> [j]: j = floor(i/2)}", "{[i] -> [j]: j = i and i < 5}", "{[i] -> [j]: j >= i}"]
)
def test_a_domain_map_must_be_one_to_one(relation):
    with pytest.raises(kg.IllegalTransformError):
        kg.map_domain(kg.make_kernel("{[i]: 0<=i<n}", "b[i] = a[i]"), relation)


def test_redefine_takes_a_new_order_but_not_a_race():
    kg.check(kg.redefine(kg.reverse(recurrence(), "i")))
    assert_refused(kg.redefine(kg.tag_inames(recurrence(), "i:g.0")))


def test_a_check_that_runs_out_of_budget_refuses(monkeypatch):
    knl = kg.tile(kg.skew(wave(), "j", "i"), "i,j", 4)
    monkeypatch.setattr(budget, "OPERATIONS_PER_QUERY", 30)
    assert_refused(knl, "budget")
    monkeypatch.undo()
    kg.check(knl)
