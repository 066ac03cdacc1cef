"""What scientific codes bring, as plain loops that write into their arguments.

`prange` is where a user of numba would put it: on the outermost race-free loop of each nest.
"""

import math

import numpy as np
from polybench.program import Program, arrays

from kernelgen import prange

# D2Q9: the velocities of the nine populations, and their weights at rest.
VELOCITY_X = (0, 1, 0, -1, 0, 1, -1, -1, 1)
VELOCITY_Y = (0, 0, 1, 0, -1, 1, 1, -1, -1)
WEIGHTS = (4 / 9, *[1 / 9] * 4, *[1 / 36] * 4)


def spectral_laplacian(u, d, g, out) -> None:
    """`d` differentiates along one axis of a hexahedron, and `g` holds the six entries of the symmetric metric."""
    n = len(d)
    for e in prange(len(u)):
        wr = np.empty((n, n, n))
        ws = np.empty((n, n, n))
        wt = np.empty((n, n, n))
        for i in range(n):
            for j in range(n):
                for k in range(n):
                    ur = 0.0
                    us = 0.0
                    ut = 0.0
                    for m in range(n):
                        ur += d[i, m] * u[e, m, j, k]
                        us += d[j, m] * u[e, i, m, k]
                        ut += d[k, m] * u[e, i, j, m]
                    wr[i, j, k] = g[e, 0, i, j, k] * ur + g[e, 1, i, j, k] * us + g[e, 2, i, j, k] * ut
                    ws[i, j, k] = g[e, 1, i, j, k] * ur + g[e, 3, i, j, k] * us + g[e, 4, i, j, k] * ut
                    wt[i, j, k] = g[e, 2, i, j, k] * ur + g[e, 4, i, j, k] * us + g[e, 5, i, j, k] * ut
        for i in range(n):
            for j in range(n):
                for k in range(n):
                    total = 0.0
                    for m in range(n):
                        total += d[m, i] * wr[m, j, k] + d[m, j] * ws[i, m, k] + d[m, k] * wt[i, j, m]
                    out[e, i, j, k] = total


def dg_volume(flux, d, metric, out) -> None:
    """The divergence of a flux on straight-sided tetrahedra. `d[r]` differentiates along reference axis `r`."""
    elements, nodes = out.shape
    for e in prange(elements):
        for i in range(nodes):
            divergence = 0.0
            for r in range(3):
                dx = 0.0
                dy = 0.0
                dz = 0.0
                for j in range(nodes):
                    dx += d[r, i, j] * flux[0, e, j]
                    dy += d[r, i, j] * flux[1, e, j]
                    dz += d[r, i, j] * flux[2, e, j]
                divergence += metric[e, r, 0] * dx + metric[e, r, 1] * dy + metric[e, r, 2] * dz
            out[e, i] = -divergence


def n_body(softening, position, mass, force) -> None:
    n = len(mass)
    for i in prange(n):
        ax = 0.0
        ay = 0.0
        az = 0.0
        for j in range(n):
            dx = position[j, 0] - position[i, 0]
            dy = position[j, 1] - position[i, 1]
            dz = position[j, 2] - position[i, 2]
            squared = dx * dx + dy * dy + dz * dz + softening
            pull = mass[j] / (squared * math.sqrt(squared))
            ax += pull * dx
            ay += pull * dy
            az += pull * dz
        force[i, 0] = mass[i] * ax
        force[i, 1] = mass[i] * ay
        force[i, 2] = mass[i] * az


def csr_product(starts, columns, values, x, y) -> None:
    for i in prange(len(y)):
        total = 0.0
        for entry in range(starts[i], starts[i + 1]):
            total += values[entry] * x[columns[entry]]
        y[i] = total


