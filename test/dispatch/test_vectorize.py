"""`vectorize` and `guvectorize`, and numba's own objects under `jit`."""

import numba
import numba.extending
import numba.typed
import numpy as np
import pytest
from support import assert_as_cpython, assert_hosted, assert_same, error_of, random

import kernelgen as kg


def clipped_ratio(x, y):
    return 0 if x < 0 else x / y


@pytest.mark.parametrize("where", ["cpu", "parallel"])
def test_a_function_of_numbers_broadcasts(where):
    function = kg.vectorize(target=where)(clipped_ratio)
    for x, y in ((random(0), 2), (random(37, 1), random(5)), (random(3, 4).T, 0.0), (random(1, dtype=np.int64), 3)):
        with np.errstate(all="ignore"):
            assert_same(function(x, y), np.where(x < 0, 0, x / y))
    assert type(function(1, 2)) is np.float64
    out = np.zeros(3)
    assert function(np.ones(3), 4, out=out) is out and out.tolist() == [0.25] * 3


def test_the_first_signature_that_is_safe_decides():
    function = kg.vectorize(["float32(float32, float32)", numba.float64(numba.float64, numba.float64)])(clipped_ratio)
    assert function(np.ones(2, np.float32), 2).dtype == np.float32
    assert function(np.ones(2, np.int64), 2).dtype == np.float64
    assert "is declared for" in error_of(function, np.ones(2, complex), 2)


def test_a_jitted_function_calls_a_vectorized_one():
    function = kg.vectorize(clipped_ratio)
    assert_as_cpython(lambda a: (function(a, 2.0), function(abs(a[0]), a[1])), (random(5),))


@pytest.mark.parametrize("where", ["cpu", "parallel"])
def test_a_function_of_blocks(where):
    @kg.guvectorize(["void(float64[:], float64, float64[:], int64[:])"], "(n), () -> (n), ()", target=where)
    def shift(x, by, out, count):
        for i in range(len(x)):
            out[i] = x[i] + by
        count[0] = len(x)

    for x, by in ((random(5), 1), (random(3, 2, 4), random(2)), (random(0, 4), 2)):
        out, count = shift(x, by)
        assert_same(out, x + np.expand_dims(by, -1))
        assert_same(np.asarray(count), np.full(x.shape[:-1], x.shape[-1]))
    with pytest.raises(ValueError, match="at least 1 axes"):
        shift(1.0, 2)
    assert "a layout reads like" in error_of(kg.guvectorize(["void(float64[:])"], "n->n"), clipped_ratio)


@numba.njit(fastmath=True)
def numbas_square(x):
    return x * x


@numba.njit("float32(float64)")
def numbas_rounding(x):
    return x


def stub(x):
    pass


@numba.extending.overload(stub)
def stubs_body(x):
    return lambda x: 0


@numba.extending.register_jitable
def plain(x):
    return x + 1


def test_what_only_numba_can_run_is_refused():
    assert "is a stub for an overload" in error_of(kg.jit(lambda x: stub(x) == 0), 1)
    assert "typed List" in error_of(kg.jit(lambda x: numba.typed.List.empty_list(numba.int64)), 1)
    assert kg.jit(lambda x: plain(x))(1) == 2


def doubled(x):
    return 2 * x


@numba.extending.overload(doubled)
def numbas_doubled(x):
    return lambda x: x + x


def test_numbas_helpers_mean_what_they_do_in_cpython():
    def f(m, parts):
        with numba.objmode(spectrum="complex128[:]"):
            spectrum = np.fft.fft(m[0])
        total = 0.0
        for part in numba.literal_unroll(parts):
            total += part
        for index in numba.pndindex(m.shape):
            total += m[index]
        return spectrum, total, kg.get_num_threads()

    assert_as_cpython(f, (random(3, 5), (1, 2.5)))


def test_numbas_locals_may_name_an_array_or_no_variable():
    def f(a):
        x, rest = a[0], a[1:]
        return x, rest.sum()

    declared = {"x": numba.float32, "rest": numba.float64[::1], "gone": numba.int8}
    callee = numba.njit(locals=declared)(f)
    for compiled in (kg.jit(f, locals=declared), kg.jit(lambda a: callee(a))):
        assert compiled(np.array([0.1, 2, 3])) == (float(np.float32(0.1)), 5)


def test_typed_containers_as_arguments():
    def f(rows, nested, counts, same):
        for k, row in enumerate(rows):
            row[0] += 1
            counts[k] = counts.get(k, 0) + len(row)
            nested[0].append(row.sum())
        same.pop()
        return rows, len(rows)

    def arguments():
        rows = numba.typed.List([np.ones(2), np.ones(3)])
        counts = numba.typed.Dict()
        counts[1] = 10
        return rows, numba.typed.List([numba.typed.List([0.5])]), counts, rows

    compiled = kg.jit(f)
    for function in (f, compiled, compiled):
        rows, nested, counts, _ = args = arguments()
        result = function(*args)
        assert result[0] is rows and result[1] == 1
        assert ([*map(list, rows)], list(nested[0]), dict(counts)) == ([[2, 1]], [0.5, 3, 4], {1: 13, 0: 2})
    assert "holds that as 1.0" in error_of(kg.jit(lambda items: items.append(1)), numba.typed.List([0.5]))
    assert "of float32" in error_of(kg.jit(lambda items: items[0]), numba.typed.List([np.float32(1)]))


