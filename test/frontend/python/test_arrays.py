"""Arrays and NumPy's functions, against NumPy."""

import cmath
import math

import numpy as np
import pytest
from support import assert_as_cpython, error_of, fractions, why_no_kernel

import kernelgen as kg

M, V = fractions(5, 7), fractions(7, seed=1)


@pytest.mark.parametrize(
    "f",
    [
        lambda m, v: (m[-1, -2], m[1], m[:, 2], m[::-2, 1:-1:3], m[None, ..., 0], m[9:, :99], v[-99:2], m.T[2:4]),
        lambda m, v: (m.shape, m.size, m.ndim, len(m), m.T.shape[0], m.shape[::-1], m.dtype),
        lambda m, v: (m.reshape(-1), m.reshape(7, 5) + 1, m.T.reshape(5, -1), m.ravel()[3], m[1:].flatten()),
        lambda m, v: (m + v, m * m[:, :1], v[:, None] - v, 2 / m, -(m**2), m // 0.1, m % 0.3, m > v),
        lambda m, v: (m.astype(np.float32) * 0.1, (10 * m).astype(int) << 2, m.copy(), np.array(v, np.complex64)),
        lambda m, v: (np.zeros((2, len(v))), np.ones(3, int), np.full(m.shape, v[0]), np.full_like(v, 2), np.eye(3)),
        lambda m, v: (np.arange(len(v)), np.arange(9, 2, -2), np.arange(0, v[0], 0.1), np.linspace(v[0], 1, len(v))),
        lambda m, v: (np.linspace(0, 1, 4, endpoint=False), np.array([[1, v[0]], [2, 3]]), np.zeros_like(m, bool)),
        lambda m, v: (np.where(m > v, m, 0), np.clip(m, 0.2, v), np.maximum(m, v), np.sign(m - 0.5), np.round(m, 2)),
        lambda m, v: (np.exp(m), np.arctan2(m, v), np.floor(9 * v), np.isnan(np.log(v - 0.5)), np.abs(v - 1j)),
        lambda m, v: (m.sum(), m.sum(0), np.sum(m, axis=-1, keepdims=True), m.prod(axis=(0, 1)), (m > 0.5).sum()),
        lambda m, v: (m.min(), m.max(axis=0), m.mean(), m.mean(1), (m > 0.1).all(), np.any(m > 0.9, axis=1)),
        lambda m, v: (m.argmin(), m.argmax(axis=0), np.argmax(m, 1, keepdims=True), max(v), min(v[0], 0.9, v[1])),
        lambda m, v: (m @ v, v @ v, v @ m.T, m @ m.T, np.dot(m[1, 2:], v[:-2]), np.outer(v, m[0]), m[None] @ m.T),
        lambda m, v: (np.linalg.norm(v), sum(v), (m - m.mean(axis=1, keepdims=True)).max(), (v * 1j).imag.sum()),
        lambda m, v: (
            round(9 * v[0]),
            math.floor(-v[1]),
            int(-v[2]),
            float(len(v)),
            complex(v[0], 2),
            divmod(-7, len(v)),
        ),
        lambda m, v: (math.hypot(v[0], 2), math.erf(v[1]), math.log(v[2], 3), cmath.exp(1j * v[0]), abs(-len(v))),
        lambda m, v: m + v[1:],
        lambda m, v: m[5],
        lambda m, v: v[:0].max(),
        lambda m, v: m.reshape(4, -1),
        lambda m, v: m @ m,
        lambda m, v: np.zeros(3 - len(v)),
    ],
)
def test_expressions(f):
    assert_as_cpython(f, (M, V))


def test_expressions_on_every_target(target):
    def f(m, v):
        e = np.exp(m - m.max(axis=1, keepdims=True))
        m[1:] = m[:-1] + v
        return e / e.sum(axis=1)[:, None], m @ v, m.sum(), v.argmax()

    assert_as_cpython(
        f, (M, V), (fractions(70, 130), fractions(130)) if target != "reference" else (M[:1], V), target=target
    )


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int32, np.uint64, np.float32, np.complex64])
def test_numpys_types(dtype):
    def f(a, x):
        return a + a, a * 2, a / 3, a * 1.5, a[0] + x, a + a[1], a.sum(), a.mean(), a @ a, a == 1, abs(a), a * True

    assert_as_cpython(f, (np.array([0, 1, 100, 127]).astype(dtype), 1))


