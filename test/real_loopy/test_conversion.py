"""`from_loopy`, against what loopy computes for the same program."""

import pickle

import loopy as lp
import numpy as np
import pymbolic.primitives as p
import pytest
from pytools.tag import Tag

import kernelgen as kg

RNG = np.random.default_rng(0)
FLOATS = {"a": np.float64}


def assert_as_loopy(queue, program, kernels=None, **values):
    _, expected = program(queue, out_host=True, **{name: np.copy(v) if np.ndim(v) else v for name, v in values.items()})
    for kernel in kernels or (kg.from_loopy(program), kg.auto_schedule(kg.from_loopy(program, tags=False))):
        _, outputs = kernel(**{name: np.copy(v) if np.ndim(v) else v for name, v in values.items()})
        for output, wanted in zip(outputs, expected, strict=True):
            assert output.dtype == wanted.dtype
            np.testing.assert_allclose(output, wanted, rtol=1e-6 if wanted.dtype == np.float32 else 1e-13)


@pytest.mark.parametrize(
    "expression",
    [
        "k[i]*x[i] + 0.1",
        "k[i]/3",
        "k[i]//3 + k[i] % 3",
        "u[i] - 7",
        "u[i] > k[i]",
        "b[i]*b[i]",
        "k[i]**2*i",
        "abs(k[i])",
        "k[i]//(u[i] + 1) + k[i] % (u[i] + 1)",
        "u[i] % (-3)",
        "(k[i] > 0)/2 + k[i]",
    ],
)
def test_arithmetic_is_cs(queue, expression):
    k = np.arange(-6, 7, dtype=np.int32)
    arrays = {"k": k, "u": np.arange(13, dtype=np.uint32), "b": (20 * k).astype(np.int8), "x": k.astype(np.float32) / 7}
    program = lp.make_kernel("{[i]: 0<=i<n}", f"out[i] = {expression}")
    assert_as_loopy(queue, program, **{name: array for name, array in arrays.items() if f"{name}[" in expression})


def test_the_least_integer_is_divided_without_overflow(queue):
    program = lp.make_kernel("{[i]: 0<=i<n}", "out[i] = k[i]/d[i]")
    k = np.array([-(2**31), -(2**31), -7, 7, -6, 0], np.int32)
    assert_as_loopy(queue, program, k=k, d=np.array([2, 3, 2, -2, 2, -1], np.int32))


def test_a_complex_number_and_an_integer_combine_in_double_precision(queue):
    program = lp.make_kernel("{[i]: 0<=i<n}", "out[i] = z[i]*k[i]")
    assert_as_loopy(queue, program, z=np.array([0.1 + 0.3j], np.complex64), k=np.array([100_003], np.int32))


@pytest.mark.parametrize(
    "text",
    [
        "out[i] = (s*1664525*1664525 + i) % 7  {if=s>0}",
        "out[i] = a[(s*1664525*1664525 + a[i]) % 7]",
        "out[i] = (n*1664525*1664525 + s) % 7",
    ],
)
def test_unsigned_scalars_wrap(queue, text):
    arguments = [lp.ValueArg("s, n", np.uint32), lp.GlobalArg("a, out", np.uint32, shape=(7,), is_input=True)]
    program = lp.make_kernel("{[i]: 0<=i<n and i<7}", text, arguments)
    assert_as_loopy(queue, program, s=12345, n=7, a=np.arange(7, dtype=np.uint32), out=np.zeros(7, np.uint32))


@pytest.mark.parametrize("constant", [np.uint8(3), np.uint32(3), -p.Variable("u")], ids=repr)
def test_unsigned_terms_have_the_width_of_loopys(queue, constant):
    element = p.Variable("k")[p.Variable("i")]
    arguments = [lp.ValueArg("u", np.uint32), lp.GlobalArg("out", np.int64, shape="n"), ...]
    program = lp.make_kernel("{[i]: 0<=i<n}", [lp.Assignment("out[i]", element + constant)], arguments)
    for dtype in (np.int32, np.int64):
        assert_as_loopy(queue, program, k=np.array([-9, 1], dtype), u=3)


def test_a_reduction_stays_in_the_parallel_loop_that_bounds_it(queue):
    text = "for i\n<> total = sum(j, a[j])\nout[i] = total\nend"
    program = lp.make_kernel("{[i,j]: 0<=i<4 and 0<=j<=i}", text)
    assert_as_loopy(queue, lp.tag_inames(program, "i:g.0"), a=RNG.random(4))


