"""The heat equation on several ranks, each with a band of rows: mpirun -n 4 python heat_mpi.py"""

import sys

import numpy as np
from mpi4py import MPI

import kernelgen as kg

ROWS, COLUMNS, STEPS = 203, 151, 40


@kg.jit
def step(new, old, rate):
    new[1:-1, 1:-1] = old[1:-1, 1:-1] + rate * (
        old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:] - 4 * old[1:-1, 1:-1]
    )


def exchange_halos(comm: MPI.Comm, u: np.ndarray) -> None:
    above = comm.rank - 1 if comm.rank else MPI.PROC_NULL
    below = comm.rank + 1 if comm.rank + 1 < comm.size else MPI.PROC_NULL
    comm.Sendrecv(u[1], above, recvbuf=u[-1], source=below)
    comm.Sendrecv(u[-2], below, recvbuf=u[0], source=above)


def solve(comm: MPI.Comm, grid: np.ndarray) -> np.ndarray:
    """The inner rows after all the steps, on every rank."""
    own = np.array_split(np.arange(1, len(grid) - 1), comm.size)[comm.rank]
    old = grid[own[0] - 1 : own[-1] + 2].copy()
    new = old.copy()
    for _ in range(STEPS):
        step(new, old, 0.2)
        exchange_halos(comm, new)
        old, new = new, old
    return np.concatenate(comm.allgather(old[1:-1]))


if __name__ == "__main__":
    start = np.random.default_rng(0).random((ROWS, COLUMNS))
    together = solve(MPI.COMM_WORLD, start)
    if MPI.COMM_WORLD.rank == 0:
        is_same = np.array_equal(together, solve(MPI.COMM_SELF, start))
        print(f"{MPI.COMM_WORLD.size} ranks {'match' if is_same else 'DIFFER FROM'} one process")
        sys.exit(not is_same)
