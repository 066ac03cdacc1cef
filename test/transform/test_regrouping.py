"""`make_reduction`."""

import numpy as np
import pytest
from support import assert_keeps_meaning, error_of, random

import kernelgen as kg


def rows(text, dtype=np.float64, result=None, fastmath=True):
    arguments = [kg.GlobalArg("x", dtype, "n,m"), kg.GlobalArg("y", result or dtype, "n"), ...]
    knl = kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", text, arguments, seq_dependencies=True)
    return kg.set_options(knl, fastmath=fastmath)


@pytest.mark.parametrize(
    "written",
    [
        rows("y[i] = y[i] - x[i,j] + 2*x[i,0]"),
        rows("y[i] = x[i,j]*y[i]"),
        rows("y[i] = max(y[i], x[i,j])", fastmath=False),
        rows("y[i] = y[i] + x[i,j]*2 - x[i,j] - x[i,j] - x[i,j]", np.uint8, np.int64, fastmath=False),
        rows("for i, j\n<>t = x[i,j]\nif t > 0\ny[i] = y[i] + t\nend\nend"),
    ],
)
def test_the_loop_can_be_parallel_afterwards(compiled_target, written):
    with pytest.raises(kg.IllegalTransformError):
        kg.check(kg.split_iname(written, "j", 8, inner_tag="l.0"))
    knl = kg.split_iname(kg.make_reduction(kg.rename_iname(written, "i", "row"), "j"), "j", 8, inner_tag="l.0")
    x, y = (written.arg_dict[name].dtype.numpy_dtype for name in "xy")
    calls = ({"x": random(n, m, dtype=x), "y": random(n, dtype=y)} for n, m in [(3, 21), (1, 1), (2, 0)])
    assert_keeps_meaning(written, kg.tag_inames(knl, "row:g.0"), compiled_target, *calls)


@pytest.mark.parametrize(
    ("written", "reason"),
    [
        (rows("y[i] = y[i] + x[i,j]", fastmath=False), "only under fastmath"),
        (rows("y[i] = y[i] + x[i,j]", result=np.int32), "converts a float64 to int32"),
        (rows("y[i] = y[i] - x[i,j]*y[0]"), "also used by y[i] = y[i] - x[i,j]*y[0]"),
        (rows("y[i] = min(y[i], untyped[j])", np.int8), "dtypes must be known"),
        (rows("y[i] = max(y[i], x[i,j])", complex), "not defined for complex128"),
        (rows("for i, j\ny[i] = y[i] + 1\nx[i,j] = y[i]\nend"), "also used by x[i,j] = y[i]"),
        (rows("for i, j\nif y[i] < 3\ny[i] = y[i] + x[i,j]\nend\nend"), "also used by"),
        (rows("x[i,j] = x[i,j] + 1"), "not one element all through j"),
        (rows("y[i] = y[i]/2 + x[i,j]"), "is an update such as"),
        (kg.split_iname(rows("y[i] = y[i] + x[i,j]"), "i", 2), "must come before"),
    ],
)
def test_refusals(written, reason):
    assert reason in error_of(kg.make_reduction, written, "j")


def test_the_target_still_may_not_overlap_the_terms():
    knl = kg.make_kernel("{[i]: 0<=i<n}", "s[n-1] = s[n-1] + a[i]", [kg.GlobalArg("s,a", np.int64, "n"), ...])
    both = np.arange(5)
    assert "overlap" in error_of(kg.compile(kg.make_reduction(kg.assume(knl, "n > 0"), "i")), s=both, a=both)
