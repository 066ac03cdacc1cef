"""Five more kinds of loops, for the automatic scheduler's benchmark."""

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
}
