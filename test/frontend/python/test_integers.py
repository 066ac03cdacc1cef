"""Python's integers under jit: CPython's value, or OverflowError."""

import itertools
import math
import operator

import numpy as np
import pytest
from support import assert_as_cpython

import kernelgen as kg

MASK = 2**64 - 1
LEAST, MOST = -(2**63), 2**63 - 1
EDGES = [0, 1, -1, 2, -2, 3, 62, 63, 64, 2**31, -(2**31), 3037000499, 3037000500, 2**32, 2**53 + 1, 2**62, MOST, LEAST]


def assert_value_or_overflow(compiled, *args):
    """Only a value that no int64 holds may raise OverflowError."""
    try:
        expected = compiled.py_func(*args)
    except (ArithmeticError, ValueError) as error:
        with pytest.raises(type(error)):
            compiled(*args)
        return
    try:
        found = compiled(*args)
    except OverflowError:
        assert not LEAST <= expected <= MOST, args
    else:
        assert (type(found), found) == (type(expected), expected), args


def thinned(calls, target):
    """Return all the calls for C, and a part of them for the targets on which a call is slow."""
    return list(calls)[:: 1 if target == "c" else 11]


OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.truediv]


def test_a_product_of_data(target):
    compiled = kg.jit(lambda a: int(a[0]) * int(a[1]), target=target)
    for pair in thinned(itertools.product(EDGES, repeat=2), target):
        assert_value_or_overflow(compiled, np.array(pair))


@pytest.mark.parametrize("function", [*OPERATORS, operator.lshift, operator.pow], ids=lambda f: f.__name__)
def test_operators_on_data(function):
    compiled = kg.jit(lambda a: function(int(a[0]), int(a[1])))
    counts = [0, 1, 2, 3, 31, 62, 63, 64, 65, 200]
    for pair in itertools.product(EDGES, EDGES if function in OPERATORS else counts):
        assert_value_or_overflow(compiled, np.array(pair))


@pytest.mark.parametrize(
    "function",
    [
        lambda a: -int(a[0]),
        lambda a: abs(int(a[0])),
        lambda a: int(a[0]) + 1,
        lambda a: 5 - int(a[0]),
        lambda a: int(a[0]) * -3,
        lambda a: int(a[0]) // -1,
        lambda a: int(a[0]) ** 3,
        lambda a: (-2) ** (int(a[0]) & 127),
        lambda a: 1 << (int(a[0]) & 127),
        lambda a: int(a[0]) << 3,
        lambda a: int(a[0]) + 2**63,
        lambda a: int(a[0]) * 10**20,
        lambda a: int(a[0]) % 2**64,
        lambda a: min(int(a[0]), 10**20),
        lambda a: max(int(a[0]), 10**20),
        lambda a: int(int(a[0]) < 2**70) + (int(a[0]) == 2**63) + (int(a[0]) > -(2**64)),
        lambda a: divmod(int(a[0]), -1)[0],
        lambda a: sum((int(a[0]), 1, -1, 1)) if a[0] != MOST else 0,
        lambda a: round(float(a[0])),
        lambda a: math.floor(a[0] * 1.5),
        lambda a: math.lcm(int(a[0]), 6),
    ],
)
def test_operators_with_a_constant(function):
    compiled = kg.jit(function)
    for value in EDGES:
        assert_value_or_overflow(compiled, np.array([value]))


def test_arguments_of_any_size():
    compiled = kg.jit(lambda a, b: a * b - b)
    for pair in [
        (3, 4),
        (2**30, 2**30),
        (2**40, 3),
        (2**40, 2**40),
        (-(2**47), 2**47),
        (2**63, 0),
        (5, -7),
        (2**62, 4),
    ]:
        assert_value_or_overflow(compiled, *pair)
    assert_as_cpython(lambda a: (a, a >> 1, a % 10, a / 3, a > 0, float(a)), (MASK,), (2**63,), (5,))
    for huge in (2**64, LEAST - 1):
        with pytest.raises(OverflowError, match="64 bits"):
            compiled(huge, 0)


