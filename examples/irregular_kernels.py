"""Three kernels with indices and bounds from data, written in the DSL and left to the automatic scheduler."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import kernelgen as kg

Arguments = dict[str, object]


@dataclass(frozen=True)
class Case:
    """`arguments(size)` makes the same values in fresh arrays at each call. `output` names the result among them."""

    kernel: kg.Kernel
    arguments: Callable[[int], Arguments]
    output: str
    small: int
    large: int

    def typed(self) -> kg.Kernel:
        arrays = {name: value for name, value in self.arguments(self.small).items() if isinstance(value, np.ndarray)}
        return kg.add_dtypes(self.kernel, {name: array.dtype for name, array in arrays.items()})


# A nonlinear diffusion residual on quadratic triangles: -div((1 + u^2) grad u), by a rule with six points.
ASSEMBLY = kg.make_kernel(
    "{[e,q,a,b,c]: 0<=e<elements and 0<=q,a,b,c<6}",
    """
    for e
        <>j00 = xy[nodes[e,1],0] - xy[nodes[e,0],0]
        <>j01 = xy[nodes[e,2],0] - xy[nodes[e,0],0]
        <>j10 = xy[nodes[e,1],1] - xy[nodes[e,0],1]
        <>j11 = xy[nodes[e,2],1] - xy[nodes[e,0],1]
        <>inverse = 1/(j00*j11 - j01*j10)
        <>local_u[a] = u[nodes[e,a]]
        for q
            <>value = sum(b, basis[q,b]*local_u[b])
            <>du0 = sum(b, slope[q,b,0]*local_u[b])
            <>du1 = sum(b, slope[q,b,1]*local_u[b])
            <>scale = weight[q]*(1 + value*value)*abs(inverse)
            <>gx = j11*du0 - j10*du1
            <>gy = j00*du1 - j01*du0
            <>flux0[q] = scale*(j11*gx - j01*gy)
            <>flux1[q] = scale*(j00*gy - j10*gx)
        end
        residual[nodes[e,c]] = residual[nodes[e,c]] + sum(b, slope[b,c,0]*flux0[b] + slope[b,c,1]*flux1[b])  {atomic}
    end
    """,
    [kg.GlobalArg("xy", shape="points, 2"), kg.GlobalArg("u, residual", shape="points"), ...],
    name="assembly",
)


def mesh(n: int) -> Arguments:
    """Two triangles for each of n x n squares. The reference tables are random, as only their shapes matter."""
    random = np.random.default_rng(0)
    numbers = np.arange((2 * n + 1) ** 2, dtype=np.int32).reshape(2 * n + 1, -1)
    xy = np.stack(np.divmod(numbers.ravel(), 2 * n + 1), axis=1) + 0.2 * random.random((numbers.size, 2))
    halves = ([(0, 0), (2, 0), (0, 2), (1, 0), (1, 1), (0, 1)], [(2, 2), (0, 2), (2, 0), (1, 2), (1, 1), (2, 1)])
    nodes = [[numbers[i : i + 2 * n : 2, j : j + 2 * n : 2].ravel() for i, j in half] for half in halves]
    return {
        "nodes": np.array(nodes).transpose(2, 0, 1).reshape(-1, 6).copy(),
        "xy": xy,
        "u": random.random(numbers.size),
        "residual": np.zeros(numbers.size),
        "basis": random.random((6, 6)),
        "slope": random.random((6, 6, 2)),
        "weight": random.random(6),
    }


# The near field of a fast multipole method: each box's targets sum over the sources of the boxes in its list.
NEAR_FIELD = kg.make_kernel(
    [
        "{[b]: 0<=b<boxes}",
        "{[t]: first_target <= t < end_of_targets}",
        "{[k]: first_near <= k < end_of_near}",
        "{[s]: first_source <= s < end_of_sources}",
    ],
    """
    for b
        <>first_target = start[box[b]]
        <>end_of_targets = start[box[b] + 1]
        <>first_near = near_start[b]
        <>end_of_near = near_start[b + 1]
        for t
            <>total = 0.0
            for k
                <>first_source = start[near[k]]
                <>end_of_sources = start[near[k] + 1]
                for s
                    <>squared = (x[0,t] - x[0,s])**2 + (x[1,t] - x[1,s])**2 + (x[2,t] - x[2,s])**2
                    total = total + (charge[s]/sqrt(squared) if s != t else 0.0)
                end
            end
            potential[t] = total
        end
    end
    """,
    [
        kg.GlobalArg("x", shape="3, points"),
        kg.GlobalArg("charge, potential", shape="points"),
        kg.GlobalArg("start, near", shape=None),
        ...,
    ],
    name="near_field",
)


def boxes(n: int) -> Arguments:
    """A periodic grid of n x n x n boxes of 20 to 60 points, each near to the 27 around it."""
    random = np.random.default_rng(0)
    numbers = np.arange(n**3, dtype=np.int32).reshape(n, n, n)
    near = np.stack([np.roll(numbers, np.subtract(shift, 1), (0, 1, 2)).ravel() for shift in np.ndindex(3, 3, 3)], 1)
    start = np.concatenate([[0], np.cumsum(random.integers(20, 61, n**3))]).astype(np.int32)
    return {
        "box": numbers.ravel(),
        "start": start,
        "near": near.ravel(),
        "near_start": 27 * np.arange(n**3 + 1, dtype=np.int32),
        "x": random.random((3, start[-1])),
        "charge": random.random(start[-1]),
        "potential": np.zeros(start[-1]),
    }


# The hopping term of staggered fermions: 3 x 3 complex links to the neighbours in four directions, from tables.
HOPPING = kg.make_kernel(
    "{[x,mu,a,b]: 0<=x<sites and 0<=mu<4 and 0<=a,b<3}",
    """
    out[x,a] = sum(mu, phase[x,mu]*sum(b,
        link[x,mu,a,b]*psi[up[x,mu],b] - conj(link[down[x,mu],mu,b,a])*psi[down[x,mu],b]))
    """,
    [kg.GlobalArg("link", shape="sites, 4, 3, 3"), kg.GlobalArg("psi, out", shape="sites, 3"), ...],
    name="hopping",
)


def lattice(n: int) -> Arguments:
    random = np.random.default_rng(0)
    sites = np.arange(n**4, dtype=np.int32).reshape(n, n, n, n)
    up, down = (np.stack([np.roll(sites, shift, mu).ravel() for mu in range(4)], axis=1) for shift in (-1, 1))
    link, psi = (random.random((*shape, 2)).view(complex)[..., 0] for shape in ((n**4, 4, 3, 3), (n**4, 3)))
    phase = random.choice([-1.0, 1.0], (n**4, 4))
    return {"link": link, "psi": psi, "up": up, "down": down, "phase": phase, "out": np.zeros_like(psi)}


CASES = {
    "assembly": Case(ASSEMBLY, mesh, "residual", 5, 400),
    "near-field": Case(NEAR_FIELD, boxes, "potential", 2, 8),
    "hopping": Case(HOPPING, lattice, "out", 3, 12),
}
