"""Variables whose type depends on the path, and NumPy's warning for integer scalars that overflow."""

import itertools
import math
import warnings

import numpy as np
import pytest
from support import assert_as_cpython, assert_hosted, error_of

import kernelgen as kg


def outcome(function, args):
    args = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
    try:
        with np.errstate(all="ignore"):
            result = function(*args)
    except ArithmeticError as error:
        return type(error)
    parts = [*(result if isinstance(result, tuple) else [result]), *args]
    return [[*map(value_of, part.flat)] if isinstance(part, np.ndarray) else value_of(part) for part in parts]


def value_of(number):
    number = number.item() if isinstance(number, np.generic) else number
    return "nan" if number != number else number


def assert_same_values(function, *calls, **options):
    """A result of a loop comes in one type for all paths, so only its value is compared, and exactly."""
    compiled = kg.jit(function, **options)
    for call in calls:
        assert outcome(compiled, call) == outcome(function, call), call
    return compiled


BYTES = np.array([0, 200, 7, 255, 0], np.uint8)


def test_a_constant_keeps_its_type_where_paths_meet(target):
    def f(a, out):
        for i in range(len(a)):
            left = a[i - 1] if i > 0 else 0
            out[i] = left - 1

    assert_as_cpython(f, (BYTES, np.zeros(5, np.int64)), (BYTES, np.zeros(5)), target=target)
    assert_as_cpython(lambda a, i: (a[i - 1] if i > 0 else 0) - 1, (BYTES, 0), (BYTES, 1), (BYTES, 2), target=target)
    assert_as_cpython(lambda a: max(a[0], 200) + 100, *((BYTES[k:],) for k in range(4)), target=target)


def test_a_python_float_is_not_rounded_where_paths_meet(target):
    def f(a, c):
        x = 1e300
        if c:
            x = a[0]
        return x, x / 1e299, x > 1e39, math.log(x)

    assert_as_cpython(f, *((np.float32([1.5]), c) for c in (False, True)), target=target)


USES = [
    lambda x, y: x - 1,
    lambda x, y: x * y,
    lambda x, y: y / x,
    lambda x, y: (x + x, -x, abs(x)),
    lambda x, y: (x < y, x == 0.1, not x),
    lambda x, y: min(x, y) * 200,
    lambda x, y: (int(x), float(x), isinstance(x, int)),
    lambda x, y: sum((x, y, 100)),
    lambda x, y: divmod(x, 3),
]


@pytest.mark.parametrize(
    ("python", "dtype"), [(0, "u1"), (-100, "i1"), (300, "u1"), (2**31, "i8"), (0.1, "f4"), (0.0, "f8"), (3, "f4")]
)
def test_operations_on_either_case(python, dtype):
    for use in USES:

        def f(a, given, k):
            x = a[0] if k[0] == 0 else python
            other = given if k[0] == 1 else a[1]
            return use(x, 3), use(other, x)  # noqa: B023

        assert_same_values(f, *((np.array([100, 0], dtype), python, np.array([k])) for k in range(3)))


def test_an_int_that_meets_a_float_is_not_rounded():
    def f(n, c):
        x = n if c else 0.5
        return x + 1, x == 2.0**53, x

    assert_as_cpython(f, (2**53 + 1, True), (2**53 + 1, False))


def test_items_of_a_tuple_keep_their_types():
    def f(a, out):
        for k, x in enumerate((0, a[0], 2.5)):
            out[k] = x - 1
        return (0, a[0])[int(a[0])] - 1

    assert_same_values(f, (BYTES, np.zeros(3)))


@pytest.mark.parametrize("loop", [range, kg.prange])
def test_a_variable_that_no_iteration_changed(loop):
    def mean(a):
        s = 0.0
        for i in loop(len(a)):
            s += a[i]
        return s / len(a)

    def least(a):
        best = 1e300
        for i in loop(len(a)):
            best = min(best, a[i])
        return best

    def below_the_largest(a):
        best = 0
        for i in loop(len(a)):
            best = max(best, a[i])
        return best - 1

    def positive(a, start):
        s = start
        for i in loop(len(a)):
            if a[i] > 0:
                s += a[i]
        return s - 1

    floats = [(np.float32(values),) for values in ([], [1, 2], [np.inf])]
    for function in (mean, least):
        assert_same_values(function, *floats)
    assert_same_values(below_the_largest, (BYTES,), (BYTES[:1],), (BYTES[:0],))
    calls = itertools.product([BYTES, BYTES[:1], np.float32([0]), np.float32([2])], [0, 300, 0.1])
    assert_same_values(positive, *(call for call in calls if call[0].dtype == "f4" or call[1] != 0.1))


