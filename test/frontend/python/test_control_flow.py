"""Branches, loops, exits and calls, against CPython."""

import math

import numpy as np
import pytest
from support import assert_as_cpython, error_of, fractions, why_no_kernel

import kernelgen as kg

VECTORS = [(fractions(n),) for n in (0, 1, 13)]


def test_break_continue_and_else(target):
    def f(a):
        total, skipped = np.float64(0), 0
        for i in range(len(a)):
            if a[i] < 0.3 or i == 2:
                skipped += 1
                continue
            total += a[i]
            if total > 2.5:
                break
        else:
            return total, -1
        return total, skipped

    assert_as_cpython(f, *VECTORS, target=target)


def test_nested_while_loops_with_a_return_inside(target):
    def f(limit, longest):
        n = 0
        while (n := n + 1) < limit:
            x, steps = n, 0
            while x != 1:
                x = x // 2 if x % 2 == 0 else 3 * x + 1
                steps += 1
                if steps > longest:
                    return n, x
        return None

    assert_as_cpython(f, (0, 5), (8, 10), (8, 20), target=target)


def test_a_while_loop_with_a_reduction_in_it_ends(target):
    def f(a):
        while np.sum(a * a) > 0.01:
            a *= 0.5

    assert_as_cpython(f, *VECTORS, target=target)


@pytest.mark.parametrize("step", [1, 3, -1, -4, 0])
def test_any_step(step):
    def f(start, stop, steps):
        fixed = from_data = 0
        for i in range(start, stop, step):
            fixed = 3 * fixed + i
        for i in range(start, stop, steps[0]):
            from_data = 3 * from_data + i
        return fixed, from_data

    assert_as_cpython(f, *((start, stop, np.array([step])) for start, stop in [(2, 11), (11, -2), (4, 4)]))


def test_a_step_that_is_an_argument_has_few_versions():
    def f(a, step):
        for i in range(0, len(a), step):
            a[i] += step

    compiled = assert_as_cpython(f, *((fractions(20), step) for step in range(1, 10)))
    assert compiled.kernel(fractions(20), 17) is compiled.kernel(fractions(20), 18)


def test_enumerate_zip_reversed_and_ndindex():
    def f(a, b, m):
        total = 0.0
        for k, (x, y) in enumerate(zip(a, reversed(b), strict=False), 3):
            total += k * x - y
        for index in np.ndindex(m.shape):
            m[index] += index[0] - total
        for i, row in enumerate(m):
            for j, _ in np.ndindex(2, len(row)):
                row[j] *= i
        for di, dj in ((0, 1), (1, 0), (1, 1), (0, 0), (-1, -1)):
            m[di, dj] += dj

    assert_as_cpython(f, (fractions(5), fractions(3), fractions(3, 4)), (fractions(0), fractions(3), fractions(2, 2)))


def test_swaps_and_rotations(target):
    def f(n):
        a, b, c = 1, 2, 3
        pair = (0, 1)
        for _ in range(n):
            a, b, c = b, c, a + b
            pair = (pair[1], pair[0] + pair[1])
        return a, b, c, pair

    assert_as_cpython(f, (0,), (7,), target=target)


def test_arrays_swap_and_are_bound_again(target):
    def f(u, v, steps):
        w = u
        for _ in range(steps):
            v[1:-1] = 0.5 * (u[:-2] + u[2:])
            u, v = v, u
            w = w[::-1] + u
        return u, w

    assert_as_cpython(f, *((fractions(7), fractions(7, seed=1), steps) for steps in (0, 1, 4)), target=target)


def test_a_view_outlives_its_iteration():
    def f(m):
        previous = m[0]
        for row in m[1:]:
            row += previous
            previous = row
            if row[0] > 1.5:
                break
        return previous

    assert_as_cpython(f, (fractions(1, 3),), (fractions(9, 3),))


