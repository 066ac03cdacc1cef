"""Loops that data bounds."""

import numpy as np
import pytest
from support import assert_keeps_meaning, assert_refused, assert_same, error_of, random, run

import kernelgen as kg

ROWS = ["{[i]: 0<=i<n}", "{[j]: start[i] <= j < start[i+1]}"]
PRODUCT = "y[i] = sum(j, value[j]*x[column[j]])"


def matrix(n):
    dense = random(n, 23) * (random(n, 23, seed=1) > np.linspace(-1, 1, n)[:, None])
    start = np.r_[0, np.count_nonzero(dense, axis=1).cumsum()].astype(np.int32)
    return dense, {"start": start, "column": dense.nonzero()[1], "value": dense[dense != 0], "x": random(23)}


@pytest.mark.parametrize(
    ("domains", "text"),
    [
        (ROWS, PRODUCT),
        ("{[i,j]: 0<=i<n and start[i] <= j < start[i+1]}", "y[i] += value[j]*x[column[j]]"),
        (["{[i]: 0<=i<n}", "{[j]: low <= j < high}"], f"<>low = start[i]; <>high = start[i+1]; {PRODUCT}"),
        (["{[i]: 0<=i<n}", "{[j]: 0 <= j < start[i+1] - start[i]}"], PRODUCT.replace("[j]", "[start[i]+j]")),
    ],
)
def test_the_ways_to_write_a_row(target, domains, text):
    function = kg.compile(kg.make_kernel(domains, text), target)
    for n in (0, 1, 9):
        dense, arrays = matrix(n)
        assert_same(function(**arrays, y=np.zeros(n)), dense @ arrays["x"])


SCHEDULES = {
    "a group for each row": lambda knl: kg.split_iname(kg.tag_inames(knl, "i:g.0"), "j", 4, inner_tag="l.0"),
    "striding lanes": lambda knl: kg.tag_inames(knl, "i:g.0, j:l.0"),
    "vectors": lambda knl: kg.tag_inames(knl, "j:vec"),
    "unrolled": lambda knl: kg.split_iname(knl, "j", 3, inner_tag="unr"),
    "backwards": lambda knl: kg.reverse(kg.reverse(knl, "j"), "i"),
    "rows side by side": lambda knl: kg.split_iname(knl, "i", 2, inner_tag="l.0"),
    "prefetched": lambda knl: kg.add_prefetch(kg.split_iname(knl, "j", 4), "value", "j_inner"),
    "precomputed": lambda knl: kg.precompute(
        kg.split_iname(kg.extract_subst(knl, "gather", "x[column[k]]", "k"), "j", 4), "gather", "j_inner"
    ),
    "chunks of rows": lambda knl: kg.chunk_iname(knl, "i", 4, outer_tag="g.0"),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedules(compiled_target, schedule):
    function = kg.compile(SCHEDULES[schedule](kg.make_kernel(ROWS, PRODUCT)), compiled_target, check_bounds=True)
    for n in (0, 1, 9):
        dense, arrays = matrix(n)
        assert_same(function(**arrays), dense @ arrays["x"])


def test_nested_bounds_under_a_condition(compiled_target):
    domains = ["{[i]: 0<=i<n}", "{[j]: start[row[i]] <= j < start[row[i]+1]}", "{[k]: 0 <= k < column[j]}"]
    knl = kg.make_kernel(domains, "for i\n if row[i] >= 0\n y[i] += value[j]*k\n end\nend")
    _, arrays = matrix(5)
    del arrays["x"]
    call = {**arrays, "row": np.array([3, -(2**40), 0, 4, 1]), "y": np.zeros(5)}
    assert_keeps_meaning(knl, kg.split_iname(knl, "i", 2, outer_tag="g.0", inner_tag="l.0"), compiled_target, call)


def test_a_row_loop_stays_inside_its_row():
    assert_refused(kg.prioritize_loops(kg.make_kernel(ROWS, PRODUCT), "j,i"), "bounded by data")


def test_rows_may_overlap_unless_the_user_vouches(compiled_target):
    knl = kg.make_kernel(ROWS, "value[j] = value[j]*x[i]")
    assert_refused(kg.tag_inames(knl, "i:l.0"), "a limit of the check")
    _, arrays = matrix(7)
    call = {"start": arrays["start"], "value": arrays["value"], "x": random(7)}
    assert_keeps_meaning(knl, kg.tag_inames(kg.assume_independent(knl, "i", "value"), "i:g.0"), compiled_target, call)


def test_mistakes(target):
    moving = "for i\n <>high = start[i]\n for j\n high = high - 1\n end\nend"
    assert "bounds the loop 'j'" in error_of(kg.make_kernel, ["{[i]: 0<=i<n}", "{[j]: 0<=j<high}"], moving)
    _, arrays = matrix(3)
    knl = kg.make_kernel(ROWS, PRODUCT, options="check_bounds")
    assert "integer" in error_of(run, knl, target, **arrays | {"start": arrays["start"].astype(float)})
    assert "out of bounds" in error_of(run, knl, target, **arrays | {"value": arrays["value"][:2]})
    assert "Split that loop" in error_of(kg.add_prefetch, knl, "value", "j")


def test_temporaries_in_a_row(compiled_target):
    text = "<>low = start[i]; <>high = start[i+1]; <>at = column[j]; y[i] = sum(j, value[j]*x[at])"
    knl = kg.split_iname(kg.make_kernel(["{[i]: 0<=i<n}", "{[j]: low <= j < high}"], text), "j", 4)
    dense, arrays = matrix(9)
    assert_same(run(kg.add_prefetch(knl, "value", "j_inner"), compiled_target, **arrays), dense @ arrays["x"])
