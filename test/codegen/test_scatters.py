"""The private copies that replace atomic updates on the CPU, under the passes that run after they are made."""

import numpy as np
from support import assert_keeps_meaning, random

import kernelgen as kg

CALLS = [{"x": random(5), "ix": np.arange(n) % 5, "w": random(n)} for n in (0, 1, 3001)]


def test_copies_of_a_temporary_that_reuses_memory():
    text = """
        t[a] = x[a] + 1
        y[b] = t[m-1-b]
        h[c] = 0
        h[ix[i]] += w[i] {atomic}
        z[d] = h[d]
    """
    temporaries = [kg.TemporaryVariable(name, float, shape="m") for name in "th"]
    knl = kg.make_kernel("{[a,b,c,d,i]: 0<=a,b,c,d<m and 0<=i<n}", text, [*temporaries, ...])
    assert_keeps_meaning(knl, kg.tag_inames(knl, "i:g.0"), "c", *CALLS)


def test_copies_in_a_loop_whose_bounds_depend_on_an_unrolled_one():
    text = "for t; for i; x[ix[i]] += w[i] {atomic}; end; z[t] = x[0]; end"
    knl = kg.make_kernel("{[t,i]: 0<=t<2 and t<=i<n}", text, [kg.GlobalArg("x", float, shape="m"), ...])
    threaded = kg.set_options(kg.tag_inames(knl, "t:unr, i:g.0"), thread_threshold=1000)
    assert_keeps_meaning(knl, threaded, "c", *CALLS)
