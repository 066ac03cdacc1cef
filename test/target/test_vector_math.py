"""The math functions of vector loops: their accuracy, their special values, and their bits in a remainder."""

import math

import numpy as np
import pytest

import kernelgen as kg
from kernelgen.codegen.vectors.values import VECTOR_MATH
from kernelgen.target.vector_math.functions import ALGORITHMS

NAMES = sorted("pow" if name == "**" else name for name in VECTOR_MATH)
OF_TWO = ("pow", "hypot", "atan2")
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, 2, -3]
# In units in the last place. The reference for erf and erfc is only a double itself.
MOST_ERROR = {"erf": 2, "erfc": 6}


def samples(dtype):
    random, exponent = np.random.default_rng(0), np.finfo(dtype).maxexp
    near = [random.uniform(-reach, reach, 700) for reach in (1, 10, 800)]
    far = np.exp2(random.uniform(-exponent - 20, exponent - 1, 700)) * random.choice([-1, 1], 700)
    x = np.concatenate([*near, far, 1 + np.exp2(random.uniform(-50, 0, 300)), np.arange(300) * np.pi / 2])
    pairs = np.array(np.meshgrid(SPECIAL, SPECIAL)).reshape(2, -1)
    return np.concatenate([[x, random.permutation(x)], pairs], axis=1).astype(dtype)


def exact(name, x, y):
    if name.startswith("erf"):
        return np.array([getattr(math, name)(value) for value in x.tolist()], np.longdouble)
    return getattr(np, name)(*(each.astype(np.longdouble) for each in (x, y)[: 1 + (name in OF_TWO)]))


def test_each_function_has_an_algorithm():
    assert ALGORITHMS.keys() == VECTOR_MATH


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@np.errstate(all="ignore")
def test_accuracy_special_values_and_remainders(dtype):
    lines = [f"r[{k},i] = {name}(x[i]{', y[i]' * (name in OF_TWO)})" for k, name in enumerate(NAMES)]
    knl = kg.add_dtypes(kg.tag_inames(kg.make_kernel("{[i]: 0<=i<n}", lines), "i:vec"), {"x,y": dtype})
    assert "i runs as vectors" in kg.explain(knl)
    function, (x, y) = kg.compile(knl), samples(dtype)
    results = function(x=x, y=y)
    for name, actual in zip(NAMES, results, strict=True):
        expected = exact(name, x, y)
        rounded = expected.astype(dtype)
        is_ordinary, is_number = np.isfinite(rounded) & (rounded != 0), ~np.isnan(rounded)
        np.testing.assert_array_equal(actual[~is_ordinary], rounded[~is_ordinary], name)
        np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(rounded[is_number]), name)
        errors = (abs(actual - expected) / np.spacing(abs(rounded)))[is_ordinary]
        assert errors.max() <= MOST_ERROR.get(name, 1.1), name
    for n in (0, 1, 3):
        np.testing.assert_array_equal(function(x=x[:n], y=y[:n]), results[:, :n])