def test_an_unsigned_size_guards_an_index(queue):
    arguments = [lp.ValueArg("n", np.uint32), lp.GlobalArg("a, out", np.float64, shape="n", is_input=True)]
    program = lp.make_kernel("{[i]: 0<=i<n}", "out[i] = a[i+1]  {if=i+1<n}", arguments)
    assert_as_loopy(queue, program, a=RNG.random(4), out=np.zeros(4))


def test_a_stored_constant_wraps(queue):
    arguments = [lp.GlobalArg("out", np.uint32, shape="n"), ...]
    assert_as_loopy(queue, lp.make_kernel("{[i]: 0<=i<n}", "out[i] = -1", arguments), n=2)


@pytest.mark.parametrize("guarded", ["a[k[i]] > 0.5", "a[t] > 0.5", "12//t > 2"])
def test_an_outer_condition_guards_an_inner_one(queue, guarded):
    text = f"for i\n<> t = k[i]\nif t > 0\nif {guarded}\nout[i] = 1\nend\nend\nend"
    arguments = [lp.GlobalArg("a, out", np.float64, shape=(8,), is_input=True), ...]
    program = lp.make_kernel("{[i]: 0<=i<8}", text, arguments)
    k, a = np.arange(-2, 6, dtype=np.int32), np.tile([0.0, 1.0], 4)
    out = kg.compile(kg.from_loopy(program))(a=a, k=k, out=np.zeros(8))
    assert out.tolist() == ([0, 0, 0, 1, 0, 1, 0, 1] if "a[" in guarded else [0, 0, 0, 1, 1, 1, 1, 0])


def test_the_sides_of_an_atomic_update_may_be_spelt_differently(queue):
    arguments = [lp.GlobalArg("out", np.int32, shape=(3,), for_atomic=True), ...]
    program = lp.make_kernel("{[i]: 0<=i<16}", "out[i%2 + 1] = out[1 + i%2] + i  {atomic}", arguments)
    _, (out,) = kg.from_loopy(lp.tag_inames(program, "i:g.0"))(queue, out=np.zeros(3, np.int32))
    assert out.tolist() == [0, 56, 64]


def test_an_array_without_a_shape_is_a_pointer(queue):
    arguments = [lp.GlobalArg("a", np.float64, shape=None, strides=(6, 2), offset=1), ...]
    assert_as_loopy(queue, lp.make_kernel("{[i,j]: 0<=i,j<3}", "out[i,j] = a[i,j]", arguments), a=np.arange(20.0))


def test_a_program_without_dtypes_is_converted_for_each_call(queue):
    program = lp.make_kernel("{[i]: 0<=i<n}", "out[i] = a[i]*k[i]")
    function = kg.compile(kg.split_iname(kg.from_loopy(program), "i", 4))
    for each in (function, pickle.loads(pickle.dumps(function))):
        for dtype in (np.float32, np.int16):
            values = {"a": np.arange(5, dtype=dtype), "k": np.arange(5, dtype=np.int32)}
            assert each(**values).dtype == program(queue, **values)[1][0].dtype
    with pytest.raises(kg.KernelgenError, match="needs the dtypes of the loopy program"):
        kg.merge([kg.from_loopy(program), kg.make_function("{:}", "y = 1", name="f")])


def tiled_product():
    program = lp.make_kernel("{[i,j,k]: 0<=i,j,k<n}", "c[i,j] = sum(k, a[i,k]*b[k,j])")
    program = lp.split_iname(program, "i", 4, outer_tag="g.0", inner_tag="l.1")
    program = lp.split_iname(program, "j", 4, outer_tag="g.1", inner_tag="l.0")
    return lp.add_dtypes(program, {"a,b": np.float64})


@pytest.mark.parametrize("n", [1, 4, 11])
def test_lanes_share_a_prefetched_tile(queue, n):
    program = lp.split_iname(tiled_product(), "k", 4)
    program = lp.add_prefetch(
        program, "a", "i_inner,k_inner", fetch_outer_inames="i_outer,j_outer,k_outer", default_tag="l.auto"
    )
    assert_as_loopy(queue, program, a=RNG.random((n, n)), b=RNG.random((n, n)))


def test_tags_stay_unless_they_are_dropped_with_their_splits():
    assert {loop: str(tag) for loop, tag in kg.from_loopy(tiled_product()).ir.iname_tags.items()} == {
        "i_outer": "g.0",
        "i_inner": "l.1",
        "j_outer": "g.1",
        "j_inner": "l.0",
    }
    plain = kg.from_loopy(tiled_product(), tags=False)
    assert (plain.all_inames(), plain.ir.iname_tags) == ({"i", "j", "k"}, {})


