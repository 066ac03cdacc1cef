"""Time steps on grids."""

from kernelgen import prange

from .program import Program, arrays


def adi(steps, u, v, p, q) -> None:
    """Diffusion by alternating directions. Row i of `p` and `q` holds the elimination of line i's system."""
    n = len(u)
    rx = 2.0 * n * n / steps
    ry = 1.0 * n * n / steps
    side_x, centre_x = -rx / 2.0, 1.0 + rx
    side_y, centre_y = -ry / 2.0, 1.0 + ry
    for _ in range(steps):
        for i in prange(1, n - 1):
            v[0, i] = 1.0
            p[i, 0] = 0.0
            q[i, 0] = v[0, i]
            for j in range(1, n - 1):
                pivot = side_x * p[i, j - 1] + centre_x
                explicit = (1.0 - ry) * u[j, i] - side_y * (u[j, i - 1] + u[j, i + 1])
                p[i, j] = -side_x / pivot
                q[i, j] = (explicit - side_x * q[i, j - 1]) / pivot
            v[n - 1, i] = 1.0
            for j in range(n - 2, 0, -1):
                v[j, i] = p[i, j] * v[j + 1, i] + q[i, j]
        for i in prange(1, n - 1):
            u[i, 0] = 1.0
            p[i, 0] = 0.0
            q[i, 0] = u[i, 0]
            for j in range(1, n - 1):
                pivot = side_y * p[i, j - 1] + centre_y
                explicit = (1.0 - rx) * v[i, j] - side_x * (v[i - 1, j] + v[i + 1, j])
                p[i, j] = -side_y / pivot
                q[i, j] = (explicit - side_y * q[i, j - 1]) / pivot
            u[i, n - 1] = 1.0
            for j in range(n - 2, 0, -1):
                u[i, j] = p[i, j] * u[i, j + 1] + q[i, j]


def fdtd_2d(ex, ey, hz, source) -> None:
    nx, ny = hz.shape
    for t in range(len(source)):
        for j in range(ny):
            ey[0, j] = source[t]
        for i in prange(1, nx):
            for j in range(ny):
                ey[i, j] -= 0.5 * (hz[i, j] - hz[i - 1, j])
        for i in prange(nx):
            for j in range(1, ny):
                ex[i, j] -= 0.5 * (hz[i, j] - hz[i, j - 1])
        for i in prange(nx - 1):
            for j in range(ny - 1):
                hz[i, j] -= 0.7 * (ex[i, j + 1] - ex[i, j] + ey[i + 1, j] - ey[i, j])


def heat_3d(steps, a, b) -> None:
    n = len(a)
    for _ in range(steps):
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                for k in range(1, n - 1):
                    b[i, j, k] = (
                        a[i, j, k]
                        + 0.125 * (a[i + 1, j, k] - 2.0 * a[i, j, k] + a[i - 1, j, k])
                        + 0.125 * (a[i, j + 1, k] - 2.0 * a[i, j, k] + a[i, j - 1, k])
                        + 0.125 * (a[i, j, k + 1] - 2.0 * a[i, j, k] + a[i, j, k - 1])
                    )
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                for k in range(1, n - 1):
                    a[i, j, k] = (
                        b[i, j, k]
                        + 0.125 * (b[i + 1, j, k] - 2.0 * b[i, j, k] + b[i - 1, j, k])
                        + 0.125 * (b[i, j + 1, k] - 2.0 * b[i, j, k] + b[i, j - 1, k])
                        + 0.125 * (b[i, j, k + 1] - 2.0 * b[i, j, k] + b[i, j, k - 1])
                    )


def jacobi_1d(steps, a, b) -> None:
    n = len(a)
    for _ in range(steps):
        for i in prange(1, n - 1):
            b[i] = 0.33333 * (a[i - 1] + a[i] + a[i + 1])
        for i in prange(1, n - 1):
            a[i] = 0.33333 * (b[i - 1] + b[i] + b[i + 1])


def jacobi_2d(steps, a, b) -> None:
    n = len(a)
    for _ in range(steps):
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                b[i, j] = 0.2 * (a[i, j] + a[i, j - 1] + a[i, j + 1] + a[i - 1, j] + a[i + 1, j])
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                a[i, j] = 0.2 * (b[i, j] + b[i, j - 1] + b[i, j + 1] + b[i - 1, j] + b[i + 1, j])


def seidel_2d(steps, a) -> None:
    n = len(a)
    for _ in range(steps):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                above = a[i - 1, j - 1] + a[i - 1, j] + a[i - 1, j + 1]
                beside = a[i, j - 1] + a[i, j] + a[i, j + 1]
                below = a[i + 1, j - 1] + a[i + 1, j] + a[i + 1, j + 1]
                a[i, j] = (above + beside + below) / 9.0


PROGRAMS = {
    "adi": Program(adi, lambda steps, n: (steps, *arrays(*[(n, n)] * 4)), (3, 13), (15, 1000)),
    "fdtd-2d": Program(fdtd_2d, lambda steps, nx, ny: arrays(*[(nx, ny)] * 3, steps), (5, 11, 13), (120, 1000, 1200)),
    "heat-3d": Program(heat_3d, lambda steps, n: (steps, *arrays((n, n, n), (n, n, n))), (3, 9), (60, 120)),
    "jacobi-1d": Program(jacobi_1d, lambda steps, n: (steps, *arrays(n, n)), (7, 37), (500, 2000)),
    "jacobi-2d": Program(jacobi_2d, lambda steps, n: (steps, *arrays((n, n), (n, n))), (5, 13), (100, 1300)),
    "seidel-2d": Program(seidel_2d, lambda steps, n: (steps, *arrays((n, n))), (5, 13), (10, 2000)),
}
