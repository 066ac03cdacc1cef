"""Programs in NumPy's style: slices, broadcasting and reductions along axes.

Serial numba needs at most about 0.4 s for each at its `large` size.
"""

import numpy as np
from polybench.program import Program, arrays, positive_definite

from kernelgen import prange


def pressure_source(b, u, v, rho, dt, h) -> None:
    du_dx = (u[1:-1, 2:] - u[1:-1, :-2]) / (2 * h)
    du_dy = (u[2:, 1:-1] - u[:-2, 1:-1]) / (2 * h)
    dv_dx = (v[1:-1, 2:] - v[1:-1, :-2]) / (2 * h)
    dv_dy = (v[2:, 1:-1] - v[:-2, 1:-1]) / (2 * h)
    b[1:-1, 1:-1] = rho * ((du_dx + dv_dy) / dt - du_dx**2 - 2 * du_dy * dv_dx - dv_dy**2)


def relax_pressure(p, b, h, sweeps) -> None:
    for _ in range(sweeps):
        old = p.copy()
        p[1:-1, 1:-1] = (old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1] - h**2 * b[1:-1, 1:-1]) / 4
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]
        p[:, 0] = p[:, 1]
        p[-1, :] = 0.0


def transport(f, u, v, nu, h) -> np.ndarray:
    """How fast advection and diffusion change `f` at the inner points."""
    inner = f[1:-1, 1:-1]
    return (
        nu * (f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1] - 4 * inner) / h**2
        - u[1:-1, 1:-1] * (inner - f[1:-1, :-2]) / h
        - v[1:-1, 1:-1] * (inner - f[:-2, 1:-1]) / h
    )


def set_walls(f, lid) -> None:
    f[0, :] = 0.0
    f[:, 0] = 0.0
    f[:, -1] = 0.0
    f[-1, :] = lid


def cavity_flow(steps, sweeps, u, v, p, rho, nu, dt, h) -> None:
    """Incompressible flow in a box whose lid slides."""
    b = np.zeros_like(p)
    for _ in range(steps):
        old_u = u.copy()
        old_v = v.copy()
        pressure_source(b, u, v, rho, dt, h)
        relax_pressure(p, b, h, sweeps)
        u[1:-1, 1:-1] += dt * (transport(old_u, old_u, old_v, nu, h) - (p[1:-1, 2:] - p[1:-1, :-2]) / (2 * rho * h))
        v[1:-1, 1:-1] += dt * (transport(old_v, old_u, old_v, nu, h) - (p[2:, 1:-1] - p[:-2, 1:-1]) / (2 * rho * h))
        set_walls(u, 1.0)
        set_walls(v, 0.0)


def cavity_arguments(steps: int, sweeps: int, ny: int, nx: int) -> tuple[object, ...]:
    u, v, p = (0.01 * noise for noise in arrays(*[(ny, nx)] * 3))
    nu, h = 0.1, 2 / (nx - 1)
    # Well inside the explicit scheme's limit of h**2 / (4 * nu).
    return steps, sweeps, u, v, p, 1.0, nu, 0.05 * h**2 / nu, h


def accelerations(position, mass, softening) -> np.ndarray:
    apart = position[None, :, :] - position[:, None, :]
    square = np.sum(apart**2, axis=2) + softening**2
    pull = mass[None, :] / (square * np.sqrt(square))
    return np.sum(pull[:, :, None] * apart, axis=1)


def n_body(steps, position, velocity, mass, softening, dt) -> float:
    """Leapfrog steps. Returns the kinetic energy."""
    acceleration = accelerations(position, mass, softening)
    for _ in range(steps):
        velocity += 0.5 * dt * acceleration
        position += dt * velocity
        acceleration = accelerations(position, mass, softening)
        velocity += 0.5 * dt * acceleration
    return 0.5 * np.sum(mass[:, None] * velocity**2)


def n_body_arguments(steps: int, n: int) -> tuple[object, ...]:
    position, velocity, mass = arrays((n, 3), (n, 3), n)
    return steps, position, velocity, mass / n, 0.1, 0.01


def escape_time(c, limit) -> int:
    z = 0j
    count = 0
    while count < limit and z.real * z.real + z.imag * z.imag <= 4.0:
        z = z * z + c
        count += 1
    return count


def mandelbrot(xs, ys, limit, counts) -> None:
    for i in prange(len(ys)):
        for j in range(len(xs)):
            counts[i, j] = escape_time(complex(xs[j], ys[i]), limit)


def mandelbrot_arguments(height: int, width: int, limit: int) -> tuple[object, ...]:
    """The limit must stay low: in long orbits near the boundary, one different rounding changes the count."""
    return np.linspace(-2.1, 0.7, width), np.linspace(-1.2, 1.2, height), limit, np.zeros((height, width), np.int64)


def softmax(x) -> np.ndarray:
    weights = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return weights / np.sum(weights, axis=-1, keepdims=True)


def softmax_by_rows(x) -> np.ndarray:
    """numba has no `keepdims`, and no `axis` for `max`."""
    out = np.empty_like(x)
    for i in range(len(x)):
        weights = np.exp(x[i] - np.max(x[i]))
        out[i] = weights / np.sum(weights)
    return out


def cholesky_dot(a) -> None:
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - np.dot(a[i, :j], a[j, :j])) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - np.dot(a[i, :i], a[i, :i]))


PROGRAMS: dict[str, Program] = {
    "cavity-flow": Program(cavity_flow, cavity_arguments, (3, 5, 11, 13), (40, 50, 161, 161)),
    "n-body": Program(n_body, n_body_arguments, (3, 13), (20, 500)),
    "mandelbrot": Program(mandelbrot, mandelbrot_arguments, (13, 19, 30), (1500, 1750, 100)),
    "softmax": Program(softmax, lambda m, n: (10 * arrays((m, n))[0],), (7, 19), (8000, 1000), softmax_by_rows),
    "cholesky-dot": Program(cholesky_dot, lambda n: (positive_definite(n),), (19,), (1500,)),
}
