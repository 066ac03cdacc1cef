"""`math`, `cmath`, powers, complex parts and extremes, at their special values."""

import cmath
import itertools
import math

import numpy as np
import pytest
from support import assert_as_cpython, error_of

import kernelgen as kg

INF, NAN = math.inf, math.nan
REALS = [0.0, -0.0, 0.5, -1.0, 1.0, -2.5, 3.0, 172.0, 710.0, 711.0, -1000.0, 1024.0, 1e-320, 1e308, INF, -INF, NAN]
PARTS = [0.0, -0.0, 1.0, -4.0, 800.0, -800.0, INF, -INF, NAN]
UNARY = "sqrt exp exp2 expm1 log log2 log10 log1p cbrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"


def assert_as_cpython_by_part(function, calls, **options):
    """Infinities and the kind of error must agree exactly. A number with a NaN part is a NaN, whatever the other."""
    compiled = kg.jit(function, **options)
    for call in calls:
        try:
            expected = complex(function(*call))
        except (ArithmeticError, ValueError) as error:
            with pytest.raises(type(error)):
                compiled(*call)
        else:
            found = complex(compiled(*call))
            parts = [[NAN, NAN] if cmath.isnan(z) else [z.real, z.imag] for z in (found, expected)]
            np.testing.assert_allclose(*parts, rtol=1e-12, atol=1e-300, err_msg=str(call))


@pytest.mark.parametrize("name", [*UNARY.split(), "gamma", "lgamma", "erf", "erfc", "fabs", "degrees"])
def test_math_raises_as_cpython_does(name):
    function = getattr(math, name)
    assert_as_cpython_by_part(lambda x: function(x), [(x,) for x in REALS])


@pytest.mark.parametrize("name", ["fmod", "remainder", "pow", "log", "hypot", "atan2"])
def test_math_of_two_numbers(name):
    function = getattr(math, name)
    assert_as_cpython_by_part(lambda x, y: function(x, y), itertools.product(REALS, repeat=2))


def test_float_powers(target):
    calls = [(x, y) for x in REALS for y in REALS if not (-INF < x < 0 and math.isfinite(y) and y % 1)]
    assert_as_cpython_by_part(lambda x, y: x**y, calls, target=target)
    assert_as_cpython_by_part(lambda x: math.cosh(x), [(x,) for x in REALS], target=target)


def test_float_powers_with_a_constant():
    for function in (lambda x: x**2, lambda x: x**-2, lambda x: 2**x):
        assert_as_cpython_by_part(function, [(x,) for x in REALS])


@pytest.mark.parametrize("name", ["sqrt", "exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh"])
def test_cmath_raises_as_cpython_does(name):
    function = getattr(cmath, name)
    assert_as_cpython_by_part(lambda x, y: function(complex(x, y)), itertools.product(PARTS, repeat=2))


def test_complex_powers_and_magnitudes():
    numbers = [0j, 1 + 1j, -2 + 0j, complex(1e200, 1e100)]
    assert_as_cpython_by_part(lambda z, w: z**w, itertools.product(numbers, [0j, 1j, -1 + 0j, 2.5 + 0j]))
    assert_as_cpython_by_part(lambda z: abs(z), [(complex(1.5e308, 1.5e308),), (complex(INF, 1),), (3 + 4j,)])


def test_a_complex_number_from_its_angle():
    assert_as_cpython_by_part(lambda r, phi: cmath.rect(r, phi), itertools.product(PARTS, repeat=2))


def test_complex_keeps_its_parts(target):
    def f(x, y):
        return complex(x, y), cmath.sqrt(complex(x, y))

    compiled = kg.jit(f, target=target)
    for pair in [(1.0, INF), (-4.0, -0.0), (-4.0, 0.0), (-0.0, -0.0), (INF, 1.0)]:
        assert repr(compiled(*pair)) == repr(f(*pair))
    assert_as_cpython(lambda z, w: (complex(z, w), complex(z, 2), complex(3, w)), (1 + 2j, 3 + 5j), target=target)


@pytest.mark.parametrize("extreme", [min, max])
def test_either_order_of_an_extreme_with_nans(extreme, target):
    def term_first(a, k):
        for i in kg.prange(len(a)):
            k = extreme(a[i], k)
        return float(k)

    def term_last(a, k):
        for i in kg.prange(len(a)):
            k = extreme(k, a[i])
        return float(k)

    def with_a_store(a, k):
        out = np.empty_like(a)
        for i in kg.prange(len(a)):
            out[i] = 2 * a[i]
            k = extreme(out[i], k)
        return float(k)

    arrays = [[], [3, 1, 2], [1, NAN, 5], [9, NAN, 5], [1, 5, NAN], [NAN, 1, 5], [NAN]]
    for function in (term_first, term_last, with_a_store) if target == "c" else (term_first,):
        assert_as_cpython(function, *((np.array(a, float), k) for a in arrays for k in (4.0, NAN)), target=target)


def test_a_nan_whose_order_cannot_be_recovered():
    @kg.jit
    def f(u, v):
        k = 0.0
        for i in kg.prange(len(u)):
            k = max(abs(u[i] - v[i]), k)
            u[i] = v[i]
        return k

    assert f(np.array([1.0, 7.0]), np.zeros(2)) == 7
    assert "Put the variable first" in error_of(f, np.array([1.0, NAN, 5.0]), np.zeros(3))


def test_the_root_of_a_sum_of_squares_needs_no_check():
    def norms(a, start, out):
        for i in range(len(a)):
            total = 0.0
            for x in a[i]:
                total += x * x
            out[i] = 1 / math.sqrt(total / a.shape[1] + 1e-9)

    def from_a_start(a, start, out):
        for i in range(len(a)):
            total = start
            for x in a[i]:
                total += x * x
            out[i] = math.sqrt(total)

    def with_a_difference(a, start, out):
        for i in range(len(a)):
            total = 0.0
            for x in a[i]:
                total += x * x
                if x > 0.5:
                    total -= 9
            out[i] = math.sqrt(total)

    def without_an_offset(a, start, out):
        for i in range(len(a)):
            total = 0.0
            for x in a[i]:
                total += x * x
            out[i] = 1 / math.sqrt(total)

    call = np.array([[0.5, 0.25], [0, 0], [1, 0]]), -1.0, np.zeros(3)
    assert "checks as it runs" not in assert_as_cpython(norms, call).explain()
    for function in (from_a_start, with_a_difference, without_an_offset):
        assert "checks as it runs" in assert_as_cpython(function, call).explain()
