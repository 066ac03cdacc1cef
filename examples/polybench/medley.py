"""A recursive image filter and two dynamic programs."""

import math

import numpy as np

from kernelgen import prange

from .program import Program, arrays


def deriche(alpha, image, out, forward, backward) -> None:
    """Smooths along the rows and then along the columns, each with a causal and an anticausal filter."""
    w, h = image.shape
    decay = math.exp(-alpha)
    gain = (1.0 - decay) ** 2 / (1.0 + 2.0 * alpha * decay - decay * decay)
    # Without the casts numba would compute in float64, and NumPy in float32.
    zero = np.float32(0.0)
    a1 = np.float32(gain)
    a2 = np.float32(gain * decay * (alpha - 1.0))
    a3 = np.float32(gain * decay * (alpha + 1.0))
    a4 = np.float32(-gain * decay * decay)
    b1 = np.float32(2.0 * decay)
    b2 = np.float32(-decay * decay)
    for i in prange(w):
        x1 = y1 = y2 = zero
        for j in range(h):
            forward[i, j] = a1 * image[i, j] + a2 * x1 + b1 * y1 + b2 * y2
            x1, y1, y2 = image[i, j], forward[i, j], y1
    for i in prange(w):
        x1 = x2 = y1 = y2 = zero
        for j in range(h - 1, -1, -1):
            backward[i, j] = a3 * x1 + a4 * x2 + b1 * y1 + b2 * y2
            x1, x2, y1, y2 = image[i, j], x1, backward[i, j], y1
    for i in prange(w):
        for j in range(h):
            out[i, j] = forward[i, j] + backward[i, j]
    for j in prange(h):
        x1 = y1 = y2 = zero
        for i in range(w):
            forward[i, j] = a1 * out[i, j] + a2 * x1 + b1 * y1 + b2 * y2
            x1, y1, y2 = out[i, j], forward[i, j], y1
    for j in prange(h):
        x1 = x2 = y1 = y2 = zero
        for i in range(w - 1, -1, -1):
            backward[i, j] = a3 * x1 + a4 * x2 + b1 * y1 + b2 * y2
            x1, x2, y1, y2 = out[i, j], x1, backward[i, j], y1
    for i in prange(w):
        for j in range(h):
            out[i, j] = forward[i, j] + backward[i, j]


def floyd_warshall(path) -> None:
    n = len(path)
    for k in range(n):
        # No prange: iteration k writes the row that all the others read.
        for i in range(n):
            for j in range(n):
                path[i, j] = min(path[i, j], path[i, k] + path[k, j])


def nussinov(bases, table) -> None:
    """table[i, j] is the most pairs that bases i to j can fold into. Two bases pair if their codes add up to 3."""
    n = len(bases)
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            table[i, j] = max(table[i, j], table[i, j - 1], table[i + 1, j])
            pair = 1 if i < j - 1 and bases[i] + bases[j] == 3 else 0
            table[i, j] = max(table[i, j], table[i + 1, j - 1] + pair)
            for k in range(i + 1, j):
                table[i, j] = max(table[i, j], table[i, k] + table[k + 1, j])


def floyd_warshall_arguments(n: int) -> tuple[np.ndarray]:
    path = np.random.default_rng(0).integers(1, 1000, (n, n), np.int32)
    np.fill_diagonal(path, 0)
    return (path,)


def nussinov_arguments(n: int) -> tuple[np.ndarray, np.ndarray]:
    return np.random.default_rng(0).integers(0, 4, n, np.int8), np.zeros((n, n), np.int32)


PROGRAMS = {
    "deriche": Program(deriche, lambda w, h: (0.25, *arrays(*[(w, h)] * 4, dtype=np.float32)), (19, 13), (4096, 2160)),
    "floyd-warshall": Program(floyd_warshall, floyd_warshall_arguments, (17,), (700,)),
    "nussinov": Program(nussinov, nussinov_arguments, (23,), (1000,)),
}
