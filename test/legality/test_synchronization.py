"""Written barriers, atomics, and the storage of what lives across them."""

import numpy as np
import pytest
from differential import compare
from random_kernels import small_kernel
from support import assert_refused, assert_same, error_of, random, run

import kernelgen as kg

LINE, GROUPS = "{[i]: 0<=i<n}", "{[g,i,s]: 0<=g<n and 0<=i<8 and 0<=s<3}"


def in_blocks(knl, *loops):
    for loop in loops or ["i"]:
        knl = kg.split_iname(knl, loop, 4, outer_tag="g.0", inner_tag="l.0")
    return knl


def launches(knl, **sizes):
    return kg.get_synchronization_map(knl).filter_by(kind=["kernel_launch"]).eval_and_sum(sizes)


def test_a_global_barrier_ends_a_phase_and_private_values_cross_it(target):
    text = "for i\n <>far = a[n-1-i]\n <>dead = 2*far\n <>kept = dead + 1\n ... gbarrier\n a[i] = kept\nend"
    knl = in_blocks(kg.make_kernel(LINE, text, [kg.GlobalArg("a", float, "n"), ...], seq_dependencies=True))
    for n in (0, 1, 14):
        assert_same(run(knl, target, a=random(n)), 2 * random(n)[::-1] + 1)
    stored = kg.get_mem_access_map(knl).filter_by(mtype=["global"], direction=["store"])
    assert {key.variable for key in stored} == {"kept", "a"}


def test_a_barrier_in_a_sequential_loop_means_nothing(target):
    knl = kg.make_kernel(LINE, "for i\n <>t = a[n-1-i]\n ... gbarrier\n a[i] = t\nend", seq_dependencies=True)
    assert run(knl, target, a=np.arange(4)).tolist() == [3, 2, 2, 3]


@pytest.mark.parametrize("barrier", ["... gbarrier", ""])
def test_launches_in_a_time_loop(target, barrier):
    text = f"for t\n v[i] = u[i-1] + u[i+1]\n {barrier}\n u[j] = v[j-1] - v[j+1]\n {barrier}\nend"
    knl = kg.make_kernel("{[t,i,j]: 0<=t<steps and 1<=i,j<n-1}", text, [kg.GlobalArg("u,v", float, "n"), ...])
    knl = in_blocks(knl, "i", "j")
    u, v = random(13), np.zeros(13)
    result = run(knl, target, u=u.copy(), steps=3)
    for _ in range(3):
        v[1:-1] = u[:-2] + u[2:]
        u[1:-1] = v[:-2] - v[2:]
    assert_same(result.u, u)
    assert launches(knl, n=13, steps=3) == 6


def test_a_tree_sum_with_local_barriers(target):
    text = """
    for g, i
        <>t[i] = a[g,i]
        for s
            ... lbarrier
            <>other = t[(i + (1 << s)) % 8]
            ... lbarrier
            t[i] = t[i] + other
        end
        out[g,i] = t[i]
    end
    """
    knl = kg.tag_inames(kg.make_kernel(GROUPS, text, seq_dependencies=True), "g:g.0, i:l.0")
    assert_same(run(knl, target, a=random(3, 8)), random(3, 8).sum(1, keepdims=True) + np.zeros(8))


def test_a_local_barrier_does_not_hold_back_other_groups():
    text = "for i\n <>t = a[n-1-i]\n ... lbarrier\n a[i] = t\nend"
    assert_refused(in_blocks(kg.make_kernel(LINE, text, seq_dependencies=True)))


@pytest.mark.parametrize("is_split_first", [False, True])
def test_add_barrier(target, is_split_first):
    knl = kg.make_kernel(LINE, "<>t = a[n-1-i] {id=load, dep=*}\na[i] = t {id=store}")
    knl = kg.add_barrier(in_blocks(knl) if is_split_first else knl, "id:load", "id:store")
    assert_same(run(knl if is_split_first else in_blocks(knl), target, a=random(11)), random(11)[::-1])


def test_nosync_removes_no_barrier_that_is_needed(compiled_target):
    text = "<>t[i] = a[g,i] {id=fill}\nout[g,i] = t[7-i] {nosync=fill@local}"
    knl = kg.add_nosync(kg.tag_inames(kg.make_kernel(GROUPS, text), "g:g.0, i:l.0"), "any", "id:fill", "writes:out")
    assert_same(run(knl, compiled_target, a=random(2, 8)), random(2, 8)[:, ::-1])


