"""Kernels of the DSL with indices and bounds from data: by hand and automatically, on every target."""

import irregular_kernels
import numpy as np
import pytest
from pymbolic import var
from support import assert_as_cpython, assert_keeps_meaning, error_of, random

import kernelgen as kg

ROWS = np.array([0, 3, 3, 40, 41, 77], np.int32)


@pytest.mark.parametrize("name", irregular_kernels.CASES)
def test_the_examples_fill_the_machine(name, compiled_target):
    target = compiled_target
    case = irregular_kernels.CASES[name]
    written = case.typed()
    scheduled = kg.auto_schedule(written, target=target)
    ours, theirs = case.arguments(case.small), case.arguments(case.small)
    kg.compile(scheduled, target=target)(**ours)
    kg.compile(written)(**theirs)
    np.testing.assert_allclose(ours[case.output], theirs[case.output], rtol=1e-10, atol=1e-10)
    kinds = {str(tag).partition(".")[0] for tag in scheduled.iname_tags.values()}
    assert kinds >= {"g", "simd" if target == "c" else "l"}
    if target == "opencl":
        assert kg.emit(scheduled, target).code.count("__kernel") <= 2


def moments():
    knl = kg.make_kernel(
        "{[b,c,k]: 0<=b<n and 0<=c<5 and 0<=k<m}",
        "moment[boxes[b],c] = moment[boxes[b],c]/2 + sum(k, x[b,k]*(c + k))",
        [kg.GlobalArg("moment", float, shape="count, 5"), ...],
    )
    return kg.add_dtypes(knl, {"boxes": np.int32, "x": float})


@pytest.mark.parametrize("boxes", [[], [3], [0, 2, 3, 8, 9], [9, 2, 0, 5, 3], [4, 1, 4, 4, 0, 1] * 9])
def test_a_group_loop_over_an_index_array_with_or_without_repeats(boxes, target):
    arguments = {"boxes": np.array(boxes, np.int32), "x": random(len(boxes), 37), "moment": random(10, 5)}
    assert_keeps_meaning(moments(), kg.tag_inames(moments(), "b:g.0, c:l.0"), target, arguments)


def test_the_test_of_an_index_array_leaves_a_time_loop():
    knl = kg.make_kernel(
        "{[t,i,k]: 0<=t<steps and 0<=i<n and 0<=k<m}",
        "for t; y[order[i]] = y[order[i]]/2 + sum(k, x[i,k]*t); end",
        [kg.GlobalArg("y", float, shape="count"), kg.GlobalArg("order", np.int32), kg.GlobalArg("x", float), ...],
    )
    code = kg.emit(kg.tag_inames(knl, "i:g.0")).code
    assert code.index("y_i_is_unshared =") < code.index("for (int64_t t")
    calls = [{"order": order, "x": random(6, 99), "y": random(7), "steps": 3} for order in (ROWS % 7, ROWS[::-1] % 5)]
    assert_keeps_meaning(knl, kg.tag_inames(knl, "i:g.0"), "c", *calls)


def test_indices_that_the_loop_itself_changes_cannot_be_tested():
    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[y[i]] = i", [kg.GlobalArg("y", np.int64, shape="n"), ...])
    assert "nothing keeps them in that order" in error_of(lambda: kg.compile(kg.tag_inames(knl, "i:g.0")))


def colours():
    return kg.make_kernel(
        ["{[c]: 0<=c<n}", "{[e]: first[c] <= e < first[c+1]}"],
        "y[e] = y[e]*2 + c",
        [kg.GlobalArg("y", float, shape="m"), kg.GlobalArg("first", np.int32, shape="n+1"), ...],
    )


@pytest.mark.parametrize(
    "schedule",
    [
        lambda knl, target: kg.tag_inames(knl, "e:g.0"),
        lambda knl, target: kg.split_iname(knl, "e", 4, outer_tag="g.0", inner_tag="l.0"),
        lambda knl, target: kg.auto_schedule(knl, target=target),
    ],
)
def test_a_group_loop_that_data_bounds(schedule, target):
    calls = [{"first": first, "y": random(first.max())} for first in (ROWS, ROWS[::-1].copy(), 70 * ROWS)]
    assert_keeps_meaning(colours(), schedule(colours(), target), target, *calls)


def rows():
    return kg.make_kernel(
        ["{[i,c]: 0<=i<n and 0<=c<m}", "{[k]: start[i] <= k < start[i+1]}"],
        "y[i,c] = sum(k, a[k]*(c + 1))",
        [kg.GlobalArg("a", float, shape="count"), kg.GlobalArg("start", np.int32, shape="n+1"), ...],
    )


@pytest.mark.parametrize("tags", ["i:vec", "c:vec", "i:ilp", "c:ilp", "i:simd", "k:simd", "i:g.0, c:simd"])
def test_lanes_around_a_loop_that_data_bounds(tags, target):
    calls = [{"start": ROWS[: n + 1], "a": random(77), "m": m} for n, m in ((0, 1), (1, 1), (5, 11))]
    assert_keeps_meaning(rows(), kg.tag_inames(rows(), tags), target, *calls)