def test_common_idioms_carry_no_type_through_their_loops():
    def f(a, out):
        for i in range(len(a)):
            s, best = 0, 0.0
            for j in range(a.shape[1]):
                s += a[i, j]
                best = max(best, a[i, j])
            out[i] = math.sqrt(s / a.shape[1] + 1e-5) + best * 0.5

    a = np.float32([[1, 2, 6], [0, 0, 0]])
    kernel = assert_as_cpython(f, (a, np.zeros(2, np.float32))).kernel()
    assert {each.target for each in kernel.instructions if "j" in each.loops} == {"s", "best"}


def test_an_array_whose_dtype_would_depend_on_the_path():
    def f(a, b, c):
        return a * (b[0] if c else 2)

    assert_as_cpython(f, (BYTES, BYTES[2:], True), (BYTES, BYTES[2:], False), (BYTES, np.int32([300]), True))
    assert "dtype depends on the path" in assert_hosted(f, (BYTES, np.int32([300]), False))
    assert "would be uint8[:]" in error_of(kg.jit(f, target="reference"), BYTES, np.int32([300]), False)


@pytest.mark.parametrize("make", [lambda x, y: np.array([x, y]), lambda x, y: np.full(2, x)])
def test_a_new_array_whose_dtype_would_depend_on_the_path(make):
    def f(a, c):
        return make(3 if c else a[0], a[1]) - 4

    assert_hosted(f, (BYTES, False), (BYTES, True))
    compiled = assert_as_cpython(f, (BYTES, False), target="reference")
    assert "would be int64[:]" in error_of(compiled, BYTES, True)


def store_element(b):
    b[0] = 2.5


def store_into_view(b):
    b[::-1][:1] = 2.5


def store_by_fill(b):
    b.fill(2.5)


def store_into_rows(b):
    for row in b.reshape(1, 2):
        row[1] = 2.5


@pytest.mark.parametrize("make", [lambda x: np.array([x, x]), lambda x: np.full(2, x), lambda x: np.arange(2) + x])
@pytest.mark.parametrize("store", [store_element, store_into_view, store_by_fill, store_into_rows])
def test_a_store_truncates_on_the_path_where_an_array_is_of_integers(make, store):
    def f(a, c):
        b = make(a[0] if c else 0).copy()
        store(b)
        return b.sum()

    assert_hosted(f, (np.ones(1), False), (np.ones(1), True))
    assert "would be int64[:]" in error_of(kg.jit(f, target="reference"), np.ones(1), False)


def test_a_returned_array_has_the_dtype_of_its_path():
    def f(a, k):
        s = 0
        for x in a:
            if x > 0:
                s += x
        return np.array([s, s]), k * s

    assert_hosted(f, *((np.full(n, x), np.arange(3)) for n in (0, 1, 7) for x in (-0.5, 0.5)))


def test_an_array_that_only_carries_values_stays_in_the_kernel():
    def f(a, out):
        for i in kg.prange(len(a)):
            x = a[i] if a[i] > 0 else 0
            out[i] = np.array([x, -x])
            out[i] += np.full(2, x)
        return out

    compiled = assert_as_cpython(f, (np.array([1.5, -2.0, 0.25]), np.zeros((3, 2))))
    assert "host program" not in compiled.explain()


def test_two_of_numpys_types_meet():
    assert_as_cpython(
        lambda a, b, c: (a[1] if c else b[0]) * 200, *((BYTES, np.float32([3]), c) for c in (True, False))
    )


def test_the_sum_of_nothing_is_pythons_zero():
    assert_same_values(lambda a: (sum(a) - 1, sum(a) / len(a)), (BYTES[:2],), (BYTES[:0],), (np.float32([]),))
    assert_same_values(lambda a: sum(a) - 1, (BYTES[:1],), (BYTES[:0],))


def warnings_of(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*args)
    return value_of(result), {(each.category, str(each.message), each.lineno) for each in caught}


@pytest.mark.parametrize("loop", [range, kg.prange])
def test_a_narrow_sum_warns_as_numpy_does(loop, target):
    def f(a):
        s = 0
        for i in loop(len(a)):
            s += a[i]
        return s

    compiled = kg.jit(f, target=target)
    others = [("i2", -200), ("i4", 2**30), ("i4", 5)] if target == "c" else []
    for (dtype, value), n in itertools.product([("u1", 200), *others], (1000, 1000, 1, 0)):
        assert warnings_of(compiled, a := np.full(n, value, dtype)) == warnings_of(f, a)


@pytest.mark.parametrize("loop", [range, kg.prange])
def test_a_python_int_in_a_narrow_sum_must_fit(loop):
    def f(a):
        s = 0
        for i in loop(len(a)):
            s += a[i] if a[i] > 100 else -1
        return s

    assert_same_values(f, (BYTES,), (BYTES[:1],), (BYTES[1:2],), (BYTES[1:3],))


