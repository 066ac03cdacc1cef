"""A few cases of the search for wrong results, and proof that it finds them."""

import random
from collections import Counter

import pytest
from differential import try_case
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from random_schedules import DECLARATIONS, TRANSFORMS
from random_tilings import try_tiling

import kernelgen as kg
from kernelgen.schedule import legality, plan, privatize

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
    refusals = Counter()
    outcomes = Counter(try_case(random.Random(seed), way, refusals) for seed in seeds)
    assert outcomes["accepted"] >= len(seeds) / 3
    assert refusals["confirmed"]


@pytest.mark.parametrize("first", [0, 12])
def test_accepted_schedules_keep_results_and_refusals_have_witnesses(compiled_target, first):
    assert_enough_accepted(compiled_target, range(first, first + 12))


def test_the_same_under_the_sanitizers():
    assert_enough_accepted("sanitized", range(30, 42))


@given(st.randoms(use_true_random=False))
@settings(suppress_health_check=list(HealthCheck))
def test_the_same_for_the_cases_that_hypothesis_draws_and_shrinks(rng):
    assert try_case(rng, "c", Counter())


@pytest.mark.parametrize("seed", range(10, 24))
def test_tilings_with_local_memory(compiled_target, seed):
    try_tiling(seed, compiled_target)


def _without_its_check(kernel):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(privatize, "conflicts", lambda refs: [])
        return privatize.drop_privatized_axes(kernel)


# Each with a way on which it matters, and the first seed that shows so.
PARTS = [
    (legality._Checker, "check_order", "c", 0),
    (legality._Checker, "check_races", "cuda", 0),
    (legality._Checker, "check_values_exist", "c", 0),
    (legality._Checker, "check_address_spaces", "cuda", 0),
    (legality, "check_aliases", "c", 0),
    (plan, "drop_privatized_axes", "c", 0),
]


@pytest.mark.parametrize(("owner", "part", "way", "first"), PARTS, ids=[part[1] for part in PARTS])
def test_the_search_finds_a_wrong_result_once_a_part_of_the_check_is_off(monkeypatch, request, owner, part, way, first):
    if way not in request.config.getoption("--targets").split(",") or request.config.getoption("--gpu"):
        pytest.skip(f"it needs {way} on the CPU")
    monkeypatch.setenv("KERNELGEN_NO_CACHE", "1")
    otherwise = _without_its_check if owner is plan else lambda *args: None
    monkeypatch.setattr(owner, part, otherwise)
    with pytest.raises(AssertionError, match=r"differs|order of the threads"):
        try_case(random.Random(first), way, Counter())
