"""Tuples, reductions with several values, scans, structs, vectors and tables."""

import numpy as np
import pymbolic.primitives as p
import pytest
from support import SIZES, assert_same, error_of, random, run

import kernelgen as kg
from kernelgen.ir.numtype import VECTOR_DTYPES

LINE, MATRIX, TRIANGLE = "{[i]: 0<=i<n}", "{[i,k]: 0<=i<n and 0<=k<m}", "{[i,j]: 0<=j<=i<n}"
PARALLEL = [None, "l.0", "g.0", "both"]


def spread(knl, loop, tag):
    if tag == "both":
        return kg.split_iname(knl, loop, 6, outer_tag="g.0", inner_tag="l.0")
    return kg.tag_inames(knl, {loop: tag})


def test_a_tuple_is_evaluated_before_it_is_assigned(target):
    a, b = random(9), random(9, seed=1)
    swapped = run(kg.make_kernel(LINE, "a[i], b[i] = b[i], a[i] + b[i]"), target, a=a.copy(), b=b.copy())
    assert_same(np.array(swapped), [b, a + b])


@pytest.mark.parametrize("tag", [None, "l.0", "vec"])
def test_argmax_gives_the_last_place_and_passes_nan_on(target, tag):
    knl = kg.tag_inames(kg.make_kernel(MATRIX, "top[i], at[i] = argmax(k, a[i,k], k - 5)"), {"k": tag})
    function = kg.compile(knl, target)
    at, top = function(a=np.array([[1, 7, 7, 0], [-np.inf] * 4, [1, np.nan, 9, 2]]))
    assert_same(at, np.array([2, 3, 1]) - 5)
    assert_same(top, [7, -np.inf, np.nan])
    assert function(a=np.zeros((1, 0))).at == [-1]


@pytest.mark.parametrize("tag", PARALLEL)
def test_scans(target, tag):
    knl = kg.make_kernel(["{[i]: 0<=i<n}", "{[j]: 0<=j<i}", "{[k]: i<=k<n}"], "y[i] = sum(j, x[j]) + max(k, x[k])")
    function = kg.compile(spread(knl, "i", tag), target)
    for n in SIZES:
        x = random(n, dtype=np.int32)
        assert_same(function(x=x), x.cumsum() - x + np.maximum.accumulate(x[::-1])[::-1])


def test_a_scan_takes_linear_work():
    knl = kg.add_dtypes(kg.make_kernel(TRIANGLE, "y[i] = sum(j, x[j])"), {"x": np.float32})
    assert kg.get_op_map(knl).filter_by(dtype=[np.float32]).eval_and_sum({"n": 1000}) == 1000


@pytest.mark.parametrize("tag", PARALLEL)
def test_a_segmented_scan(target, tag):
    knl = kg.make_kernel(TRIANGLE, "y[i], <>started = reduce(segmented(sum), j, x[j], starts[j])")
    function = kg.compile(spread(knl, "i", tag), target)
    for n in SIZES:
        x, starts = random(n), random(n, seed=1) > 0.7
        assert_same(function(x=x, starts=starts), np.concatenate([s.cumsum() for s in np.split(x, *starts.nonzero())]))


class Compose(kg.ReductionOperation):
    """Maps x -> a*x + b, one after another. Their order matters."""

    arg_count = 2

    def neutral_element(self, *dtypes, callables_table, target):
        return (1, 0), callables_table

    def __call__(self, dtypes, first, second, callables_table, target):
        return (first[0] * second[0], first[1] * second[0] + second[1]), callables_table


@pytest.mark.parametrize("tag", PARALLEL)
def test_a_user_defined_reduction_keeps_the_order_of_its_terms(target, tag):
    i = p.Variable("i")
    total = kg.Reduction(Compose(), "i", (p.Variable("a")[i], p.Variable("b")[i]))
    function = kg.compile(spread(kg.make_kernel(LINE, [kg.CallInstruction("scale, shift", total)]), "i", tag), target)
    for n in SIZES:
        a, b, expected = random(n) + 1, random(n, seed=1), 0.0
        for factor, term in zip(a, b, strict=True):
            expected = expected * factor + term
        assert_same(np.array(function(a=a, b=b)), [a.prod(), expected])


def test_structs(target):
    particle = np.dtype([("kind", np.int8), ("at", [("x", np.float32), ("y", np.float64)])], align=True)
    text = "<>old = p[i]; p[i].at.y += shift.at.y*old.kind; q[n-1-i] = old"
    knl = kg.make_kernel(LINE, text, [kg.ValueArg("shift", particle), ...], seq_dependencies=True)
    given = np.array([(2, (0.5, 1.0)), (-3, (1.5, 2.0))], particle)
    result = run(kg.tag_inames(knl, "i:g.0"), target, p=given.copy(), shift=np.array((0, (0, 10)), particle))
    assert result.p.tolist() == [(2, (0.5, 21.0)), (-3, (1.5, -28.0))]
    assert result.q.tolist() == given[::-1].tolist()
    assert "Did you mean 'kind'" in error_of(run, kg.make_kernel(LINE, "y[i] = p[i].kin"), target, p=given)


