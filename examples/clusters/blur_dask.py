"""Two stencils over the overlapping chunks of a Dask array. The kernels travel to the workers as pickles."""

import sys

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import kernelgen as kg


@kg.jit
def blur(image):
    out = image.copy()
    out[1:-1, 1:-1] = (image[:-2, 1:-1] + image[2:, 1:-1] + image[1:-1, :-2] + image[1:-1, 2:]) / 4
    return out


slope = kg.compile(
    kg.make_kernel(
        "{[i,j]: 1<=i<n-1 and 1<=j<m-1}",
        "out[i,j] = abs(x[i+1,j] - x[i-1,j]) + abs(x[i,j+1] - x[i,j-1])",
        [kg.GlobalArg("x,out", np.float64, shape="n,m"), ...],
    )
)

if __name__ == "__main__":
    whole = np.random.default_rng(0).random((301, 203))
    with LocalCluster(n_workers=2, threads_per_worker=2, dashboard_address=None) as cluster, Client(cluster):
        chunks = da.from_array(whole, chunks=(80, 70))
        for stencil in (blur, slope):
            chunks = chunks.map_overlap(stencil, depth=1, boundary="none", meta=whole[:0, :0])
        is_same = np.array_equal(chunks.compute(), slope(blur(whole)))
    print(f"2 workers {'match' if is_same else 'DIFFER FROM'} one process")
    sys.exit(not is_same)
