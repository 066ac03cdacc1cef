"""The same computations in the different spellings that their users write.

A program's name is its family, a colon, and its spelling. The members of a family do the same work.
"""

import math

import numpy as np
from polybench.program import Program, arrays, positive_definite

# Factorisations


def cholesky_left(a) -> None:
    for i in range(len(a)):
        for j in range(i):
            for k in range(j):
                a[i, j] -= a[i, k] * a[j, k]
            a[i, j] /= a[j, j]
        for k in range(i):
            a[i, i] -= a[i, k] * a[i, k]
        a[i, i] = math.sqrt(a[i, i])


def cholesky_right(a) -> None:
    n = len(a)
    for k in range(n):
        a[k, k] = math.sqrt(a[k, k])
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
        for i in range(k + 1, n):
            for j in range(k + 1, i + 1):
                a[i, j] -= a[i, k] * a[j, k]


def cholesky_columns(a) -> None:
    n = len(a)
    for j in range(n):
        square = a[j, j]
        for k in range(j):
            square -= a[j, k] * a[j, k]
        a[j, j] = math.sqrt(square)
        for i in range(j + 1, n):
            total = a[i, j]
            for k in range(j):
                total -= a[i, k] * a[j, k]
            a[i, j] = total / a[j, j]


def cholesky_slices(a) -> None:
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - np.dot(a[i, :j], a[j, :j])) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - np.dot(a[i, :i], a[i, :i]))


def lu_left(a) -> None:
    n = len(a)
    for i in range(n):
        for j in range(i):
            for k in range(j):
                a[i, j] -= a[i, k] * a[k, j]
            a[i, j] /= a[j, j]
        for j in range(i, n):
            for k in range(i):
                a[i, j] -= a[i, k] * a[k, j]


def lu_right(a) -> None:
    n = len(a)
    for k in range(n):
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            for j in range(k + 1, n):
                a[i, j] -= a[i, k] * a[k, j]


def lu_slices(a) -> None:
    for k in range(len(a)):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


def substitute_forwards(t, x) -> None:
    n, m = x.shape
    for i in range(n):
        for k in range(i):
            for j in range(m):
                x[i, j] -= t[i, k] * x[k, j]
        for j in range(m):
            x[i, j] /= t[i, i]


def substitute_backwards(t, x) -> None:
    n, m = x.shape
    for i in range(n - 1, -1, -1):
        for k in range(i + 1, n):
            for j in range(m):
                x[i, j] -= t[i, k] * x[k, j]
        for j in range(m):
            x[i, j] /= t[i, i]


def substitute_eagerly(t, x) -> None:
    n, m = x.shape
    for k in range(n):
        for j in range(m):
            x[k, j] /= t[k, k]
        for i in range(k + 1, n):
            for j in range(m):
                x[i, j] -= t[i, k] * x[k, j]


# Time steps


def sweep(old, new) -> None:
    m, n = old.shape
    for i in range(1, m - 1):
        for j in range(1, n - 1):
            new[i, j] = 0.25 * (old[i, j - 1] + old[i, j + 1] + old[i - 1, j] + old[i + 1, j])


def jacobi_two_sweeps(steps, u, v) -> None:
    for _ in range(steps // 2):
        sweep(u, v)
        sweep(v, u)


def jacobi_parity(steps, u) -> None:
    for t in range(steps):
        sweep(u[t % 2], u[(t + 1) % 2])


def jacobi_copy(steps, u, v) -> None:
    m, n = u.shape
    for _ in range(steps):
        sweep(u, v)
        for i in range(1, m - 1):
            for j in range(1, n - 1):
                u[i, j] = v[i, j]


def jacobi_swap(steps, u, v) -> None:
    for _ in range(steps):
        sweep(u, v)
        u, v = v, u


def jacobi_slices(steps, u) -> None:
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[1:-1, :-2] + u[1:-1, 2:] + u[:-2, 1:-1] + u[2:, 1:-1])


