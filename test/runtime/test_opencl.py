"""The OpenCL runtime, and generated barriers under Oclgrind's race check."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, error_of, random, require_tool, run_python

import kernelgen as kg

RACES = """
import os
import random, collections
from differential import try_case
from kernelgen.codegen.placement import device

if os.environ["BARRIERS"] == "none":
    device.insert_barriers = lambda body, *_: tuple(body)
knl = kg.make_kernel("{[i,j,k]: 0<=i,j,k<n}", "c[i,j] = sum(k, a[i,k]*b[k,j])")
knl = kg.tag_inames(kg.tile(knl, "i,j", 4), "i_outer:g.1, j_outer:g.0, i_inner:l.1, j_inner:l.0")
knl = kg.add_prefetch(kg.split_iname(knl, "k", 4), "a", "i_inner,k_inner", default_tag="l.auto")
knl = kg.add_prefetch(knl, "b", "j_inner,k_inner", default_tag="l.auto")
a = np.arange(100.0).reshape(10, 10)
print(np.array_equal(kg.compile(knl, "opencl")(a=a, b=a), a @ a))
knl = kg.split_iname(kg.make_kernel("{[i]: 0<=i<n}", "s = sum(i, x[i])"), "i", 12, outer_tag="g.0", inner_tag="l.0")
print(kg.compile(knl, "opencl")(x=a.ravel()) == a.sum())
if os.environ["BARRIERS"] == "all":
    for seed in range(100, 112):
        try_case(random.Random(seed), "opencl", collections.Counter())
"""


@pytest.fixture
def under_oclgrind(cl, tmp_path):
    """Runs a script, and gives what it printed and Oclgrind's log. Oclgrind exits with 0 whatever it finds."""
    is_listed = any("Oclgrind" in platform.name for platform in cl.get_platforms())
    if not is_listed:
        require_tool("oclgrind")
    log = tmp_path / "log"
    settings = {"OCLGRIND_DATA_RACES": "1", "OCLGRIND_LOG": str(log)}

    def run(script, **environment):
        launcher = [] if is_listed else ["oclgrind"]
        return run_python(script, launcher, PYOPENCL_CTX="oclgrind", **settings, **environment), log.read_text()

    return run


@pytest.mark.parametrize("barriers", ["all", "none"])
@pytest.mark.slow
def test_oclgrind_finds_races_only_without_the_barriers(under_oclgrind, barriers):
    printed, log = under_oclgrind(RACES, KERNELGEN_NO_CACHE="1", BARRIERS=barriers)
    if barriers == "all":
        assert (printed.split(), log) == (["True", "True"], "")
    else:
        assert "data race" in log


def test_the_isl_in_a_preloaded_llvm_is_not_used():
    require_tool("oclgrind")
    script = "import islpy; print(islpy.isl_version())"
    assert run_python(script, ["oclgrind"]) == run_python(script)


@pytest.mark.slow
def test_the_conformance_tests_have_no_race(under_oclgrind):
    parts = (
        "examples/test_applications.py",
        "legality",
        "codegen/test_unwritten_temporaries.py",
        "frontend/dsl",
        "transform",
        "codegen/test_vectors.py",
        "autoschedule/test_kernels.py",
        "autoschedule/test_irregular_kernels.py",
    )
    words = [
        "-q",
        "-p",
        "no:cacheprovider",
        "--targets",
        "opencl",
        "-k",
        "opencl and not test_differential and not test_planted_bugs",
    ]
    words += [str(Path(__file__).parent.parent / part) for part in parts]
    printed, log = under_oclgrind(f"import pytest\npytest.main({words!r})")
    assert re.fullmatch(r"\d{3,} passed, \d+ deselected in .*", printed.splitlines()[-1]), printed
    assert log == ""


def increment():
    knl = kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = x[i,j] + 1")
    return kg.compile(kg.tag_inames(knl, "i:g.0"), "opencl")


def new_queue(cl):
    return cl.CommandQueue(cl.Context([increment().executable.own_queue.device]))


def test_device_arrays_bring_their_queue_and_stay_there(cl):
    function, queue, x = increment(), new_queue(cl), random(6, 7)
    resident = cl.array.to_device(queue, x)
    for view in (np.s_[:], np.s_[2:], np.s_[::-2, 1::3]):
        y = function(x=resident[view])
        assert y.queue == queue
        assert_same(y.get(), x[view] + 1)
    assert function(x=resident, y=resident) is resident
    assert_same(resident.get(), x + 1)
    assert "overlap" in error_of(function, x=resident[1:], y=resident[:-1])
    assert "another OpenCL context" in error_of(function, x=resident, y=cl.array.to_device(new_queue(cl), x))