def test_a_start_that_does_not_fit_raises_before_later_stores():
    def f(a, out):
        s = -2
        for i in range(len(a)):
            s += a[i]
            out[i] = 1

    assert_as_cpython(f, (BYTES, np.zeros(5)))


def blur(a):
    out = np.zeros(len(a))
    for i in range(1, len(a)):
        out[i] = (a[i - 1] + a[i]) // 2
    return out.sum()


def running_product(a):
    p = 1
    for x in a:
        p *= x
    return p


@pytest.mark.parametrize(
    "function",
    [
        blur,
        running_product,
        lambda a: a[0] * a[1],
        lambda a: a[0] - a[1],
        lambda a: -a[0],
        lambda a: sum(a),
        lambda a: a[0] + a[0] + a[1],
        lambda a: a[1] + a[1] + a[0],
    ],
)
def test_other_scalar_operations_warn(function):
    compiled = kg.jit(function)
    for a in (np.uint8([0, 0]), np.uint8([100, 200]), np.int8([-128, 3]), np.int16([5, 3])):
        assert warnings_of(compiled, a) == warnings_of(function, a)


def test_the_warning_follows_errstate():
    compiled = kg.jit(lambda a: a[0] + a[0])
    with np.errstate(over="ignore"):
        assert compiled(np.int64([2**62])) == -(2**63)
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        compiled(np.int64([2**62]))


def test_a_window_of_bytes_warns_and_a_product_of_matrices_has_no_flag():
    def windows(a, out):
        for i in range(len(a) - 1):
            for j in range(len(a) - 1):
                s = 0
                for k in range(2):
                    s += a[i + k, j]
                out[i, j] = s
        return out.sum()

    def product(a, out):
        for i in range(len(a)):
            for j in range(len(a)):
                s = 0
                for k in range(len(a)):
                    s += a[i, k] * a[k, j]
                out[i, j] = s

    a, out = np.full((3, 3), 200, np.uint8), np.zeros((3, 3))
    assert warnings_of(kg.jit(windows), a, out) == warnings_of(windows, a, out)
    assert "overflow" not in str(kg.jit(product).kernel(a, out))


def test_no_flag_where_ranges_rule_overflow_out():
    def f(a, out):
        for i in range(len(a)):
            out[i] = (a[i] >> 1) + (a[i] & 15) * 2

    assert "overflow" not in str(assert_as_cpython(f, (BYTES, BYTES)).kernel())


def _at(a, k):
    a[k] = 9
    return a[k - k + 1], a[k], (5, 6, 7)[k]


def _counted(a, k):
    total = 0
    for j in range(k, 3):
        total += j
    for j, _ in enumerate(a, k):
        total += j
    return total


def _sliced(a, k):
    a[k:] += 10
    return a[:k].sum(), a[::k].sum()


def _as_float(a, k):
    b = a * 1.0
    b[:2] = k, 1
    return (a * 1.0 + k)[0], np.full(2, k, np.float64)[0], b[0]


def _compared(a, k):
    hashes = np.array([1, 2**64 - 1, 2**64 - 2], dtype=np.uint64)
    return (hashes == k).sum(), np.greater(hashes, k).sum(), (k < a).sum()


def _as_unsigned(a, k):
    hashes = np.ones(2, np.uint64)
    hashes.fill(k)
    return hashes[0], (hashes[:1] >> 1 ^ k)[0]


@pytest.mark.parametrize("use", [_at, _counted, _sliced, _as_float, _compared, _as_unsigned])
def test_an_integer_that_is_a_uint64_on_one_path_and_negative_on_another(use):
    def beside_an_int(a, p, m):
        return use(a, p[0] if m > 0 else m)

    def beside_a_constant(a, p, m):
        return use(a, p[0] if m > 0 else -1)

    a, small, huge = np.arange(1, 4), np.array([1], np.uint64), np.array([2**64 - 1], np.uint64)
    calls = [(a, small, -1), (a, small, 1), *([] if use in (_at, _counted) else [(a, huge, 1)])]
    assert "host program" not in assert_same_values(beside_an_int, *calls).explain()
    assert_same_values(beside_a_constant, *calls)


def test_a_negative_int_in_a_tuple_is_not_stored_as_a_byte():
    def stored(a, i):
        a[:2] = a[i] if i > 0 else -1, 1

    def made(a, i):
        return np.array([a[i] if i > 0 else -1, 1], dtype=np.uint8)

    for function in (stored, made):
        assert_as_cpython(function, (BYTES, 1), (BYTES, 0))


def test_a_bad_index_is_reported_before_a_value_that_does_not_fit():
    def f(a, i, k):
        a[i] = -k or a[0]

    assert_as_cpython(f, *((BYTES, i, k) for i in (1, 9) for k in (0, 1)))