def jacobi_flat(steps, m, n, u, v) -> None:
    for _ in range(steps // 2):
        for i in range(1, m - 1):
            for j in range(1, n - 1):
                v[i * n + j] = 0.25 * (u[i * n + j - 1] + u[i * n + j + 1] + u[(i - 1) * n + j] + u[(i + 1) * n + j])
        for i in range(1, m - 1):
            for j in range(1, n - 1):
                u[i * n + j] = 0.25 * (v[i * n + j - 1] + v[i * n + j + 1] + v[(i - 1) * n + j] + v[(i + 1) * n + j])


def jacobi_red_black(steps, u) -> None:
    m, n = u.shape
    for _ in range(steps):
        for colour in range(2):
            for i in range(1, m - 1):
                for j in range(1 + (i + colour) % 2, n - 1, 2):
                    u[i, j] = 0.25 * (u[i, j - 1] + u[i, j + 1] + u[i - 1, j] + u[i + 1, j])


# Borders


def border_clamped(old, new) -> None:
    m, n = old.shape
    for i in range(m):
        for j in range(n):
            across = old[i, max(j - 1, 0)] + old[i, min(j + 1, n - 1)]
            new[i, j] = 0.25 * (across + old[max(i - 1, 0), j] + old[min(i + 1, m - 1), j])


def border_periodic(old, new) -> None:
    m, n = old.shape
    for i in range(m):
        for j in range(n):
            new[i, j] = 0.25 * (old[i, (j - 1) % n] + old[i, (j + 1) % n] + old[(i - 1) % m, j] + old[(i + 1) % m, j])


def border_tested(old, new) -> None:
    m, n = old.shape
    for i in range(m):
        for j in range(n):
            if i == 0 or j == 0 or i == m - 1 or j == n - 1:
                new[i, j] = old[i, j]
            else:
                new[i, j] = 0.25 * (old[i, j - 1] + old[i, j + 1] + old[i - 1, j] + old[i + 1, j])


# Products


def product(a, b, c) -> None:
    for i in range(c.shape[0]):
        for j in range(c.shape[1]):
            total = 0.0
            for k in range(len(b)):
                total += a[i, k] * b[k, j]
            c[i, j] = total


def product_flat(m, n, p, a, b, c) -> None:
    for i in range(m):
        for j in range(n):
            total = 0.0
            for k in range(p):
                total += a[i * p + k] * b[k * n + j]
            c[i * n + j] = total


def product_leading(m, n, p, a, lda, b, ldb, c, ldc) -> None:
    """As in BLAS: by columns, each matrix with a leading dimension."""
    for j in range(n):
        for i in range(m):
            c[i + j * ldc] = 0.0
        for k in range(p):
            for i in range(m):
                c[i + j * ldc] += a[i + k * lda] * b[k + j * ldb]


def product_sized(m, n, p, a, b, c) -> None:
    for i in range(m):
        for j in range(n):
            c[i, j] = 0.0
            for k in range(p):
                c[i, j] += a[i, k] * b[k, j]


def product_slices(a, b, c) -> None:
    for i in range(len(c)):
        c[i] = 0.0
        for k in range(len(b)):
            c[i] += a[i, k] * b[k]


def product_dots(a, b, c) -> None:
    for i in range(c.shape[0]):
        for j in range(c.shape[1]):
            c[i, j] = np.dot(a[i], b[:, j])


def product_operator(a, b, c) -> None:
    c[:] = a @ b


# Folds


def fold_one_loop(x, y) -> float:
    total = 0.0
    for i in range(len(x)):
        total += (x[i] - y[i]) ** 2
    return total


def fold_two_loops(x, y) -> float:
    total = 0.0
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            total += (x[i, j] - y[i, j]) ** 2
    return total


def fold_slices(x, y) -> float:
    return np.sum((x - y) ** 2)


def definite(n: int) -> tuple[np.ndarray]:
    return (positive_definite(n),)


def system(n: int, m: int) -> tuple[np.ndarray, ...]:
    return positive_definite(n), *arrays((n, m))


def grids(count: int):
    return lambda steps, m, n: (steps, *arrays(*[(m, n)] * count))


def images(m: int, n: int) -> tuple[np.ndarray, ...]:
    return arrays((m, n), (m, n))


def matrices(m: int, n: int, p: int) -> tuple[np.ndarray, ...]:
    return arrays((m, p), (p, n), (m, n))


def in_fortran_order(make):
    return lambda *sizes: tuple(np.asfortranarray(x) if isinstance(x, np.ndarray) else x for x in make(*sizes))


def with_gaps(m: int, n: int, p: int) -> tuple[np.ndarray, ...]:
    return tuple(array[:, :-5] for array in arrays((m, p + 5), (p, n + 5), (m, n + 5)))


def leading(m: int, n: int, p: int) -> tuple[object, ...]:
    a, b, c = arrays((m + 3) * p, (p + 5) * n, (m + 7) * n)
    return m, n, p, a, m + 3, b, p + 5, c, m + 7


def family(name: str, small: tuple[int, ...], large: tuple[int, ...], **spellings) -> dict[str, Program]:
    return {
        f"{name}:{spelling.replace('_', '-')}": Program(function, arguments, small, large)
        for spelling, (function, arguments) in spellings.items()
    }


PROGRAMS = {
    **family(
        "cholesky",
        (19,),
        (1200,),
        left=(cholesky_left, definite),
        right=(cholesky_right, definite),
        columns=(cholesky_columns, definite),
        slices=(cholesky_slices, definite),
    ),
    **family("lu", (19,), (1000,), left=(lu_left, definite), right=(lu_right, definite), slices=(lu_slices, definite)),
    **family(
        "substitution",
        (19, 11),
        (900, 800),
        forwards=(substitute_forwards, system),
        backwards=(substitute_backwards, system),
        eagerly=(substitute_eagerly, system),
    ),
    **family(
        "jacobi",
        (6, 11, 13),
        (40, 1500, 1700),
        two_sweeps=(jacobi_two_sweeps, grids(2)),
        parity=(jacobi_parity, lambda steps, m, n: (steps, *arrays((2, m, n)))),
        copy=(jacobi_copy, grids(2)),
        swap=(jacobi_swap, grids(2)),
        slices=(jacobi_slices, grids(1)),
        flat=(jacobi_flat, lambda steps, m, n: (steps, m, n, *arrays(m * n, m * n))),
        fortran_order=(jacobi_two_sweeps, in_fortran_order(grids(2))),
        red_black=(jacobi_red_black, grids(1)),
    ),
    **family(
        "border",
        (11, 19),
        (2500, 2700),
        skipped=(sweep, images),
        clamped=(border_clamped, images),
        periodic=(border_periodic, images),
        tested=(border_tested, images),
        fortran_order=(sweep, in_fortran_order(images)),
    ),
    **family(
        "product",
        (11, 13, 17),
        (800, 850, 900),
        loops=(product, matrices),
        flat=(product_flat, lambda m, n, p: (m, n, p, *arrays(m * p, p * n, m * n))),
        leading_dimension=(product_leading, leading),
        int32_sizes=(product_sized, lambda *sizes: (*map(np.int32, sizes), *matrices(*sizes))),
        fortran_order=(product, in_fortran_order(matrices)),
        gaps=(product, with_gaps),
        slices=(product_slices, matrices),
        dots=(product_dots, matrices),
        operator=(product_operator, matrices),
    ),
    **family(
        "fold",
        (7, 19),
        (1500, 1700),
        one_loop=(fold_one_loop, lambda m, n: arrays(m * n, m * n)),
        two_loops=(fold_two_loops, images),
        slices=(fold_slices, images),
        fortran_order=(fold_two_loops, in_fortran_order(images)),
    ),
}
