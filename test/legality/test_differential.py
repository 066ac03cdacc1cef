"""A few cases of the search for wrong results, and proof that it finds them."""

import random
from collections import Counter

import pytest
from differential import try_bad_indices, try_bugs, try_case
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from random_schedules import DECLARATIONS, TRANSFORMS
from random_tilings import try_tiling

import kernelgen as kg
from kernelgen.legality import check as legality
from kernelgen.legality import plan, privatize

pytestmark = pytest.mark.filterwarnings("ignore")

# These change nothing, only declare types, which the random kernels have, or bring in what the check cannot judge.
LEFT_OUT = {
    *("add_inames_for_unused_hw_axes", "allocate_temporaries_for_base_storage", "remove_unused_inames"),
    *("save_and_reload_temporaries", "add_dtypes", "add_and_infer_dtypes"),
    *("assume_independent", "register_callable", "register_preamble_generators"),
}


def test_the_search_uses_every_transform():
    steps = {getattr(kg, name).__name__ for name in kg.__all__ if hasattr(getattr(kg, name), "is_step")}
    assert steps - {name for name, _, _ in (*TRANSFORMS, *DECLARATIONS)} == LEFT_OUT


def assert_enough_accepted(way, seeds):
    counts = Counter()
    outcomes = Counter(try_case(random.Random(seed), way, counts) for seed in seeds)
    assert outcomes["accepted"] >= len(seeds) / 3
    assert counts["confirmed"] and counts["watched"] and counts["verdicts compared"]


def test_accepted_schedules_keep_results_and_refusals_have_witnesses(compiled_target):
    assert_enough_accepted(compiled_target, range(12, 24))


@pytest.mark.slow
@pytest.mark.parametrize("first", [1000, 1012])
def test_more_cases(compiled_target, first):
    assert_enough_accepted(compiled_target, range(first, first + 12))


@pytest.mark.slow
@pytest.mark.parametrize("first", [30, 42])
def test_the_same_under_the_sanitizers(first):
    assert_enough_accepted("sanitized", range(first, first + 12))


@pytest.mark.parametrize("way", ["sanitized", "c", "opencl", "cuda"])
@pytest.mark.slow
def test_a_call_fails_exactly_if_an_index_is_bad(request, way):
    if way not in ("sanitized", *request.config.getoption("--targets").split(",")):
        pytest.skip(f"{way} is not among --targets")
    counts = Counter()
    for seed in range(3):
        try_bad_indices(random.Random(seed), way, counts)
    assert counts["calls with a bad index"] and counts["calls without one"]


def test_random_bugs_are_refused_or_harmless():
    counts = Counter()
    for seed in range(3):
        try_bugs(random.Random(seed), "c", counts)
    assert counts["bugs refused"] >= 12


def test_random_bugs_change_results_once_the_proof_of_the_work_is_off(monkeypatch):
    monkeypatch.setattr(plan, "check_same_work", lambda kernel: None)
    with pytest.raises(AssertionError, match=r"differs with bug|is outside its"):
        for seed in range(10):
            try_bugs(random.Random(seed), "c", Counter())


@given(st.randoms(use_true_random=False))
@settings(suppress_health_check=list(HealthCheck))
@pytest.mark.slow
def test_the_same_for_the_cases_that_hypothesis_draws_and_shrinks(rng):
    assert try_case(rng, "c", Counter())


@pytest.mark.parametrize("seed", range(10, 18))
def test_tilings_with_local_memory(compiled_target, seed):
    try_tiling(seed, compiled_target)


@pytest.mark.parametrize(("part", "way", "first"), [("check_order", "c", 0), ("check_races", "cuda", 190)])
def test_the_search_finds_wrong_results_once_the_check_is_off(monkeypatch, request, part, way, first):
    if way not in request.config.getoption("--targets").split(",") or request.config.getoption("--gpu"):
        pytest.skip(f"it needs {way} on the CPU")
    monkeypatch.setenv("KERNELGEN_NO_CACHE", "1")
    monkeypatch.setattr(legality, part, lambda *_: None)

    def is_wrong(seed):
        try:
            try_case(random.Random(seed), way, Counter())
        except AssertionError as error:
            # Without the check, the scheduler may also make what a target refuses.
            return "differs" in str(error) or "races with" in str(error)
        return False

    assert any(map(is_wrong, range(first, first + 300)))


def through_rows():
    text = "<>s[i] = a[i]; <>t[j] = 2*a[j]; b[k] = s[n-1-k] + t[k]"
    return kg.make_kernel("{[i,j,k]: 0<=i,j,k<n}", text, assumptions="n <= 8")


def privatized():
    knl = kg.make_kernel("{[i,j]: 0<=i,j<4}", "for i; <>t[i] = a[i]; for j; b[i,j] = t[min(i,j)]; end; end")
    return kg.privatize_temporaries_with_inames(knl, "i")


# The other parts refuse requests that no code can meet, rather than results that would be wrong.
REQUESTS = {
    "check_values_exist": (
        legality,
        lambda: kg.make_kernel("{[i,j]: 0<=i,j<n}", "<>t[2*i] = a[i]; b[j] = t[j+1]"),
    ),
    "check_address_spaces": (
        legality,
        lambda: kg.set_temporary_address_space(kg.tag_inames(through_rows(), "i:l.0, k:l.0"), "s", "private"),
    ),
    "check_aliases": (legality, lambda: kg.alias_temporaries(through_rows(), "s,t")),
    "DataBounds": (
        legality,
        lambda: kg.prioritize_loops(kg.make_kernel(["{[i]: 0<=i<n}", "{[j]: 0<=j<e[i]}"], "b[i,j] = j"), "j,i"),
    ),
    "conflicts": (privatize, privatized),
}


@pytest.mark.parametrize("part", REQUESTS)
def test_each_other_part_of_the_check_is_alone_in_refusing_something(monkeypatch, part):
    owner, make = REQUESTS[part]
    with pytest.raises(kg.KernelgenError):
        plan.checked_plan(make().ir)
    monkeypatch.setattr(owner, part, lambda *args: ())
    assert plan.checked_plan(make().ir).tree