def test_an_argument_past_64_bits_gives_its_low_ones():
    calls = [(3, (4, 5)), (2**70 + 9, (-(3**50), 5)), (1, (2, 3))]
    compiled = assert_as_cpython(lambda h, pair: ((h * 31 + pair[0]) & 0xFFFFFFFF, pair[1]), *calls)
    with pytest.raises(OverflowError, match="pair_1"):
        compiled(1, (2, 2**70))


def test_ranges_whose_ends_are_far_apart(compiled_target):
    def f(v):
        bits = 0
        for i in range(v[0], v[1], v[2]):
            bits ^= i
        for i in range(v[0], v[1]):
            return bits, i
        return bits, len(range(v[0], v[1], -(2**62)))

    calls = [
        (LEAST, MOST, 2**62),
        (MOST, LEAST, -(2**62)),
        (0, MOST, MOST - 1),
        (MOST, LEAST, 5),
        (9, 2, -3),
        (1, 1, 1),
    ]
    assert_as_cpython(f, *((np.array(each),) for each in calls), target=compiled_target)


def test_lengths_and_counts_that_do_not_fit():
    def last_number(a, start):
        number = 0
        for k, _ in enumerate(a, start):
            number = k
        return number

    for start in (MOST - 2, MOST - 1, LEAST):
        assert_value_or_overflow(kg.jit(last_number), np.zeros(3), start)
    assert_as_cpython(lambda n: len(range(-n, n)), (2**62 - 1,), (2**62,))


@pytest.mark.parametrize("start", [MOST - 1, MOST, np.uint64(MOST), np.uint64(MOST + 1), np.uint64(MASK)])
def test_a_count_from_a_huge_start_is_right_or_raises(start):
    def in_a_kernel(a, start):
        number = 0
        for k, _ in enumerate(a, start):
            number = k
        return number

    def on_the_host(a, start):
        return max([k for k, _ in enumerate(a, start)])

    def range_on_the_host(a, start):
        return max([range(start, 0, -1)[k] for k in range(len(a))])

    for function, length in itertools.product((in_a_kernel, on_the_host, range_on_the_host), (1, 2)):
        assert_value_or_overflow(kg.jit(function), np.zeros(length), start)


def test_the_bits_of_an_unsigned_integer_are_not_read_as_negative():
    a, huge = np.arange(3), np.uint64(MASK)
    assert_as_cpython(lambda a, i: (a[:i].sum(), math.isqrt(i)), (a, huge), (a, np.uint64(2)))
    arrays = (a - 1, a * 1e19, np.array([0, MASK - 1, MASK], np.uint64))
    assert_as_cpython(lambda a, i: (a < i, i >= a), *itertools.product(arrays, (MASK, MASK - 1)))
    for function in (
        lambda a, i: a[i],
        lambda a, i: len(range(i, 2)),
        lambda a, i: np.full(2, int(i)) + np.abs(int(i)),
    ):
        with pytest.raises((IndexError, OverflowError)):
            kg.jit(function)(a, huge)


def test_a_product_under_a_modulus(target):
    assert kg.jit(lambda a, b, m: a * b % m, target=target)(2**40, 2**40, 10**9 + 7) == 496641140

    def f(v):
        a, b, m = int(v[0]), int(v[1]), int(v[2])
        x = a * b
        x %= m
        return x, (a * b + a) % m, (a - b * b * 3) % m, a**3 % m, (a << 70) % m

    values = [0, -1, 7, 2**40, -(2**40) - 1, MOST, LEAST]
    assert_as_cpython(
        f, *((np.array(each),) for each in thinned(itertools.product(values, repeat=3), target)), target=target
    )


def test_pow_with_a_modulus(target):
    def f(v):
        return pow(int(v[0]), int(v[1]), int(v[2]))

    calls = itertools.product([0, 2, -3, 2**40 + 1, LEAST], [0, 5, -1, 10**18, LEAST], [0, 1, -7, 10, 2**61 - 1, LEAST])
    assert_as_cpython(f, *((np.array(each),) for each in thinned(calls, target)), target=target)


def fnv(data):
    h = 0xCBF29CE484222325
    for byte in data:
        h ^= int(byte)
        h = (h * 0x100000001B3) & 0xFFFFFFFFFFFFFFFF
    return h


