"""The CUDA runtime: against a stand-in for the driver, and with `--gpu`, beside other libraries."""

import numpy as np
import pytest
from support import assert_same, error_of, random

import kernelgen as kg
from kernelgen.codegen.placement import device
from kernelgen.runtime import cuda_driver


@pytest.fixture
def cupy(request):
    if not request.config.getoption("--gpu"):
        pytest.skip("needs a GPU")
    return pytest.importorskip("cupy")


def increment(**options):
    knl = kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = x[i,j] + 1")
    return kg.compile(
        kg.split_iname(kg.tag_inames(knl, "i:g.1"), "j", 32, outer_tag="g.0", inner_tag="l.0"), "cuda", **options
    )


def test_foreign_arrays_are_used_in_place(double):
    values = random(6, 7)
    x, y = double.ForeignArray(values, np.s_[::-2, 1::3]), double.ForeignArray(np.zeros((3, 2)))
    assert increment()(x=x, y=y) is y
    assert_same(y.values, values[::-2, 1::3] + 1)
    assert_same(increment()(x=x, y=x).values, y.values)
    assert not double.contexts


def test_foreign_arrays_that_cannot_be_used(double, monkeypatch):
    function, x, y = increment(), *(double.ForeignArray(np.zeros((2, 2))) for _ in range(2))
    read_only = double.ForeignArray(np.zeros((2, 2)), data=(int(y.block), True))
    assert "read-only" in error_of(function, x=x, y=read_only)
    assert "byte order" in error_of(function, x=double.ForeignArray(np.zeros((2, 2), ">f8")))
    shifted = double.ForeignArray(np.zeros((1, 2)), data=(int(x.block) + 4, False))
    assert "not aligned to 8 bytes" in error_of(function, x=shifted)
    monkeypatch.setattr(cuda_driver, "device_of", lambda pointer: int(pointer == int(y.block)))
    assert "different devices" in error_of(function, x=x, y=y)
    assert not double.contexts


def test_the_stand_in_notices_a_missing_barrier(double, monkeypatch):
    monkeypatch.setenv("KERNELGEN_NO_CACHE", "1")
    monkeypatch.setattr(device, "insert_barriers", lambda body, *_: tuple(body))
    knl = kg.tag_inames(kg.make_kernel("{[i]: 0<=i<8}", "<>t[i] = x[i]\ny[i] = t[7-i]"), "i:l.0")
    with pytest.raises(AssertionError, match="order of the threads"):
        kg.compile(knl, "cuda")(x=random(8))


def test_an_array_that_lanes_exchange_is_not_restricted():
    knl = kg.make_kernel("{[i,j]: 0<=i,j<n}", "d[i] = d[i] + 1\nc[i,j] = d[i]*a[i,j]")
    knl = kg.add_dtypes(kg.tag_inames(knl, "i:g.0"), {"a,d": np.float32})
    assert "float *__restrict__ d" in kg.emit(knl, "cuda").code
    code = kg.emit(kg.tag_inames(knl, "j:l.0"), "cuda").code
    assert "float *d" in code
    assert "float *__restrict__ a" in code


def test_cupy_arrays_stay_on_the_device_with_any_strides(cupy):
    function, x = increment(), cupy.asarray(random(40, 50))
    for view in (x, x.T, x[::-2, 3::3], x[:0]):
        y = function(x=view)
        assert isinstance(y, cupy.ndarray)
        assert_same(y.get(), view.get() + 1)
    expected = x.get() + 1
    assert function(x=x, y=x) is x
    assert_same(x.get(), expected)
    assert "overlap" in error_of(function, x=x[1:], y=x[:-1])


def test_torch_and_pycuda_arrays(cupy):
    torch, driver = pytest.importorskip("torch"), pytest.importorskip("pycuda.driver")
    function, x = increment(), random(5, 7)
    assert_same(function(x=torch.asarray(x).cuda()).cpu().numpy(), x + 1)
    driver.Device(0).retain_primary_context().push()
    try:
        assert_same(function(x=pytest.importorskip("pycuda.gpuarray").to_gpu(x)).get(), x + 1)
        assert_same(increment(stream=driver.Stream())(x=x), x + 1)
    finally:
        driver.Context.pop()


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_function_runs_in_order_with_a_librarys_side_stream(cupy, library):
    @kg.jit
    def doubled(x):
        return 2 * x

    module = pytest.importorskip(library)
    if library == "cupy":
        stream, placed = cupy.cuda.Stream(non_blocking=True), {}
    else:
        stream, placed = module.cuda.stream(module.cuda.Stream()), {"device": "cuda"}
    with stream:
        x = module.zeros(2**26, dtype=module.float64, **placed)
        for _ in range(20):
            x = doubled(x + 1)
        assert float(x.min()) == float(x.max()) == 2**21 - 2


def test_a_producers_stream_is_waited_for(cupy):
    function = increment()
    function(x=cupy.zeros((2, 2)))
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros((8000, 8000))
        for _ in range(50):
            x += 1
        assert float(function(x=x).min()) == 51


def test_more_groups_than_the_second_axis_allows(compiled_target):
    knl = kg.tag_inames(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] + 1"), "i:g.1")
    x = random(70_000)
    assert_same(kg.compile(knl, compiled_target)(x=x), x + 1)
    mirror = kg.make_kernel("{[e,i]: 0<=e<n and 0<=i<2}", "<>t[i] = x[e,i]; y[e,i] = t[1-i]")
    x = random(65_540, 2)
    assert_same(kg.compile(kg.tag_inames(mirror, "e:g.2, i:l.0"), compiled_target)(x=x), x[:, ::-1])


def test_more_parallel_loops_than_axes(compiled_target):
    knl = kg.make_kernel("{[a,b,c,d,e]: 0<=a,b,c,d,e<n}", "y[a,b,c,d,e] = x[e,d,c,b,a]")
    knl = kg.tag_inames(knl, "a:g.3, b:g.2, c:g.1, d:g.0, e:g.4")
    assert_same(kg.compile(knl, compiled_target)(x=random(3, 3, 3, 3, 3)), random(3, 3, 3, 3, 3).T)


def test_an_array_past_2_to_the_31(cupy):
    knl = kg.split_iname(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] + 1"), "i", 256, outer_tag="g.0", inner_tag="l.0")
    y = kg.compile(knl, "cuda")(x=cupy.zeros(2**31 + 77, np.int8))
    assert (int(y.min()), int(y.max())) == (1, 1)


def test_calls_leak_no_device_memory(cupy):
    knl = kg.split_iname(kg.make_kernel("{[i]: 0<=i<n}", "s = sum(i, x[i])"), "i", 64, outer_tag="g.0", inner_tag="l.0")
    function, x = kg.compile(knl, "cuda"), cupy.ones(10**4)
    losses = []
    for _ in range(9):
        free = cupy.cuda.runtime.memGetInfo()[0]
        for _ in range(10_000):
            s = function(x=x)
        assert float(s) == 10**4
        losses.append(free - cupy.cuda.runtime.memGetInfo()[0])
    # Other processes take memory now and then, but a leak takes some in each round.
    assert np.median(losses) < 2**20
