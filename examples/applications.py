"""Seven kernels from scientific codes. Each has one schedule for groups and lanes, which runs on every target."""

import numpy as np

import kernelgen as kg


def spectral_element_laplacian(order: int = 6) -> kg.Kernel:
    """One group for each element. The two derivatives are computed once, into local memory."""
    knl = kg.make_kernel(
        f"{{[e,i,j,k,m]: 0<=e<n and 0<=i,j,k,m<{order}}}",
        """
        du_dr(a, b) := sum(m, d[a,m]*u[e,m,b])
        du_ds(a, b) := sum(m, d[b,m]*u[e,a,m])
        lap[e,i,j] = sum(k, d[k,i]*g[0,e,k,j]*du_dr(k, j) + d[k,j]*g[1,e,i,k]*du_ds(i, k))
        """,
        name="laplacian",
    )
    knl = kg.tag_inames(knl, "e:g.0, i:l.1, j:l.0")
    for rule in ("du_dr", "du_ds"):
        knl = kg.precompute(knl, rule, "i,j,k", precompute_inames="p,q")
    knl = kg.tag_inames(knl, "p:l.1, q:l.0")
    knl = kg.add_prefetch(knl, "u[e,:,:]", default_tag="l.auto")
    return kg.add_prefetch(knl, "d[:,:]", fetch_outer_inames="e", default_tag="l.auto")


def dg_volume_term(nodes: int = 10) -> kg.Kernel:
    """The gradient on triangles: derivatives in reference coordinates, then the inverse Jacobian."""
    knl = kg.make_kernel(
        ["{[e]: 0<=e<n}", f"{{[i,j]: 0<=i,j<{nodes}}}", "{[r,s,x]: 0<=r,s,x<2}"],
        """
        for e, i
            <>reference[r] = sum(j, diff[r,i,j]*u[e,j])
            grad[x,e,i] = sum(s, jacobian[x,s,e]*reference[s])
        end
        """,
        name="gradient",
    )
    knl = kg.split_iname(knl, "e", 4, outer_tag="g.0", inner_tag="l.1")
    knl = kg.tag_inames(knl, "i:l.0, r:unr, s:unr, x:unr")
    return kg.add_prefetch(knl, "u", "e_inner,j", default_tag="l.auto")


def n_body_forces(tile: int = 16) -> kg.Kernel:
    """Each group walks the sources a tile at a time."""
    knl = kg.make_kernel(
        "{[i,j,c,d]: 0<=i,j<n and 0<=c,d<3}",
        """
        gap(axis) := x$source[j,axis] - x[i,axis]
        force[i,c] = sum(j, mass[j]*gap(c)/(softening + sum(d, gap(d)**2))**1.5)
        """,
        name="forces",
    )
    knl = kg.split_iname(kg.split_iname(knl, "j", tile), "i", tile, outer_tag="g.0", inner_tag="l.0")
    knl = kg.tag_inames(knl, "c:ilp, d:unr")
    knl = kg.add_prefetch(knl, "x$source", "j_inner,c,d", default_tag="l.auto")
    return kg.add_prefetch(knl, "mass", "j_inner", default_tag="l.auto")


def csr_product() -> kg.Kernel:
    knl = kg.make_kernel(
        ["{[i]: 0<=i<n}", "{[j]: start[i] <= j < start[i+1]}"], "y[i] = sum(j, value[j]*x[column[j]])", name="csr"
    )
    return kg.split_iname(knl, "i", 32, outer_tag="g.0", inner_tag="l.0")


def histogram(bins: int = 16, lanes: int = 32, each: int = 8) -> kg.Kernel:
    """Each group counts in local memory, and then adds its counts to the result."""
    size = lanes * each
    knl = kg.make_kernel(
        [f"{{[g,i]: 0<=g and 0<=i<{size} and {size}g + i < n}}", f"{{[a,b]: 0<=a,b<{bins}}}"],
        f"""
        for g
            own[a] = 0
            own[label[{size}*g + i]] += 1  {{atomic}}
            counts[b] += own[b]  {{atomic}}
        end
        """,
        [kg.TemporaryVariable("own", np.int32, (bins,)), kg.GlobalArg("counts", np.int32, (bins,)), ...],
        seq_dependencies=True,
        name="histogram",
    )
    return kg.tag_inames(kg.split_iname(knl, "i", lanes, inner_tag="l.0"), "g:g.0, a:l.0, b:l.0")


def prefix_sums(lanes: int = 32) -> kg.Kernel:
    """It is written as n sums, and runs as a scan over lanes and groups."""
    knl = kg.make_kernel("{[i,j]: 0<=j<=i<n}", "y[i] = sum(j, x[j])", name="prefix_sums")
    return kg.split_iname(knl, "i", lanes, outer_tag="g.0", inner_tag="l.0")


def assembly() -> kg.Kernel:
    """The stiffness matrix of linear triangles. A second kernel computes each element's part."""
    element = kg.make_function(
        "{[p,q]: 0<=p,q<3}",
        """
        edge(v, axis) := x[(v+2) % 3, axis] - x[(v+1) % 3, axis]
        <>area = abs(edge(0, 0)*edge(1, 1) - edge(0, 1)*edge(1, 0))/2
        block[p,q] = (edge(p, 0)*edge(q, 0) + edge(p, 1)*edge(q, 1))/(4*area)
        """,
        name="stiffness",
    )
    knl = kg.make_kernel(
        ["{[cell]: 0<=cell<n}", "{[v,axis]: 0<=v<3 and 0<=axis<2}", "{[i,j]: 0<=i,j<3}"],
        """
        for cell
            corners[v,axis] = points[cells[cell,v], axis]
            part = stiffness(corners)
            matrix[cells[cell,i], cells[cell,j]] += part[i,j]  {atomic}
        end
        """,
        [
            kg.TemporaryVariable("corners", shape=(3, 2)),
            kg.TemporaryVariable("part", shape=(3, 3)),
            kg.GlobalArg("matrix", shape="m,m"),
            kg.GlobalArg("points", shape="m,2"),
            ...,
        ],
        name="assemble",
    )
    return kg.split_iname(kg.merge([knl, element]), "cell", 8, outer_tag="g.0", inner_tag="l.0")