def mix(z):
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & MASK
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) % 2**64
    return z ^ (z >> 31)


def splitmix(state, words, floats):
    for i in range(len(words)):
        state = (state + 0x9E3779B97F4A7C15) & MASK
        words[i] = z = mix(state)
        floats[i] = (z >> 11) * 2.0**-53 + z % 1000 + (z > 2**63) + z / 2**64
    return state


def rotate(x, k):
    return ((x << k) | (x >> (64 - k))) & MASK


def xoroshiro(state, n):
    s0, s1 = state[0].item(), int(state[1])
    total = 0
    for _ in range(n):
        total ^= (s0 + s1) & MASK
        s1 ^= s0
        s0, s1 = rotate(s0, 24) ^ s1 ^ ((s1 << 16) & MASK), rotate(s1, 37)
    state[0], state[1] = s0, s1
    return total - 2**64 if total >= 2**63 else total


def masked_late(data, mask):
    h = 5381
    for x in data:
        h = h * 33 + int(x)
    return h & mask, (h * h >> 20) % 2**32, ((h & 0xFFFFFFFF) * 0xD2511F53) >> 32


def test_code_that_uses_only_the_low_bits(target):
    data = np.random.default_rng(0).integers(0, 256, 37).astype(np.uint8)
    assert_as_cpython(fnv, (data,), (data[:0],), target=target)
    seeds = (42, 2**50, MASK - 5)
    assert_as_cpython(
        splitmix, *((s, np.zeros(n, np.uint64), np.zeros(n)) for s in seeds for n in (0, 9)), target=target
    )
    assert_as_cpython(xoroshiro, *((np.array([MASK - 1, 12345], np.uint64), n) for n in range(6)), target=target)
    assert_as_cpython(masked_late, (data, 2**31 - 1), target=target)


def test_a_negative_seed_serves_where_only_its_low_bits_do():
    def f(x, out):
        for i in range(len(out)):
            x = (6364136223846793005 * x + 1442695040888963407) % 2**64
            out[i] = x >> 33

    assert_as_cpython(f, (-5, np.zeros(5, np.int32)), (LEAST, np.zeros(5, np.int32)))


