"""prange, and schedules."""

import math

import numpy as np
import pytest
from support import assert_as_cpython, error_of, fractions, why_no_kernel

import kernelgen as kg
from kernelgen import prange


def assert_parallel(compiled, target="c"):
    assert target == "reference" or ("threads" if target == "c" else "groups") in compiled.annotate()


def test_a_negated_index(target):
    def f(x, y):
        for k in prange(len(x)):
            y[k] = x[-k]

    kg.jit(f, target=target)(np.array([6, 7, 8, 9]), y := np.zeros(4, int))
    assert y.tolist() == [6, 9, 8, 7]


@pytest.mark.parametrize("step", [1, 3, -2])
def test_a_changed_index_a_step_and_a_subtraction(target, step):
    def f(x, y, start, stop):
        s = np.float64(1)
        for k in prange(start, stop, step):
            j = k
            j += 2
            y[j] = x[k]
            s = s - x[k]
        return s

    calls = [(fractions(80), np.zeros(82), *bounds[:: 1 if step > 0 else -1]) for bounds in [(1, 79), (3, 3)]]
    assert_parallel(assert_as_cpython(f, *calls, target=target), target)


def test_guarded_and_nested_reductions(target):
    def f(m):
        total, count, largest, least, product, is_found = m[0, 0], 0, m[0, 0], m[0, 0], m[0, 0], m[0, 0] > 2
        for i in prange(m.shape[0]):
            product *= 1 + m[i, 0] / 100
            for j in range(i % 3, m.shape[1]):
                if m[i, j] > 0.5:
                    total += m[i, j]
                    count += 1
                else:
                    total -= 1
                if m[i, j] > largest:
                    largest = m[i, j]
                least = min(least, m[i, j])
                is_found |= m[i, j] > 0.99
        return total, count, largest, least, product, is_found

    compiled = assert_as_cpython(f, (fractions(1, 1),), (fractions(70, 5),), target=target)
    assert "total is a reduction by sum" in compiled.annotate()


def test_each_iteration_has_its_own_arrays_and_while_loops(target):
    def f(m, out):
        for i in prange(len(m)):
            row = np.zeros(m.shape[1])
            row += m[i]
            while row.sum() > 0.5:
                row[row.argmax()] *= 0.25
            out[i] = row[-1]

    assert_parallel(assert_as_cpython(f, (fractions(9, 3), np.zeros(9)), target=target), target)


def test_any_depth(target):
    def f(a):
        for i in prange(a.shape[0]):
            for j in prange(a.shape[1]):
                for k in prange(i, a.shape[2]):
                    for n in prange(0, a.shape[3], 2):
                        a[i, j, k, n] += i * j - k * n

    assert_parallel(assert_as_cpython(f, (fractions(3, 2, 4, 5),), target=target), target)


def test_a_while_loop_around_parallel_ones(target):
    def f(u):
        steps, change = 0, np.float64(1)
        while change > 1e-3:
            change = np.float64(0)
            for i in prange(len(u)):
                change = max(change, u[i] / 2)
                u[i] /= 2
            steps += 1
        return steps

    assert_parallel(assert_as_cpython(f, (fractions(70),), target=target), target)


def test_sparse_rows_and_flattened_indices(target):
    def f(starts, columns, x, out, width):
        for i in prange(len(starts) - 1):
            total = 0.0
            for k in range(starts[i], starts[i + 1]):
                total += x[columns[k]]
            for j in range(width):
                out[i * width + j] = total + j

    call = np.array([0, 2, 2, 5]), np.array([1, -1, 0, 2, 1], np.int32), fractions(3), np.zeros(6), 2
    assert_parallel(assert_as_cpython(f, call, target=target), target)


def test_all_iterations_add_to_one_array(target):
    def f(m):
        total = np.zeros(m.shape[1])
        for i in prange(len(m)):
            total += m[i]
        return total

    assert_parallel(assert_as_cpython(f, (fractions(70, 3),), target=target), target)


