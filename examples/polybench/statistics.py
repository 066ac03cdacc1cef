"""Statistics of `n` samples (rows) of `m` variables (columns)."""

import math

from kernelgen import prange

from .program import Program, arrays


def correlation(data, corr, mean, deviation) -> None:
    n, m = data.shape
    for j in prange(m):
        mean[j] = 0.0
        for i in range(n):
            mean[j] += data[i, j]
        mean[j] /= n
    for j in prange(m):
        deviation[j] = 0.0
        for i in range(n):
            deviation[j] += (data[i, j] - mean[j]) * (data[i, j] - mean[j])
        deviation[j] = math.sqrt(deviation[j] / n)
        # A constant column would divide by zero below.
        if deviation[j] <= 0.1:
            deviation[j] = 1.0
    for i in prange(n):
        for j in range(m):
            data[i, j] = (data[i, j] - mean[j]) / (math.sqrt(n) * deviation[j])
    for i in prange(m):
        corr[i, i] = 1.0
        for j in range(i + 1, m):
            corr[i, j] = 0.0
            for k in range(n):
                corr[i, j] += data[k, i] * data[k, j]
            corr[j, i] = corr[i, j]


def covariance(data, cov, mean) -> None:
    n, m = data.shape
    for j in prange(m):
        mean[j] = 0.0
        for i in range(n):
            mean[j] += data[i, j]
        mean[j] /= n
    for i in prange(n):
        for j in range(m):
            data[i, j] -= mean[j]
    for i in prange(m):
        for j in range(i, m):
            cov[i, j] = 0.0
            for k in range(n):
                cov[i, j] += data[k, i] * data[k, j]
            cov[i, j] /= n - 1
            cov[j, i] = cov[i, j]


PROGRAMS = {
    "correlation": Program(correlation, lambda m, n: arrays((n, m), (m, m), m, m), (13, 17), (720, 840)),
    "covariance": Program(covariance, lambda m, n: arrays((n, m), (m, m), m), (13, 17), (720, 840)),
}
