"""Python functions under the schedules that their large sizes get, run at sizes that are quick and awkward."""

import dataclasses
import math

import application_loops
import generated_nests
import numpy as np
import polybench
import pytest
import specialist_programs
import spellings
from support import assert_as_cpython, fractions

import kernelgen as kg
from kernelgen.runtime import host

PROGRAMS = polybench.PROGRAMS | application_loops.PROGRAMS | spellings.PROGRAMS | specialist_programs.CHAINS
# Sizes with several tiles or blocks, and what the schedule must say.
CASES = {
    "gemm": ((131, 59, 1320), "with a, b packed"),
    "symm": ((59, 71), "in registers"),
    "trmm": ((331, 211), "in registers"),
    "syrk": ((131, 67), "in registers"),
    "doitgen": ((11, 17, 37), "in registers"),
    "cholesky": ((223,), "runs in blocks"),
    "ludcmp": ((223,), "runs in blocks"),
    "gemver": ((101,), "[ilp"),
    "deriche": ((37, 301), "is fused with"),
    "floyd-warshall": ((37,), "is cut at k"),
    "fdtd-2d": ((23, 61, 37), "wavefronts"),
    "heat-3d": ((9, 37), "wavefronts"),
    "seidel-2d": ((7, 71), "wavefronts"),
    "nussinov": ((101,), "in wavefronts"),
    "harris": ((11, 47), "xy is computed where it is read"),
    "dg-volume": ((19, 21), "is copied so that"),
    "n-body": ((37,), "[vec"),
    "lattice-boltzmann": ((7, 21), "[vec"),
    "convolution": ((2, 3, 7, 19), "in registers"),
    "cholesky:right": ((223,), "runs in blocks"),
    "lu:right": ((223,), "runs in blocks"),
    "lu:left": ((223,), "both triangles"),
    "product:loops": ((61, 59, 67), "accumulate_in_place"),
    "jacobi:copy": ((23, 61, 37), "wavefronts"),
    "jacobi:red-black": ((23, 61, 37), "wavefronts"),
    "substitution:backwards": ((223, 59), "in registers"),
    "jacobi:swap": ((23, 61, 37), "wavefronts"),
    "jacobi:slices": ((23, 61, 37), "wavefronts"),
    "jacobi:flat": ((22, 61, 37), "wavefronts"),
    "product:leading-dimension": ((61, 59, 67), "in registers"),
    "slices-chain": ((131, 1100), "overlapped tiles"),
}


def for_large_sizes(program, target):
    sizes = {}
    for name, value in zip(program.function.__code__.co_varnames, program.arguments(*program.large), strict=False):
        shape = getattr(value, "shape", ())
        sizes |= {name: value} if isinstance(value, int) else {f"{name}_size{k}": n for k, n in enumerate(shape)}
    return lambda knl: kg.auto_schedule(knl, target, {n: sizes[n] for n in knl.all_params() if n in sizes}, budget=600)


def assert_keeps_result(name, sizes, target):
    program = PROGRAMS[name]
    ours, theirs = program.arguments(*sizes), program.arguments(*sizes)
    compiled = kg.jit(program.function, target=target, parallel=False, schedule=for_large_sizes(program, target))
    compiled(*ours)
    kg.jit(program.function, parallel=False, schedule=lambda knl: knl)(*theirs)
    for actual, expected in zip(ours, theirs, strict=True):
        # Without fastmath, each element's operations keep their order.
        np.testing.assert_allclose(actual, expected, rtol=0 if target == "c" else 1e-5)
    assert "simpler schedule" not in compiled.explain()
    return compiled.explain()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_on_the_cpu(name):
    assert CASES[name][1] in assert_keeps_result(name, CASES[name][0], "c")


@pytest.mark.parametrize("name", ["gemm", "jacobi-2d", "mvt", "n-body", "floyd-warshall", "spectral-laplacian"])
def test_on_a_device(name, compiled_target):
    if compiled_target != "c":
        assert "lanes" in assert_keeps_result(name, PROGRAMS[name].small, compiled_target)


