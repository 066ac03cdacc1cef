"""Routines in the manner of BLAS."""

from kernelgen import prange

from .program import Program, arrays


def gemm(alpha, beta, c, a, b) -> None:
    m, n = c.shape
    for i in prange(m):
        for j in range(n):
            c[i, j] *= beta
        for k in range(a.shape[1]):
            for j in range(n):
                c[i, j] += alpha * a[i, k] * b[k, j]


def gemver(alpha, beta, a, u1, v1, u2, v2, w, x, y, z) -> None:
    n = len(x)
    for i in prange(n):
        for j in range(n):
            a[i, j] += u1[i] * v1[j] + u2[i] * v2[j]
    for i in prange(n):
        for j in range(n):
            x[i] += beta * a[j, i] * y[j]
    for i in prange(n):
        x[i] += z[i]
    for i in prange(n):
        for j in range(n):
            w[i] += alpha * a[i, j] * x[j]


def gesummv(alpha, beta, a, b, x, y) -> None:
    n = len(x)
    for i in prange(n):
        ax = 0.0
        bx = 0.0
        for j in range(n):
            ax += a[i, j] * x[j]
            bx += b[i, j] * x[j]
        y[i] = alpha * ax + beta * bx


def symm(alpha, beta, c, a, b) -> None:
    """Only the lower triangle of the symmetric `a` is read."""
    m, n = c.shape
    for i in range(m):
        for j in prange(n):
            below = 0.0
            for k in range(i):
                c[k, j] += alpha * b[i, j] * a[i, k]
                below += b[k, j] * a[i, k]
            c[i, j] = beta * c[i, j] + alpha * b[i, j] * a[i, i] + alpha * below


def syrk(alpha, beta, c, a) -> None:
    n, m = a.shape
    for i in prange(n):
        for j in range(i + 1):
            c[i, j] *= beta
        for k in range(m):
            for j in range(i + 1):
                c[i, j] += alpha * a[i, k] * a[j, k]


def syr2k(alpha, beta, c, a, b) -> None:
    n, m = a.shape
    for i in prange(n):
        for j in range(i + 1):
            c[i, j] *= beta
        for k in range(m):
            for j in range(i + 1):
                c[i, j] += alpha * a[j, k] * b[i, k] + alpha * b[j, k] * a[i, k]


def trmm(alpha, a, b) -> None:
    """b = alpha * a.T @ b, where `a` is lower triangular with ones on its diagonal."""
    m, n = b.shape
    for i in range(m):
        for j in prange(n):
            for k in range(i + 1, m):
                b[i, j] += a[k, i] * b[k, j]
            b[i, j] *= alpha


PROGRAMS = {
    "gemm": Program(
        gemm, lambda m, n, p: (1.5, 1.2, *arrays((m, n), (m, p), (p, n))), (11, 13, 17), (1000, 1100, 1200)
    ),
    "gemver": Program(gemver, lambda n: (1.5, 1.2, *arrays((n, n), *[n] * 8)), (19,), (2000,)),
    "gesummv": Program(gesummv, lambda n: (1.5, 1.2, *arrays((n, n), (n, n), n, n)), (19,), (1300,)),
    "symm": Program(symm, lambda m, n: (1.5, 1.2, *arrays((m, n), (m, m), (m, n))), (13, 17), (500, 600)),
    "syrk": Program(syrk, lambda m, n: (1.5, 1.2, *arrays((n, n), (n, m))), (13, 17), (700, 840)),
    "syr2k": Program(syr2k, lambda m, n: (1.5, 1.2, *arrays((n, n), (n, m), (n, m))), (13, 17), (500, 600)),
    "trmm": Program(trmm, lambda m, n: (1.5, *arrays((m, m), (m, n))), (13, 17), (600, 720)),
}
