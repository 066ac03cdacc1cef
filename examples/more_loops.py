"""More kinds of loops, for the automatic scheduler's benchmark."""

import math

import numpy as np
from polybench.program import Program, arrays

from kernelgen import prange


def nearest_centres(points, centres, labels) -> None:
    for i in prange(len(points)):
        best, label = math.inf, 0
        for c in range(len(centres)):
            distance = 0.0
            for d in range(points.shape[1]):
                gap = points[i, d] - centres[c, d]
                distance += gap * gap
            if distance < best:
                best, label = distance, c
        labels[i] = label


def option_prices(spot, strike, years, price) -> None:
    for i in prange(len(spot)):
        spread = 0.3 * math.sqrt(years[i])
        d = (math.log(spot[i] / strike[i]) + 0.065 * years[i]) / spread
        high, low = 1 + math.erf(d / math.sqrt(2)), 1 + math.erf((d - spread) / math.sqrt(2))
        price[i] = (spot[i] * high - strike[i] * math.exp(-0.02 * years[i]) * low) / 2


def fir_filter(signal, taps, out) -> None:
    for i in prange(len(out)):
        total = 0.0
        for k in range(len(taps)):
            total += taps[k] * signal[i + k]
        out[i] = total


def edit_distances(a, b, table) -> None:
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            change = table[i - 1, j - 1] + (a[i - 1] != b[j - 1])
            table[i, j] = min(change, table[i - 1, j] + 1, table[i, j - 1] + 1)


def attention_scores(queries, keys, scores) -> None:
    for h in prange(len(queries)):
        for i in range(queries.shape[1]):
            total = 0.0
            for j in range(keys.shape[1]):
                score = 0.0
                for d in range(keys.shape[2]):
                    score += queries[h, i, d] * keys[h, j, d]
                scores[h, i, j] = math.exp(score / 64)
                total += scores[h, i, j]
            for j in range(keys.shape[1]):
                scores[h, i, j] /= total


def softmax_rows(x, out) -> None:
    for i in prange(len(x)):
        largest = -math.inf
        for j in range(x.shape[1]):
            largest = max(largest, x[i, j])
        total = 0.0
        for j in range(x.shape[1]):
            out[i, j] = math.exp(x[i, j] - largest)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total


def tridiagonal_systems(lower, diagonal, upper, x) -> None:
    """The Thomas algorithm. Each row is one system."""
    count, n = x.shape
    for s in prange(count):
        for k in range(1, n):
            factor = lower[s, k] / diagonal[s, k - 1]
            diagonal[s, k] -= factor * upper[s, k - 1]
            x[s, k] -= factor * x[s, k - 1]
        x[s, n - 1] /= diagonal[s, n - 1]
        for k in range(n - 2, -1, -1):
            x[s, k] = (x[s, k] - upper[s, k] * x[s, k + 1]) / diagonal[s, k]


def acoustic_wave(previous, present, speed) -> None:
    """One step, of fourth order in space. The next field takes the place of the previous one."""
    nz, ny, nx = present.shape
    for z in prange(2, nz - 2):
        for y in range(2, ny - 2):
            for x in range(2, nx - 2):
                near = present[z - 1, y, x] + present[z + 1, y, x] + present[z, y - 1, x] + present[z, y + 1, x]
                far = present[z - 2, y, x] + present[z + 2, y, x] + present[z, y - 2, x] + present[z, y + 2, x]
                near += present[z, y, x - 1] + present[z, y, x + 1]
                far += present[z, y, x - 2] + present[z, y, x + 2]
                laplacian = (16 * near - far - 90 * present[z, y, x]) / 12
                previous[z, y, x] = 2 * present[z, y, x] - previous[z, y, x] + speed[z, y, x] * laplacian


def max_pooling(images, out) -> None:
    channels, height, width = out.shape
    for c in prange(channels):
        for y in range(height):
            for x in range(width):
                top = max(images[c, 2 * y, 2 * x], images[c, 2 * y, 2 * x + 1])
                out[c, y, x] = max(top, images[c, 2 * y + 1, 2 * x], images[c, 2 * y + 1, 2 * x + 1])


def viterbi(transitions, emissions, scores) -> None:
    states = len(transitions)
    for t in range(1, len(scores)):
        for s in prange(states):
            best = -math.inf
            for before in range(states):
                best = max(best, scores[t - 1, before] + transitions[before, s])
            scores[t, s] = best + emissions[t, s]


def diagonally_dominant(count: int, n: int) -> tuple[np.ndarray, ...]:
    lower, diagonal, upper, x = arrays(*[(count, n)] * 4)
    return lower, diagonal + 4, upper, x


def strings(m: int, n: int) -> tuple[np.ndarray, ...]:
    random = np.random.default_rng(0)
    return random.integers(0, 4, m), random.integers(0, 4, n), np.add.outer(np.arange(m + 1), np.arange(n + 1))


PROGRAMS = {
    "nearest-centres": Program(
        nearest_centres, lambda n, k, d: (*arrays((n, d), (k, d)), np.zeros(n, int)), (19, 5, 3), (200_000, 64, 16)
    ),
    "option-prices": Program(option_prices, lambda n: tuple(x + 0.5 for x in arrays(n, n, n, n)), (37,), (4_000_000,)),
    "fir-filter": Program(fir_filter, lambda n, k: arrays(n + k, k, n), (37, 5), (2_000_000, 200)),
    "edit-distances": Program(edit_distances, strings, (13, 17), (4000, 5000)),
    "attention-scores": Program(
        attention_scores, lambda h, n, d: arrays((h, n, d), (h, n, d), (h, n, n)), (3, 11, 5), (24, 500, 64)
    ),
    "softmax-rows": Program(softmax_rows, lambda m, n: arrays((m, n), (m, n)), (7, 19), (8000, 1000)),
    "tridiagonal-systems": Program(tridiagonal_systems, diagonally_dominant, (19, 7), (20_000, 250)),
    "acoustic-wave": Program(acoustic_wave, lambda n: arrays(*[(n, n, n)] * 3), (11,), (250,)),
    "max-pooling": Program(
        max_pooling, lambda c, n: arrays((c, 2 * n, 2 * n), (c, n, n), dtype=np.float32), (3, 19), (256, 150)
    ),
    "viterbi": Program(viterbi, lambda t, n: arrays((n, n), (t, n), (t, n)), (5, 19), (1000, 300)),
}
