"""Chains of matrix and vector products."""

import numpy as np

from kernelgen import prange

from .program import Program, arrays


def two_mm(alpha, beta, ab, a, b, c, d) -> None:
    """d = alpha * a @ b @ c + beta * d"""
    for i in prange(ab.shape[0]):
        for j in range(ab.shape[1]):
            ab[i, j] = 0.0
            for k in range(a.shape[1]):
                ab[i, j] += alpha * a[i, k] * b[k, j]
    for i in prange(d.shape[0]):
        for j in range(d.shape[1]):
            d[i, j] *= beta
            for k in range(ab.shape[1]):
                d[i, j] += ab[i, k] * c[k, j]


def three_mm(ab, a, b, cd, c, d, out) -> None:
    """out = (a @ b) @ (c @ d)"""
    for i in prange(ab.shape[0]):
        for j in range(ab.shape[1]):
            ab[i, j] = 0.0
            for k in range(a.shape[1]):
                ab[i, j] += a[i, k] * b[k, j]
    for i in prange(cd.shape[0]):
        for j in range(cd.shape[1]):
            cd[i, j] = 0.0
            for k in range(c.shape[1]):
                cd[i, j] += c[i, k] * d[k, j]
    for i in prange(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = 0.0
            for k in range(ab.shape[1]):
                out[i, j] += ab[i, k] * cd[k, j]


def atax(a, x, y, ax) -> None:
    """y = a.T @ (a @ x), in one pass over `a`."""
    m, n = a.shape
    for j in range(n):
        y[j] = 0.0
    for i in range(m):
        ax[i] = 0.0
        for j in range(n):
            ax[i] += a[i, j] * x[j]
        for j in range(n):
            y[j] += a[i, j] * ax[i]


def bicg(a, s, q, p, r) -> None:
    """s = a.T @ r and q = a @ p, in one pass over `a`."""
    n, m = a.shape
    for j in range(m):
        s[j] = 0.0
    for i in range(n):
        q[i] = 0.0
        for j in range(m):
            s[j] += r[i] * a[i, j]
            q[i] += a[i, j] * p[j]


def doitgen(a, c) -> None:
    nr, nq, n = a.shape
    for r in prange(nr):
        row = np.empty(n)
        for q in range(nq):
            for p in range(n):
                row[p] = 0.0
                for s in range(n):
                    row[p] += a[r, q, s] * c[s, p]
            for p in range(n):
                a[r, q, p] = row[p]


def mvt(a, x1, x2, y1, y2) -> None:
    n = len(x1)
    for i in prange(n):
        for j in range(n):
            x1[i] += a[i, j] * y1[j]
    for i in prange(n):
        for j in range(n):
            x2[i] += a[j, i] * y2[j]


PROGRAMS = {
    "2mm": Program(
        two_mm,
        lambda i, j, k, m: (1.5, 1.2, *arrays((i, j), (i, k), (k, j), (j, m), (i, m))),
        (7, 11, 13, 17),
        (400, 450, 550, 600),
    ),
    "3mm": Program(
        three_mm,
        lambda i, j, k, m, n: arrays((i, j), (i, k), (k, j), (j, m), (j, n), (n, m), (i, m)),
        (7, 9, 11, 13, 17),
        (400, 450, 500, 550, 600),
    ),
    "atax": Program(atax, lambda m, n: arrays((m, n), n, n, m), (19, 23), (1900, 2100)),
    "bicg": Program(bicg, lambda m, n: arrays((n, m), m, n, m, n), (19, 23), (1900, 2100)),
    "doitgen": Program(doitgen, lambda q, r, p: arrays((r, q, p), (p, p)), (5, 7, 11), (140, 150, 160)),
    "mvt": Program(mvt, lambda n: arrays((n, n), n, n, n, n), (19,), (2000,)),
}
