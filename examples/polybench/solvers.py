"""Factorisations and direct solvers."""

import math

import numpy as np

from kernelgen import prange

from .program import Program, arrays, positive_definite


def cholesky(a) -> None:
    for i in range(len(a)):
        for j in range(i):
            for k in range(j):
                a[i, j] -= a[i, k] * a[j, k]
            a[i, j] /= a[j, j]
        for k in range(i):
            a[i, i] -= a[i, k] * a[i, k]
        a[i, i] = math.sqrt(a[i, i])


def durbin(r, y) -> None:
    """Solves the Yule-Walker equations for the autocorrelations 1, r[0], r[1], ..."""
    n = len(r)
    z = np.empty(n)
    alpha = -r[0]
    beta = 1.0
    y[0] = alpha
    for k in range(1, n):
        beta *= 1.0 - alpha * alpha
        total = 0.0
        for i in range(k):
            total += r[k - i - 1] * y[i]
        alpha = -(r[k] + total) / beta
        for i in range(k):
            z[i] = y[i] + alpha * y[k - i - 1]
        for i in range(k):
            y[i] = z[i]
        y[k] = alpha


def gramschmidt(a, r, q) -> None:
    m, n = a.shape
    for k in range(n):
        square = 0.0
        for i in range(m):
            square += a[i, k] * a[i, k]
        r[k, k] = math.sqrt(square)
        for i in range(m):
            q[i, k] = a[i, k] / r[k, k]
        for j in prange(k + 1, n):
            r[k, j] = 0.0
            for i in range(m):
                r[k, j] += q[i, k] * a[i, j]
            for i in range(m):
                a[i, j] -= q[i, k] * r[k, j]


def lu(a) -> None:
    n = len(a)
    for i in range(n):
        for j in range(i):
            for k in range(j):
                a[i, j] -= a[i, k] * a[k, j]
            a[i, j] /= a[j, j]
        for j in prange(i, n):
            for k in range(i):
                a[i, j] -= a[i, k] * a[k, j]


def ludcmp(a, b, x, y) -> None:
    """Factorises `a`, then solves a @ x = b by substitution forwards and backwards."""
    n = len(a)
    for i in range(n):
        for j in range(i):
            lower = a[i, j]
            for k in range(j):
                lower -= a[i, k] * a[k, j]
            a[i, j] = lower / a[j, j]
        for j in prange(i, n):
            upper = a[i, j]
            for k in range(i):
                upper -= a[i, k] * a[k, j]
            a[i, j] = upper
    for i in range(n):
        rest = b[i]
        for j in range(i):
            rest -= a[i, j] * y[j]
        y[i] = rest
    for i in range(n - 1, -1, -1):
        rest = y[i]
        for j in range(i + 1, n):
            rest -= a[i, j] * x[j]
        x[i] = rest / a[i, i]


def trisolv(lower, x, b) -> None:
    for i in range(len(x)):
        x[i] = b[i]
        for j in range(i):
            x[i] -= lower[i, j] * x[j]
        x[i] /= lower[i, i]


def durbin_arguments(n: int) -> tuple[np.ndarray, ...]:
    r, y = arrays(n, n)
    # The decay keeps the Toeplitz matrix diagonally dominant.
    return r / (2 * np.arange(2, n + 2) ** 2), y


def gramschmidt_arguments(n: int, m: int) -> tuple[np.ndarray, ...]:
    """More rows than columns, unlike PolyBench: columns beyond the rank would be rounding noise."""
    a, r, q = arrays((m, n), (n, n), (m, n))
    return a + m * np.eye(m, n), r, q


PROGRAMS = {
    "cholesky": Program(cholesky, lambda n: (positive_definite(n),), (19,), (1200,)),
    "durbin": Program(durbin, durbin_arguments, (37,), (2000,)),
    "gramschmidt": Program(gramschmidt, gramschmidt_arguments, (13, 17), (500, 600)),
    "lu": Program(lu, lambda n: (positive_definite(n),), (19,), (900,)),
    "ludcmp": Program(ludcmp, lambda n: (positive_definite(n), *arrays(n, n, n)), (19,), (900,)),
    "trisolv": Program(trisolv, lambda n: (positive_definite(n), *arrays(n, n)), (37,), (2000,)),
}