def test_nans_are_treated_as_numpy_and_python_do():
    def f(a):
        return (
            a.max(),
            a.argmin(),
            max(a),
            max(a[1], a[0]),
            min(a[0], a[1]),
            np.minimum(a, 1),
            np.fmax(a, 1),
            np.sign(a),
        )

    assert_as_cpython(f, (np.array([2.0, np.nan, 3.0, np.nan]),), (np.array([np.nan, 0.0]),))


def test_an_element_must_fit():
    def f(a, x):
        a[0] = x

    values = (127, 128, np.int64(300), -1, 2.9, -1e9, math.nan)
    assert_as_cpython(f, *((np.zeros(1, dtype), x) for dtype in (np.int8, np.uint8) for x in values))


def test_slices_at_every_size(target):
    def f(a, lo, hi):
        a[1:-1] += 1
        a[lo:hi] *= 2
        a[hi:lo:-2] = 0
        return len(a[lo:hi:3])

    bounds = [(0, 0, 0), (1, 0, 5), (9, -4, -1), (9, 7, 2)]
    assert_as_cpython(f, *((fractions(n), lo, hi) for n, lo, hi in bounds), target=target)


def test_slices_that_data_bounds(target):
    def f(a, starts):
        out = np.zeros(len(starts) - 1)
        for i in range(len(out)):
            part = a[starts[i] : starts[i + 1]] * 2
            out[i] = part.sum() + np.dot(part, part)
        return out, a[starts[1] :]

    assert_as_cpython(f, (fractions(9), np.array([0, 3, 3, -1, 99, 2])), target=target)


def test_assignment_reads_before_it_writes(target):
    def f(a, m):
        a[1:] = a[:-1]
        a[:] = a[::-1] + a[0]
        a[:-1] += a[1:]
        m += m.T
        m[0] = m @ m[0]
        old = a + 1
        a[0] = 7
        m[0, 0], m[1, 1] = m[1, 1], m[0, 0]
        np.multiply(a[::-1], 2, out=a)
        return old

    assert_as_cpython(f, (fractions(6), fractions(3, 3)), target=target)


def test_an_expression_needs_no_temporary():
    def f(u, v):
        v[1:-1] = (u[:-2] - 2 * u[1:-1] + u[2:]) * np.exp(-u[1:-1])
        v[0::2] = v[1::2]

    knl = kg.jit(f).kernel(fractions(10), fractions(10))
    assert (len(knl.instructions), dict(knl.temporary_variables)) == (2, {})


def test_a_dead_array_lends_its_memory():
    def f(a):
        first = a * 2
        a[:] = first + first[::-1]
        second = a * 3
        a[:] = second - second[::-1]

    assert "in the memory of first" in assert_as_cpython(f, (fractions(9),)).explain()


def test_a_length_of_one_broadcasts_whenever_it_comes():
    assert_as_cpython(
        lambda a, b: a + b, *((fractions(n), fractions(m)) for n, m in [(3, 3), (1, 4), (4, 1), (2, 3), (0, 1)])
    )


@pytest.mark.parametrize("view", [np.asfortranarray, lambda m: m[::-1, ::2], lambda m: np.array(m[0, 0])])
def test_any_strides(view, target):
    def f(m):
        m += 1
        return m.sum()

    assert_as_cpython(f, lambda: (view(fractions(4, 6)),), target=target)


def test_a_returned_view_is_a_view():
    a = fractions(4, 6)
    same, part, flat = kg.jit(lambda m: (m, m[1:, ::-2].T, m.reshape(-1)))(a)
    assert same is a
    part[0, 0], flat[1] = 5, 6
    assert (a[1, 5], a[0, 1]) == (5, 6)


