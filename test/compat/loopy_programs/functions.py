"""Random number generators, functions of vectors, and C functions with sub-arrays or several results."""

import numpy as np
import pyopencl.cltypes as cltypes
from pymbolic import var


def _random(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(dtype)


def _registered(lp, knl, cls, name):
    # loopy pickles kernels for its cache, and pickle finds classes by name.
    cls.__qualname__ = cls.__name__
    globals()[cls.__name__] = cls
    return lp.register_callable(knl, name, cls(name))


def _draws(lp, queue, generator, word, key):
    """Return the bits of each kind of value, and the counter after them. The counter carries over two words."""
    knl = lp.make_kernel(
        "{[i]: 0<=i<n}",
        f"""
        for i
            <> key = {key}
            <> bits, <> second = {generator}(start[i], key)
            <> single, <> third = {generator}_f32(second, key)
            <> double_, <> fourth = {generator}_f64(third, key)
            words[i] = bits
            singles[i] = single
            doubles[i] = double_
            last[i] = fourth
        end
        """,
    )
    start = np.full((5, 4), np.iinfo(word).max, word)
    start[:, 0] -= np.arange(5, dtype=word)
    start[0, 1] = 17
    vector = cltypes.uint4 if word == np.uint32 else cltypes.ulong4
    _, outputs = lp.set_options(knl, return_dict=True)(queue, start=start.view(vector)[:, 0])
    return {name: array.view(np.uint32) for name, array in outputs.items()}


def philox(lp, queue):
    return _draws(lp, queue, "philox4x32", np.uint32, "make_uint2(i, 99)")


def threefry(lp, queue):
    return _draws(lp, queue, "threefry4x32", np.uint32, "make_uint4(i, 99, 5, 123456789)")


def threefry_of_64_bits(lp, queue):
    return _draws(lp, queue, "threefry4x64", np.uint64, "make_ulong4(i, 99, 5, 123456789)")


def dot_of_vectors(lp, queue):
    knl = lp.make_kernel("{[i,k]: 0<=i,k<n}", "out[i] = sum(k, dot(a[i], b[k])) + dot(a[i], a[i] - b[i])")
    a, b = (_random(5, 4, seed=seed, dtype=np.float32).view(cltypes.float4)[:, 0] for seed in (0, 1))
    return {"out": knl(queue, a=a, b=b)[1][0]}


def offsets_in_an_array_of_vectors(lp, queue):
    knl = lp.make_kernel(
        "{[i,j,k]: 0<=i<4 and 0<=j<2 and 0<=k<3}",
        "t[i,j,k] = 1\nout[i,j,k] = 1000*indexof(t[i,j,k]) + indexof_vec(t[i,j,k])",
        [lp.TemporaryVariable("t", np.float32, shape=(4, 2, 3), dim_tags="vec,c,c"), ...],
    )
    return {"out": lp.tag_inames(knl, "i:unr")(queue, out_host=True)[1][0]}


def function_with_two_results(lp, queue):
    class Split(lp.ScalarCallable):
        def with_types(self, arg_id_to_dtype, callables_table):
            real, whole = lp.to_loopy_type(np.float64), lp.to_loopy_type(np.int32)
            return self.copy(name_in_target="frexp", arg_id_to_dtype={0: real, -1: real, -2: whole}), callables_table

    knl = lp.make_kernel("{[i]: 0<=i<n}", "<> m, <> e = split(100*a[i])\nout[i] = m + 10*e")
    return {"out": _registered(lp, knl, Split, "split")(queue, a=_random(5))[1][0]}


def function_that_prints_its_call_with_sub_arrays(lp, queue):
    class Transpose(lp.ScalarCallable):
        def with_types(self, arg_id_to_dtype, callables_table):
            dtype = arg_id_to_dtype.get(0)
            if dtype is None:
                return self, callables_table
            return self.copy(name_in_target="flip", arg_id_to_dtype={0: dtype, -1: dtype}), callables_table

        def with_descrs(self, arg_id_to_descr, callables_table):
            return self.copy(arg_id_to_descr=arg_id_to_descr), callables_table

        def emit_call_insn(self, insn, target, expression_to_code_mapper):
            source, result = self.arg_id_to_descr[0], self.arg_id_to_descr[-1]
            pointers = [expression_to_code_mapper(each).expr for each in (*insn.assignees, *insn.expression.parameters)]
            strides = [tag.stride for tag in (*result.dim_tags, *source.dim_tags)]
            return var(self.name_in_target)(*pointers, np.int32(source.shape[0]), *strides), False

        def generate_preambles(self, target):
            yield (
                "flip",
                """static void flip(double *y, __global const double *x, int n, int y0, int y1, int x0, int x1)
                { for (int k = 0; k < n*n; ++k) y[k/n*y0 + k%n*y1] = x[k%n*x0 + k/n*x1]; }""",
            )

    knl = lp.make_kernel(
        "{[e,i,j,k,l]: 0<=e<7 and 0<=i,j,k,l<3}",
        "for e\n[i,j]: t[i,j] = transpose([i,j]: a[i,e,j]) {id=call}\nout[e,k] = sum(l, (l+1)*t[k,l]) {dep=call}\nend",
        [lp.GlobalArg("a", np.float64, shape=(3, 7, 3)), lp.TemporaryVariable("t", np.float64, shape=(3, 4)), ...],
    )
    knl = lp.tag_inames(_registered(lp, knl, Transpose, "transpose"), "e:g.0")
    return {"out": knl(queue, a=_random(3, 7, 3))[1][0]}
