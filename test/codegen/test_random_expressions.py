"""Random expressions over all real dtypes. The interpreter computes them with NumPy's own scalars."""

import random as randomness

import numpy as np
import pytest
from support import random

import kernelgen as kg

DTYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64"]
BINARY = [*"++--**&|^<>%", "//", "<<", ">>", "==", "!=", ">=", "and", "or"]


def expression(rng, names, depth):
    if depth == 0:
        return rng.choice(
            [*(f"{name}[i]" for name in names * 3), f"{names[0]}[n-1-i]", "i", "n", "w", "3", "4", "0.5", "True"]
        )
    a, b, c = (expression(rng, names, rng.randint(0, depth - 1)) for _ in range(3))
    others = [
        f"-{a}",
        f"~{a}",
        f"not {a}",
        f"abs({a})",
        f"{a}**2",
        f"min({a}+0, {b})",
        f"{a} if {b} else {c}",
        f"{a}/4",
    ]
    casts = [f"float32({a})", f"bool({a})", f"floor({a})", f"{rng.choice(DTYPES[1:9])}({a} > 0)"]
    return f"({rng.choice([*(f'{a} {symbol} {b}' for symbol in BINARY), *others, *casts])})"


def try_expressions(seed, target):
    rng = randomness.Random(seed)
    names = [f"x_{dtype}" for dtype in rng.sample(DTYPES, 3)]
    inputs = {name: random(35, dtype=name[2:], seed=k) for k, name in enumerate(names)} | {"w": 5}
    data = [kg.GlobalArg(",".join(names), shape="n"), kg.ValueArg("w"), ...]
    lines, expected = [], []
    while len(lines) < 12:
        line = f"y{len(lines):02}[i] = {expression(rng, names, 3)}"
        knl = kg.make_kernel("{[i]: 0<=i<n}", line, data)
        try:
            kg.emit(kg.add_dtypes(knl, {name: name[2:] for name in names} | {"w": "int8"}))
            expected.append(kg.compile(knl, "reference")(**inputs))
        except kg.KernelgenError:
            continue
        lines.append(line)
    knl = kg.make_kernel("{[i]: 0<=i<n}", lines, data, options={"fma": False})
    for variant in (knl, kg.split_iname(knl, "i", 16, inner_tag="vec")) if target == "c" else (knl,):
        for line, actual, wanted in zip(lines, kg.compile(variant, target)(**inputs), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, err_msg=f"seed {seed}: {line}", strict=True)


@pytest.mark.parametrize("seed", [0, 1, 12, 13, 24, 56])
def test_random_expressions(compiled_target, seed):
    try_expressions(seed, compiled_target)
