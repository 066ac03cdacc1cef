"""Given a target, `check` refuses what compiling for it refuses, in the same words, and nothing else."""

import numpy as np
import pytest
from support import error_of

import kernelgen as kg

EVERY_TARGET = ("c", "opencl", "cuda")
DEVICES = ("opencl", "cuda")


def partial_sums_bounded_by_data():
    domains = ["{[c]: 0<=c<n}", "{[e]: first[c]<=e<first[c+1]}"]
    data = [kg.GlobalArg("first", shape="n+1"), kg.GlobalArg("x", shape="m"), ...]
    return kg.tag_inames(kg.make_kernel(domains, "y[c] = sum(e, x[e])", data), "e:g.0")


def unrolled_too_far():
    knl = kg.make_kernel("{[i,j]: 0<=i,j<400}", "y[400*i + j] = x[j]")
    return kg.tag_inames(knl, "i:unr, j:unr")


def narrow_atomics():
    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[0] += int8(x[i]) {atomic}", [kg.GlobalArg("y", np.int8, shape=1), ...])
    return kg.tag_inames(knl, "i:g.0")


def too_many_lanes():
    return kg.split_iname(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]"), "i", 2**14, outer_tag="g.0", inner_tag="l.0")


def too_much_local_memory():
    knl = kg.make_kernel("{[i,j]: 0<=i<4 and 0<=j<4000000}", "y[i] = sum(j, x[j])")
    return kg.add_prefetch(kg.tag_inames(knl, "i:l.0"), "x", "j", temporary_address_space="local")


def precomputed_in_another_dtype():
    knl = kg.make_kernel("{[i]: 0<=i<n}", "f(j) := 2*x[j]\ny[i] = f(i)")
    return kg.precompute(knl, "f", "i", dtype=np.float32)


def float_index():
    return kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[x[i]/2]", [kg.GlobalArg("x", shape="n"), ...])


# name -> (the kernel, the targets that refuse it, words of the refusal, whether that is so for every dtype)
CASES = {
    "partial sums bounded by data": (partial_sums_bounded_by_data, EVERY_TARGET, "only data bounds", True),
    "unrolled too far": (unrolled_too_far, EVERY_TARGET, "would pass the limit", True),
    "too many lanes": (too_many_lanes, DEVICES, "needs groups of 16384 lanes", True),
    "too much local memory": (too_much_local_memory, DEVICES, "bytes of local memory", False),
    "narrow atomics": (narrow_atomics, DEVICES, "no atomic updates of int8", False),
    "precomputed in another dtype": (precomputed_in_another_dtype, EVERY_TARGET, "is to be float32", False),
    "float index": (float_index, EVERY_TARGET, "must be an integer", False),
}


def typed(knl):
    return kg.add_dtypes(knl, {name: np.int64 for name in ("x", "first") if name in knl.arg_dict})


def compile_by_calling(knl, target):
    """Devices generate their code at the first call."""
    length = knl.arg_dict["x"].shape[0]
    values = {"x": np.zeros(length if isinstance(length, int) else 4, np.int64), "first": np.array([0, 2, 4])}
    kg.compile(knl, target)(**{name: value for name, value in values.items() if name in knl.arg_dict})


@pytest.mark.parametrize("case", CASES)
def test_check_gives_the_verdict_of_the_target(compiled_target, case):
    make, refusing, words, is_for_every_dtype = CASES[case]
    knl = typed(make())
    kg.check(knl)
    if compiled_target in refusing:
        assert words in error_of(kg.check, knl, compiled_target)
        assert words in error_of(compile_by_calling, knl, compiled_target)
    else:
        kg.check(knl, compiled_target)
        kg.compile(knl, compiled_target)
    if compiled_target in refusing and is_for_every_dtype:
        assert words in error_of(kg.check, make(), compiled_target)


def test_without_dtypes_nothing_is_refused_that_some_dtype_allows(target):
    kg.check(precomputed_in_another_dtype(), target)
    kg.check(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]**-2 + z[i].first"), target)


def test_an_unknown_target_is_named():
    assert "Did you mean 'opencl'" in error_of(kg.check, too_many_lanes(), "opncl")
