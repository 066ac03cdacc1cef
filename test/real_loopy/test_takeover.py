"""`run_loopy_kernels`, called as libraries call loopy."""

import doctest
from pathlib import Path

import loopy as lp
import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.tools
import pytest

import kernelgen as kg

RNG = np.random.default_rng(0)
WAYS = ["c", "opencl"]


def doubling():
    program = lp.make_kernel("{[i]: 0<=i<n}", "out[i] = 2*a[i]", default_offset=lp.auto)
    return lp.split_iname(program, "i", 64, outer_tag="g.0", inner_tag="l.0")


def pool_of(queue, kind):
    if kind == "buffers":
        return cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    return cl.tools.SVMPool(cl.tools.SVMAllocator(queue.context, alignment=0, queue=queue))


@pytest.mark.parametrize("n", [0, 1, 131])
@pytest.mark.parametrize("kind", ["buffers", "svm"])
@pytest.mark.parametrize("way", WAYS)
def test_outputs_come_from_the_callers_allocator(queue, way, kind, n):
    pool, a = pool_of(queue, kind), RNG.random(n + 3)
    view = cla.to_device(queue, a, allocator=pool)[3:]
    with kg.run_loopy_kernels(way):
        executor = doubling().executor(queue.context)
        results = [executor(queue, a=view, allocator=pool) for _ in range(3)]
    for event, (out,) in results:
        event.wait()
        np.testing.assert_array_equal(out.get(), 2 * a[3:])
    assert not n or pool.active_blocks == 4


@pytest.mark.parametrize("way", WAYS)
def test_a_call_waits_for_events_of_another_queue(queue, way):
    other, a = cl.CommandQueue(queue.context), cla.zeros(queue, 10**6, np.float64)
    queue.finish()
    filled = cl.enqueue_fill_buffer(other, a.data, np.float64(3), 0, a.nbytes)
    with kg.run_loopy_kernels(way):
        _, (out,) = doubling()(queue, a=a, wait_for=[filled])
    np.testing.assert_array_equal(out.get(), 6)


def test_on_the_cpu_a_kernel_writes_the_callers_memory_itself(queue):
    write = lp.CInstruction([], "a[0] = 1; where[0] = (long) a;", assignees="a[0]; where[0]")
    arrays = [lp.GlobalArg(name, np.int64, shape=(1,), is_input=True) for name in ("a", "where")]
    values = {arg.name: cla.zeros(queue, 1, np.int64) for arg in arrays}
    with kg.run_loopy_kernels("c"):
        lp.make_kernel("{:}", [write], arrays)(queue, **values)
    assert values["where"].get()[0] == values["a"].map_to_host().ctypes.data


def test_large_calls_get_a_schedule_for_their_short_sizes(queue):
    program = lp.make_kernel("{[e,i,j]: 0<=e<n and 0<=i,j<m}", "out[e,i] = sum(j, d[i,j]*u[e,j])")
    with kg.run_loopy_kernels() as takeover:
        for n, m in [(3, 5), (60_001, 7), (50_003, 7), (60_001, 10), (0, 7)]:
            d, u = RNG.random((m, m)), RNG.random((n, m))
            np.testing.assert_allclose(program(queue, d=d, u=u)[1][0], u @ d.T)
    sizes = sorted((sorted(kernel.ir.parameters), bool(kernel.ir.iname_tags)) for kernel in takeover.kernels)
    assert sizes == [(["m", "n"], False), (["n"], True), (["n"], True)]


def test_it_runs_through_cuda(queue, double):
    a = RNG.random(300)
    with kg.run_loopy_kernels("cuda") as takeover:
        _, (out,) = doubling()(queue, a=cla.to_device(queue, a))
    np.testing.assert_array_equal(out.get(), 2 * a)
    assert "l.0" in map(str, takeover.kernels[0].ir.iname_tags.values())


def test_it_runs_programs_for_the_c_target():
    program = lp.make_kernel("{[i]: 0<=i<n}", "out[i] = a[i] + i", target=lp.ExecutableCTarget())
    with kg.run_loopy_kernels() as takeover:
        assert program(a=np.ones(3))[1][0].tolist() == [1, 2, 3]
    assert len(takeover.kernels) == 1


class Polar(lp.ScalarCallable):
    """Gives the square of a complex number and its modulus, in the C of pyopencl."""

    def with_types(self, arg_id_to_dtype, callables_table):
        if arg_id_to_dtype.get(0) is None:
            return self, callables_table
        dtypes = {0: arg_id_to_dtype[0], -1: arg_id_to_dtype[0], -2: lp.to_loopy_type(np.float64)}
        return self.copy(name_in_target="polar", arg_id_to_dtype=dtypes), callables_table

    def generate_preambles(self, target):
        yield "40_polar", "cdouble_t polar(cdouble_t z, double *r) { *r = cdouble_abs(z); return cdouble_mul(z, z); }"


def test_c_functions_of_opencl_stay_there(queue):
    program = lp.make_kernel("{[i]: 0<=i<n}", "<> square, <> size = polar(z[i])\nout[i] = square + size")
    program, z = lp.register_callable(program, "polar", Polar("polar")), RNG.random(5) + 1j
    with kg.run_loopy_kernels():
        np.testing.assert_allclose(program(queue, z=z)[1][0], z * z + abs(z))
    with kg.run_loopy_kernels("c"), pytest.raises(lp.LoopyError, match="only OpenCL can compile"):
        program(queue, z=z)


def test_loopy_gets_its_executors_back(queue):
    with kg.run_loopy_kernels():
        assert type(doubling().executor(queue.context)).__module__.startswith("kernelgen.")
    assert type(doubling().executor(queue.context)).__module__.startswith("loopy.")