def test_a_count_from_data(target):
    def f(a, counts):
        total = np.float64(0)
        for i in prange(counts[0]):
            a[i] += 1
        for i in prange(counts[0]):
            total += a[i]
        return total

    compiled = assert_as_cpython(f, (fractions(9), np.array([5])), target=target)
    assert "runs in order, because data bounds it" in compiled.explain()


def test_exceptions_leave_a_parallel_loop(target):
    def f(a, out):
        for i in prange(len(a)):
            if a[i] > 2:
                raise KeyError("large")
            out[i] = math.sqrt(a[i])
        out[0] = 5

    compiled = assert_as_cpython(f, (fractions(9), np.zeros(9)), target=target)
    for value, error in ((3, KeyError), (-1, ValueError)):
        with pytest.raises(error):
            compiled(np.array([1.0, value, 1.0]), out := np.zeros(3))
        assert out[0] == 1


def recurrence(a):
    for i in prange(1, len(a)):
        a[i] = a[i - 1] + 1


def read_ahead(a):
    for i in prange(len(a) - 1):
        t = a[i + 1]
        a[i] = t * t


def histogram(a):
    for i in prange(len(a)):
        a[int(a[i])] += 1


def one_element(a):
    for i in prange(len(a)):
        a[0] = a[0] / 2 + i


def prefix_sums(a):
    s = 0.0
    for i in prange(len(a)):
        s += a[i]
        a[i] = s


def mixed_folds(a):
    s = 0.0
    for i in prange(len(a)):
        s = s * 2 + a[i]
    return s


def shared_scratch(a):
    scratch = np.empty(2)
    for i in prange(len(a)):
        scratch[:] = a[i]
        a[i] = scratch[0] + scratch[1]


def inner_recurrence(a):
    for _ in prange(1):
        for j in prange(1, len(a)):
            a[j] = a[j - 1]


@pytest.mark.parametrize(
    "f", [recurrence, read_ahead, histogram, one_element, prefix_sums, mixed_folds, shared_scratch, inner_recurrence]
)
def test_a_race_is_refused_with_a_witness(f):
    with pytest.raises(kg.IllegalTransformError, match=r"(?s)race.*At \(.*=\d.*has (written|read) by then.*in prange"):
        # On the CPU a race that is not proven runs in order.
        kg.jit(f, target="reference" if f is histogram else "c")(a := np.zeros(4))
    assert not a.any()
    assert_as_cpython(f, (fractions(4),), parallel=False)


def test_a_parallel_loop_is_not_left_early():
    def f(a):
        for i in prange(len(a)):
            if a[i] > 0:
                break

    assert "cannot be left by break" in why_no_kernel(f, fractions(3))


def test_parallel_true_takes_whole_arrays_too():
    for parallel in (True, None):
        compiled = assert_as_cpython(lambda m: m * 2 + m.T, (fractions(5, 5),), parallel=parallel)
        assert ("threads" in compiled.explain()) == bool(parallel)


def product(a, b, c):
    for i in range(c.shape[0]):
        for j in range(c.shape[1]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]


def test_a_schedule(target):
    def schedule(knl):
        knl = kg.split_iname(knl, "i", 4, outer_tag="g.0")
        return kg.prioritize_loops(kg.split_iname(knl, "j", 8, inner_tag="vec"), "k,j_outer")

    calls = [(fractions(n, 5), fractions(5, m), np.ones((n, m))) for n, m in [(7, 11), (0, 1)]]
    assert "i_outer" in assert_as_cpython(product, *calls, schedule=schedule, target=target).kernel().all_inames()


def test_a_schedule_keeps_variables_and_branches_apart(target):
    def f(m, out):
        for i in range(len(m)):
            s = 0.0
            for j in range(m.shape[1]):
                if m[i, j] > 0.5:
                    s += math.sqrt(m[i, j] - 0.25)
            out[i] = s

    def schedule(knl):
        return kg.split_iname(knl, "i", 8, outer_tag="g.0", inner_tag="vec")

    assert_as_cpython(f, (fractions(19, 5), np.zeros(19)), schedule=schedule, target=target)


