"""Vector loops that make all checks at once, move neighbouring elements together, and keep elements in variables."""

import copy
from random import Random

import numpy as np
import pytest
from support import assert_as_cpython, assert_keeps_meaning, random

import kernelgen as kg


def random_body(rng):
    """Each iteration gathers, updates its own record over and over, and scatters. Values stay small integers."""

    def gathered():
        row, column = rng.choice(["ix[i,0]", "ix[i,1]", "ix[i,0] + 1"]), rng.choice(["", "ix[i,2] + "])
        return f"table[{row}, {column}{rng.randrange(3)}]"

    def own():
        return f"records[i, {rng.randrange(5)}]"

    lines = []
    for _ in range(rng.randint(4, 9)):
        value = " + ".join(rng.choice([gathered, gathered, own])() for _ in range(rng.randint(1, 4)))
        options = ["if=ix[i,1] > 2"] * (rng.random() < 0.15)
        if rng.random() < 0.5:
            place = f"sums[ix[i,1], ix[i,2] + {rng.randrange(3)}]"
            line, options = f"{place} = {place} + ({value})", [*options, "atomic"]
        else:
            line = f"{own()} = {value}"
        lines.append(f"{line} {{{', '.join(options)}}}" if options else line)
    return "\n".join(lines)


def whole_numbers(*shape):
    return random(*shape, dtype=np.int32).astype(float)


@pytest.mark.parametrize("seed", range(6))
def test_random_records_equal_the_interpreter_and_refuse_the_same_indices(seed):
    rng = Random(seed)
    arrays = [kg.GlobalArg("table, sums", float, shape="m, 9"), kg.GlobalArg("records", float, shape="n, 5")]
    arrays.append(kg.GlobalArg("ix", rng.choice([np.int32, np.int64]), shape="n, 3"))
    knl = kg.make_kernel("{[i]: 0<=i<n}", random_body(rng), [*arrays, ...], seq_dependencies=True)
    fast = kg.split_iname(knl, "i", 40, outer_tag="g.0", inner_tag="simd")
    fast = kg.set_options(fast, vector_bytes=(64, 32, 16)[seed % 3], prefetch_distance=512)
    calls = []
    for n in (0, 1, 61):
        ix = np.random.default_rng(seed).integers(0, 6, (n, 3)).astype(knl.arg_dict["ix"].dtype.numpy_dtype)
        calls.append({"ix": ix, "table": whole_numbers(7, 9), "sums": np.zeros((7, 9)), "records": whole_numbers(n, 5)})
    assert_keeps_meaning(knl, fast, "c", *calls)

    calls[-1]["ix"][19] = -1
    given = copy.deepcopy(calls[-1])
    with pytest.raises(kg.ArgumentError, match="out of bounds"):
        kg.compile(fast)(**given)
    assert all(np.array_equal(given[name], value) for name, value in calls[-1].items())


def interpolate(x, table, out):
    for k in range(len(x)):
        i = int(x[k])
        out[k] = table[i] * 2 + table[i + 1]


def test_an_index_from_the_end_and_an_error_leave_the_vectors():
    def with_value(value):
        x = np.arange(45.0) % 9
        x[21] = value
        return x, whole_numbers(10), np.zeros(45)

    calls = map(with_value, (3, -1, -10, 9, -11, np.nan, np.inf))
    assert_as_cpython(interpolate, *calls, schedule=lambda knl: kg.tag_inames(knl, "k:simd"))


@pytest.mark.parametrize("length", ["m", "3000"])
def test_lanes_do_not_share_a_private_array_on_the_heap(length):
    text = "for i\n<>row[j] = 2*x[i] + j\n<>other[j] = x[i] - j\nout[i] = sum(k, k*row[k] + other[k])\nend"
    knl = kg.make_kernel(f"{{[i,j,k]: 0<=i<n and 0<=j,k<{length}}}", text)
    sizes = {"m": 5} if length == "m" else {}
    assert_keeps_meaning(knl, kg.tag_inames(knl, "i:simd"), "c", {"x": whole_numbers(9), **sizes})