def test_typed_lists_that_are_shared_new_or_given_a_wrong_item():
    @kg.jit
    def f(outer, inner, new):
        inner.append(2.0)
        outer[0].append(3.0)
        new.append(len(outer[0]))

    inner, new = numba.typed.List([1.0]), numba.typed.List()
    f(numba.typed.List([inner]), inner, new)
    assert (list(inner), list(new)) == ([1, 2, 3], [3])
    with pytest.raises(numba.TypingError):
        kg.jit(lambda items: items.insert(0, "text"))(inner)
    assert list(inner) == [1, 2, 3]


def test_numbas_prange_may_race_where_numba_gives_it_no_threads():
    def running_sum(a):
        for i in numba.prange(1, len(a)):
            a[i] += a[i - 1]

    def row_sums(m, out):
        for i in numba.prange(m.shape[0]):
            for j in numba.prange(m.shape[1]):
                out[i] += m[i, j]

    assert "i runs in order, because" in assert_as_cpython(running_sum, (random(37),), (random(1),)).explain(random(37))
    assert "race" in error_of(kg.jit(running_sum, parallel=True), random(37))
    compiled = assert_as_cpython(row_sums, (random(5, 7), random(5)), parallel=True)
    assert "j runs in order, because" in compiled.explain()
    assert "i" in compiled.kernel().iname_tags


def test_a_race_that_data_decides_is_tested_as_it_runs():
    def f(out, ix, m):
        for i in kg.prange(len(ix)):
            out[ix[i]] = i
            for j in kg.prange(m.shape[1]):
                m[ix[i], j] = out[0] + j

    calls = [(np.zeros(4), np.array(ix, int), random(4, 3)) for ix in ([], [0, 9], [0], [3, 0, 3, 1, 0])]
    compiled = assert_as_cpython(f, *calls)
    assert "element of m shared" in compiled.explain(*calls[-1])


def test_an_overloaded_function_with_a_body_runs_that():
    assert kg.jit(lambda x: doubled(x))(4) == 8


def test_a_function_of_numbas_is_a_value_like_any_other():
    def f(x, is_rounded):
        chosen = numbas_rounding if is_rounded else numbas_square
        return chosen(x), chosen

    assert kg.jit(f)(3.0, False) == (9.0, numbas_square)
    assert kg.jit(f)(0.1, True) == (np.float32(0.1), numbas_rounding)


@pytest.mark.parametrize(
    "signature",
    [
        "UniTuple(float64, 2)(float64, UniTuple(int64, 2), optional(float64))",
        (numba.float64, numba.types.UniTuple(numba.int64, 2), numba.optional(numba.float64)),
    ],
)
def test_a_signature_may_have_other_types_than_numbers_and_arrays(signature):
    f = kg.jit(signature)(lambda x, pair, y: (x * pair[1], 0.0 if y is None else y))
    caller = kg.jit(lambda y: f(2, (1, 3), y))
    for y, second in ((None, 0.0), (0.5, 0.5)):
        assert f(2, (1, 3), y) == caller(y) == (6.0, second)
        assert type(f(2, (1, 3), y)[0]) is np.float64
    assert "no example arguments" in error_of(kg.jit(signature)(lambda x, pair, y: x).explain)


def test_a_result_that_only_some_calls_cannot_declare():
    f = kg.jit("int64[:, :](int64)")(lambda n: np.array([(k, 2 * k) for k in range(n)]))
    assert f(2).tolist() == [[0, 0], [1, 2]]
    assert "does not allow float64[:] for its result" in error_of(f, 0)


def test_numbas_objects_work():
    @kg.jit(numba.float64[:](numba.float64[::1]))
    def f(a):
        out = np.zeros(len(a), numba.float64)
        for i in numba.prange(len(a)):
            out[i] = numbas_square(a[i]) + numbas_rounding(a[i]) + numba.int32(2.5)
        return out

    a = random(37)
    assert_same(f(a), a * a + a.astype(np.float32) + 2)
    assert "threads" in f.annotate()
    assert kg.jit(numbas_square)(3) == 9


@numba.extending.intrinsic
def count_ones(context, x):
    if isinstance(x, numba.types.Integer):
        return x(x), lambda context, builder, signature, args: builder.ctpop(args[0])


def test_an_intrinsic_is_run_by_numba():
    ones = numba.njit(lambda x: count_ones(x))

    def total(a):
        return sum(ones(x) + ones(k) for k, x in enumerate(a))

    assert "count_ones is called in Python" in assert_hosted(total, (np.array([7, 0, -1, 2**40]),))
    assert "count_ones does not take float64" in error_of(kg.jit(total), np.ones(3)).replace("np.", "")
    assert "can only be given numbers and arrays" in error_of(kg.jit(lambda: count_ones((1, 2))))
