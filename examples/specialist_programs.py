"""Plain Python for work that a specialist library or language exists for."""

import numpy as np
from polybench.program import Program, arrays


def product(a, b) -> np.ndarray:
    return a @ b


def transposed_product(a, b) -> np.ndarray:
    return a.T @ b


def contraction(a, b) -> np.ndarray:
    return np.einsum("bik,bkj->bij", a, b)


def smooth(old, new) -> None:
    for y in range(new.shape[0]):
        for x in range(new.shape[1]):
            corners = old[y, x] + old[y, x + 2] + old[y + 2, x] + old[y + 2, x + 2]
            sides = old[y, x + 1] + old[y + 1, x] + old[y + 1, x + 2] + old[y + 2, x + 1]
            new[y, x] = (corners + sides + old[y + 1, x + 1]) * np.float32(1 / 9)


def smoothed(old) -> np.ndarray:
    new = np.empty((old.shape[0] - 2, old.shape[1] - 2), old.dtype)
    smooth(old, new)
    return new


def stencil_chain(image, out) -> None:
    """Eight means over three by three pixels. Each takes one pixel off every side."""
    smooth(smoothed(smoothed(smoothed(smoothed(smoothed(smoothed(smoothed(image))))))), out)


def blurred(a) -> np.ndarray:
    rows = (a[:-2] + a[1:-1] + a[2:]) / 3
    return (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]) / 3


def slices_chain(image, out) -> None:
    """Four of the same means, in NumPy's style."""
    out[:, :] = blurred(blurred(blurred(blurred(image))))


WEIGHTS = tuple(map(np.float32, (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)))


def wave(steps, u, speed) -> None:
    """The acoustic wave equation, of eighth order in space. `u` holds three time levels in turn."""
    nz, ny, nx = speed.shape
    for t in range(1, steps + 1):
        old, now, new = u[(t + 2) % 3], u[t % 3], u[(t + 1) % 3]
        for z in range(4, nz - 4):
            for y in range(4, ny - 4):
                for x in range(4, nx - 4):
                    laplacian = 3 * WEIGHTS[0] * now[z, y, x]
                    for r in range(1, 5):
                        across = now[z - r, y, x] + now[z + r, y, x] + now[z, y - r, x] + now[z, y + r, x]
                        laplacian += WEIGHTS[r] * (across + now[z, y, x - r] + now[z, y, x + r])
                    new[z, y, x] = 2 * now[z, y, x] - old[z, y, x] + speed[z, y, x] * laplacian


def wave_arguments(steps: int, n: int) -> tuple[object, ...]:
    u, (speed,) = np.zeros((3, n, n, n), np.float32), arrays((n, n, n), dtype=np.float32)
    u[:, 4:-4, 4:-4, 4:-4] = arrays((n - 8,) * 3, dtype=np.float32)[0]
    return steps, u, speed / 10


def operands(*shapes: tuple[int, ...], dtype: type[np.number]) -> tuple[np.ndarray, ...]:
    made = arrays(*shapes)
    return tuple((a + 1j * a[::-1] if np.dtype(dtype).kind == "c" else a).astype(dtype) for a in made)


def matrices(m: int, n: int, p: int, dtype: type[np.number] = np.float64) -> Program:
    return Program(product, lambda m, n, p: operands((m, p), (p, n), dtype=dtype), (29, 37, 31), (m, n, p))


def batches(function, count: int, n: int) -> Program:
    return Program(function, lambda count, n: arrays((count, n, n), (count, n, n)), (37, 9), (count, n))


PRODUCTS = {
    **{f"cube-{n}": matrices(n, n, n) for n in (64, 100, 250, 500, 1500)},
    "cube-1500-float32": matrices(1500, 1500, 1500, np.float32),
    "cube-100-float32": matrices(100, 100, 100, np.float32),
    "tall": matrices(50_000, 64, 64),
    "thin": matrices(200_000, 8, 8),
    "wide": matrices(64, 50_000, 64),
    "deep": matrices(64, 64, 50_000),
    "flat": matrices(2000, 2000, 64),
    "complex-100": matrices(100, 100, 100, np.complex128),
    "complex-700": matrices(700, 700, 700, np.complex128),
    "batch-of-8": batches(product, 20_000, 8),
    "batch-of-64": batches(product, 300, 64),
    "batch-einsum": batches(contraction, 3000, 20),
    "matrix-vector": Program(product, lambda m, n: arrays((m, n), n), (37, 29), (3000, 3100)),
    "matrix-vector-500": Program(product, lambda m, n: arrays((m, n), n), (37, 29), (500, 510)),
    "vector-matrix": Program(transposed_product, lambda m, n: arrays((m, n), m), (37, 29), (3000, 3100)),
}


def chain(function, stages: int) -> Program:
    def images(m: int, n: int) -> tuple[np.ndarray, ...]:
        return arrays((m + 2 * stages, n + 2 * stages), (m, n), dtype=np.float32)

    return Program(function, images, (7, 19), (3000, 4000))


CHAINS = {"stencil-chain": chain(stencil_chain, 8), "slices-chain": chain(slices_chain, 4)}
WAVE = Program(wave, wave_arguments, (2, 11), (10, 264))
PROGRAMS = PRODUCTS | CHAINS | {"wave": WAVE}