def test_a_reshape_that_may_be_a_copy_is_not_written():
    def f(m):
        m.reshape(-1)[0] = 9

    assert_as_cpython(f, (M,))
    assert "copy()" in error_of(kg.jit(f, target="reference"), M.copy()[:, ::2])
    assert_as_cpython(f, lambda: (M.copy()[:, ::2],))


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x, x),
        lambda x: (x[1:], x[:-1]),
        lambda x: (x[:-3], x[3:]),
        lambda x: (x[::-1], x),
        lambda x: (x[::2], x[1::2]),
        lambda x: (x[:6], x[::2]),
    ],
)
def test_arguments_that_overlap(views, target):
    def f(out, a):
        for i in kg.prange(len(out)):
            out[i] = 2 * a[i] + 1
        out[1:] += a[:-1]
        return a[1:]

    assert_as_cpython(f, lambda: (fractions(12), fractions(12)), lambda: views(fractions(12)), target=target)


def test_overlap_that_would_race_runs_in_order_and_says_so():
    @kg.jit
    def f(out, a):
        for i in kg.prange(len(out)):
            out[i] = a[i] + 1

    x = fractions(9)
    assert "threads" in f.explain(x, x)
    assert "its arguments overlap" in f.explain(x[1:], x[:-1])
    assert "element by element" in f.explain(x.view(np.int64), x)


def test_an_array_whose_length_data_decides(target):
    def f(a):
        a += 1
        count = 0
        for x in a:
            count += x > 1.2
        kept = np.empty(count)
        for x in a[::-1]:
            if x > 1.2:
                count -= 1
                kept[count] = x
        return kept

    assert_as_cpython(f, (fractions(0),), (fractions(100),), (fractions(5),), target=target)


def test_affine_indices_are_checked_and_others_on_request():
    def f(a, where):
        for i in range(len(where)):
            a[i] += 1
            a[where[i]] += 10

    assert_as_cpython(f, (np.zeros(2), np.array([1, -2, 0])))
    assert_as_cpython(f, (np.zeros(3), np.array([1, 3, 0])), (np.zeros(3), np.array([-4])), boundscheck=True)


def listed(m, n):
    out = np.zeros((2, 2), np.uint8)
    out[1] = 1, n
    return out


@pytest.mark.parametrize(
    "f",
    [
        lambda m, n: np.full(3, n, np.uint8),
        lambda m, n: np.array([1, n], np.uint8),
        lambda m, n: np.array([2**60 + n, 0.5], np.int64),
        lambda m, n: np.array([[2**63 + 1, n]], np.uint64),
        listed,
    ],
)
def test_each_number_is_converted_to_the_dtype_of_a_new_array(f):
    assert_as_cpython(f, (M, 3), (M, 300))


def changes_what_it_gets(m, n):
    np.clip(m, None, None)[0] = 2
    m.conj()[1] = 3
    np.float64(m)[2] = 4
    np.float32(m)[3] = 5


def raises_to_powers_in_place(m, n):
    a = np.arange(len(m))
    a **= a + n
    return a


@pytest.mark.parametrize(
    "f",
    [
        changes_what_it_gets,
        raises_to_powers_in_place,
        lambda m, n: (np.transpose(((1, 2), (3, n))), np.real((n, 2j)), np.imag((n, 2)), np.transpose(n)),
        lambda m, n: (np.expand_dims((n, 1), 0), np.expand_dims(m, (0, -2)), np.expand_dims(n, 0)),
        lambda m, n: np.add(m, 1, out=(m,)),
        lambda m, n: (np.clip(m, 0.2, 0.7, out=m), m.clip(min=0.3), np.clip(m, max=0.5)),
        lambda m, n: np.clip((255 * m).astype(np.uint8), n, 300),
        lambda m, n: m.reshape(n, 7),
        lambda m, n: 2 ** (np.arange(len(m)) + n),
        lambda m, n: n ** (m * 3 * n).astype(int),
    ],
)
def test_the_corners_of_numpys_functions(f):
    assert_as_cpython(f, (M, 5), (M, -1))


@pytest.mark.parametrize(
    "f",
    [
        lambda n: (math.gcd(n, 12), math.lcm(-4, n), math.gcd(np.int32(n % 99), 0)),
        lambda n: math.isqrt(n),
        lambda n: math.factorial(n % 21) + math.factorial(min(n, 3)),
        lambda n: (math.isclose(n, 18 + 1e-9), math.isclose(n, 1, abs_tol=1), math.isclose(n, math.inf)),
        lambda n: (cmath.phase(n + 1j), cmath.polar(n), cmath.rect(n, 2), cmath.isnan(n * 1j), np.angle(V + n * 1j)),
        lambda n: (np.ndim(n), np.ndim(M)),
    ],
)
def test_the_rest_of_math(f):
    assert_as_cpython(f, (0,), (18,), (-7,), ((2**30 + 1) ** 2 - 1,))


