"""A temporary that data may leave unwritten: the read is proven safe, or it is checked as the kernel runs."""

import numpy as np
import pytest
from support import assert_keeps_meaning, assert_same, error_of, random, run

import kernelgen as kg

LOOPS = ["{[i]: 0<=i<n}", "{[j]: 0<=j<n}"]
POINT = np.dtype([("a", float), ("b", float)])


def kernel(body, *declared, domains=LOOPS):
    return kg.make_kernel(domains, body, [*declared, ...], seq_dependencies=True)


def assert_checked(knl, target, good, bad, written=None):
    function = kg.compile(knl, target)
    with pytest.raises(kg.ArgumentError, match=r"reads (the temporary 't'|t\b)"):
        function(**bad)
    assert_keeps_meaning(written or knl, knl, target, good)


def signs(n, *negative):
    x = 1 + abs(random(n))
    x[list(negative)] *= -1
    return {"x": x}


def test_a_scalar_keeps_its_last_value(target):
    knl = kernel("for i; if x[i] > 0; <>t = x[i]; end; y[i] = t; end")
    assert_checked(knl, target, signs(37, 1, 2, 36), signs(37, 0))
    assert run(knl, target, **signs(0)).size == 0


@pytest.mark.parametrize(
    "body",
    [
        "for i; if x[i] > 0; <>t[i] = x[i]; end; y[i] = t[i]; end",
        "<>t[i] = x[i] {if=x[i] > 0}; y[j] = t[n-1-j]",
        "<>t[i] = x[i] {if=x[i] > 0}; y = sum(j, t[j])",
        "<>t[i] = x[i] {if=x[i] > 0}; y[j] = 1 {if=t[j] > 1.5}",
        "<>t[i] = 1.0 {if=x[i] > 0}; t[j] = t[j] + 1; y[j] = t[j]",
        "<>t[i] = 1.0 {if=x[i] > 0}; t[j] = t[j] - x[j] {atomic}; y[j] = 1",
    ],
)
def test_an_element(body):
    assert_checked(kernel(body), "c", signs(37), signs(37, 36))


@pytest.mark.parametrize(
    "tags", [{"outer_tag": "g.0", "inner_tag": "l.0"}, {"inner_tag": "vec"}, {"inner_tag": "ilp"}], ids=str
)
@pytest.mark.parametrize("read", ["y[i] = t[i]", "y[j] = t[n-1-j]"])
def test_under_a_schedule(compiled_target, tags, read):
    knl = scheduled = kernel(f"<>t[i] = x[i] {{if=x[i] > 0}}; {read}")
    for loop in sorted(knl.all_inames()):
        scheduled = kg.split_iname(scheduled, loop, 4, **tags)
    assert_checked(scheduled, compiled_target, signs(301), signs(301, 299), knl)


def test_indices_from_data(target):
    declared = kg.TemporaryVariable("t", shape="n")
    scatter = kernel("t[k[i]] = i; y[j] = t[j]", declared)
    assert_checked(scatter, target, {"k": np.array([2, 0, 1])}, {"k": np.array([2, 0, 0])})
    gather = kernel("t[i] = i {if=i % 2 == 0}; y[j] = t[k[j]]", declared)
    assert_checked(gather, target, {"k": np.array([2, 0, 0])}, {"k": np.array([2, 1, 0])})


def flattened(read):
    loops, declared = "{[i,j,a,b]: 0<=i,a<n and 0<=j,b<m}", kg.TemporaryVariable("t", float, "n*m + 1")
    return kernel(f"t[i*m + j] = x[i,j]; y[a,b] = t[{read}]", declared, kg.GlobalArg("x", float, "n,m"), domains=loops)


def test_flattened_indices(target):
    assert "written" not in kg.emit(flattened("a*m + b")).code
    x = random(3, 5)
    assert_same(run(flattened("a*m + b"), target, x=x), x)
    assert_same(run(flattened("b*n + a"), target, x=x), x.reshape(5, 3).T)
    assert "nothing has written" in error_of(run, flattened("a*m + b + 1"), target, x=x)


def test_an_index_from_data_that_is_written_and_then_read():
    def reading(between):
        body = f"for i; <>q = k[i]; t[q] = 1.0; {between}; y[i] = t[q]; end"
        return kernel(body, kg.TemporaryVariable("t", shape=4), kg.GlobalArg("k", int, "n"))

    assert "written" not in kg.emit(reading("z[i] = q")).code
    assert "temporary 't'" in error_of(run, reading("q = q + 1"), k=[0])
    assert "cannot be found" in error_of(run, kernel("<>t[k[i]] = i; y[j] = t[k[n-1-j]]"), k=[0])


