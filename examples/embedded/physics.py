"""Kernels for the programs beside this file. `kernelgen emit` turns them into source files."""

import math

import numpy as np

import kernelgen as kg

heat = kg.make_kernel(
    "{[i,j]: 1<=i<n-1 and 1<=j<m-1}",
    "v[i,j] = u[i,j] + rate*(u[i-1,j] + u[i+1,j] + u[i,j-1] + u[i,j+1] - 4*u[i,j])",
    [kg.GlobalArg("v,u", np.float64, shape="n,m"), kg.ValueArg("rate", np.float64), kg.ValueArg("n,m", np.int32)],
    assumptions="n >= 3 and m >= 3",
)


@kg.jit("float64(float64[:, :])", fastmath=True)
def norm(u):
    total = 0.0
    for i in range(u.shape[0]):
        for j in range(u.shape[1]):
            total += u[i, j] ** 2
    return math.sqrt(total)


@kg.jit("int64(float64[:], float64)")
def relax(x, tolerance):
    """Smooths a line until it hardly changes. Returns the number of sweeps."""
    if tolerance <= 0:
        raise ValueError("the tolerance must be positive")
    sweeps, change = 0, math.inf
    while change > tolerance:
        new = (x[:-2] + 2 * x[1:-1] + x[2:]) / 4
        change = np.abs(new - x[1:-1]).max()
        x[1:-1] = new
        sweeps += 1
    return sweeps
