import numpy as np
import pytest
from differential import compare
from random_kernels import small_kernel
from support import assert_keeps_meaning, assert_refused, error_of, random

import kernelgen as kg


def pivoting():
    return kg.make_kernel("{[k,j]: 0<=k,j<n}", "a[j] = a[j] + a[k]/8", [kg.GlobalArg("a", np.float64, "n"), ...])


def test_the_parts_of_a_cut_loop_can_be_parallel(target):
    assert_refused(kg.tag_inames(pivoting(), "j:vec"))
    knl = kg.cut_iname(kg.cut_iname(pivoting(), "j", "j < k", "rest"), "rest", "rest = k", "later")
    assert_keeps_meaning(
        pivoting(), kg.tag_inames(knl, "j:vec, later:vec"), target, *({"a": random(n)} for n in (0, 1, 19))
    )


def test_a_cut_that_changes_the_order_is_checked():
    assert_refused(kg.cut_iname(pivoting(), "j", "j > k"), "cut_iname")
    assert "unknown loop or parameter 'q'" in error_of(kg.cut_iname, pivoting(), "j", "j < q")


def test_instructions_move_only_where_nothing_depends_on_it():
    knl = kg.make_kernel(
        "{[i,j,k]: 0<=i,j,k<n}", ["b[i] = a[i] {id=one}", "c[j] = b[j] {id=two}", "d[k] = 1 {id=three}"]
    )
    moved = kg.move_instructions(knl, "id:three", before="id:one")
    assert [i.id for i in moved.instructions] == ["three", "one", "two"]
    assert_keeps_meaning(knl, moved, "c", {"a": random(5)})
    assert_refused(kg.move_instructions(knl, "id:one"), "move_instructions")


def test_a_loop_with_a_call_is_not_cut():
    double = kg.make_function("{[j]: 0<=j<3}", "v[j] = 2*u[j]", name="double_row")
    text = "[k]: b[i,k] = double_row([k]: a[i,k])"
    knl = kg.merge([kg.make_kernel("{[i,k]: 0<=i<n and 0<=k<3}", text), double])
    with pytest.raises(kg.KernelgenError, match="holds a call"):
        kg.cut_iname(knl, "i", "i < 2")


def test_a_loop_with_an_ordered_reduction_is_not_cut():
    knl = small_kernel(["i,k: 0<=i,k<n"], "p[i], q[i] = reduce(segmented(sum), k, x[i,k], y[k])")
    with pytest.raises(kg.KernelgenError, match="whose order matters"):
        kg.cut_iname(knl, "i", "i < 2")


def test_a_loop_with_a_scan_may_be_cut():
    knl = small_kernel(["i,j: 0<=i,j<n", "k: 0<=k<=j"], "for i; <>t = y[i]; for j; q[j] += sum(k, t); end; end")
    assert compare(knl, kg.cut_iname(knl, "j", "j < 2"), "c")


def halves(second="i >= 3", text="b[i] = 2*a[i]"):
    return kg.make_kernel("{[i]: 0<=i<n}", ["b[i] = 2*a[i] {id=one, if=i < 3}", f"{text} {{id=two, if={second}}}"])


def test_instructions_for_different_iterations_merge(target):
    merged = kg.merge_instructions(halves(), "id:one or id:two")
    assert [i.id for i in merged.instructions] == ["one"]
    assert_keeps_meaning(halves(), merged, target, *({"a": random(n), "b": random(n)} for n in (0, 1, 7)))


def test_other_instructions_do_not_merge():
    assert "share some iterations" in error_of(kg.merge_instructions, halves(second="i >= 2"), "id:*")
    assert "does not do what" in error_of(kg.merge_instructions, halves(text="b[i] = 3*a[i]"), "id:*")
