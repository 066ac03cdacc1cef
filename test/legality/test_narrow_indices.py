"""Narrow temporaries and casts in an index are affine only where they do not wrap."""

import numpy as np
import pytest
from support import assert_keeps_meaning, assert_refused, error_of, random, run

import kernelgen as kg
from kernelgen.legality.verdict import legal_plan


def scatter(statements, domain="{[i]: 0<=i<n}", **keywords):
    declared = [kg.GlobalArg("h", shape="m"), ...]
    return kg.make_kernel(domain, f"for i; {statements} = a[i]; end", declared, **keywords)


@pytest.mark.parametrize(
    "statements",
    [
        "<int32>t = 1073741824*4*i; h[t]",
        "<uint32>t = 1073741824*4*i; h[t]",
        "<int16>t = 65536*i; h[t]",
        "<uint8>t = 128*i; h[t]",
        "<int32>t = i; h[t*65536*65536]",
        "<int32>t = i; <>u = 1073741824*t*4; h[u]",
        "<int32>t = 1073741824*4*i; <int64>u = t; h[u]",
        "<>t = int32(4294967296*i); h[t]",
        "h[int32(4294967296*i)]",
        "h[uint8(128*i)]",
        "<>t = 4611686018427387904*i; h[4*t]",
        "h[4611686018427387904*i % 199]",
    ],
)
def test_an_index_that_wraps_keeps_its_loop_in_order(statements):
    knl = scatter(statements)
    assert_refused(kg.reverse(knl, "i"), "h[")
    assert_refused(kg.tag_inames(knl, "i:vec"), "h[")
    threaded = kg.tag_inames(knl, "i:g.0")
    assert legal_plan(threaded.ir).unproven
    assert_keeps_meaning(knl, threaded, "c", {"a": random(7), "h": np.zeros(200)})


@pytest.mark.parametrize("sizes", [{"assumptions": "n >= 5000"}, {"fixed_parameters": {"n": 5000}}, {}])
def test_a_bound_on_the_sizes_hides_no_wrap(sizes):
    assert_refused(kg.reverse(scatter("<int32>t = 1073741824*4*i; h[t]", **sizes), "i"))
    assert_refused(kg.reverse(scatter("<uint8>t = i; h[t]", **sizes), "i"))


@pytest.mark.parametrize(
    ("statements", "domain"),
    [
        ("<int32>t = 3*i + 1; h[t]", "{[i]: 0<=i<n}"),
        ("<int32>t = 3*i; <>u = t + 2; h[2*u - 1]", "{[i]: 0<=i<n}"),
        ("<int32>t = i + 1; h[t % n]", "{[i]: 0<=i<n}"),
        ("<int32>t = i; h[4*(t//2) + t % 2]", "{[i]: 0<=i<n}"),
        ("h[int32(3*i)]", "{[i]: 0<=i<n}"),
        ("<uint8>t = 2*i; h[t]", "{[i]: 0<=i<n and i<128}"),
    ],
)
def test_ordinary_indices_stay_transformable(statements, domain, compiled_target):
    knl = scatter(statements, domain)
    parallel = kg.split_iname(kg.reverse(knl, "i"), "i", 4, outer_tag="g.0", inner_tag="l.0")
    assert_keeps_meaning(knl, parallel, compiled_target, {"a": random(7), "h": np.zeros(50), "n": 7})


def test_sizes_at_which_an_int32_index_overflows_are_refused(target):
    body = "for i; <int32>t = 65536*i; h[t // 65536] = i; end"
    knl = kg.reverse(kg.make_kernel("{[i]: 0<=i<n}", body, [kg.GlobalArg("h", shape="n"), ...]), "i")
    assert run(knl, target, n=5).tolist() == list(range(5))
    said = error_of(run, knl, target, n=2**15 + 1)
    assert "n=32769" in said
    assert "overflows int32" in said


def test_a_value_that_is_no_index_still_wraps(target):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "for i; <int32>t = 1048576*i; y[i] = t; end")
    assert run(knl, target, n=2049)[-1] == -(2**31)


def test_a_condition_that_overflows_is_not_taken_as_exact(target):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = 1 {if=4611686018427387904*i > 0}")
    assert run(knl, target, n=4).tolist() == [0, 1, 0, 0]