@pytest.mark.parametrize("n", [1, 8, 21])
def test_strips_stay_apart_if_a_lane_keeps_a_value_across_them(queue, n):
    text = """
    for lane
        <> total = 0.0  {id=start}
        for strip
            total = total + a[4*strip + lane]  {id=add, dep=start}
            out[4*strip + lane] = total  {dep=add}
        end
    end
    """
    domains = ["{[lane]: 0<=lane<4}", "{[strip]: 0<=strip and 4*strip+lane<n}"]
    program = lp.make_kernel(domains, text, [lp.GlobalArg("a, out", np.float64, shape="n"), ...])
    assert_as_loopy(queue, lp.tag_inames(program, "lane:l.0"), a=RNG.random(n))


def test_reductions_in_conditions(queue):
    row, column = "sum({}, a[i,{}])", "sum({}, a[{},i])"
    text = "out[i] = {} if {} > {} else {}".format(
        *(f.format(k, k) for f, k in zip([row, column] * 2, "jklm", strict=True))
    )
    assert_as_loopy(queue, lp.make_kernel("{[i,j,k,l,m]: 0<=i,j,k,l,m<n}", text), a=RNG.random((5, 5)))


def test_a_saved_temporary_needs_no_copies(queue):
    text = "for step\n<> past[step] = 3*step\n... gbarrier\nout[step] = past[step] + past[0]\nend"
    program = lp.make_kernel("{[step]: 0<=step<5}", text, seq_dependencies=True)
    program = lp.save_and_reload_temporaries(lp.set_temporary_address_space(program, "past", "private"))
    kernel = kg.from_loopy(program)
    assert (kg.compile(kernel)().tolist(), list(kernel.temporary_variables)) == ([0, 3, 6, 9, 12], ["past"])


def test_an_argument_is_a_size_of_a_callee(queue):
    arguments = [lp.ValueArg("count", np.int32), lp.GlobalArg("y", np.int32, shape=(4,)), ...]
    callee = lp.make_function("{[j]: 0<=j<count and j<4}", "y[j] = j + 1", arguments, name="fill")
    arguments = [lp.ValueArg("wanted", np.int32), lp.GlobalArg("out", np.int32, shape=(4,))]
    program = lp.merge([lp.make_kernel("{:}", "out[:] = fill(wanted)", arguments), callee])
    assert kg.compile(kg.from_loopy(program))(wanted=2).tolist() == [1, 2, 0, 0]


class Element(Tag):
    pass


def test_user_tags_stay():
    arguments = [lp.GlobalArg("a", np.float64, shape="n", tags=frozenset([Element()])), ...]
    program = lp.tag_inames(lp.make_kernel("{[e]: 0<=e<n}", "y[e] = a[e] {tags=mine}", arguments), {"e": Element()})
    kernel = kg.from_loopy(program.with_kernel(program.default_entrypoint.tagged(Element())), tags=False)
    assert kernel.tags == kernel.arg_dict["a"].tags == kernel.inames["e"].tags == {Element()}
    assert kernel.instructions[0].tags == {"mine"}


def test_preambles_and_c_instructions_run_as_c():
    instruction = lp.CInstruction("i", "out[i] = twice(a[i]);", assignees="out[i]", read_variables={"a"})
    arguments = [lp.GlobalArg("a, out", np.float64, shape="n"), ...]
    program = lp.make_kernel("{[i]: 0<=i<n}", [instruction], arguments, preambles=[("1", "#define twice(x) (2*(x))")])
    np.testing.assert_array_equal(kg.compile(kg.from_loopy(program))(a=np.arange(3.0), out=np.zeros(3)), [0, 2, 4])


def test_what_cannot_be_carried_is_named():
    image = lp.make_kernel("{[i]: 0<=i<8}", "out[i] = a[i]", [lp.ImageArg("a", np.float32, shape=(8,)), ...])
    with pytest.raises(kg.KernelgenError, match="cannot carry the ImageArg 'a'"):
        kg.from_loopy(image)
    shifted = lp.make_kernel(
        "{[i]: 0<=i<8}", "out[i] = a[i]", [lp.GlobalArg("a", np.float32, shape=(8,), offset=3), ...]
    )
    with pytest.raises(kg.KernelgenError, match="cannot carry the offset 3 of 'a'"):
        kg.from_loopy(shifted)
    with pytest.raises(kg.KernelgenError, match="'mystery'"):
        kg.from_loopy(lp.add_dtypes(lp.make_kernel("{[i]: 0<=i<n}", "out[i] = mystery(a[i])"), FLOATS))
    with pytest.raises(kg.KernelgenError, match="a program that loopy has made, not a Kernel"):
        kg.from_loopy(kg.make_kernel("{:}", "a = 1"))