@pytest.mark.parametrize(
    ("update", "function", "dtype"),
    [
        ("h[at[i]] += x[i]", np.add, np.float32),
        ("h[at[i]] += x[i]", np.add, np.complex128),
        ("h[at[i]] -= x[i]", np.subtract, np.int64),
        ("h[at[i]] = max(x[i], h[at[i]])", np.maximum, np.float64),
        ("h[at[i]] = min(h[at[i]], x[i])", np.minimum, np.int32),
        ("h[at[i]] ^= x[i]", np.bitwise_xor, np.uint32),
        ("h[at[i]] *= x[i] | 1", lambda h, x: h * (x | 1), np.int64),
    ],
)
def test_atomics(target, update, function, dtype):
    at, x, h = random(203, dtype=np.uint8) % 3, random(203, dtype=dtype), np.ones(3, dtype)
    actual = run(in_blocks(kg.make_kernel(LINE, update + " {atomic}")), target, at=at, x=x, h=h.copy())
    for place, value in zip(at, x, strict=True):
        h[place : place + 1] = function(h[place : place + 1], value)
    assert_same(actual, h)


@pytest.mark.parametrize(
    "text",
    [
        "h[0] = 2*h[0] + x[i] {atomic}",
        "h[0] += x[i] {atomic, id=add}\ny[i] = h[0] {dep=add}",
        "h[0] += x[i] {atomic, id=add}\nh[0] *= x[i] {atomic, dep=add}",
    ],
)
def test_atomics_whose_order_shows_stay_in_order(text):
    assert_refused(kg.tag_inames(kg.make_kernel(LINE, text), "i:g.0"))


def test_an_atomic_that_would_round_at_each_step():
    knl = kg.reverse(kg.make_kernel(LINE, "h[0] += x[i] {atomic}"), "i")
    assert "order would matter" in error_of(run, knl, h=np.zeros(1, int), x=np.ones(3))


def test_dead_temporaries_hand_on_their_memory(compiled_target):
    text = "<>s[i] = 2*a[i]\n<>t[j] = s[n-1-j]\n<>u[k] = t[n-1-k] + 1\nout[l] = u[n-1-l]"
    knl = kg.add_dtypes(in_blocks(kg.make_kernel("{[i,j,k,l]: 0<=i,j,k,l<n}", text), *"ijkl"), {"a": float})
    assert_same(run(knl, compiled_target, a=random(11)), 2 * random(11)[::-1] + 1)
    assert kg.explain(knl, compiled_target).count("in the memory of") == 1
    assert "in the memory of s" in kg.explain(knl, compiled_target)


def test_a_rotation_is_known_to_be_one_to_one(target):
    text = "for i\n <>t = a[i]\n ... gbarrier\n a[(i+1) % n] = t\nend"
    assert_same(
        run(in_blocks(kg.make_kernel(LINE, text, seq_dependencies=True)), target, a=random(9)), np.roll(random(9), 1)
    )
    assert_refused(in_blocks(kg.make_kernel(LINE, "b[(2*i) % n] = a[i]")))


def test_an_index_that_a_temporary_abbreviates(compiled_target):
    knl = kg.make_kernel(GROUPS, "<>base = 8*g; <>at = base + 7 - i; out[at] = a[g,i]")
    out = run(kg.tag_inames(knl, "g:g.0, i:l.0"), compiled_target, a=random(3, 8), out=np.zeros(24))
    assert_same(out, random(3, 8)[:, ::-1].ravel())
    assert_refused(kg.tag_inames(kg.make_kernel(GROUPS, "<>base = 7*g; out[base + i] = a[g,i]"), "g:g.0"))
    assert_refused(kg.tag_inames(kg.make_kernel(GROUPS, "<int8>base = 8*g; out[base + i] = a[g,i]"), "g:l.0"))


def test_lanes_that_store_one_value_in_a_loop_do_not_read_it(compiled_target):
    """The read would be a race, which Oclgrind reports."""
    knl = small_kernel(["i: 0<=i<4", "j: 0<=j<n"], "for i, j; p[0] = y[1]; end")
    assert compare(knl, kg.tag_inames(knl, "i:l.0"), compiled_target)
