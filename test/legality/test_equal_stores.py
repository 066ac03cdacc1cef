"""Parallel iterations that write one element, and temporaries that lanes and groups share or keep."""

import numpy as np
import pytest
from physical import run_watched, scalar_program
from support import assert_keeps_meaning, assert_refused, assert_same, error_of, random, run

import kernelgen as kg

ROWS = "{[g,i,k]: 0<=g<n and 0<=i,k<4}"


def in_groups(text, data=(...,), space=None):
    """The text inside `for g, i`, as written and with those loops on groups and lanes."""
    knl = kg.make_kernel(ROWS, f"for g, i; {text}; end", list(data), seq_dependencies=True)
    tagged = kg.tag_inames(knl, "g:g.0, i:l.0")
    return knl, kg.set_temporary_address_space(tagged, "t", space) if space else tagged


@pytest.mark.parametrize("inner_tag", ["l.0", "vec", "ilp"])
def test_all_lanes_raise_one_flag(target, inner_tag):
    knl = kg.make_kernel("{[i,j]: 0<=i,j<n}", "if x[i,j] > 0.99; found[0] = 1; end")
    tiled = kg.split_iname(kg.split_iname(knl, "j", 4, outer_tag="g.0", inner_tag=inner_tag), "i", 2, outer_tag="g.1")
    calls = [{"x": random(n, n), "found": np.zeros(1, np.int32)} for n in (0, 1, 5, 37)]
    assert_keeps_meaning(knl, tiled, target, *calls)


@pytest.mark.parametrize(
    "text",
    [
        "s[g] = 2*x[g,0]; y[g,i] = x[g,i]",
        "s[g] = sum(k, x[g,k]); y[g,i] = x[g,i]",
        "<>t = sum(k, x[g,k]); <>u = t + 1; s[g] = u; y[g,i] = x[g,i]*t",
        "s[int(abs(x[g,i])*n)] = 7.0",
    ],
)
def test_lanes_store_one_value(target, text):
    knl, tagged = in_groups(text, [kg.GlobalArg("x", shape="n, 4"), kg.GlobalArg("s", shape="n"), ...])
    assert_keeps_meaning(knl, tagged, target, *({"x": random(n, 4)} for n in (0, 1, 5)))


def test_no_race_but_between_equal_stores():
    knl = kg.add_dtypes(in_groups("s[g] = sum(k, x[g,k])")[1], {"x": float})
    values = {"x": random(3, 4), "s": np.zeros(3), "n": 3}
    run_watched(scalar_program(knl, "opencl"), values)
    assert_same(values["s"], values["x"].sum(1))


@pytest.mark.parametrize(
    "text",
    [
        "s[g] = i",
        "s[0] = x[g,0]",
        "s[g] = s[g] + 1",
        "if x[g,i] > 0; s[g] = 1; else; s[g] = 2; end",
        "<>t = x[g,i]; s[g] = t",
        "<>t = 0; t = 1 {if=i < 2}; s[g] = t",
        "<>t = 0; t = 1 {if=x[g,i] > 0}; s[g] = t",
        "s[g] = sum(k, x[g,k] if k < i else 0)",
        "s[g] = 1 {if=x[g,i] > 0}; y[g,i] = s[g]",
        "<>t[k] = 0; t[i] = 1; s[g] = t[0]",
    ],
)
def test_stores_of_different_values_are_refused(text):
    is_store_guarded_by_data = text.startswith(("if x", "s[g] = 1 {if=x"))
    assert_refused(in_groups(text)[1], "cannot prove" if is_store_guarded_by_data else "changes the result")


def test_a_value_from_another_piece_of_the_loop_is_refused():
    assert_refused(in_groups("<>t = x[g,i]; ... gbarrier; s[g] = t")[1], "changes the result")