def test_short_circuits_guard_their_right_side():
    def f(a, i, x):
        return 0 <= i < len(a) and bool(a[i] > 0.1), x or 2.5, not (i and 1 // i), i in (1, 7)

    assert_as_cpython(f, *((fractions(3), i, x) for i, x in [(-1, 0.0), (0, 1.0), (7, 0.0)]))


def test_a_scalar_changes_its_type():
    def f(a):
        x = 1
        x = x / 2
        s = 0
        for value in a:
            s = s + value * x
        x = x > 0
        return s, x

    for dtype in (np.float32, np.int32, np.complex128):
        assert_as_cpython(f, (np.arange(5).astype(dtype),))


def test_a_large_int_is_not_cut_to_the_type_that_it_meets():
    def f(a):
        best = 10**18
        for x in a:
            if x < best:
                best = x
        return int(best)

    assert_as_cpython(f, (np.array([], np.int32),), (np.array([5, -3], np.int32),))


def test_an_unassigned_variable_raises_before_later_operands_run():
    def stored(a):
        a[0] = 5
        return 1

    def in_a_sum(a, n):
        for i in range(n):
            a[i] = 1
        return i + stored(a) // n

    def in_a_slice(a, n):
        for i in range(n):
            a[i] = 1
        return a[i : stored(a)].sum()

    def as_a_value(a, n):
        for i in range(n):
            a[i] = 1
        a[stored(a)] = i

    for function in (in_a_sum, in_a_slice, as_a_value):
        assert_as_cpython(function, (np.zeros(3), 0), (np.zeros(3), 2))


def test_an_unassigned_variable_raises():
    def f(a):
        for i in range(len(a)):
            if a[i] > 0.5:
                found = i
        return found

    assert_as_cpython(f, *VECTORS, (np.zeros(4),))


def test_raise_and_assert_stop_where_cpython_does(target):
    def f(a):
        assert len(a) != 1, "one is too few"
        for i in range(len(a)):
            if a[i] > 0.9:
                raise ValueError(f"element {i} is {a[i]:.2f}, {{too large}}")
            a[i] = -1

    compiled = assert_as_cpython(f, *VECTORS, target=target)
    with pytest.raises(ValueError, match=r"element 1 is 2.00, \{too large\}") as caught:
        compiled(np.array([0.0, 2.0]))
    assert f"line {f.__code__.co_firstlineno + 4}" in caught.value.__notes__[0]


def test_a_message_has_the_values_of_the_call():
    def f(n, width):
        if width:
            raise ValueError(f"bad {n:{width}d}")
        raise ValueError("bad %d of %s" % (n, width))  # noqa: UP031

    for width, message in ((0, "bad 7 of 0"), (3, "bad   7")):
        with pytest.raises(ValueError, match=message):
            kg.jit(f)(7, width)


def test_a_chain_of_comparisons_gives_the_bool_of_its_operands():
    def f(x):
        return 0 < x < 1, (0 < x < 1) + (0 <= x < 2 < x + 2)

    assert_as_cpython(f, *((kind(x),) for kind in (float, np.float64) for x in (-1, 0.5, 1.5)))


def test_a_value_is_read_before_its_target_assigns():
    def f(a, k):
        a[(k := 1)] = k

    assert_as_cpython(f, (fractions(3), 7))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: (1 // n, 1 % n, x / n),
        lambda x, n: n / x,
        lambda x, n: math.sqrt(x) + math.log(n + 1),
        lambda x, n: math.exp(1000 * x),
        lambda x, n: x**-1 + n**2,
        lambda x, n: int(x * math.inf),
        lambda x, n: 1 << n,
        lambda x, n: np.uint8(3) + n,
        lambda x, n: (np.float64(1) / x, np.int64(1) // n, np.sqrt(x)),
    ],
)
def test_python_numbers_raise_where_numpys_do_not(f):
    assert_as_cpython(f, (0.0, 0), (-1.0, -1), (0.5, 3), (1.0, 60))


def test_an_arithmetic_error_in_an_affine_nest_leaves_what_cpython_leaves():
    def f(a):
        for i in range(len(a)):
            a[i] = math.sqrt(a[i])

    with pytest.raises(ValueError, match="math domain error"):
        kg.jit(f)(a := np.array([4.0, -1.0, 9.0]))
    assert list(a) == [2, -1, 9]
    kg.jit(f, error_model="numpy")(a := np.array([-1.0]))
    assert np.isnan(a[0])


def test_an_arithmetic_error_stops_a_nest_that_data_steers():
    def f(a, where):
        for i in range(len(where)):
            a[int(math.sqrt(where[i]))] = 1

    assert_as_cpython(f, (np.zeros(4), np.array([1.0, -1.0, 9.0])))


def scaled(x, factor=2, *, offset=0.5):
    if x < 0:
        return -x
    return x * factor + offset


@kg.jit
def first_above(a, limit):
    for i, x in enumerate(a):
        if x > limit:
            return i
    return -1


def test_calls_with_defaults_keywords_and_early_returns(target):
    def f(a, function, out=None):
        def twice(x):
            return function(function(x), offset=a[0])

        if out is None:
            out = np.empty_like(a)
        for i in range(len(a)):
            out[i] = twice(a[i] - 0.5) + first_above(a, limit=a[i]) + (lambda: i)()
        return out

    assert_as_cpython(f, (fractions(5), scaled), (fractions(5), scaled, np.zeros(5)), target=target)


def neighbours(i, j, n):
    seen = 0
    for di in (-1, 0, 1):
        if 0 <= i + di < n:
            seen += 1
            yield i + di, j
    if seen == 3:
        return
    yield from pairs(j)


def pairs(j):
    while j:
        j -= 1
        yield 0, j


def test_generators(target):
    def f(m):
        total = np.float64(0)
        for i in range(len(m)):
            for k, (p, q) in enumerate(neighbours(i, 2, len(m))):
                if k == 1:
                    continue
                if m[p, q] > 0.9:
                    break
                total += (k + 1) * m[p, q]
            else:
                total *= 2
        return total

    assert_as_cpython(f, (fractions(1, 3),), (fractions(6, 3),), target=target)


def test_a_conflict_of_types_shows_both_assignments():
    def f(a, flag):
        x = 1.5
        if flag:
            x = a
        return x

    message = why_no_kernel(f, fractions(3), True)
    assert all(text in message for text in ("'x'", "x = 1.5", "x = a", "float64[:]", __file__))


def factorial(n):
    return n * factorial(n - 1) if n else 1


def tries(a):
    try:
        return a[0]
    finally:
        a[0] = 1


def shrinks(a):
    while len(a):
        a = np.zeros(len(a) // 2)


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda a: [x for x in a], "a list comprehension is not supported"),  # noqa: C416
        (lambda a: print(a), "print is not supported"),
        (lambda a: np.sort(a), "numpy.sort is not supported"),
        (lambda a: np.sqr(a), "Did you mean 'sqrt'"),
        (lambda a: a[a > 0], "indexing with an array"),
        (lambda a: a[0, 0], "too many indices"),
        (lambda a: a[0.5], "an index must be an integer"),
        (lambda a: 1 if a else 0, "neither true nor false"),
        (lambda a: a.sum(where=True), "not supported with these arguments"),
        (lambda a: a.sum(axis=len(a)), "'axis' of .sum() must be a constant"),
        (lambda a: factorial(len(a)), "recursion is not supported"),
        (lambda a: pairs(3), "can only be consumed by `for`"),
        (lambda a: "abcd"[len(a)], "cannot be known in advance"),
        (lambda a: a.flags, "cannot be known in advance"),
        (lambda a: a[None].max(0, a), "not supported with `out`"),
        (tries, "try is not supported"),
        (shrinks, "'a' changes its shape"),
    ],
)
def test_the_refusals_of_a_kernel_give_file_line_and_reason(f, reason):
    message = error_of(kg.jit(f, target="reference"), a := np.zeros(3))
    assert reason in message
    assert f"{__file__}, line " in message
    assert not a.any()


