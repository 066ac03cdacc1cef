"""Loops whose bounds come from data."""

import numpy as np
import pytest
from differential import compare
from random_kernels import arguments, small_kernel
from support import assert_refused

import kernelgen as kg


def test_the_iterations_of_a_loop_that_data_bounds_share_a_row(compiled_target):
    text = "for i, h; for j; <>row[j] = j + y[h]; end; for k; a[i,h] += row[n-1-k]*k; end; end"
    knl = small_kernel(["i: 0<=i<n", "h: 0<=h<ends[i]", "j,k: 0<=j,k<n"], text)
    assert compare(knl, kg.tag_inames(knl, "i:g.0, j:l.0"), compiled_target)


def test_only_some_instructions_leave_a_loop_without_a_bound(compiled_target):
    domains = ["i: 0<=i<n", "j: ends[i]<=j<n", "k: 0<=k<=j", "u: 0<=u<n", "v: 0<=v<n"]
    knl = small_kernel(domains, "for i, j; a[j,k] = k; <>row[u] = x[j,u] + u; b[j%2,v] += row[n-1-v]; end")
    assert compare(knl, knl, compiled_target)


def test_a_loop_that_has_lost_its_bound_is_refused():
    knl = kg.tag_inames(small_kernel(["i: 0<=i<n", "j: ends[i]<=j<n"], "p[i] = sum(j, y[j])"), "j:g.0")
    with pytest.raises(kg.KernelgenError, match="lost the bound of one of its loops"):
        kg.compile(kg.redefine(knl), "reference")(**arguments(knl, 7, 0))


def test_no_inspector_excuses_a_scalar_that_iterations_share():
    def recurrence(total):
        body = f"<>lo = ends[0]; <>hi = ends[1]; <>{total} = 1; for j; {total} = 3*{total} + x[j]; y[j] = {total}; end"
        arrays = [kg.GlobalArg("x,y", np.int64, shape="n"), kg.GlobalArg("ends", np.int64, shape=2), ...]
        return kg.tag_inames(kg.make_kernel("{[j]: lo<=j<hi}", body, arrays, seq_dependencies=True), "j:g.0")

    assert_refused(recurrence("t"), "this reads t")
    assert "j runs in order, since its iterations share t" in kg.explain(recurrence("t[0]"))


def test_a_bad_index_in_a_condition_is_an_error_only_if_the_loop_around_it_runs(target):
    text = "y[0] = 1\nfor j\nif x[at[0]] > 0\ny[1] += j\nend\nend"
    arrays = [kg.GlobalArg("x,y,at,ends", np.int64, shape=2)]
    function = kg.compile(kg.make_kernel("{[j]: 0<=j<ends[0]}", text, arrays), target)
    given = {"x": np.ones(2, np.int64), "y": np.zeros(2, np.int64), "at": np.array([5, 5])}

    function(**given, ends=np.array([0, 0]))
    assert given["y"].tolist() == [1, 0]
    with pytest.raises(kg.ArgumentError, match=r"(?s)x\[at\[0\]\] is out of bounds.*line 4"):
        function(**given, ends=np.array([3, 0]))


def test_a_bad_index_in_a_bound_is_reported_at_a_line_of_that_loop(target):
    arrays = [kg.GlobalArg("y,at,ends", np.int64, shape=2)]
    knl = kg.make_kernel("{[j]: 0<=j<ends[at[0]]}", "y[0] = 1\nfor j\ny[1] += j\nend", arrays)
    with pytest.raises(kg.ArgumentError, match=r"(?s)ends\[at\[0\]\] is out of bounds.*line 3"):
        kg.compile(knl, target)(y=np.zeros(2, np.int64), at=np.array([5, 5]), ends=np.array([3, 0]))