def test_bad_settings_are_named():
    with pytest.raises(kg.KernelgenError, match="unknown target 'gpu'"):
        kg.run_loopy_kernels("gpu")
    with pytest.raises(kg.KernelgenError, match="fastmath"):
        kg.run_loopy_kernels(fast_math=True)


def test_the_manuals_examples():
    page = Path(__file__).parents[2] / "doc" / "loopy-libraries.md"
    examples = doctest.DocTestParser().get_doctest(page.read_text().replace("```", ""), {}, page.name, str(page), 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(examples)
    assert (result.failed, bool(result.attempted)) == (0, True)


@pytest.mark.parametrize("way", WAYS)
def test_the_parts_of_an_array_are_arguments_of_their_own(queue, way):
    text = "out[c,i] = a[2-c,i] + a[c,i]*c/2\nnorm[i] = sum(d, a[d,i]**2)"
    program = lp.make_kernel("{[c,d,i]: 0<=c,d<3 and 0<=i<n}", text)
    program = lp.tag_inames(lp.tag_array_axes(program, "a,out", "sep,c"), "c:unr,d:unr")
    a = np.empty(3, object)
    a[0], a[1], a[2] = (cla.to_device(queue, RNG.random(7)) for _ in range(3))
    _, expected = program(queue, a=a, n=7)
    with kg.run_loopy_kernels(way) as takeover:
        _, outputs = program(queue, a=a)
    np.testing.assert_allclose([each.get() for each in outputs], [each.get() for each in expected])
    assert "a_s2" in takeover.kernels[0].arg_dict


def test_an_equal_program_is_not_converted_again(monkeypatch, queue):
    with kg.run_loopy_kernels(), lp.CacheMode(True):
        doubling()(queue, a=np.ones(2))
        monkeypatch.delattr("kernelgen.compat.real_loopy.executors.converted")
        assert doubling()(queue, a=np.ones(3))[1][0].tolist() == [2, 2, 2]
        with pytest.raises(NameError):
            doubling()(queue, a=np.ones(3, np.float32))


@pytest.mark.parametrize(
    ("layout", "view", "scalars"),
    [
        ({"shape": (4,), "offset": 3}, slice(3, 7), {}),
        ({"shape": (4,), "offset": 3}, slice(4), {}),
        ({"shape": (4,), "offset": "k"}, slice(2, 6), {}),
        ({"shape": (4,), "offset": "k"}, slice(4), {"k": 5}),
        ({"shape": None, "offset": "k"}, slice(None), {"k": 5}),
        ({"shape": None, "strides": (2,)}, slice(None), {}),
        ({"shape": None, "strides": ("k",)}, slice(None), {"k": 3}),
        ({"shape": None, "strides": ("k",)}, slice(None, None, 3), {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("way", WAYS)
def test_declared_offsets_and_strides_count_from_the_buffers_start(queue, way, layout, view, scalars):
    arguments = [lp.GlobalArg("a", np.float64, **layout), *[lp.ValueArg("k", np.int32)] * ("'k'" in str(layout))]
    program = lp.make_kernel("{[i]: 0<=i<4}", "a[i] = -a[i] - i", arguments)

    def buffer_after_call():
        whole = cla.to_device(queue, np.arange(12.0))
        passed = whole[view]
        assert program(queue, a=passed, **scalars)[1][0] is passed
        return whole.get().tolist()

    expected = buffer_after_call()
    with kg.run_loopy_kernels(way):
        assert buffer_after_call() == expected


def test_an_offset_must_leave_room_for_the_array(queue):
    program = lp.make_kernel("{[i]: 0<=i<4}", "out[i] = a[i]", [lp.GlobalArg("a", np.float64, shape=4, offset=3), ...])
    with kg.run_loopy_kernels(), pytest.raises(lp.LoopyError, match="does not fit in its memory at the offset 3"):
        program(queue, a=np.ones(4))


def test_each_output_takes_the_dtype_that_is_passed_for_it(queue):
    program = lp.make_kernel("{[i]: 0<=i<n}", "x[i] = a[i]\ny[i] = a[i]")
    with kg.run_loopy_kernels():
        for name, itemsizes in [("x", [4, 8]), ("y", [8, 4])]:
            _, outputs = program(queue, a=np.ones(2), **{name: np.zeros(2, np.float32)})
            assert [each.itemsize for each in outputs] == itemsizes


@pytest.mark.parametrize("way", WAYS)
def test_a_written_argument_that_is_no_output_is_not_returned(queue, way):
    arguments = [lp.GlobalArg("calls", np.float64, shape="n", is_output=False, offset=lp.auto), ...]
    program = lp.make_kernel("{[i]: 0<=i<n}", "calls[i] = calls[i] + 1\nout[i] = 7", arguments)
    calls = cla.zeros(queue, 3, np.float64)
    with kg.run_loopy_kernels(way):
        results = [program(queue, calls=calls[1:])[1] for _ in range(3)]
    assert [[out.get().tolist() for out in outputs] for outputs in results] == [[[7, 7]]] * 3
    assert calls.get().tolist() == [0, 3, 3]


def test_c_text_does_not_get_a_shifted_pointer(queue):
    write = lp.CInstruction([], "a[3] = 1;", assignees="a[0]")
    program = lp.make_kernel("{:}", [write], [lp.GlobalArg("a", np.float64, shape=4, offset=3, is_input=True)])
    with kg.run_loopy_kernels(), pytest.raises(lp.LoopyError, match="to a C instruction at the offset 3"):
        program(queue, a=cla.zeros(queue, 7, np.float64)[3:])