def test_vectors(target):
    knl = kg.make_kernel(LINE, "<float4>v = 2*a[i] + make_float4(0, 1, 2, i); b[i] = v; w[i] = v.w - v.s0")
    a = random(5, 4, dtype=np.float32)
    expected = (2 * a + np.c_[np.tile([0, 1, 2], (5, 1)), np.arange(5)]).astype(np.float32)
    b, w = run(knl, target, a=a.view(VECTOR_DTYPES["float4"])[:, 0])
    assert_same(b.view(np.float32).reshape(5, 4), expected)
    assert_same(w, expected[:, 3] - expected[:, 0])


def test_tables(target):
    values = np.array([[0.1, np.inf], [-2.5, np.nan], [1e-300, 3]]).T
    table = kg.TemporaryVariable("table", initializer=values, read_only=True)
    knl = kg.tag_inames(kg.make_kernel(LINE, "y[i] = table[i % 2, at[i]]", [table, ...]), "i:g.0")
    assert_same(run(knl, target, at=np.array([0, 0, 1, 1, 2])), values[[0, 1, 0, 1, 0], [0, 0, 1, 1, 2]])
    assert "initializer" in error_of(kg.make_kernel, LINE, "table[0,0] = i", [table, ...])
    assert "out of bounds" in error_of(kg.check, kg.make_kernel("{[i]: 0<=i<4}", "y[i] = table[0,i]", [table, ...]))


@pytest.mark.parametrize("order", "CF")
def test_linear_indices(target, order):
    text = "flat[k] = a[[k]]; where[i,j] = indexof(a[i,j])"
    knl = kg.make_kernel(
        "{[i,j,k]: 0<=i<n and 0<=j<3 and 0<=k<3n}", text, [kg.GlobalArg("a", shape="n,3", order=order), ...]
    )
    flat, where = run(knl, target, a=random(5, 3))
    assert_same(flat, random(5, 3).ravel(order))
    assert_same(where, np.arange(15).reshape((5, 3), order=order))


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("a[i], b[i] = c[i]", "gives 1 value, but assigns to 2"),
        ("a[i] = argmax(k, c[k], k)", "gives 2 values, but assigns to 1"),
        ("a[i] = 1 + argmax(k, c[k], k)", "cannot stand here"),
        ("a[i] = c[1:3]", "can only be an argument"),
        ("a[i] = f(c[:])", "shape of 'c' to be declared"),
        ("a[i] = indexof(c[i,p[i]])", "shape of 'c' to be declared"),
        ("a[i] = reduce(summ, k, c[k])", "Did you mean 'sum'"),
        ("... gbarier", "Did you mean 'gbarrier'"),
        ("a[i] = 1 {dep_query=(writes:b)}", "matches no other instruction"),
        ("a[i] = 1 {dup=q}", "unknown loop 'q'"),
        ("a[i] = c[i] {dup=i->c}", "in use already"),
    ],
)
def test_mistakes(text, phrase):
    message = error_of(kg.make_kernel, MATRIX, text)
    assert phrase in message
    assert "^" in message


def test_a_factor_in_a_domain_is_no_imaginary_number():
    assert run(kg.make_kernel("{[i,j]: 0<=i,j and 3i+5j<9}", "s = sum((i,j), 1)")) == 5


@pytest.mark.parametrize("in_sequence", [False, True])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<>t = 2*a[i,k]; y[i] = sum(k, t)", lambda a: 2 * a.sum(1)),
        ("for i; for k; <>t = a[i,k]; <>u = t*t; end; y[i] = sum(k, u - t); end", lambda a: (a * a - a).sum(1)),
        ("<>t = a[i,k]; <>top = max(k, t); y[i] = sum(k, t - top)", lambda a: (a - a.max(1, keepdims=True)).sum(1)),
        ("<>t = -a[i,k]; <>top, y[i] = argmax(k, t, k)", lambda a: a.argmin(1)),
        ("for i; <>s = 0; for k; s = s + a[i,k]; end; y[i] = sum(k, s); end", lambda a: a.sum(1) * a.shape[1]),
    ],
)
def test_terms_that_other_instructions_prepare(target, text, expected, in_sequence):
    knl = kg.make_kernel(MATRIX, text, seq_dependencies=in_sequence)
    knl = kg.split_iname(kg.tag_inames(knl, "i:g.0"), "k", 4, inner_tag=None if "s = s" in text else "l.0")
    assert_same(run(knl, target, a=random(3, 9)), expected(random(3, 9)))
