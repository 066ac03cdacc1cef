"""Kernels that between them use all that threads and temporaries need, for the tests of a host's build."""

import numpy as np

import kernelgen as kg

# Packed panels: a shared temporary, and a pool with one for each thread.
multiply = kg.make_kernel("{[i,j,k]: 0<=i,j,k<n}", "c[i,j] = c[i,j] + sum(k, a[i,k]*b[k,j])")
multiply = kg.auto_schedule(kg.add_dtypes(multiply, {"a,b,c": np.float64}))

# Collapsed loops, which do not start at 0.
count = kg.make_kernel("{[i,j,k]: 1<=i<n and 0<=j<3 and 2<=k<n}", "x[i,j,k] = x[i,j,k] + 100*i + 10*j + k")
count = kg.tag_inames(kg.add_dtypes(count, {"x": np.float64}), "i:g.2,j:g.1,k:g.0")

# A scalar that one iteration assigns, and that is read after the loop.
middle = kg.make_kernel(
    "{[i]: 0<=i<n}",
    """<>found = -1.0 {id=first}
    if 2*i + 1 == n
      found = x[i] {id=found, dep=first}
    end
    y[0] = found {dep=found}""",
    [kg.ValueArg("n"), kg.GlobalArg("x", np.float64, "n"), kg.GlobalArg("y", np.float64, "1")],
)
middle = kg.tag_inames(middle, "i:g.0")

# An inspector: where two keys are equal, the order decides.
place = kg.make_kernel(
    "{[i,k]: 0<=i<n and 0<=k<32}",
    "bins[keys[i]] = 0.5*bins[keys[i]] + sum(k, (i + k) % 5)",
    [kg.GlobalArg("keys", np.int64, "n"), kg.GlobalArg("bins", np.float64, "m"), kg.ValueArg("n,m", np.int32)],
)
place = kg.tag_inames(place, "i:g.0")


# Copies for the threads, and an index check.
@kg.jit("void(int64[:], float64[:])", fastmath=True)
def histogram(keys, bins):
    for i in range(len(keys)):
        bins[keys[i]] += 1.0


# A temporary, a reduction, and a number as the result.
@kg.jit("float64(float64[:])", fastmath=True)
def smooth(x):
    new = (x[:-2] + 2 * x[1:-1] + x[2:]) / 4
    x[1:-1] = new
    return np.sum(np.exp(-x))
