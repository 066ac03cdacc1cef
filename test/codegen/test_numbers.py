"""Arithmetic against NumPy and CPython, in scalar and in vector code."""

import math

import numpy as np
import pytest
from support import assert_same, random, run

import kernelgen as kg

INTEGERS = [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64]


def check_against_numpy(target, expressions, environment=vars(np), **inputs):  # noqa: B008
    """One kernel for all expressions, which NumPy evaluates on the whole arrays."""
    lines = [f"<>{name} = {name}s[i]" for name, value in inputs.items() if np.ndim(value)]
    lines += [f"out{k:02}[i] = {expression}" for k, expression in enumerate(expressions)]
    knl = kg.make_kernel("{[i]: 0<=i<n}", lines)
    arguments = {name + "s" * np.ndim(value): value for name, value in inputs.items()}
    with np.errstate(all="ignore"):
        expected = [eval(expression, dict(environment), inputs) for expression in expressions]
    for variant in (knl, kg.tag_inames(knl, "i:vec")) if target == "c" else (knl,):
        results = run(variant, target, **arguments)
        for expression, actual, wanted in zip(expressions, results, expected, strict=True):
            try:
                assert_same(actual, wanted)
            except AssertionError as error:
                raise AssertionError(expression) from error


def pairs(values, dtype):
    a, b = np.meshgrid(*[np.array(values).astype(dtype)] * 2)
    return {"a": a.ravel(), "b": b.ravel()}


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_floor_and_wrap(target, dtype):
    limits = np.iinfo(dtype)
    values = [np.array(v).astype(dtype) for v in (limits.min, -7, -1, 0, 1, 3, 70, limits.max)]
    expressions = "a+b a-b a*b -a a//b a%b a/b a<<b a>>b a&b|3 a^~b abs(a) a**2 a**3"
    expressions += " a<<3 a>>2 a//4 a<b a!=b a*b//3 a*b%4 a>300 a>-1 0.5*a a+b-a*b"
    check_against_numpy(target, expressions.split(), **pairs(values, dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_floor_and_keep_their_type(target, dtype):
    values = [-np.inf, -7.5, -2, -0.0, 0.0, 0.1, 2, 7, np.inf, np.nan]
    expressions = "a+b a//b a%b a/b 0.1*a min(a,b) max(a,b) abs(a) a<=b isnan(a) isinf(a) isfinite(b)"
    expressions += " floor(a) a**2 a**-1 fmin(a,b) copysign(a,b) 2*a+1"
    environment = {**vars(np), "min": np.minimum, "max": np.maximum}
    check_against_numpy(target, expressions.split(), environment, **pairs(values, dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_math_functions(target, dtype):
    names = "sqrt exp log sin cos tan sinh cosh tanh arcsin acos atan asinh atanh"
    names += " exp2 expm1 log2 log10 log1p cbrt fabs ceil trunc rint"
    expressions = [f"{name}(a)" for name in names.split()] + [
        "atan2(a,b)",
        "hypot(a,b)",
        "a**b",
        "pow(a,2.5)",
        "fmod(a,b)",
    ]
    check_against_numpy(target, expressions, a=abs(random(21, dtype=dtype)), b=random(21, dtype=dtype, seed=1))


def test_functions_that_numpy_lacks(target):
    knl = kg.make_kernel(
        "{[i]: 0<=i<n}", "y[i] = erf(x[i]) + lgamma(x[i]) + fma(ldexp(x[i], 3), rsqrt(16), 1) + round(x[i])"
    )
    assert_same(
        run(knl, target, x=[0.5, 2.5]), [math.erf(x) + math.lgamma(x) + 2 * x + 1 + x + 0.5 for x in (0.5, 2.5)]
    )


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_numbers(target, dtype):
    expressions = "a+b-1 a*b a/b -a 2j*a a*r abs(a) real(a) imag(b) conj(a) exp(a)"
    expressions += " log(a) sqrt(a) sin(a) cos(a) tan(a) tanh(a) sinh(a) cosh(a) a**2 a**b a==b r+1j"
    inputs = {"a": random(9, dtype=dtype), "b": random(9, dtype=dtype, seed=1), "r": random(9, dtype=np.float32)}
    check_against_numpy(target, expressions.split(), **inputs)


@pytest.mark.parametrize(
    ("left", "right"),
    [(np.int8, np.uint8), (np.int32, np.float32), (np.int64, np.uint64), (bool, np.int16), (np.uint8, np.float32)],
)
def test_mixed_types(target, left, right):
    expressions = [
        "a+b",
        "b-a",
        "a*b+a",
        "a<b",
        "a==b",
        "float32(a)*b",
        "int32(b)+a",
        "(a>0)&(b>1)",
        "(a>0)+(b>1)",
        "(a>b)*1.5",
    ]
    check_against_numpy(target, expressions, a=random(37, dtype=left), b=random(37, dtype=right, seed=1))


@pytest.mark.parametrize("w", [3, 2.5, 1j, True, np.float64(2.5), np.int16(3)], ids=repr)
def test_python_scalars_are_weak(target, w):
    check_against_numpy(target, ["w*a", "b+w"], a=random(5, dtype=np.float32), b=random(5, dtype=np.int8), w=w)


def test_a_weak_integer_must_fit_what_it_meets(target):
    function = kg.compile(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] + w"), target)
    assert_same(function(x=np.ones(1, np.uint8), w=255), np.zeros(1, np.uint8))
    with pytest.raises(kg.KernelgenError, match="out of bounds for uint8"):
        function(x=np.ones(1, np.uint8), w=256)


def test_loop_variables_are_weak_against_floats_and_wide_against_integers(target):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "f[i] = x[i]*i/n\ng[i] = k[i] + 100*i\nh[i] = i*i*4611686018427387904")
    out = run(knl, target, x=np.ones(3, np.float32), k=np.ones(3, np.int8))
    assert_same(out.f, np.arange(3, dtype=np.float32) / 3)
    assert_same(out.g, [1, 101, 201])
    assert_same(out.h, [0, 2**62, 0])


def test_the_left_side_does_not_change_the_right(target):
    knl = kg.make_kernel(
        "{:}", "y = 2.5*w\nz = 0.5*v", [kg.GlobalArg("y", np.int32, shape=()), kg.ValueArg("v,w", np.int32), ...]
    )
    assert [part.item() for part in run(knl, target, w=10, v=16777217)] == [25, 8388608.5]


@pytest.mark.parametrize(
    "expression",
    ["x + (y + z)", "x + y + z", "a*b//c", "a*b%c", "a < b < c", "not a == b", "max(a if c else b, 1)",
     "-a**2", "2**-1*a", "a - (b - c)", "a/b/c",
     "a | b & c ^ 1", "a << 1 + 1", "c if a > b else b if a else 0", "a > 1 and b > 9 or c == 4"],
)  # fmt: skip
def test_precedence_is_pythons(target, expression):
    values = {"a": 3, "b": 5, "c": 4, "x": 1.0, "y": 1e20, "z": -1e20}
    knl = kg.make_kernel("{:}", f"out = {expression}")
    assert run(knl, target, **{name: values[name] for name in values if name in knl.arg_dict}) == eval(
        expression, values
    )


def test_types_settle_around_a_cycle(target):
    text = "<>s = 0 {id=start}\ns = s + a[i] {id=add, dep=start}\nout = s {dep=add}"
    assert_same(run(kg.make_kernel("{[i]: 0<=i<n}", text), target, a=np.full(3, 0.5, np.float32)), np.float32(1.5))


def test_sums_of_small_integers_widen(target):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "s = sum(i, a[i])\nt = sum(i, a[i] > 0)")
    assert [part.item() for part in run(knl, target, a=np.full(300, 100, np.int8))] == [30000, 300]


@pytest.mark.parametrize("tag", [None, "vec"])
def test_fma_can_be_turned_off(compiled_target, tag):
    knl = kg.tag_inames(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = a[i]*a[i] - b[i]"), {"i": tag})
    a = random(37)
    assert not kg.compile(knl, compiled_target, fma=False)(a=a, b=a * a).any()


def test_negative_powers_of_integers_are_fractions_or_errors(target):
    assert run(kg.make_kernel("{[i]: 0<=i<3}", "y[2**i] = 2**-i", [kg.GlobalArg("y", shape=5)]), target).tolist() == [
        0,
        1,
        0.5,
        0,
        0.25,
    ]
    function = kg.compile(kg.make_kernel("{:}", "y = 2**k"), target)
    assert function(k=3) == 8
    with pytest.raises(kg.ArgumentError, match="exponent"):
        function(k=-1)


def test_logic_on_arrays_gives_numpys_booleans(target):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = ~(a[i] > 0 and a[i] < 50)")
    assert_same(run(knl, target, a=[100, -100, 7]), [True, True, False])


def test_guarded_terms_in_an_unrolled_sum(compiled_target):
    knl = kg.split_iname(
        kg.make_kernel("{[j]: 0<=j<m}", "d = sum(j, a[j] if b[j] > 0 else 0)"), "j", 2, inner_tag="ilp"
    )
    a = np.arange(77)
    assert run(knl, compiled_target, a=a, b=a % 3) == a[a % 3 > 0].sum()


@pytest.mark.parametrize(("update", "total"), [("x[i] + x[i] + s[0]", 1 - 56 * 4), ("x[i] * x[i] * s[0]", 16**4)])
def test_terms_in_front_of_an_atomic_target_meet_in_their_own_type(target, update, total):
    knl = kg.tag_inames(kg.make_kernel("{[i]: 0<=i<n}", f"s[0] = {update} {{atomic}}"), "i:g.0")
    assert run(knl, target, x=np.full(4, 100, np.int8), s=np.ones(1, np.int32)).tolist() == [total]


def test_the_exponent_of_ldexp_saturates(compiled_target):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = ldexp(x[i], k[i])")
    found = kg.compile(knl, compiled_target)(x=np.ones(3), k=np.array([2**32, -(2**32), 3]))
    assert found.tolist() == [np.inf, 0, 8]


def test_complex_powers_of_zero_and_roots_of_infinity(compiled_target):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = a[i]**b[i]; z[i] = sqrt(a[i])")
    a, b = np.array([0, 0, 0, complex(1, np.inf)]), np.array([-1, 0, 2, 0], complex)
    y, z = kg.compile(knl, compiled_target)(a=a, b=b)
    np.testing.assert_array_equal(y, [complex(np.nan, np.nan), 1, 0, 1])
    assert z.tolist() == np.sqrt(a).tolist()
