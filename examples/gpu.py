"""Kernels scheduled by hand for a GPU. They run on OpenCL and on the CPU as they are."""

import numpy as np

import kernelgen as kg


def _spread(knl: kg.Kernel, loop: str, lanes: int, each: int, tag: str | None = "unr") -> kg.Kernel:
    """Neighbouring lanes take neighbouring elements, and each lane takes several."""
    knl = kg.split_iname(knl, loop, lanes, inner_iname="lane", inner_tag="l.0", outer_iname="row")
    knl = kg.split_iname(knl, "row", each, inner_iname="step", inner_tag=tag, outer_iname="group", outer_tag="g.0")
    return kg.prioritize_loops(knl, "lane,step")


def copy(lanes: int = 256, each: int = 4) -> kg.Kernel:
    return _spread(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]", name="copy"), "i", lanes, each)


def total(lanes: int = 256, each: int = 32) -> kg.Kernel:
    return _spread(kg.make_kernel("{[i]: 0<=i<n}", "s = sum(i, x[i])", name="total"), "i", lanes, each)


def _square_tile(knl: kg.Kernel, rows: str, columns: str, size: int, height: int) -> kg.Kernel:
    knl = (
        kg.tag_inames(knl, {columns: "l.0"})
        if size == 32
        else kg.split_iname(knl, columns, 32, outer_tag="ilp", inner_tag="l.0")
    )
    return kg.split_iname(knl, rows, height, outer_tag="ilp", inner_tag="l.1")


def transpose(size: int = 64, height: int = 8) -> kg.Kernel:
    knl = kg.make_kernel(
        f"{{[p,q,i,j,k,l]: 0<=i,j,k,l<{size} and 0<={size}p+i,{size}p+l<n and 0<={size}q+j,{size}q+k<m}}",
        f"""
        for p, q
            tile[i,j] = x[{size}*p+i, {size}*q+j]
            y[{size}*q+k, {size}*p+l] = tile[l,k]
        end
        """,
        # The extra column puts the elements of a column in different banks.
        [kg.TemporaryVariable("tile", shape=(size, size + 1), address_space="local"), ...],
        name="transpose",
    )
    knl = _square_tile(_square_tile(knl, "i", "j", size, height), "k", "l", size, height)
    return kg.tag_inames(knl, "p:g.1, q:g.0")


def stencil(lanes: int = 256, rows: int = 8) -> kg.Kernel:
    knl = kg.make_kernel(
        "{[i,j]: 1<=i<n-1 and 1<=j<m-1}",
        "v[i,j] = 0.2*(u[i,j] + u[i,j-1] + u[i,j+1] + u[i-1,j] + u[i+1,j])",
        [kg.GlobalArg("u,v", shape="n,m"), ...],
        name="stencil",
    )
    knl = kg.split_iname(knl, "j", lanes, outer_tag="g.0", inner_tag="l.0")
    return kg.split_iname(knl, "i", rows, outer_tag="g.1", inner_tag="ilp")


# The products' 256 lanes, from l.0 to l.2. Neighbours read the same or neighbouring vectors of local memory.
_LANES = (2, 16, 8)


def _fetch_together(knl: kg.Kernel, name: str) -> kg.Kernel:
    """Neighbouring lanes fetch neighbouring vectors of an array's tile."""
    knl = kg.split_iname(knl, f"{name}_dim_1", 4, inner_tag="vec")
    knl = kg.join_inames(knl, f"{name}_dim_0,{name}_dim_1_outer", f"{name}_0")
    for axis, lanes in enumerate(_LANES):
        knl = kg.split_iname(knl, f"{name}_{axis}", lanes, outer_iname=f"{name}_{axis + 1}", inner_tag=f"l.{axis}")
    return kg.tag_inames(knl, f"{name}_3:ilp")


def product(size: int = 128, depth: int = 32) -> kg.Kernel:
    """A group makes a tile of size x size. Each lane has blocks of 4 x 4 in registers."""
    knl = kg.make_kernel("{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}", "c[i,j] = sum(k, a[i,k]*b[k,j])", name="matmul")
    knl = kg.add_dtypes(knl, {"a,b": np.float32})
    knl = kg.split_iname(knl, "i", size, outer_tag="g.1")
    knl = kg.split_iname(knl, "j", size, outer_tag="g.0")
    knl = kg.split_iname(knl, "k", depth, inner_tag="unr_hint")
    knl = kg.add_prefetch(knl, "a", "i_inner,k_inner", temporary_address_space="local")
    knl = kg.add_prefetch(knl, "b", "j_inner,k_inner", temporary_address_space="local")
    # Transposed, a lane's rows are one vector. The padding spreads the stores over the banks.
    knl = kg.add_padding(kg.tag_array_axes(knl, "a_fetch", "N0,N1"), "a_fetch", 1, size + 4)
    for loop, tag in (("i", "ilp"), ("j", "vec")):
        knl = kg.split_iname(knl, f"{loop}_inner", 4, outer_iname=f"{loop}_block", inner_tag=tag)
        knl = kg.split_iname(knl, f"{loop}_block", 16, outer_tag="ilp", inner_iname=f"{loop}_lane")
    knl = kg.split_iname(kg.tag_inames(knl, "i_lane:l.1"), "j_lane", _LANES[0], outer_tag="l.2", inner_tag="l.0")
    return _fetch_together(_fetch_together(knl, "a"), "b")


def pipelined_product() -> kg.Kernel:
    """The same tiles, 16 deep, but the next pair loads into registers while this one is multiplied."""
    return kg.double_buffer(product(depth=16), "a_fetch,b_fetch", "k_outer")