def collatz_steps(start, steps):
    for i in range(len(start)):
        x, steps[i] = start[i], 0
        while x != 1:
            x = 3 * x + 1 if x % 2 else x // 2
            steps[i] += 1


@pytest.mark.parametrize("tag", ["vec", "simd"])
def test_lanes_around_a_while_loop(tag, target):
    calls = [(np.arange(1, n + 1), np.zeros(n, int)) for n in (0, 1, 37)]
    assert_as_cpython(collatz_steps, *calls, target=target, schedule=lambda knl: kg.tag_inames(knl, {"i": tag}))


def test_a_prefetch_over_a_split_loop_that_data_bounds(target):
    tiled = kg.add_prefetch(kg.split_iname(rows(), "k", 8), "a", "k_inner")
    assert_keeps_meaning(rows(), tiled, target, {"start": ROWS, "a": random(77), "m": 3})


@pytest.mark.parametrize("dtype", [np.int32, np.float64])
def test_a_scatter_is_one_launch_on_a_device(dtype):
    knl = kg.make_kernel(
        "{[e,a]: 0<=e<n and 0<=a<4}", "h[ix[e,a]] = h[ix[e,a]] + w[e,a]", [kg.GlobalArg("h", shape="m"), ...]
    )
    scheduled = kg.auto_schedule(kg.add_dtypes(knl, {"h, w": dtype, "ix": np.int32}), target="opencl")
    assert kg.get_synchronization_map(scheduled).filter_by(kind=["kernel_launch"]).eval_and_sum({"n": 99, "m": 5}) == 1
    assert bool(scheduled.iname_tags) == (dtype == np.int32)


def test_a_numpy_integer_in_an_index_is_affine():
    i = var("i")
    knl = kg.make_kernel("{[i]: 0<=i<n}", [kg.Assignment(var("y")[i + np.int64(1)], var("x")[i])])
    assert kg.compile(kg.tag_inames(knl, "i:vec"))(x=np.ones(3)).tolist() == [0, 1, 1, 1]


def test_a_group_loop_that_data_bounds_and_that_scatters(target):
    knl = kg.make_kernel(
        ["{[c]: 0<=c<n}", "{[e]: first[c] <= e < first[c+1]}"],
        "y[to[e]] = y[to[e]]*2 + c",
        [
            kg.GlobalArg("y", float, "m"),
            kg.GlobalArg("to", np.int32, "count"),
            kg.GlobalArg("first", np.int32, "n+1"),
            ...,
        ],
    )
    calls = [{"first": ROWS, "to": np.arange(77, dtype=np.int32) % m, "y": random(m)} for m in (5, 37)]
    assert_keeps_meaning(knl, kg.tag_inames(knl, "e:g.0"), target, *calls)


def test_a_sum_over_ragged_rows_keeps_its_rows_out_of_the_lanes():
    domains = ["{[i]: 0<=i<n}", "{[j]: start[i]<=j<start[i+1]}"]
    written = kg.make_kernel(domains, "y[i] = sum(j, value[j]*x[column[j]])")
    written = kg.add_dtypes(written, {"start,column": np.int64, "value,x": np.float64})
    assert {str(tag) for tag in kg.auto_schedule(written).iname_tags.values()} == {"g.0"}


@pytest.mark.parametrize("to", [[1, 2, 3, 4, 0], [0, 1, 2, 3, 4]])
def test_an_inspector_sees_a_read_in_the_index_of_a_store(to, target):
    text = "for i; slot[to[i]] = i {id=put}; seen[i, slot[i]] = 1 {dep=put}; end"
    knl = kg.make_kernel(
        "{[i]: 0<=i<n}", text, [kg.GlobalArg("slot", shape="n"), kg.GlobalArg("seen", shape="n,n"), ...]
    )
    knl = kg.add_dtypes(kg.tag_inames(knl, "i:g.0"), {"to,slot,seen": np.int64})
    slot, expected = np.full(5, 4), np.zeros((5, 5), np.int64)
    for i in range(5):
        slot[to[i]] = i
        expected[i, slot[i]] = 1
    kg.compile(knl, target)(to=np.array(to), slot=np.full(5, 4), seen=(seen := np.zeros_like(expected)))
    np.testing.assert_array_equal(seen, expected)


@pytest.mark.parametrize("to", [[1, 2, 3, 4, 0], [2, 2, 2, 0, 2]])
def test_a_loop_keeps_its_inspector_beside_a_check_for_unwritten_reads(to, compiled_target):
    text = "y[to[i]] = 3*y[to[i]] + i\nif to[0] >= 0\n<>t = 7\nend\nz[0] = t"
    knl = kg.make_kernel("{[i]: 0<=i<n}", text, [kg.GlobalArg("y", shape="n"), ...])
    knl = kg.add_dtypes(kg.tag_inames(knl, "i:g.0"), {"to,y,z": np.int64})
    expected = np.ones(5, np.int64)
    for i in range(5):
        expected[to[i]] = 3 * expected[to[i]] + i
    kg.compile(knl, compiled_target)(to=np.array(to), y=(y := np.ones_like(expected)))
    np.testing.assert_array_equal(y, expected)
    explanation = kg.explain(knl, compiled_target)
    assert "where nothing has written it" in explanation
    assert "i is parallel if a test in front of it" in explanation