def test_trace_at_every_offset(target):
    calls = [(a, k) for a in (M, M[:0]) for k in (0, 1, 4, 7, -2, -9)]
    assert_as_cpython(lambda a, k: np.trace(a, offset=k), *calls, target=target)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int64, np.float32, np.complex64])
def test_trace_has_numpys_type(dtype):
    assert_as_cpython(lambda a: (np.trace(a), np.trace(a.T, 9)), (np.full((3, 4), 100).astype(dtype),))


def test_the_corners_of_trace():
    calls = (V, 0), (M, 2**31), (np.full((3, 3), 2**62), 0), (fractions(3, 4, 2), 1)
    assert_as_cpython(lambda a, k: np.trace(a, k), *calls)
    assert "dtype" in error_of(kg.jit(lambda a: np.trace(a, dtype=int)), M)


def test_swapaxes_gives_a_view(target):
    def f(a):
        a.swapaxes(0, -1)[1, 2] = 7
        return np.swapaxes(a, axis1=1, axis2=2) + 1, a.swapaxes(1, 1).shape, np.swapaxes(a, 0, 1).ravel()

    assert_as_cpython(f, (fractions(2, 3, 4),), target=target)


def test_the_corners_of_swapaxes():
    assert_as_cpython(lambda v, n: (v.swapaxes(0, 0), np.swapaxes(((1, 2), (3, n)), 0, 1)), (V, 4))
    a = fractions(2, 3, 4)
    swapped = kg.jit(lambda a: a.swapaxes(0, 2))(a)
    assert np.shares_memory(swapped, a)
    assert swapped.strides == a.swapaxes(0, 2).strides
    assert "must be a constant" in why_no_kernel(lambda a, k: np.swapaxes(a, 0, k), M, 1)
    assert "out of bounds" in why_no_kernel(lambda a: a.swapaxes(0, 2), M)


def test_a_stand_in_is_blamed_on_its_call():
    assert f"{__file__}, line " in error_of(kg.jit(lambda x: math.lcm(x, 2)), 1.5)


def test_rounding_to_decimals_is_exact():
    def f(x):
        return round(x, 2), round(np.float64(x), 2), round(x, ndigits=0), round(int(x), 1)

    compiled = kg.jit(f)
    for x in (*(k / 1000 for k in range(-2995, 3000, 10)), 0.125, 1e17):
        assert compiled(x) == f(x)


def converts_without_a_copy(m, n):
    m.astype(np.float64, copy=False)[0] = 1
    m.astype(np.float32, copy=False)[1] = 1


@pytest.mark.parametrize(
    "f",
    [
        lambda m, n: (np.arange(1, n, step=2), np.arange(n, step=2), np.arange(start=2, stop=n), np.arange(1, stop=n)),
        lambda m, n: (np.eye(n, k=1), np.eye(2, n, 1 - n, int), np.identity(n, int), m.dtype.type(n)),
        converts_without_a_copy,
    ],
)
def test_the_usual_keywords(f):
    assert_as_cpython(f, (M, 5), (M, 0))


def test_sums_over_short_rows_backwards():
    def f(a):
        m, total = np.empty((len(a), 3)), 0.0
        m[:] = a[:, None] * np.arange(3)
        for i in range(len(m)):
            total += m[i, 2]
            total += m[i, 1]
            total += m[i, 0]
        return total

    assert_as_cpython(f, (fractions(37),))
    assert_as_cpython(lambda a: (m := a[:, None] * np.arange(3))[:, ::-1].sum() + m[0, 0], (fractions(37),))


@pytest.mark.parametrize("size", [0, 5])
def test_where_treats_an_int_that_does_not_fit_as_this_numpy_does(size):
    def choose(a, k):
        a[:] = np.where(a > 2, a, k)
        return np.where(k > 0, k, np.int8(1))

    assert_as_cpython(choose, *((np.arange(size, dtype=np.int8), k) for k in (7, -128, 128, -(2**63))))