def test_the_checks_can_be_switched_off():
    knl = kernel("<>t = x[i] {if=x[i] > 0}; y[i] = t", kg.GlobalArg("x", float, "n"))
    assert "written" in kg.emit(knl).code
    assert "written" not in kg.emit(kg.set_options(knl, check_bounds=False)).code


def test_a_loop_that_data_leaves_empty(target):
    knl = kernel("<>t = i; y = t {inames=}", domains="{[i]: 0<=i<stop[0]}")
    assert_checked(knl, target, {"stop": np.array([3])}, {"stop": np.array([0])})


def test_chunks_prefetches_and_buffers(compiled_target):
    knl = kernel("<>t[i] = x[i] {if=x[i] > 0, id=w}; y[j] = t[j] {if=x[j] > -5}")
    tiled = kg.split_iname(kg.split_iname(knl, "j", 4), "i", 4)
    unread = signs(9, 5)
    unread["x"][5] = -9
    for scheduled in (
        kg.chunk_iname(kg.rename_iname(knl, "j", "i", existing_ok=True), "i", 2),
        kg.add_prefetch(tiled, "t", "j_inner"),
    ):
        assert_checked(scheduled, compiled_target, unread, signs(9, 5), knl)


def test_an_element_that_another_lane_writes(compiled_target):
    knl = kernel("<>t[i] = x[4*e+i] {if=x[4*e+i] > 0}; y[4*e+i] = t[3-i]", domains="{[e,i]: 0<=e<3 and 0<=i<4}")
    function, x = kg.compile(kg.tag_inames(knl, "e:g.0, i:l.0"), compiled_target), signs(12)["x"]
    assert_same(function(x=x), x.reshape(3, 4)[:, ::-1].ravel())
    assert "temporary 't'" in error_of(function, **signs(12, 9))


def test_a_field(compiled_target):
    declared = kg.TemporaryVariable("t", POINT, ())
    knl = kernel("for i; t.a = 1; t.b = x[i] {if=x[i] > 0}; z[i] = t.a; y[i] = t.b; end", declared)
    assert_checked(knl, compiled_target, signs(3, 1), signs(3, 0))
    assert "temporary 't'" in error_of(run, kernel("t.a = 1; y = t", declared), compiled_target)


@pytest.mark.parametrize(
    "body",
    [
        "for i; if x[i] > 0; <>t = x[i]; else; t = 0; end; y[i] = t; end",
        "for i; if x[i] > 0; <>t = 1; elif x[i] < -1; t = 2; else; t = 3; end; y[i] = t; end",
        "for i; if x[i] > 0; <>t = x[i]; y[i] = t; end; end",
        "for i; <>t = x[i] {if=x[i] > 0}; y[i] = t if x[i] > 0 else 0; end",
        "for i; if x[i] > 0; <>t[i] = x[i]; else; t[i] = 0; end; end; y[j] = t[n-1-j]",
        "<>t = 0.0; for i; t = x[i] {if=x[i] > 0}; y[i] = t; end",
        "<>t[i] = 0.0; t[j] = x[j] {if=x[j] > 0}; y = sum(i, t[i])",
        "for i; if x[i] > 0; <>t = 1; y[i] = t; end; end; for j; if x[j] < 0; t = 2; y[j] = t; end; end",
    ],
)
def test_a_proven_read_costs_nothing(body):
    knl = kg.add_dtypes(kernel(body), {"x": float})
    assert "written" not in kg.emit(knl).code
    assert_keeps_meaning(knl, knl, "c", signs(9, 0, 4))


@pytest.mark.parametrize(
    "body",
    [
        "for i; <>t = 1 {if=x[i] > 0}; x[i] = -x[i]; y[i] = t {if=x[i] > 0}; end",
        "<>t = 1 {if=x[0] > 0}; for i; y[i] = t {if=x[0] > 0}; x[0] = 1; end",
        "for i; <>t = 1 {if=x[i] > 0}; x[i] = -x[i]; t = 2 {if=not x[i] > 0}; y[i] = t; end",
    ],
)
def test_a_condition_that_changes_proves_nothing(body):
    assert "temporary 't'" in error_of(run, kernel(body), n=3, **signs(3, 0))


@pytest.mark.parametrize(("first", "test"), [("if c[0] < 9; <>t = c[0]; end", "t"), ("<>t = c[0]", "int32(t)")])
@pytest.mark.parametrize("n", [0, 5])
def test_a_checked_condition_is_not_tested_ahead_of_its_guard(first, test, n, target):
    knl = kg.make_kernel("{[i]: 0<=i<n}", f"{first}\nfor i; if x[i] > 0; if {test} > 0; x[i] = 7; end; end; end")
    kg.compile(knl, target)(c=np.full(1, np.nan), x=(x := np.zeros(n)))
    assert not x.any()