def lattice_boltzmann(omega, old, new) -> None:
    """Each inner cell pulls its populations from its neighbours, and relaxes them towards equilibrium."""
    _, nx, ny = old.shape
    for x in prange(1, nx - 1):
        for y in range(1, ny - 1):
            density = 0.0
            ux = 0.0
            uy = 0.0
            for q in range(9):
                f = old[q, x - VELOCITY_X[q], y - VELOCITY_Y[q]]
                density += f
                ux += VELOCITY_X[q] * f
                uy += VELOCITY_Y[q] * f
            ux /= density
            uy /= density
            for q in range(9):
                f = old[q, x - VELOCITY_X[q], y - VELOCITY_Y[q]]
                along = VELOCITY_X[q] * ux + VELOCITY_Y[q] * uy
                equilibrium = WEIGHTS[q] * density * (1 + 3 * along + 4.5 * along * along - 1.5 * (ux * ux + uy * uy))
                new[q, x, y] = f + omega * (equilibrium - f)


def convolution(images, filters, bias, out) -> None:
    """A layer with a bias and a rectifier, on axes (image, channel, row, column)."""
    batch, features, height, width = out.shape
    _, channels, rows, columns = filters.shape
    for n in prange(batch):
        for f in range(features):
            for y in range(height):
                for x in range(width):
                    total = bias[f]
                    for c in range(channels):
                        for r in range(rows):
                            for s in range(columns):
                                total += images[n, c, y + r, x + s] * filters[f, c, r, s]
                    out[n, f, y, x] = max(total, np.float32(0))


def harris(image, response) -> None:
    """Harris's corner detector: Sobel gradients, their products, and a 3x3 window over those."""
    height, width = image.shape
    gx = np.empty((height - 2, width - 2), image.dtype)
    gy = np.empty_like(gx)
    for y in prange(height - 2):
        for x in range(width - 2):
            left = image[y, x] + image[y + 1, x] + image[y + 1, x] + image[y + 2, x]
            right = image[y, x + 2] + image[y + 1, x + 2] + image[y + 1, x + 2] + image[y + 2, x + 2]
            top = image[y, x] + image[y, x + 1] + image[y, x + 1] + image[y, x + 2]
            bottom = image[y + 2, x] + image[y + 2, x + 1] + image[y + 2, x + 1] + image[y + 2, x + 2]
            gx[y, x] = right - left
            gy[y, x] = bottom - top
    xx = np.empty_like(gx)
    xy = np.empty_like(gx)
    yy = np.empty_like(gx)
    for y in prange(height - 2):
        for x in range(width - 2):
            xx[y, x] = gx[y, x] * gx[y, x]
            xy[y, x] = gx[y, x] * gy[y, x]
            yy[y, x] = gy[y, x] * gy[y, x]
    for y in prange(height - 4):
        for x in range(width - 4):
            sxx = np.float32(0)
            sxy = np.float32(0)
            syy = np.float32(0)
            for r in range(3):
                for s in range(3):
                    sxx += xx[y + r, x + s]
                    sxy += xy[y + r, x + s]
                    syy += yy[y + r, x + s]
            response[y, x] = sxx * syy - sxy * sxy - np.float32(0.04) * (sxx + syy) * (sxx + syy)


def contract_one_axis(a, b, c) -> None:
    """ijk = jmi, mk: a tensor times a matrix, along its middle axis."""
    ni, nj, nk = c.shape
    for i in prange(ni):
        for j in range(nj):
            for k in range(nk):
                total = 0.0
                for m in range(len(b)):
                    total += a[j, m, i] * b[m, k]
                c[i, j, k] = total


def contract_two_axes(t, v, out) -> None:
    """abij = aeim, mbej: a ring term of coupled-cluster theory."""
    virtual, _, occupied, _ = out.shape
    for a in prange(virtual):
        for b in range(virtual):
            for i in range(occupied):
                for j in range(occupied):
                    total = 0.0
                    for e in range(virtual):
                        for m in range(occupied):
                            total += t[a, e, i, m] * v[m, b, e, j]
                    out[a, b, i, j] = total