def test_an_unsigned_scalar_as_an_int():
    big = np.array([MASK, 5], np.uint64)
    assert_as_cpython(lambda a: (a[0].item(), int(a[0]) & 255, int(a[0]) // 3, int(a[1]) - 9, float(int(a[0]))), (big,))
    for function in (
        lambda a: int(a[0]) + 1,
        lambda a: -a[0].item(),
        lambda a: np.int64(int(a[0])),
        lambda a: a[int(a[0])],
    ):
        with pytest.raises((OverflowError, IndexError)):
            kg.jit(function)(big)


@pytest.mark.parametrize("loop", [range, kg.prange])
def test_accumulators(loop, target):
    def total(a):
        s = 0
        for i in loop(len(a)):
            s += int(a[i])
        return s

    def product(a):
        s = 1
        for i in loop(len(a)):
            s *= int(a[i])
        return s

    arrays = [
        [],
        [5],
        [2**62, 2**62 - 1],
        [2**62] * 2,
        [2**62] * 4,
        [LEAST, -1],
        [LEAST, 1],
        [3] * 39,
        [3] * 40,
        [2] * 2000,
    ]
    for function in (total, product) if target == "c" else (total,):
        compiled = kg.jit(function, target=target)
        for values in arrays:
            assert_value_or_overflow(compiled, np.array(values, np.int64))


def test_loops_that_grow_a_value():
    def fibonacci(n):
        a, b = 0, 1
        for _ in range(n):
            a, b = b, a + b
        return b

    def doubling(n):
        x = 1
        while n:
            x, n = 2 * x, n - 1
        return x

    for function in (fibonacci, doubling):
        compiled = kg.jit(function)
        for n in (0, 62, 63, 64, 91, 92, 200):
            assert_value_or_overflow(compiled, n)


def test_a_loop_that_only_an_overflow_could_end(target):
    def f(v):
        x = 1
        while x <= v[0]:
            x *= 2
        return x

    with pytest.raises(OverflowError):
        kg.jit(f, target=target)(np.array([MOST]))


def test_arithmetic_on_loops_and_sizes_alone():
    def powers(n):
        s = 0
        for i in range(n):
            if i**5 > 0:
                s = max(s, i**5)
        return s

    def steps(n, k):
        s = 0
        for _ in range(n):
            s += k
        return s

    for function, calls in (
        (lambda n: n * n * n * n, [(10,), (55108,), (55109,), (2**16,), (2**47,), (-3,)]),
        (lambda n: 1 if n * n * n > 0 else 0, [(5,), (2**21 - 1,)]),
        (lambda a, n: len(a) * n * 2**20, [(np.zeros(3), 5), (np.zeros(300), 2**40)]),
        (powers, [(10,), (6209,), (6210,), (100000,)]),
        (steps, [(10, 3), (2**16, 2**47), (2**16 - 1, 2**47)]),
    ):
        compiled = kg.jit(function)
        for call in calls:
            assert_value_or_overflow(compiled, *call)
    with pytest.raises(OverflowError):
        kg.jit(lambda n: 1 if n * n * n > 0 else 0)(2**22)


def test_counters_and_indices_have_no_test():
    def f(a, b, m):
        count = k = total = 0
        for i in range(len(a) // m):
            for j in range(m):
                count += a[i * m + j] > 0.5
                total += int(b[j]) * 3 + (i * j) % 7
                k = (k + 1) % 5
        n = 0
        while n < len(a):
            n += 2
        return count, k, total, n

    compiled = assert_as_cpython(f, (np.linspace(0, 1, 12), np.arange(4, dtype=np.uint8), 4))
    assert "64 bits" not in str(
        [way.value((), ()) for way in compiled._latest.lowered.exits.values() if way.error is OverflowError]
    )
    assert "estimate" not in str(compiled.kernel())


def test_an_int_is_not_rounded_to_be_compared(target):
    def f(n, x):
        return n == x, n != x, n < x, n <= x, x < n, x <= n, n == complex(x, 0)

    integers = [2**53 + 1, -(2**53) - 1, MOST, LEAST, MASK, 3]
    floats = [2.0**53, -(2.0**53), 2.0**63, -(2.0**63), 2.0**64, 3.0, math.nan, math.inf]
    assert_as_cpython(f, *itertools.product(integers, floats), target=target)
    assert_as_cpython(
        lambda x: (x == 2**53 + 1, x < 10**23, x < 2**64 + 1), (2.0**53,), (1e23,), (2.0**64,), target=target
    )


def test_a_quotient_of_ints_is_rounded_once(target):
    def f(a, b, out):
        for i in range(len(a)):
            out[i] = int(a[i]) / int(b[i])

    random = np.random.default_rng(0)
    a, b = (random.integers(LEAST, MOST, 301) >> random.integers(0, 12, 301) for _ in range(2))
    kg.jit(f, target=target)(a, b, out := np.zeros(301))
    assert out.tolist() == [x / y for x, y in zip(a.tolist(), b.tolist(), strict=True)]


def test_nested_while_loops_do_not_run_after_an_overflow():
    def f(n, k):
        step, outer, count = 1 + min(k + k, 0) % 2, 0, 0.0
        while outer < 6:
            outer += step
            inner = n
            while inner > 0:
                inner -= 1
                count += 1
        return count

    def g(n, k):
        limit, outer, count = min(k + k, 3), 0.0, 0.0
        while outer < limit:
            outer += 1
            inner = float(n)
            while inner > 0:
                inner -= 1
                count += 1
        return count

    for function in (f, g):
        compiled = kg.jit(function)
        assert compiled(3, 2) == function(3, 2)
        with pytest.raises(OverflowError):
            compiled(3, 2**63 - 1)


def test_a_magnitude_may_turn_negative_in_a_loop():
    def countdown(b):
        y = abs(int(b[0]))
        while y > 0:
            y -= 3
        return y

    assert_as_cpython(countdown, (np.array([7]),), (np.array([-9]),))
