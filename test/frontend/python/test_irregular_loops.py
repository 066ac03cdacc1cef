"""Loops whose indices, bounds and exits come from data, under `jit`: their reductions, threads and vectors."""

import cmath
import contextlib
import copy
import functools
import math
from types import FunctionType

import irregular_loops
import numpy as np
import pytest
from support import assert_as_cpython, assert_hosted, error_of, random

import kernelgen as kg
from kernelgen import prange


def as_if_large(kernel):
    """The automatic schedule of a large call, with threads for any size."""
    return kg.set_options(kg.auto_schedule(kernel), thread_threshold=0)


def with_range(function):
    return FunctionType(function.__code__, function.__globals__ | {"prange": range})


def ragged_copy(start, x, out):
    for r in prange(len(start) - 1):
        for q in range(start[r], start[r + 1]):
            out[q] = out[q] / 2 + x[r] * q


def permuted(order, x, out):
    for i in prange(len(order)):
        total = 0.0
        for k in range(len(x)):
            total += x[k] * i
        out[order[i]] = out[order[i]] / 2 + total


def chunked(k, out):
    for t in prange((len(out) + k - 1) // k):
        for i in range(t * k, min((t + 1) * k, len(out))):
            out[i] = out[i] / 2 + t


def cube(k, out):
    for p in prange(k):
        for q in range(k):
            for r in range(k):
                out[p * k**2 + q * k + r] = p - q * r


def triangle(n, out):
    for p in prange(n):
        for q in range(p + 1):
            out[p * (p + 1) // 2 + q] = p - q


STARTS = ([0], [0, 0], [0, 3, 3, 40, 41, 77], [0, 50, 20, 70, 10, 77], [-5, 2, 77], [0, 40, 99])
ORDERS = ([], [2], np.random.default_rng(0).permutation(301), np.arange(301) % 7, [0, -301, 5], [1, 301, 2])


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (ragged_copy, [(np.array(start), random(6), random(77)) for start in STARTS]),
        (permuted, [(np.array(order, int), random(301), random(301)) for order in ORDERS]),
        (chunked, [(7, random(100)), (7, random(1))]),
        (cube, [(5, random(125)), (5, random(124))]),
        (triangle, [(9, random(45)), (0, random(1))]),
    ],
)
def test_a_prange_that_only_the_data_shows_to_be_independent(function, calls):
    compiled = assert_as_cpython(function, *calls[:-1])
    assert "is parallel if a test in front of it" in compiled.explain(*calls[2 % len(calls)])
    ours = copy.deepcopy(calls[-1])
    if function in (ragged_copy, permuted, cube):
        with pytest.raises(IndexError):
            compiled(*ours)
    else:
        assert_as_cpython(function, ours)


def reductions(a, k):
    least, found, kind, bits, mask, x, y = 1.0, False, 0, 0, -1, 0.0, 0.0
    for i in prange(len(a)):
        least = min(least, a[i], 2 * a[i])
        x, y = x + a[i], y + 1
        bits ^= k[i]
        mask &= k[i] | 1
        if a[i] > 0.9:
            found, kind = True, 3
    return float(least), found, kind, int(bits), int(mask), float(x), y


def test_the_other_spellings_of_reductions(target):
    calls = [(random(n) * top, np.arange(n) * 77 % 251) for n, top in ((0, 1), (1, 1), (37, 0.5), (1001, 1))]
    assert_as_cpython(reductions, *calls, target=target)


def array_updates(ix, x, rows, h, y, total):
    for i in prange(len(x)):
        h[ix[i]] += 1
        y[1] += x[i]
        y[0] -= x[i]
        total += rows[i]


def test_a_prange_reduces_into_arrays(target):
    calls = [(np.arange(n) % 5 - 2, random(n), random(n, 3), np.arange(5), random(2), random(3)) for n in (0, 1, 1001)]
    assert_as_cpython(array_updates, *calls, target=target)


def test_reductions_into_arrays_give_the_same_bits_on_every_run():
    n, compiled, results = 20_011, kg.jit(array_updates), set()
    for _ in range(20):
        y, total = np.zeros(2), np.zeros(3)
        compiled(np.zeros(n, int), random(n), random(n, 3), np.arange(5), y, total)
        results.add(y.tobytes() + total.tobytes())
    assert len(results) == 1 and "update copies of" in compiled.explain()


def deposit(ix, w, h):
    for i in range(len(ix)):
        h[ix[i]] += w[i]


@pytest.mark.parametrize(
    ("dtype", "fastmath", "is_parallel"), [(float, False, False), (float, True, True), (int, False, True)]
)
def test_floats_are_scattered_in_order_without_fastmath(dtype, fastmath, is_parallel):
    calls = [(np.arange(n) ** 2 % 11, (100 * random(n)).astype(dtype), np.ones(11, dtype)) for n in (0, 1, 70_001)]
    compiled = assert_as_cpython(deposit, *calls, schedule=as_if_large, fastmath=fastmath)
    assert ("update copies of h" in compiled.explain()) == is_parallel


def gather_roots(ix, table, out):
    for i in range(len(ix)):
        out[i, 0] = math.sqrt(table[ix[i]])
        out[i, 1] = i