def test_what_cannot_be_reached_is_not_refused():
    def f(a, verbose=None):
        if verbose is not None:
            print({"a": a})
        return a[0, 0] if a.ndim == 2 else a[0]

    assert_as_cpython(f, (fractions(2),), (fractions(2, 2),))


def test_a_view_that_shrinks_in_a_loop():
    def f(a, cuts):
        total = 0.0
        while len(a) > 1:
            total += a[0] + a.sum()
            a = a[1:] if a[0] > 0.5 else a[: len(a) - cuts[0]]
        return total, a

    assert_as_cpython(f, (fractions(19), np.array([2])))


def test_what_is_inlined(target):
    @kg.jit(inline="never")
    def steps(n, most=20):
        count = 0
        while n > 1 and count < most:
            n = 3 * (n % 1000) + 1 if n % 2 else n // 2
            count += 1
        return count

    @kg.jit(inline="never")
    def inverse(x):
        return 1 / x

    def long(x, y):
        for _ in range(3):
            x, y = x * y - x * x + 0.5 * y - 0.25 * x * y * y + x - y, y * y - x * y + 0.125 * x - y * x * x + y - x
            x, y = x * y - x * x + 0.25 * y - 0.5 * x * y * y + x - y, y * y - x * y + 0.125 * y - y * x * x + y - x
        return x if x > y else y + steps(7)

    def f(a):
        for i in kg.prange(len(a)):
            a[i] = long(a[i] / 9, 0.1) + long(0.1, a[i] / 9) + steps(i) + inverse(i + 1)

    text = assert_as_cpython(f, (fractions(9),), target=target).annotate()
    assert all(
        fate in text for fate in ("steps is called", "long is inlined", "long is called", "inverse is inlined, since")
    )


def doubled(x):
    return 2 * x


def test_a_function_under_another_name():
    def f(a):
        g, _ = np.sqrt, None
        h = doubled
        return h(g(a))

    assert_as_cpython(f, (fractions(3),))


def test_an_array_without_axes_is_true_or_false():
    assert_as_cpython(lambda z: 1 if z else 2, (np.array(0.0),), (np.array(0.5),))