BARRIERS = {
    "<>t[0] = 0; ... lbarrier; t[0] = 1 {if=x[g,i] > 0.5}; ... lbarrier; y[g,i] = t[0]*x[g,i]": (
        lambda x: x * (x > 0.5).any(1, keepdims=True)
    ),
    "<>t[i] = x[g,i]; ... lbarrier; t[3-i] = 2*x[g,i]; ... lbarrier; y[g,i] = t[i]": lambda x: 2 * x[:, ::-1],
    "<>t = 0.0; ... lbarrier; t = t + x[g,i] {atomic}; ... lbarrier; y[g,i] = t": lambda x: 0 * x + x.sum(1)[:, None],
    # Lanes that write values of their own to one element keep a copy each.
    "<>t = x[g,i]; t = 0 {if=t < 0}; ... lbarrier; y[g,i] = t": lambda x: np.maximum(x, 0),
    # Each group has its own tile.
    "<>t[2*i] = x[g,i]; t[2*i+1] = -x[g,i]; ... gbarrier; y[g,i] = t[1] + 2*t[0]": lambda x: 0 * x + x[:, :1],
    "<>t[i] = x[g,i]; t[i+4] = 2*x[g,i]; ... gbarrier; y[g,i] = t[7-i] + t[3-i]": lambda x: 3 * x[:, ::-1],
    "<>t[(i+g) % 4] = x[g,i]; ... gbarrier; y[g,i] = t[(g+1) % 4]": lambda x: 0 * x + x[:, 1:2],
}


@pytest.mark.parametrize("text", BARRIERS)
def test_local_temporaries_across_barriers(target, text):
    compiled = kg.compile(in_groups(text, space="local")[1], target)
    for n in (0, 1, 5):
        assert_same(compiled(x=random(n, 4)), BARRIERS[text](random(n, 4)))


def test_groups_exchange_through_a_temporary_that_they_index(target):
    text = "<>t[g,i] = x[g,i]; ... gbarrier; t[n-1-g,i] = 2*x[g,i]; ... gbarrier; y[g,i] = t[g,i]"
    assert_same(run(in_groups(text)[1], target, x=random(5, 4)), 2 * random(5, 4)[::-1])


@pytest.mark.parametrize(
    ("text", "tags"),
    [
        ("<>tile[i] = x[4*b+i]; y[4*b+i] = sum(j, tile[j])", "b:g.0, i:l.0"),
        ("<>tile[i] = x[4*b+i]; y[4*b+i] = sum(j, tile[j])", "i:l.0"),
        ("for b, i; <>tile[i] = x[4*b+i]; ... lbarrier; y[4*b+i] = sum(j, tile[j]); end", "b:g.0, i:l.0"),
        ("<>tile[i] = x[4*b+i]; y[4*b+k] = sum(j, tile[j])", "b:g.0"),
    ],
)
def test_a_tile_with_gaps_refuses_only_those_sizes(target, text, tags):
    knl = kg.make_kernel("{[b,i,j,k]: 0 <= 4*b+i, 4*b+k < n and 0<=i,j,k<4}", text)
    compiled = kg.compile(kg.tag_inames(knl, tags), target)
    for n in (0, 4, 12):
        assert_same(compiled(x=random(n)), random(n).reshape(-1, 4).sum(1).repeat(4))
    for n in (1, 6):
        message = error_of(compiled, x=random(n))
        assert f"for n={n}" in message
        assert "reads the temporary 'tile' before it is written" in message


@pytest.mark.parametrize("tag", ["g.0", "l.0", "vec", "simd"])
def test_parallel_iterations_share_a_scalar(target, tag):
    text = "<>s = 0.0; <>seen = 0; for i; s = s + x[i] {atomic}; seen = 1 {if=x[i] > 0}; end; y = s + seen"
    compiled = kg.compile(
        kg.tag_inames(kg.make_kernel("{[i]: 0<=i<n}", text, seq_dependencies=True), {"i": tag}), target
    )
    for n in (0, 1, 37):
        assert compiled(x=np.r_[np.ones(n), 0]) == n + (n > 0)