@pytest.mark.parametrize("bad", [None, 0, 700_001, 1_099_999])
def test_a_failed_check_leaves_the_later_rows_of_a_large_output_alone(bad):
    n, table = 1_100_000, np.array([4.0, 9.0, -1.0])
    ix, out = np.arange(n) % 2, np.full((n, 2), -7.0)
    expected = np.stack([np.sqrt(table[ix]), np.arange(n)], axis=1)
    compiled = jitted(gather_roots)
    if bad is None:
        compiled(ix, table, out)
    else:
        ix[bad], ix[-1], expected[bad:] = 2, 2, -7
        with pytest.raises(ValueError, match="math domain error"):
            compiled(ix, table, out)
    np.testing.assert_array_equal(out, expected)
    assert "each strip of iterations saves its rows of out" in compiled.explain(ix, table, out)


jitted = functools.cache(kg.jit)


def elementwise(x):
    return np.exp(x) * np.sin(x)


def in_a_loop(x):
    out = np.empty_like(x)
    for i in range(len(x)):
        out[i] = math.tanh(x[i]) + math.log(x[i])
    return out


@pytest.mark.parametrize("function", [elementwise, in_a_loop])
def test_elementwise_math_has_the_same_bits_at_any_size_and_position(function):
    x, compiled = 9 * abs(random(1_200_001)) + 0.01, kg.jit(function)
    small = [compiled(x[start:stop]) for start, stop in ((0, 1), (1, 8), (8, 1003))]
    assert "runs as vectors" in compiled.explain()
    np.testing.assert_array_equal(np.concatenate(small), compiled(x)[:1003])


def complex_formulas(a, b, out):
    total = 0j
    for i in range(len(a)):
        z = a[i] / b[i] if abs(b[i]) > 0.5 else -(a[i] ** 2)
        out[i] = cmath.exp(z.conjugate()) * b[i] + (a[i] == b[i])
        total += out[i]
    return complex(total)


def test_complex_arithmetic_in_vectors():
    calls = [(random(n) + 1j * random(n)[::-1], random(n) - 0.5j, np.zeros(n, complex)) for n in (0, 1, 37)]
    compiled = assert_as_cpython(complex_formulas, *calls, schedule=as_if_large, fastmath=True)
    assert "runs as vectors" in compiled.explain()


# What `explain` must say of each workload, besides that it has threads.
WORKLOADS = {
    "escape-times": "runs as vectors",
    "kepler-angles": "runs as vectors",
    "deposit": "update copies of grid",
    "swirl": "runs as vectors",
    "periodic-diffusion": "between its borders",
    "periodic-life": "between its borders",
    "clamped-blur": "between its borders",
    "fourier-sums": "runs as vectors",
    "oscillators": "runs as vectors",
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in WORKLOADS else pytest.mark.slow) for name in irregular_loops.PROGRAMS],
)
def test_the_irregular_workloads(name):
    program = irregular_loops.PROGRAMS[name]
    function = with_range(program.function)
    compiled = kg.jit(function, schedule=as_if_large, fastmath=True)
    ours, theirs = (program.arguments(*program.small) for _ in range(2))
    assert compiled(*ours) == function(*theirs)
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)
    assert "threads" in compiled.explain() and WORKLOADS.get(name, "") in compiled.explain()


@pytest.mark.parametrize("bad", [[], [0], [900_000, 70_001]])
def test_a_raise_leaves_a_loop_its_threads(bad):
    def halved(x, out):
        for i in range(len(x)):
            if x[i] < 0:
                raise ValueError(f"element {i} is negative")
            out[i] = x[i] / 2

    x, out = np.ones(1_100_003), np.zeros(1_100_003)
    x[bad] = -1
    compiled, stop = kg.jit(halved), min(bad, default=len(x))
    with pytest.raises(ValueError, match=f"element {stop} is") if bad else contextlib.nullcontext():
        compiled(x, out)
    assert (out[:stop] == 0.5).all() and not out[stop:].any()
    assert "threads" in compiled.explain(x, out)


@kg.jit
def vouched(order, x, out):
    for i in prange(len(order), assume_independent=True):
        out[order[i]] = out[order[i]] / 2 + x[i]


def test_a_promise_at_the_loop_survives_a_call(target):
    def caller(order, x, out):
        vouched(order, x, out[1:])

    arguments = np.random.default_rng(0).permutation(37), random(37), random(38)
    said = assert_as_cpython(caller, arguments, target=target).explain()
    assert "vouched for" in said and "repeats" not in said


def test_a_promise_at_a_loop_of_a_host_program():
    def listed(order):
        out, sizes = np.zeros(len(order)), [0]
        for i in prange(len(order), assume_independent=True):
            out[order[i]] = i
        while sizes[-1] < len(order):
            sizes.append(sizes[-1] + 2)
        return out, sizes

    assert_hosted(listed, (np.arange(9)[::-1].copy(),))


def test_a_promise_does_not_cover_a_proven_race():
    def shifted(a):
        for i in prange(1, len(a), assume_independent=True):
            a[i] = a[i - 1]

    assert "race" in error_of(kg.jit(shifted), np.ones(5))


def test_sizes_that_raise_do_not_make_a_schedule_illegal():
    def periodic(a, out, k):
        for i in range(len(out)):
            out[i] = a[(i + 1) % k]

    calls = [(random(7), np.zeros(7), k) for k in (5, 0)]
    assert_as_cpython(periodic, *calls, schedule=lambda knl: kg.tag_inames(knl, "i:simd"))
