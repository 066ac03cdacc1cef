"""Large calls take views with a leading dimension in place, and leave the gaps alone."""

import numpy as np
import pytest
from support import fractions

import kernelgen as kg

SIDE = 1103


def blend(a, b):
    b[:] = 0.5 * b + a
    return b


def scatter(a, b):
    for i in range(len(a)):
        for j in range(a.shape[1]):
            b[i, int(a[i, j]) % 7] += 1
    return b[1:]


VIEWS = {
    "interiors": (lambda x, y: (x[1:-1, 2:-3], y[:-2, :-5]), "ab"),
    "fortran order": (lambda x, y: (x.T[1:-1, 1:-1], y.T[1:-1, 1:-1]), "ab"),
    "every other row": (lambda x, y: (x[:-1:2], y[:-1:2]), "ab"),
    "the gap would leave the array": (lambda x, y: (x[:, 1:], y[:, :-1]), "b"),
    "halves of one array": (lambda x, y: (x[:-1, : SIDE // 2], x[:-1, SIDE // 2 : -1]), ""),
    "backwards": (lambda x, y: (x[::-1, :-1], y[:, :0:-1]), ""),
}


def run_on_views(function, views):
    """Compare with CPython, whole arrays included, and return the arguments that were taken in place."""
    compiled = kg.jit(function)
    ours = [fractions(SIDE, SIDE) + k for k in range(2)]
    theirs = [array.copy() for array in ours]
    result, expected = compiled(*views(*ours)), function(*views(*theirs))
    np.testing.assert_array_equal(result, expected, strict=True)
    np.testing.assert_array_equal(ours, theirs)
    assert any(np.shares_memory(result, array) for array in ours)
    return "".join(name[0] for name in compiled.kernel(*views(*ours)).arg_dict if "padded" in name)


@pytest.mark.parametrize("case", VIEWS)
def test_views(case):
    views, in_place = VIEWS[case]
    assert run_on_views(blend, views) == in_place


def test_an_array_that_may_be_restored_is_copied():
    assert run_on_views(scatter, VIEWS["interiors"][0]) == "a"