@pytest.mark.usefixtures("cl")
def test_what_a_device_cannot_do_comes_with_both_numbers():
    knl = kg.make_kernel("{[i,j]: 0<=i,j<2000000}", "<>t[i] = x[i]\ny[j] = t[1999999-j]")
    x = np.zeros(2_000_000)
    message = error_of(kg.compile(kg.tag_inames(knl, "i:l.0"), "opencl"), x=x)
    assert "groups of 2000000 lanes" in message
    assert "allows" in message
    message = error_of(kg.compile(kg.set_temporary_address_space(knl, "t", "local"), "opencl"), x=x)
    assert "16000000 bytes of local memory, but" in message


def test_a_repeated_call_is_checked_like_the_first(cl):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[2*i] = w*x[i]; s = sum(i, x[i]) {dup=i}")
    function, queue = kg.compile(kg.tag_inames(knl, "i:g.0, i_0:g.0"), "opencl"), new_queue(cl)
    for n, w, dtype in [(3, 2, float), (3, 5, float), (3, 0.5, np.float32), (4, 2, float), (3, 7, float)]:
        x = random(n, dtype=dtype)
        s, y = function(x=cl.array.to_device(queue, x), w=w)
        assert_same(y.get(), np.c_[w * x, 0 * x].ravel()[:-1])
        assert_same(s.get(), x.sum())
    x, y = cl.array.zeros(queue, 3, float), cl.array.zeros(queue, 5, float)
    function(x=x, y=y, w=1)
    assert "overlap" in error_of(function, x=y[:3], y=y, w=1)


def test_a_call_takes_a_queue_and_events(cl):
    function, one = increment(), new_queue(cl)
    other, gate = cl.CommandQueue(one.context), cl.UserEvent(one.context)
    x = cl.array.to_device(one, random(3, 4))
    y = function(x=x, queue=other, wait_for=[gate])
    assert y.queue is other
    assert y.events[-1].command_execution_status != cl.command_execution_status.COMPLETE
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert_same(y.get(), random(3, 4) + 1)
    assert "must be a pyopencl.CommandQueue" in error_of(function, x=x, queue=1)


def test_sub_buffers_are_checked_for_overlap(cl):
    function, queue = increment(), new_queue(cl)
    row = queue.device.mem_base_addr_align // 8
    whole = cl.array.zeros(queue, (3, row), np.uint8)

    def rows(first):
        return cl.array.Array(queue, (2, row), np.uint8, data=whole.base_data.get_sub_region(first * row, 2 * row))

    function(x=rows(0), y=cl.array.empty_like(rows(0)))
    assert "overlap" in error_of(function, x=rows(0), y=rows(1))
    assert "overlap" in error_of(function, x=whole[:2], y=rows(1))
    assert (function(x=rows(1), y=rows(1)).get() == 1).all()


def test_none_counts_as_not_passed_in_a_repeated_call(cl):
    knl, queue = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] + 1"), new_queue(cl)
    for _ in range(2):
        _, (y,) = knl(queue, x=cl.array.zeros(queue, 2, float), n=None)
        assert y.get().tolist() == [1, 1]


LEAKS = """
import gc, resource, pyopencl.array
knl = kg.split_iname(kg.make_kernel("{[i]: 0<=i<n}", "s = sum(i, x[i])"), "i", 2, outer_tag="g.0")
function = kg.compile(knl, "opencl")
x = pyopencl.array.to_device(function.executable.own_queue, np.ones(4))
for calls in (CALLS // 10, CALLS):
    for call in range(calls):
        s = function(x=x)
        if call % 100 == 0:
            assert s.get() == function(x=np.ones(1 + call % 7)) * 4 / (1 + call % 7)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, len(gc.get_objects()))
"""


def test_calls_leak_nothing(cl):
    # The simulator takes a millisecond for each launch.
    calls = 1000 if "Oclgrind" in increment().executable.own_queue.device.name else 30_000
    kilobytes, objects, later_kilobytes, later_objects = map(int, run_python(f"CALLS = {calls}\n{LEAKS}").split())
    assert later_kilobytes - kilobytes < 1500
    assert later_objects - objects < 500
