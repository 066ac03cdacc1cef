"""Jacobi sweeps on a grid, tiled in time so that each tile is swept many times while it is in cache."""

import kernelgen as kg


def jacobi() -> kg.Kernel:
    """The result of sweep t is in u[(t+1) % 2]. Both halves of u hold the boundary."""
    return kg.make_kernel(
        "{[t,i,j]: 0<=t<steps and 1<=i,j<n-1}",
        "u[(t+1)%2,i,j] = 0.2*(u[t%2,i,j] + u[t%2,i,j-1] + u[t%2,i,j+1] + u[t%2,i-1,j] + u[t%2,i+1,j])",
        [kg.GlobalArg("u", float, shape="2,n,n"), ...],
        name="jacobi",
    )


def tiled(knl: kg.Kernel, sizes: tuple[int, int, int] = (40, 32, 512)) -> kg.Kernel:
    knl = kg.tile(knl, "t,i,j", sizes)
    # The tiles on one diagonal are independent of each other.
    knl = kg.skew(knl, "i_outer", "j_outer")
    return kg.tag_inames(knl, "j_outer:g.0, j_inner:vec")


def skewed(knl: kg.Kernel) -> kg.Kernel:
    """After this, no point needs a value from a later row or column, so tiles can span several sweeps."""
    return kg.skew(kg.skew(knl, "i", "t"), "j", "t")
