"""Less common forms: options that replace blocks, equal stores, partial tiles, strides and batches to fuse."""

import numpy as np
import pyopencl.array


def _random(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


def inames_replace_a_block(lp, queue):
    knl = lp.make_kernel(
        "{[t,s]: 0<=t<n and 0<=s<m}",
        """
        for t, s
            <> w = x[t]*z[s]
            pot[t] = simul_reduce(sum, s, w) {inames=t}
        end
        """,
    )
    return {"pot": knl(queue, x=_random(3), z=_random(5))[1][0]}


def tile_that_only_some_sizes_fill(lp, queue):
    knl = lp.make_kernel("{[b,i,j]: 0<=4*b+i<n and 0<=i,j<4}", "<> tile[i] = x[4*b+i]\ny[4*b+i] = sum(j, tile[j])")
    return {"y": lp.tag_inames(knl, "b:g.0, i:l.0")(queue, x=_random(8), n=8)[1][0]}


def all_lanes_raise_a_flag(lp, queue):
    knl = lp.make_kernel("{[i]: 0<=i<n}", "if x[i] > 0.5\nfound[0] = 1\nend")
    knl = lp.split_iname(knl, "i", 4, outer_tag="g.0", inner_tag="l.0")
    return {"found": knl(queue, x=_random(10), found=np.zeros(1, np.int32))[1][0]}


def lanes_overwrite_each_others_elements(lp, queue):
    text = "for g, i\n<> t[i] = x[g,i]\n... lbarrier\nt[3-i] = 2*x[g,i]\n... lbarrier\ny[g,i] = t[i]\nend"
    knl = lp.make_kernel("{[g,i]: 0<=g<n and 0<=i<4}", text, seq_dependencies=True)
    return {"y": lp.tag_inames(knl, "g:g.0, i:l.0")(queue, x=_random(3, 4))[1][0]}


def assumption_on_a_row_length(lp, queue):
    knl = lp.make_kernel(
        ["{[i]: 0<=i<n}", "{[j]: 0<=j<length}"],
        "for i\n<> length = lengths[i]\ny[i] = sum(j, x[j])\nend",
        [lp.GlobalArg("x", shape=None), ...],
        assumptions="n >= 1 and length >= 1",
    )
    return {"y": knl(queue, lengths=np.array([1, 3, 2], np.int32), x=_random(4))[1][0]}


def reduction_over_no_loops(lp, queue):
    knl = lp.make_kernel("{[i]: 0<=i<n}", "y[i] = 2jf*sum([], x[i])")
    return {"y": knl(queue, x=_random(3).astype(np.float32))[1][0]}


def part_of_an_automatic_loop(lp, queue):
    knl = lp.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] + x[i+1]")
    knl = lp.split_iname(knl, "i", 4, outer_tag="g.0", inner_tag="l.0")
    knl = lp.tag_inames(lp.add_prefetch(knl, "x", "i_inner", default_tag="l.auto"), "x_dim_0_outer:unr")
    return {"y": knl(queue, x=_random(13))[1][0]}


def stride_from_the_call(lp, queue):
    knl = lp.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = 2*x[i,j]")
    knl = lp.tag_array_axes(knl, "x", "stride:auto,stride:1")
    return {"y": knl(queue, x=pyopencl.array.to_device(queue, _random(6, 8))[::2, :3])[1][0].get()}


def batches_across_a_perfect_nest(lp, queue):
    knl = lp.make_kernel("{[o,i,j,k]: 0<=o,i,j,k<5}", "a[i] = 2*x[i]\nb[o,j] = a[j] + o\nc[k] = a[4-k]")
    batches = lp.get_kennedy_unweighted_fusion_candidates(knl.default_entrypoint, frozenset("ijk"))
    knl = knl.with_kernel(lp.rename_inames_in_batch(knl.default_entrypoint, batches))
    _, (_, b, c) = knl(queue, x=_random(5), a=np.zeros(5))
    return {"batches": " ".join(sorted("".join(sorted(batch)) for batch in batches.values())), "b": b, "c": c}