@pytest.mark.slow
def test_a_copy_back_joins_its_sweep_where_whole_rows_fit_the_cache(monkeypatch):
    roomy = dataclasses.replace(host.cpu(), l2_bytes=2**20)
    monkeypatch.setattr(host, "cpu", lambda: roomy)
    assert "is fused with j" in assert_keeps_result("jacobi:copy", (23, 61, 37), "c")


def test_a_check_for_errors_does_not_stop_time_tiles():
    def f(steps, a, b):
        for _ in range(steps):
            for i in range(1, len(a) - 1):
                b[i] = math.sqrt(a[i - 1] + a[i + 1])
            for i in range(1, len(a) - 1):
                a[i] = b[i - 1] + b[i + 1]

    def schedule(knl):
        return kg.auto_schedule(knl, sizes={"steps": 100, "a_size0": 10**6})

    assert "in wavefronts" in assert_as_cpython(f, (21, fractions(37), fractions(37)), schedule=schedule).explain()
    with pytest.raises(ValueError, match="domain"):
        kg.jit(f, schedule=schedule)(21, -fractions(37), fractions(37))


def test_a_call_is_scheduled_once_it_is_large():
    @kg.jit
    def f(a, out):
        for j in range(a.shape[1]):
            for i in range(a.shape[0]):
                out[j] += a[i, j]

    for shape, is_scheduled in [((5, 7), False), ((9, 1100), True), ((1100, 1100), True)]:
        for _ in range(2):
            f(a := fractions(*shape), out := np.zeros(shape[1]))
            np.testing.assert_allclose(out, a.sum(axis=0))
        assert bool(f.kernel().history) == is_scheduled
    assert "threads" in f.explain()
    assert "threads" not in kg.jit(f, parallel=False).explain(a, out)


def test_small_calls_are_scheduled_once_they_add_up():
    def f(a, b, c):
        for i in range(len(a)):
            for j in range(len(a)):
                for k in range(len(a)):
                    c[i, j] += a[i, k] * b[k, j]

    compiled, a, results = kg.jit(f), fractions(67, 67), []
    for _ in range(400):
        compiled(a, a, c := np.zeros((67, 67)))
        results.append((c.tobytes(), bool(compiled.kernel().history)))
    assert set(results) == {(results[0][0], False), (results[0][0], True)}


def test_small_calls_keep_a_schedule_that_decides_their_bits():
    compiled, a = kg.jit(lambda a: a.sum(axis=1)), fractions(700, 700)
    for _ in range(1500):
        compiled(a)
    assert "threads" not in compiled.explain()


def test_a_long_loop_of_constant_length_is_scheduled():
    def f(a):
        for i in range(2_000_000):
            a[i] = i / 3

    assert "threads" in kg.jit(f).explain(np.zeros(2_000_000))


def test_only_fastmath_regroups_a_python_sum():
    def f(a):
        total = 0.0
        for x in a:
            total += x
        return total

    a = fractions(1_100_000)
    assert kg.jit(f)(a) == np.cumsum(a)[-1]
    assert "threads" in (fast := kg.jit(f, fastmath=True)).explain(a)
    assert fast(a) == pytest.approx(a.sum())


def test_a_prange_keeps_its_threads():
    @kg.jit
    def f(a):
        for chunk in kg.prange(2):
            for i in range(chunk, len(a), 2):
                while a[i] > 0.5:
                    a[i] /= 2

    f(a := fractions(1_100_000))
    assert a.max() <= 0.5
    assert "threads" in f.explain()


def test_a_large_call_that_goes_out_of_bounds_raises():
    @kg.jit
    def f(a, b):
        return a @ b

    a = fractions(300, 400)
    np.testing.assert_allclose(f(a, a.T.copy()), a @ a.T)
    assert "packed" in kg.explain(f)
    with pytest.raises(ValueError, match="do not match"):
        f(a, fractions(3, 400))
    assert "packed" not in kg.explain(f)


def test_a_panel_in_the_memory_of_a_dead_one():
    def f(a, b):
        return (a @ b) @ b

    assert "in the memory of" in assert_as_cpython(f, (fractions(37, 37),) * 2, schedule=kg.auto_schedule).explain()


