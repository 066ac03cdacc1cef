"""Short programs on whole arrays, which NumPy itself runs well."""

import numpy as np
from array_programs import softmax, softmax_by_rows
from polybench.program import Program, arrays


def batched_products(a, b, c) -> np.ndarray:
    return a @ b + 2 * c


def products_one_by_one(a, b, c) -> np.ndarray:
    """numba multiplies only matrices and vectors."""
    out = np.empty_like(c)
    for k in range(len(a)):
        out[k] = a[k] @ b[k] + 2 * c[k]
    return out


def normal_equations(a, x) -> np.ndarray:
    return (a @ x) @ a


def power_iteration(steps, a, x) -> np.ndarray:
    for _ in range(steps):
        x = a @ x
        x = x / np.linalg.norm(x)
    return x


def great_circles(latitude, longitude) -> np.ndarray:
    chord = np.sin(latitude / 2) ** 2 + np.cos(latitude) * np.sin(longitude / 2) ** 2
    return 2 * np.arctan2(np.sqrt(chord), np.sqrt(1 - chord))


def laplacian(u) -> np.ndarray:
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def two_layers(x, first, second) -> np.ndarray:
    return np.maximum(x @ first - 60, 0) @ second


PROGRAMS = {
    "batched-products": Program(
        batched_products, lambda count, n: arrays(*[(count, n, n)] * 3), (5, 7), (1000, 32), products_one_by_one
    ),
    "normal-equations": Program(normal_equations, lambda m, n: arrays((m, n), n), (7, 19), (4000, 3000)),
    "power-iteration": Program(power_iteration, lambda steps, n: (steps, *arrays((n, n), n)), (3, 19), (20, 1500)),
    "array-softmax": Program(softmax, lambda m, n: arrays((m, n)), (7, 19), (8000, 1000), softmax_by_rows),
    "great-circles": Program(great_circles, lambda n: arrays(n, n), (37,), (2_000_000,)),
    "laplacian": Program(laplacian, lambda m, n: arrays((m, n)), (7, 19), (2500, 2600)),
    "two-layers": Program(two_layers, lambda n, d: arrays((n, d), (d, 2 * d), (2 * d, 100)), (7, 19), (3000, 256)),
}
