"""Arrays in host programs, and NumPy's functions. Each function takes *args or makes a dict, and so is no kernel."""

import numpy as np
import pytest
import scipy.io
from support import assert_hosted, error_of, fractions, random

import kernelgen as kg


def hosted(f):
    return lambda *args: [f(*args)]


VECTORS = [(random(n), random(n, seed=1)) for n in (0, 1, 8, 37, 700)] + [(np.array([2, np.nan, 2, -1]), np.ones(4))]
MATRICES = [(random(1, 1),), (random(4, 4),), (random(5, 3).T,), (random(30, 30),)]


@pytest.mark.parametrize(
    "f",
    [
        lambda a, b: (
            a[1:-1],
            a[::-1],
            a[-3::2],
            a[5:2],
            a[None, ..., None],
            a[: len(a) - 1 or None],
            a[slice(2, 9, 3)],
        ),
        lambda a, b: (a * b + 2 * a - np.sqrt(abs(b)), np.where(a > b, a, 0), np.exp(a) ** 2, abs(a) ** 0.5, -a // 0.3),
        lambda a, b: (a.sum(), np.prod(a), a.any(), np.all(b > 0), a @ b, np.linalg.norm(a), np.dot(a, b[::-1])),
        lambda a, b: (a.mean(), a.min(), np.max(b), a.argmin(), np.argmax(b), np.searchsorted(np.sort(a), b[0])),
        lambda a, b: (a.copy(), a.astype(np.float32), (9 * a).astype(int), np.array(a), np.zeros_like(a, bool)),
        lambda a, b: (np.ones(len(a), int), np.full((2, len(a)), 3), np.full_like(a, 2), np.arange(2, len(a))),
        lambda a, b: (a[a > 0], a[np.argsort(b)], np.nonzero(a > 0), np.where(b < 0), np.flatnonzero(a), a.take([0])),
        lambda a, b: (np.unique(a.round(1), return_counts=True), np.cumsum(a), np.cumprod(a), np.diff(a), np.ptp(a)),
        lambda a, b: (np.median(a), np.percentile(a, 30), a.std(), np.var(a, ddof=0), np.nanmax(a), np.nansum(b)),
        lambda a, b: (np.histogram(a, 4), np.bincount((a > 0) * 2), np.interp(a, np.sort(b), a), np.convolve(a, b[:3])),
        lambda a, b: (
            np.concatenate([a, b]),
            np.concatenate((a > 0, np.arange(2))),
            np.sort(a),
            np.vstack((a, b)),
            np.append(a, 1),
            np.repeat(a, 2),
            np.tile(a, (2, 1)),
        ),
        lambda a, b: (np.roll(a, 2), np.flip(a), np.pad(a, 1), np.meshgrid(a[:3], b[:2]), np.add.outer(a[:3], b[:4])),
        lambda a, b: (np.mgrid[0 : len(a) % 4, 0:2], np.indices((2, 3)), np.maximum.accumulate(a), np.add.reduce(a)),
        lambda a, b: (np.broadcast_to(a, (2, len(a))), np.linalg.norm(a, 1), np.fft.fft(a), a.tolist(), np.split(a, 1)),
        lambda a, b: (np.array([a[0], 1]), np.array([[1, 2], [3, len(a)]]), np.cross(a[:3], b[:3])),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_functions_of_vectors(f):
    assert_hosted(hosted(f), *VECTORS)


@pytest.mark.parametrize(
    "f",
    [
        lambda m: (
            m[0],
            m[:, -1],
            m[..., 0],
            m.T,
            m[1:, ::2],
            m.flat[2],
            m[m[:, 0] > 0],
            m[np.array([0, -1])],
            m.shape,
            m.size,
            list(m.flat),
        ),
        lambda m: (
            m.reshape(-1),
            m.ravel(),
            m.flatten(),
            m.reshape(1, m.size, 1),
            np.ascontiguousarray(m),
            m.reshape(7),
        ),
        lambda m: (m + m[0], m * m[:, :1], m + 1, m.sum(), m.sum(axis=0), m @ m.T, m @ m[0], m.max(), m.argmax()),
        lambda m: (np.triu(m), np.tril(m, -1), np.diag(m), np.trace(m), np.moveaxis(m, 0, 1), m[:1].squeeze()),
        lambda m: (
            np.einsum("ij,kj->ik", m, m),
            np.tensordot(m, m.T, 1),
            np.linalg.norm(m, 2),
            np.linalg.norm(m, axis=1),
        ),
        lambda m: (np.linalg.solve(m @ m.T + 1, m[:, 0]), np.linalg.inv(m), np.linalg.det(m), np.linalg.qr(m)),
        lambda m: (np.linalg.cholesky(m @ m.T), np.linalg.eigh(m @ m.T), np.linalg.svd(m), np.linalg.lstsq(m, m[:, 0])),
        lambda m: [(index, m[index]) for index in np.ndindex(m.shape)][:9],
    ],
)
def test_functions_of_matrices(f):
    assert_hosted(hosted(f), *MATRICES)


def test_a_new_array_has_numpys_order():
    compiled, m = kg.jit(hosted(lambda m: (m + 1, np.zeros_like(m), m.astype(int), m.copy()))), random(5, 3).T
    assert [each.flags.f_contiguous for each in compiled(m)[0]] == [True, True, True, False]


def stores(a, b, k):
    a[1:] = a[:-1] + b[1:]
    a[::-1] = a
    b[:] = 2
    b[k] += 1
    b[:2] *= a[:2]
    a[a > 0] = -1
    a[np.array([0, 0])] += 1
    np.add.at(b, np.array([0, 0]), 1)
    b[:2] = 5, k
    a.sort()
    a -= b
    np.multiply(a, 2, out=b)
    return {}


def test_stores_read_before_they_write():
    assert_hosted(stores, *((a, b, 1) for a, b in VECTORS), (np.arange(5), np.arange(5), -1), (*VECTORS[2], 37))


def store_one(a, x):
    a[0] = x
    a[1:] = x
    return {}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_number_is_converted_or_refused_as_numpy_does():
    values = (7, 300, -1, 2.9, float("nan"), True, np.int64(-1), np.float32(1.5))
    assert_hosted(store_one, *((np.zeros(3, dtype), x) for dtype in (np.uint8, np.int64) for x in values))


def test_a_read_only_array_is_not_written():
    def frozen():
        return np.broadcast_to(np.zeros(1), (3,)), 1

    assert_hosted(store_one, frozen)


def test_operands_of_other_shapes_raise_numpys_error():
    with pytest.raises(ValueError, match="could not be broadcast"):
        kg.jit(hosted(lambda a, b: a * b + 1))(np.ones(3), np.ones(4))


def test_shapes_and_strides_share_one_version():
    compiled = kg.jit(hosted(lambda a, b: a * b + a))
    for a, b in ((random(1, 4), random(3, 1)), (random(2, 2), random(2, 2).T), (random(6, 2)[::2], random(1, 1))):
        np.testing.assert_array_equal(compiled(a, b)[0], a * b + a)
    assert len(compiled._programs) == 1


PARTICLE = np.dtype([("id", np.int8), ("x", np.float64, (3,)), ("mass", np.float32)])


def move(particles, dt):
    for particle in particles:
        particle["x"] += dt * particle["mass"]
    particles[0]["id"] = 5
    particles["mass"][1:] *= 2
    fresh = np.zeros(2, PARTICLE)
    fresh[1] = particles[-1]
    return particles["x"].sum(), fresh["x"], fresh[1]["id"]


def test_structured_arrays():
    def particles():
        made = np.zeros(4, PARTICLE)
        made["mass"] = 1, 2, 3, 4
        return made

    ours, theirs = particles(), particles()
    for actual, expected in zip(kg.jit(move)(ours, 0.5), move(theirs, 0.5), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    assert ours.tobytes() == theirs.tobytes()
    record = kg.jit(lambda p: [p])(ours[2])[0]
    record["id"] = 9
    assert ours["id"][2] == 9


def reshuffles(a, b):
    ordered = (a * 1).copy()
    ordered.sort()
    joined = np.append(a, b), np.append(a, 2), np.append(a, 0.5), np.hstack((a, b)), np.vstack((a, a))
    moved = np.flip(a), np.roll(a, 1), np.roll(a, -11), np.roll(a, np.int8(100))
    return [ordered, joined, moved, np.array_equal(a, b), np.array_equal(a, a), np.outer(a, b), np.diag(a)]


def along_axes(m):
    return [m.sum(axis=0), np.sum(m, 1), m.sum(-1), m.mean(0), np.mean(m, axis=1), np.trace(m), np.eye(len(m))]


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64, bool])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_small_vectors_and_matrices(dtype):
    def filled(*shape):
        return (200 * fractions(*shape) * (fractions(*shape) > 0.2)).astype(dtype)

    assert_hosted(reshuffles, *((filled(n), fractions(m)) for n, m in ((0, 0), (1, 2), (7, 7), (150, 1))))
    said = assert_hosted(
        hosted(along_axes), *((filled(*shape),) for shape in ((0, 3), (1, 1), (7, 4), (3, 9), (30, 40)))
    )
    assert "is called in Python\n" not in f"{said}\n"


def test_small_matrices_fail_as_in_numpy():
    assert_hosted(hosted(lambda n: np.identity(n)), (0,), (-1,))
    assert_hosted(hosted(lambda a, b: np.vstack((a, b))), (fractions(2), fractions(1)))


def test_a_type_that_depends_on_a_value_is_an_error():
    compiled = kg.jit(lambda m: np.emath.sqrt(m))
    assert compiled(np.array([1.0, 4])).tolist() == [1, 2]
    assert "this time it is complex128[:]" in error_of(compiled, np.array([1.0, -4]))


def test_a_function_with_files_or_settings_is_not_tried(tmp_path):
    path = str(tmp_path / "saved.npy")
    assert "save is not supported" in error_of(kg.jit(lambda a: np.save(path, a)), fractions(2))
    assert not list(tmp_path.iterdir())


def test_explain_names_the_calls_of_python():
    said = assert_hosted(lambda a: np.unique(a * 2), (fractions(3),))
    assert "unique is called in Python" in said and "mul" not in said.partition("function")[2]


def test_a_root_of_narrow_integers_has_numpys_type():
    assert_hosted(hosted(lambda a, b: (a**0.5 + b).tolist()), (np.array([2, 3], np.int16), np.zeros(2)))


def test_a_scipy_function_with_files_is_not_tried(tmp_path):
    path = str(tmp_path / "saved.mat")
    assert "savemat is not supported" in error_of(kg.jit(lambda a: scipy.io.savemat(path, {"a": a})), fractions(2))
    assert not list(tmp_path.iterdir())


def _awkward_matrices():
    for n in (0, 1, 2, 3, 7, 13):
        yield random(n, n) - 0.5
    yield random(4, 4).T[::-1]
    yield np.array([[0.0, 2], [3, 0]])
    yield np.array([[1.0, 2], [2, 4]])
    yield np.array([[1.0, 2], [2, 4 + 1e-13]])
    yield np.zeros((2, 2))
    yield random(2, 3)
    for scale in (1e-200, 1e100):
        yield scale * random(3, 3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "f",
    [
        lambda m: (np.linalg.solve(m, m[:, :1].sum(axis=1) + 1), np.linalg.solve(m, np.ones((len(m), 2)))),
        lambda m: np.linalg.solve(m, np.ones(2)),
        lambda m: np.linalg.solve(m, np.full(len(m), np.inf)),
        lambda m: np.linalg.inv(m),
        lambda m: np.linalg.det(m),
        lambda m: (np.linalg.cholesky(m @ m.T), np.linalg.cholesky(m + 3 * np.eye(len(m)))),
    ],
)
def test_small_linear_algebra_agrees_with_lapack_or_leaves_the_matrix_to_it(f):
    assert_hosted(f, *((m,) for m in _awkward_matrices()))
