"""Random123's generators, `dot`, `indexof`, and the traces of assignments."""

import numpy as np
import pytest
from support import assert_same, error_of, random, run

import kernelgen as kg
from kernelgen.ir.numtype import VECTOR_DTYPES

# The first and the last word of the block for a counter and a key of all ones, from Random123's own code.
KNOWN_WORDS = {
    "philox2x32": (0x2C3F628B, 0xAB4FD7AD),
    "philox4x32": (0x408F276D, 0x6D5451FD),
    "philox2x64": (0x65B021D60CD8310F, 0x4D02F3222F86DF20),
    "philox4x64": (0x87B092C3013FE90B, 0xA09CAEBF594F0BA0),
    "threefry2x32": (0x1CB996FC, 0xBB002BE7),
    "threefry4x32": (0x2A881696, 0xA16A6732),
    "threefry2x64": (0xE02CB7C4D95D277A, 0xD06633D0893B8B68),
    "threefry4x64": (0x29C24097942BBA1B, 0xCD29113FDE32D168),
}


def vectors(values, name):
    return np.ascontiguousarray(values, VECTOR_DTYPES[name][0]).view(VECTOR_DTYPES[name])[..., 0]


def plain(array):
    return array[..., None].view(array.dtype[0])


def test_each_generator_gives_its_known_block(target):
    lines, arguments = [], {}
    for name in KNOWN_WORDS:
        width, word = int(name[-4]), np.dtype(f"uint{name[-2:]}")
        lines.append(f"{name}_block, {name}_next = {name}({name}_ones, {name}_ones)")
        vector = f"{'uint' if word == np.uint32 else 'ulong'}{width}"
        arguments[f"{name}_ones"] = vectors(np.full((1, width), np.iinfo(word).max), vector)
    text = "\n".join(lines).replace("_ones", "_ones[0]")
    outputs = run(kg.make_kernel("{:}", text), target, **arguments)._asdict()
    for name, ends in KNOWN_WORDS.items():
        block, counter = plain(outputs[f"{name}_block"]), plain(outputs[f"{name}_next"])
        assert (block[0], block[-1]) == ends
        assert not counter[:3].any() and counter[3:].all()


def test_random_floats_are_scaled_blocks(target):
    text = """
    for i
        <> key = make_uint2(i, 7)
        first[i], <> counter = philox4x32(make_uint4(i, 0, 0, 0), key)
        second[i], counter = philox4x32(counter, key)
        single[i], counter = philox4x32_f32(make_uint4(i, 0, 0, 0), key)
        double_[i], last[i] = philox4x32_f64(make_uint4(i, 0, 0, 0), key)
    end
    """
    knl = kg.make_kernel("{[i]: 0<=i<n}", text, seq_dependencies=True)
    found = run(kg.split_iname(knl, "i", 4, outer_tag="g.0", inner_tag="l.0"), target, n=7)
    first, second = plain(found.first), plain(found.second)
    assert (plain(found.single) == first.astype(np.float32) * 2.0**-32).all()
    assert (plain(found.double_) == first * 2.0**-32 + second * 2.0**-64).all()
    assert plain(found.last).tolist() == [[i + 2, 0, 0, 0] for i in range(7)]


@pytest.mark.parametrize("length", [3, 4])
def test_dot(target, length):
    a, b = random(5, 4, dtype=np.float32), random(5, 4, dtype=np.float32, seed=1)
    knl = kg.make_kernel("{[i,k]: 0<=i,k<n}", "y[i] = sum(k, dot(a[i] + b[k], 2*b[i]))")
    expected = ((5 * a + b.sum(0)) * 2 * b)[:, :length].sum(1)
    assert_same(run(knl, target, a=vectors(a, f"float{length}"), b=vectors(b, f"float{length}")), expected)


def test_dot_takes_vectors_unless_the_program_has_its_own():
    knl = kg.make_kernel("{[i,k]: 0<=i<n and 0<=k<3}", "y[i] = dot([k]: a[i,k], [k]: a[i,k])")
    assert "two vectors of one type" in error_of(run, knl, a=random(2, 3))
    own = kg.make_function("{[k]: 0<=k<3}", "s = sum(k, u[k]*v[k])", name="dot")
    assert_same(run(kg.merge([knl, own]), a=random(2, 3)), (random(2, 3) ** 2).sum(1))


def test_indexof_counts_vectors_and_indexof_vec_their_components():
    i, j, k = np.indices((4, 2, 3))
    domain = "{[i,j,k]: 0<=i<4 and 0<=j<2 and 0<=k<3}"
    declared = [kg.GlobalArg("a", float, shape=(4, 2, 3), dim_tags="vec,c,c"), ...]
    for function, expected in (("indexof", 3 * j + k), ("indexof_vec", 4 * (3 * j + k) + i)):
        knl = kg.remove_unused_arguments(kg.make_kernel(domain, f"y[i,j,k] = {function}(a[i,j,k])", declared))
        assert_same(run(knl), expected)
    assert_same(run(kg.make_kernel(domain, "y[i,j,k] = indexof_vec(y[i,j,k])")), np.arange(24).reshape(4, 2, 3))


def test_traces(target, capfd):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "<> t = 2*i {id=twice}\ny[i,0] = t + 0.5j {id=out}", name="f")
    knl = kg.split_iname(knl, "i", 2, outer_tag="g.0", inner_tag="l.0")
    assert_same(run(kg.set_options(knl, trace_assignment_values=True), target, n=3)[:, 0], np.arange(0, 6, 2) + 0.5j)
    run(kg.set_options(knl, "trace_assignments"), target, n=1)
    where = ["[][]" if target == "reference" else f"[gid0={i // 2}][lid0={i % 2}]" for i in range(3)]
    expected = [f"f.twice{where[0]}: t", f"f.out{where[0]}: y[0,0]"]
    for i in range(3):
        expected += [f"f.twice{where[i]}: t = {2 * i}", f"f.out{where[i]}: y[{i},0] = {2 * i} + 0.5j"]
    assert set(capfd.readouterr().out.splitlines()) == set(expected)