def test_a_copy_of_a_flat_array_is_sized_for_the_call():
    def f(n, m, p, a, b, c):
        for h in range(2):
            for i in range(n):
                for j in range(m):
                    for k in range(p):
                        c[(h * n + i) * m + j] += a[(h * n + i) * p + k] * b[(h * m + j) * p + k]

    a, b, c = fractions(2, 50, 280), fractions(2, 83, 280), np.zeros((2, 50, 83))
    (compiled := kg.jit(f))(50, 83, 280, a.ravel(), b.ravel(), c.ravel())
    np.testing.assert_allclose(c, a @ b.transpose(0, 2, 1))
    assert "packed" in compiled.explain()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_generated_nests_keep_their_bits(seed):
    program, _ = generated_nests.generated(seed)
    ours, theirs = (program.arguments(*program.large) for _ in range(2))
    kg.jit(program.function)(*ours)
    kg.jit(program.function, schedule=lambda knl: knl)(*theirs)
    for actual, expected in zip(ours, theirs, strict=True):
        # A vector loop has its own `exp`.
        np.testing.assert_allclose(actual, expected, rtol=1e-6 if "exp" in program.function.__code__.co_names else 0)


def test_the_channels_of_a_pixel_are_stored_together():
    def f(image, mixing, out):
        for x in range(len(image)):
            for c in range(3):
                total = 0.0
                for k in range(3):
                    total += mixing[c, k] * image[x, k]
                out[x, c] = min(total, 1.0)

    image, mixing, out = fractions(400_003, 3), fractions(3, 3), np.zeros((400_003, 3))
    (compiled := kg.jit(f))(image, mixing, out)
    np.testing.assert_allclose(out, np.minimum(image @ mixing.T, 1))
    assert "kg_interleave" in kg.emit(compiled.kernel()).code


def test_a_short_row_is_left_to_the_c_compiler():
    def column_sums(m, n, a, total):
        for i in range(m):
            for j in range(n):
                total[j] += a[i * n + j]

    calls = [(50_000, n, fractions(50_000 * n), np.zeros(n)) for n in (11, 9, 11)]
    compiled = assert_as_cpython(column_sums, calls[0], calls[1])
    assert "assumes n == 11" in compiled.explain(*calls[2])
    assert "short row" in {decision.rule for decision in compiled.kernel(*calls[2]).decisions}


def test_a_flat_array_that_is_walked_backwards_has_axes():
    def backwards(m, n, a):
        for i in range(m - 1, -1, -1):
            for j in range(n - 1, -1, -1):
                a[i * n + j] = a[i * n + j] / 2 + j

    compiled = assert_as_cpython(backwards, call := (1101, 1003, fractions(1101 * 1003)))
    assert "g.0" in compiled.explain(*call)
    assert "inspector" not in compiled.explain(*call)


def test_a_step_from_data_keeps_the_loops_around_it_parallel():
    def every_nth(a, steps):
        for i in range(len(a)):
            for j in range(0, a.shape[1], steps[i]):
                a[i, j] += 1

    def call(last):
        return lambda: (np.zeros((200_000, 3)), np.array([2] * 199_999 + [last]))

    compiled = assert_as_cpython(every_nth, call(1), call(0))
    assert "g.0" in compiled.explain(*call(1)())


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32])
@pytest.mark.parametrize("tag", ["vec", "simd"])
def test_stores_to_every_other_element_leave_the_rest(dtype, tag):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "b[2*i+1] = a[i] {if=a[i] != 5}", [kg.GlobalArg("b", dtype, "2*n"), ...])
    compiled = kg.compile(kg.tag_inames(knl, {"i": tag}))
    for n in (0, 1, 16, 37):
        a, b, expected = np.arange(n, dtype=dtype), np.full(2 * n, -1, dtype), np.full(2 * n, -1, dtype)
        expected[1::2] = np.where(a != 5, a, -1)
        np.testing.assert_array_equal(compiled(a=a, b=b), expected)
