import numpy as np
import pytest
from support import assert_keeps_meaning, error_of, random

import kernelgen as kg


def summing(start="0", term="a[i,k]", store="y[i] = t/2", dtype=np.float64):
    text = f"""
        for i
            <float64>t = {start}
            for k
                t = t + {term}
            end
            {store}
        end"""
    return kg.add_dtypes(
        kg.make_kernel("{[i,k]: 0<=i,k<n}", text, seq_dependencies=True), {"a": np.float64, "y": dtype}
    )


def test_the_result_stays_an_output(target):
    moved = kg.accumulate_in_place(summing(), "t")
    assert not moved.temporary_variables
    assert_keeps_meaning(summing(), moved, target, *({"a": random(n, n)} for n in (0, 1, 7)))


def test_a_sum_that_starts_from_its_result_needs_no_copies(target):
    knl = summing(start="y[i]", term="a[i,k]*(y[k] if k < i else 1)", store="y[i] = t")
    moved = kg.accumulate_in_place(knl, "t")
    assert len(moved.instructions) == 1
    assert_keeps_meaning(knl, moved, target, *({"a": random(n, n), "y": random(n)} for n in (0, 1, 7)))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"term": "a[i,k]*y[k]"}, "uses the element meanwhile"),
        ({"store": "y[i] = y[i] + t"}, "uses the element meanwhile"),
        ({"store": "y[i] = t {if=i > 0}"}, "not every iteration"),
        ({"store": "y[i] = t {if=a[i,0] > 0}"}, "condition on data"),
        ({"dtype": np.float32}, "dtype"),
    ],
)
def test_refusals(changes, reason):
    assert reason in error_of(kg.accumulate_in_place, summing(**changes), "t")
