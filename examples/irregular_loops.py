"""Loops whose indices, bounds or exits come from data, for the automatic scheduler's benchmark.

The benchmark takes `prange` away from kernelgen, and leaves it to numba. Where iterations add to the same elements,
numba gets a version with a copy of the result for each of `PARTS` parts.
"""

import cmath
import math
import os

import numpy as np
from polybench.program import Program, arrays

from kernelgen import prange

PARTS = os.cpu_count() or 1


def escape_times(xs, ys, counts) -> None:
    for i in prange(len(ys)):
        for j in range(len(xs)):
            c, z, count = complex(xs[j], ys[i]), 0j, 0
            while count < 200 and z.real * z.real + z.imag * z.imag <= 4.0:
                z = z * z + c
                count += 1
            counts[i, j] = count


def kepler_angles(mean, eccentricity, angle) -> None:
    for i in prange(len(mean)):
        x = mean[i]
        for _ in range(50):
            step = (x - eccentricity[i] * math.sin(x) - mean[i]) / (1 - eccentricity[i] * math.cos(x))
            x -= step
            if abs(step) < 1e-12:
                break
        angle[i] = x


def neighbour_forces(position, first, neighbours, force) -> None:
    for i in prange(len(position)):
        fx = fy = fz = 0.0
        for k in range(first[i], first[i + 1]):
            j = neighbours[k]
            dx, dy = position[i, 0] - position[j, 0], position[i, 1] - position[j, 1]
            dz = position[i, 2] - position[j, 2]
            squared = dx * dx + dy * dy + dz * dz
            if squared < 1.0:
                inverse = 1 / (squared + 0.01)
                cubed = inverse * inverse * inverse
                strength = inverse * cubed * (48 * cubed - 24)
                fx, fy, fz = fx + strength * dx, fy + strength * dy, fz + strength * dz
        force[i, 0], force[i, 1], force[i, 2] = fx, fy, fz


def deposit(x, y, charge, grid) -> None:
    m, n = grid.shape
    for k in range(len(x)):
        u, v = x[k] * (m - 1), y[k] * (n - 1)
        i, j = int(u), int(v)
        s, t = u - i, v - j
        grid[i, j] += charge[k] * (1 - s) * (1 - t)
        grid[i, j + 1] += charge[k] * (1 - s) * t
        grid[i + 1, j] += charge[k] * s * (1 - t)
        grid[i + 1, j + 1] += charge[k] * s * t


def deposit_in_parts(x, y, charge, grid) -> None:
    copies = np.zeros((PARTS, len(grid), grid.shape[1]))
    for part in prange(PARTS):
        start, stop = len(x) * part // PARTS, len(x) * (part + 1) // PARTS
        deposit(x[start:stop], y[start:stop], charge[start:stop], copies[part])
    for part in range(PARTS):
        grid += copies[part]


def interpolate(x, y, grid, values) -> None:
    m, n = grid.shape
    for k in prange(len(x)):
        u, v = x[k] * (m - 1), y[k] * (n - 1)
        i, j = int(u), int(v)
        s, t = u - i, v - j
        values[k] = (1 - s) * ((1 - t) * grid[i, j] + t * grid[i, j + 1]) + s * (
            (1 - t) * grid[i + 1, j] + t * grid[i + 1, j + 1]
        )


def histogram(samples, counts) -> None:
    for k in range(len(samples)):
        position = int((samples[k] - 0.05) / 0.9 * len(counts))
        if 0 <= position < len(counts):
            counts[position] += 1