def min_plus(a, b, c) -> None:
    m, n = c.shape
    for i in prange(m):
        for j in range(n):
            shortest = math.inf
            for k in range(len(b)):
                shortest = min(shortest, a[i, k] + b[k, j])
            c[i, j] = shortest


def row_sums(a, sums) -> None:
    m, n = a.shape
    for i in prange(m):
        total = 0.0
        for j in range(n):
            total += a[i, j]
        sums[i] = total


def column_sums(a, sums) -> None:
    m, n = a.shape
    for j in prange(n):
        total = 0.0
        for i in range(m):
            total += a[i, j]
        sums[j] = total


def laplacian_arguments(elements: int, n: int) -> tuple[np.ndarray, ...]:
    return arrays((elements, n, n, n), (n, n), (elements, 6, n, n, n), (elements, n, n, n))


def dg_arguments(elements: int, nodes: int) -> tuple[np.ndarray, ...]:
    return arrays((3, elements, nodes), (3, nodes, nodes), (elements, 3, 3), (elements, nodes))


def csr_arguments(n: int, mean_entries: int, bandwidth: int) -> tuple[np.ndarray, ...]:
    """Rows of uneven lengths, with their entries near the diagonal, as from a mesh that is numbered well."""
    random = np.random.default_rng(0)
    lengths = random.integers(0, 2 * mean_entries + 1, n)
    starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    columns = np.repeat(np.arange(n, dtype=np.int32), lengths)
    columns += random.integers(-bandwidth, bandwidth + 1, len(columns), np.int32)
    return starts, columns.clip(0, n - 1), *arrays(len(columns), n, n)


def convolution_arguments(batch: int, channels: int, features: int, size: int) -> tuple[np.ndarray, ...]:
    shapes = (batch, channels, size + 2, size + 2), (features, channels, 3, 3), features, (batch, features, size, size)
    images, filters, bias, out = arrays(*shapes, dtype=np.float32)
    # Weights of both signs give the rectifier something to cut.
    return images, filters - 0.5, bias, out


PROGRAMS = {
    "spectral-laplacian": Program(spectral_laplacian, laplacian_arguments, (3, 4), (4000, 8)),
    "dg-volume": Program(dg_volume, dg_arguments, (7, 10), (20_000, 56)),
    "n-body": Program(n_body, lambda n: (1e-3, *arrays((n, 3), n, (n, 3))), (23,), (8000,)),
    "csr-product": Program(csr_product, csr_arguments, (37, 3, 5), (1_500_000, 16, 2000)),
    "lattice-boltzmann": Program(
        lattice_boltzmann, lambda nx, ny: (1.2, *arrays((9, nx, ny), (9, nx, ny))), (7, 11), (1800, 2000)
    ),
    "convolution": Program(convolution, convolution_arguments, (2, 3, 5, 6), (4, 32, 64, 56)),
    "harris": Program(harris, lambda h, w: arrays((h, w), (h - 4, w - 4), dtype=np.float32), (11, 17), (3000, 4000)),
    "contract-one-axis": Program(
        contract_one_axis, lambda i, j, k, m: arrays((j, m, i), (m, k), (i, j, k)), (5, 6, 7, 9), (110, 120, 130, 140)
    ),
    "contract-two-axes": Program(
        contract_two_axes, lambda v, o: arrays((v, v, o, o), (o, v, v, o), (v, v, o, o)), (5, 3), (38, 16)
    ),
    "min-plus": Program(min_plus, lambda m, n, p: arrays((m, p), (p, n), (m, n)), (11, 13, 17), (600, 650, 700)),
    "row-sums": Program(row_sums, lambda m, n: arrays((m, n), m), (19, 23), (9000, 10_000)),
    "column-sums": Program(column_sums, lambda m, n: arrays((m, n), n), (19, 23), (5000, 6000)),
}
