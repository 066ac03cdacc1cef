import pytest
import random_features
from hypothesis import given, settings
from hypothesis import strategies as st
from random_kernels import try_seed
from random_tilings import try_tiling

import kernelgen as kg
from kernelgen.schedule import legality


@pytest.mark.parametrize("batch", range(2, 4))
def test_what_is_accepted_equals_the_interpreter(compiled_target, batch):
    outcomes = [try_seed(seed, [compiled_target]) for seed in range(12 * batch, 12 * batch + 12)]
    assert outcomes.count("accepted") >= 4


def test_the_same_with_data_bounds_atomics_and_calls(compiled_target):
    outcomes = [random_features.try_seed(seed, [compiled_target]) for seed in range(8)]
    assert outcomes.count("accepted") >= 3


@pytest.mark.parametrize("seed", range(10, 24))
def test_tilings_with_local_memory(compiled_target, seed):
    try_tiling(seed, compiled_target)


def test_the_search_finds_wrong_results_once_the_check_is_off(monkeypatch):
    monkeypatch.setenv("KERNELGEN_NO_CACHE", "1")
    monkeypatch.setattr(legality._Checker, "check_order", lambda self: None)
    with pytest.raises(AssertionError, match="differs"):
        for seed in range(100):
            try_seed(seed, ["c"])


TEXT = (
    "for i\n <float32>t = sum(k, a[i,k]*2.5) {id=s}\n if t > 0 and i%2 == 1\n  b[i] += min(t, -1)**2 {dep=s}\n end\nend"
)
DOMAIN = "[n] -> {[i,k]: 0<=i,k<n and exists e: k = 2e}"
EDITS = st.lists(
    st.tuples(st.integers(0, 150), st.integers(0, 4), st.text("ikn01 ,.:=<>()[]{}*/%-\n$é", max_size=2)),
    min_size=1,
    max_size=3,
)


@given(EDITS, st.booleans())
@settings(max_examples=400, deadline=None, derandomize=True, database=None)
def test_mutated_text_gives_a_kernel_or_an_error_of_ours(edits, is_in_domain):
    text = DOMAIN if is_in_domain else TEXT
    for position, length, insertion in edits:
        position %= len(text)
        text = text[:position] + insertion + text[position + length :]
    try:
        knl = kg.make_kernel(*((text, TEXT) if is_in_domain else (DOMAIN, text)))
        assert knl.name in kg.emit(kg.add_dtypes(knl, {"a,b": float})).code
    except kg.KernelgenError as error:
        assert str(error)


@pytest.mark.parametrize("seed", range(6))
def test_automatic_schedules(compiled_target, seed):
    def schedule(knl):
        return kg.auto_schedule(knl, compiled_target, budget=600)

    assert try_seed(seed, [compiled_target], schedule=schedule) != "refused"