def histogram_in_parts(samples, counts) -> None:
    copies = np.zeros((PARTS, len(counts)), counts.dtype)
    for part in prange(PARTS):
        histogram(samples[len(samples) * part // PARTS : len(samples) * (part + 1) // PARTS], copies[part])
    for part in range(PARTS):
        counts += copies[part]


def swirl(image, out) -> None:
    m, n = image.shape
    for i in prange(m):
        for j in range(n):
            y, x = i - m / 2, j - n / 2
            angle = 3 * math.exp(-(x * x + y * y) / (m * n))
            u = m / 2 + y * math.cos(angle) - x * math.sin(angle)
            v = n / 2 + y * math.sin(angle) + x * math.cos(angle)
            if 0 <= u < m - 1 and 0 <= v < n - 1:
                p, q = int(u), int(v)
                s, t = u - p, v - q
                above = (1 - t) * image[p, q] + t * image[p, q + 1]
                out[i, j] = (1 - s) * above + s * ((1 - t) * image[p + 1, q] + t * image[p + 1, q + 1])
            else:
                out[i, j] = 0.0


def periodic_diffusion(old, new) -> None:
    m, n = old.shape
    for i in prange(m):
        for j in range(n):
            around = old[(i - 1) % m, j] + old[(i + 1) % m, j] + old[i, (j - 1) % n] + old[i, (j + 1) % n]
            new[i, j] = 0.6 * old[i, j] + 0.1 * around


def periodic_life(old, new) -> None:
    m, n = old.shape
    for i in prange(m):
        for j in range(n):
            up, down, left, right = (i - 1) % m, (i + 1) % m, (j - 1) % n, (j + 1) % n
            sides = old[up, j] + old[down, j] + old[i, left] + old[i, right]
            alive = sides + old[up, left] + old[up, right] + old[down, left] + old[down, right]
            new[i, j] = alive == 3 or (alive == 2 and old[i, j] == 1)


def clamped_blur(image, out) -> None:
    m, n = image.shape
    for i in prange(m):
        for j in range(n):
            total = 0
            for p in range(-1, 2):
                for q in range(-1, 2):
                    total += int(image[min(max(i + p, 0), m - 1), min(max(j + q, 0), n - 1)])
            out[i, j] = total // 9


def complex_product(a, b, c) -> None:
    for i in prange(len(a)):
        for j in range(b.shape[1]):
            c[i, j] = 0
        for k in range(len(b)):
            for j in range(b.shape[1]):
                c[i, j] += a[i, k] * b[k, j]


def fourier_sums(points, weights, frequencies, sums) -> None:
    for k in prange(len(frequencies)):
        total = 0j
        for j in range(len(points)):
            total += weights[j] * cmath.exp(-1j * frequencies[k] * points[j])
        sums[k] = total


def sparse_product(first, columns, entries, x, y) -> None:
    for i in prange(len(y)):
        total = 0.0
        for k in range(first[i], first[i + 1]):
            total += entries[k] * x[columns[k]]
        y[i] = total


def sparse_block_product(first, columns, entries, x, y) -> None:
    for i in prange(len(y)):
        for c in range(y.shape[1]):
            y[i, c] = 0.0
        for k in range(first[i], first[i + 1]):
            for c in range(y.shape[1]):
                y[i, c] += entries[k] * x[columns[k], c]


def element_operator(nodes, stiffness, scale, u, out) -> None:
    for e in range(len(nodes)):
        for a in range(nodes.shape[1]):
            total = 0.0
            for b in range(nodes.shape[1]):
                total += stiffness[a, b] * u[nodes[e, b]]
            out[nodes[e, a]] += scale[e] * total


def element_operator_in_parts(nodes, stiffness, scale, u, out) -> None:
    copies = np.zeros((PARTS, len(out)))
    for part in prange(PARTS):
        start, stop = len(nodes) * part // PARTS, len(nodes) * (part + 1) // PARTS
        element_operator(nodes[start:stop], stiffness, scale[start:stop], u, copies[part])
    for part in range(PARTS):
        out += copies[part]


def small_solves(a, b) -> None:
    n = b.shape[1]
    for s in prange(len(a)):
        for k in range(n):
            for i in range(k + 1, n):
                factor = a[s, i, k] / a[s, k, k]
                for j in range(k + 1, n):
                    a[s, i, j] -= factor * a[s, k, j]
                b[s, i] -= factor * b[s, k]
        for i in range(n - 1, -1, -1):
            total = b[s, i]
            for j in range(i + 1, n):
                total -= a[s, i, j] * b[s, j]
            b[s, i] = total / a[s, i, i]


def oscillators(damping, start, end) -> None:
    """Van der Pol's equation by Heun's method, with Euler's as the estimate of the error."""
    for i in prange(len(damping)):
        x, v, t, h = start[i], 0.0, 0.0, 0.01
        while t < 1.0:
            h = min(h, 1.0 - t)
            a = damping[i] * (1 - x * x) * v - x
            x1, v1 = x + h * v, v + h * a
            a1 = damping[i] * (1 - x1 * x1) * v1 - x1
            error = 0.5 * h * (abs(v1 - v) + abs(a1 - a)) + 1e-30
            if error < 1e-5:
                x, v, t = x + 0.5 * h * (v + v1), v + 0.5 * h * (a + a1), t + h
            h *= min(2.0, max(0.2, 0.9 * math.sqrt(1e-5 / error)))
        end[i] = x


def relax_distances(first, sources, lengths, old, new) -> int:
    changed = 0
    for v in prange(len(old)):
        best = old[v]
        for k in range(first[v], first[v + 1]):
            best = min(best, old[sources[k]] + lengths[k])
        new[v] = best
        if best < old[v]:
            changed += 1
    return changed


def ragged_rows(n: int, mean: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets of n rows of about `mean` entries, and columns near the diagonal, as after a reordering."""
    random = np.random.default_rng(1)
    lengths = random.integers(mean // 2, mean + mean // 2 + 1, n)
    columns = (np.repeat(np.arange(n), lengths) + random.integers(-500, 501, lengths.sum())) % n
    return np.concatenate([[0], np.cumsum(lengths)]), columns.astype(np.int32)


def sparse(n: int, mean: int, *block: int) -> tuple[np.ndarray, ...]:
    first, columns = ragged_rows(n, mean)
    return first, columns, *arrays(len(columns), (n, *block), (n, *block))


def hexahedra(n: int) -> tuple[np.ndarray, ...]:
    numbers = np.arange((n + 1) ** 3, dtype=np.int32).reshape(n + 1, n + 1, n + 1)
    corners = [numbers[i : n + i, j : n + j, k : n + k].ravel() for i, j, k in np.ndindex(2, 2, 2)]
    return np.stack(corners, axis=1), *arrays((8, 8), n**3, numbers.size, numbers.size)


def complex_arrays(*shapes: int | tuple[int, ...]) -> tuple[np.ndarray, ...]:
    return tuple(array + 1j * array[::-1] for array in arrays(*shapes))


def byte_images(m: int, n: int, levels: int) -> tuple[np.ndarray, ...]:
    return tuple((array * levels).astype(np.uint8) for array in arrays((m, n), (m, n)))


def plane(m: int, n: int) -> tuple[np.ndarray, ...]:
    return np.linspace(-2, 0.6, n), np.linspace(-1.2, 1.2, m), np.zeros((m, n), np.int64)


def particles(n: int, mean: int) -> tuple[np.ndarray, ...]:
    position, force = arrays((n, 3), (n, 3))
    return position, *ragged_rows(n, mean), force


def systems(count: int, n: int) -> tuple[np.ndarray, ...]:
    a, b = arrays((count, n, n), (count, n))
    return a + n * np.eye(n), b


def waves(n: int, count: int) -> tuple[np.ndarray, ...]:
    points, frequencies = arrays(n, count)
    weights, sums = complex_arrays(n, count)
    return points, weights, 100 * frequencies, sums


PROGRAMS = {
    "escape-times": Program(escape_times, plane, (7, 19), (900, 1100)),
    "kepler-angles": Program(kepler_angles, lambda n: tuple(0.9 * x for x in arrays(n, n, n)), (37,), (1_000_000,)),
    "neighbour-forces": Program(neighbour_forces, particles, (37, 9), (100_000, 60)),
    "deposit": Program(deposit, lambda k, n: arrays(k, k, k, (n, n)), (37, 5), (5_000_000, 200), deposit_in_parts),
    "interpolate": Program(interpolate, lambda k, n: arrays(k, k, (n, n), k), (37, 5), (5_000_000, 200)),
    "histogram": Program(
        histogram, lambda k, n: (*arrays(k), np.zeros(n, np.int64)), (37, 5), (10_000_000, 1000), histogram_in_parts
    ),
    "swirl": Program(swirl, lambda m, n: arrays((m, n), (m, n)), (11, 19), (1500, 1700)),
    "periodic-diffusion": Program(periodic_diffusion, lambda m, n: arrays((m, n), (m, n)), (7, 19), (2000, 2100)),
    "periodic-life": Program(periodic_life, lambda m, n: byte_images(m, n, 2), (7, 71), (3000, 3100)),
    "clamped-blur": Program(clamped_blur, lambda m, n: byte_images(m, n, 256), (7, 71), (3000, 3100)),
    "complex-product": Program(complex_product, lambda n: complex_arrays(*[(n, n)] * 3), (11,), (500,)),
    "fourier-sums": Program(fourier_sums, waves, (37, 11), (3000, 2000)),
    "sparse-product": Program(sparse_product, sparse, (37, 5), (500_000, 16)),
    "sparse-block-product": Program(sparse_block_product, sparse, (37, 5, 3), (200_000, 16, 16)),
    "element-operator": Program(element_operator, hexahedra, (3,), (80,), element_operator_in_parts),
    "small-solves": Program(small_solves, systems, (19, 3), (200_000, 6)),
    "oscillators": Program(oscillators, lambda n: tuple(2 * x for x in arrays(n, n, n)), (19,), (20_000,)),
    "relax-distances": Program(relax_distances, sparse, (37, 5), (500_000, 16)),
}
