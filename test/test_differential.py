"""A few cases of the long search, and the faults that it has found."""

import random
from collections import Counter

import pytest
from differential import try_case

import kernelgen as kg


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["c", "sanitized"])
def test_accepted_schedules_keep_results_and_refusals_have_witnesses(way):
    refusals = Counter()
    outcomes = Counter(try_case(random.Random(seed), way, refusals) for seed in range(1000, 1008))
    assert outcomes["accepted"] >= 3
    assert refusals["confirmed"]


def test_a_loop_with_a_call_is_not_cut():
    double = kg.make_function("{[j]: 0<=j<3}", "v[j] = 2*u[j]", name="double_row")
    text = "[k]: b[i,k] = double_row([k]: a[i,k])"
    knl = kg.merge([kg.make_kernel("{[i,k]: 0<=i<n and 0<=k<3}", text), double])
    with pytest.raises(kg.KernelgenError, match="holds a call"):
        kg.cut_iname(knl, "i", "i < 2")


def test_a_reduction_does_not_move_into_a_condition():
    knl = kg.make_kernel("{[k]: 0<=k<n}", "<>t = sum(k, a[k])\nif t > 0\nb[0] = 1\nend", seq_dependencies=True)
    with pytest.raises(kg.KernelgenError, match="a condition reads 't'"):
        kg.assignment_to_subst(knl, "t")


@pytest.mark.parametrize("name", ["", "s,t"])
def test_factors_are_collected_for_one_temporary(name):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "<>s = a[i]\n<>t = s\nb[i] = t")
    with pytest.raises(kg.KernelgenError, match="temporary"):
        kg.collect_common_factors_on_increment(knl, name)


@pytest.mark.filterwarnings("ignore")
def test_a_loop_with_barriers_may_run_no_iteration(compiled_target):
    # PoCL 3 miscompiles this case without a barrier before the loop.
    assert try_case(random.Random(2671), compiled_target, Counter()) == "accepted"