def test_an_illegal_schedule_is_refused():
    def f(a):
        for i in range(1, len(a)):
            a[i] += a[i - 1]

    with pytest.raises(kg.IllegalTransformError, match="tag_inames"):
        kg.jit(f, schedule=lambda knl: kg.tag_inames(knl, "i:g.0"))(fractions(5))
    assert "must return a kernel" in error_of(kg.jit(f, schedule=lambda knl: None), fractions(5))


def test_a_schedule_vouches_for_indirect_indices():
    def f(out, where):
        for i in prange(len(where)):
            out[where[i]] = i

    def schedule(knl):
        return kg.assume_independent(knl, "i", "out")

    assert_parallel(assert_as_cpython(f, (np.zeros(3), np.array([2, 0, 1])), schedule=schedule))


def test_a_parameter_that_a_schedule_fixes_is_checked():
    compiled = kg.jit(lambda a, n: a[:n].sum(), schedule=lambda knl: kg.fix_parameters(knl, n=3))
    assert compiled(np.ones(5), 3) == 3
    assert "has fixed n at 3, but it is 4" in error_of(compiled, np.ones(5), 4)


def test_the_kernel_is_one_like_any_other(target):
    a, b, c = fractions(3, 4), fractions(4, 5), np.zeros((3, 5))
    knl = kg.jit(product).kernel(a, b, c)
    kg.compile(kg.prioritize_loops(knl, "k,j"), target)(a=a, b=b, c=c)
    np.testing.assert_allclose(c, a @ b)
    assert "int product(" in kg.emit(knl).code
    assert "assumes" in error_of(kg.compile(knl), a=a, b=b[:2], c=c)


@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 4)])
def test_a_loop_over_a_flattened_array(target, shape):
    def f(a):
        flat = a.ravel()
        for k in prange(flat.size):
            flat[k] += k

    assert_parallel(assert_as_cpython(f, (fractions(*shape),), target=target), target)


def test_a_flattened_array_that_may_race_is_tested_as_it_runs():
    def shifted(a):
        flat = a.ravel()
        for k in prange(1, flat.size):
            flat[k] = flat[k - 1]

    def unlike(a):
        for k in prange(a.size):
            a[k // a.shape[1], k % a.shape[0]] = k

    for f in (shifted, unlike):
        assert "shared" in assert_as_cpython(f, (fractions(3, 5),)).explain()


def test_an_extreme_that_takes_equal_values_too():
    def f(a):
        high, low = 0.0, 1.0
        for i in prange(len(a)):
            if a[i] >= high:
                high = a[i]
            if a[i] <= low:
                low = a[i]
        return high, low

    assert_parallel(assert_as_cpython(f, (fractions(9),)))


def test_a_parallel_loop_does_not_pass_an_array_on():
    def f(m):
        total = np.zeros(m.shape[1])
        for i in prange(len(m)):
            total = total + m[i]
        return total

    assert "'total' is bound to another array" in why_no_kernel(f, fractions(3, 4))


def test_chunks_of_a_length_that_is_an_argument():
    def f(a, m):
        for i in prange(len(a) // m):
            a[i * m : (i + 1) * m] += i

    assert_parallel(assert_as_cpython(f, (fractions(13), 3), (fractions(13), 4)))


def test_arrays_that_data_cuts_in_a_while_loop(target):
    def f(x):
        n = len(x) // 2
        while n > 1:
            s, d = x[:n] * 2, x[n : 2 * n] + 1
            x[:n], x[n : 2 * n] = d, s + d
            n //= 2

    assert_as_cpython(f, (fractions(16),), target=target, parallel=True)


def test_a_while_loop_that_only_some_iterations_reach(target):
    def f(a):
        for i in prange(len(a)):
            if i % 3 == 0 or i > 7:
                while a[i] > 0.1:
                    a[i] /= 2

    assert_as_cpython(f, (fractions(11),), target=target)
