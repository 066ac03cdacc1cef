"""The C runtime: compilers, threads and processes."""

import threading

import numpy as np
from support import error_of, run_python

import kernelgen as kg

DOUBLE = """
knl = kg.split_iname(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]"), "i", 4, outer_tag="g.0")
double = kg.compile(knl)
print(double(x=np.arange(9)).sum())
"""


def test_a_missing_or_failing_compiler(monkeypatch, tmp_path):
    knl = kg.make_kernel("{:}", "y = 1234")
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "apt install gcc" in error_of(kg.compile, knl)
    monkeypatch.setenv("CC", "false")
    assert "failed with status 1" in error_of(kg.compile, knl)
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no C compiler" in error_of(kg.compile, knl)


def test_missing_devices_say_what_to_install():
    script = """
    for target in ("opencl", "cuda"):
        try:
            kg.compile(kg.make_kernel("{:}", "y = 1"), target)
        except kg.ToolchainError as error:
            print(error)
    """
    printed = run_python(script, PYOPENCL_CTX="no such platform", CUDA_VISIBLE_DEVICES="")
    assert "apt install pocl-opencl-icd" in printed
    assert "install its driver" in printed


def test_importing_loads_no_driver():
    assert run_python("import sys; print({'pyopencl', 'pycuda'} & set(sys.modules))") == "set()\n"


def test_debug_prints_the_passes(monkeypatch, capsys):
    monkeypatch.setenv("KERNELGEN_DEBUG", "1")
    kg.emit(kg.make_kernel("{:}", "y = 1"))
    printed = capsys.readouterr().err
    assert all(stage in printed for stage in ("check_tree", "vectorize", " ms"))


def test_a_kernel_runs_without_the_gil():
    function = kg.compile(kg.make_kernel("{[i]: 0<=i<n}", "done[i] = 2 + sin(i)"))
    function(done=np.zeros(1))
    done = np.zeros(10_000_000)
    worker = threading.Thread(target=lambda: function(done=done))
    worker.start()
    # With the GIL held, this thread could never see the kernel half-way.
    is_half_way = False
    while worker.is_alive() and not is_half_way:
        is_half_way = done[0] != 0 and done[-1] == 0
    worker.join()
    assert is_half_way


def test_group_loops_are_threads_and_survive_a_fork():
    script = f"""
{DOUBLE}
import multiprocessing, os
print(len(os.listdir("/proc/self/task")) >= 5 if os.path.exists("/proc") else True)
child = multiprocessing.get_context("fork").Process(target=lambda: print(double(x=np.arange(9)).sum(), flush=True))
child.start()
child.join(60)
child.kill()
"""
    assert run_python(script, OMP_NUM_THREADS="5", OPENBLAS_NUM_THREADS="1", PYTHONUNBUFFERED="1").split() == [
        "72",
        "True",
        "72",
    ]


def test_a_parallel_sum_does_not_depend_on_the_threads():
    script = """
    knl = kg.tag_inames(kg.make_kernel("{[i]: 0<=i<n}", "s = sum(i, x[i])"), "i:g.0")
    print(kg.compile(knl)(x=np.random.default_rng(0).random(100_000)).item().hex())
    """
    assert run_python(script, OMP_NUM_THREADS="1") == run_python(script, OMP_NUM_THREADS="3")


def test_a_temporary_that_cannot_be_allocated():
    knl = kg.make_kernel("{[i,j,k,l]: 0<=i,j,k,l<n}", "<>t[i,j] = i\ns[0] = sum((k,l), t[k,l])")
    s = np.array([7])
    assert "cannot allocate" in error_of(kg.compile(knl), n=2**40, s=s)
    assert s == 7


def test_indices_past_2_to_the_31():
    # Only the pages that are touched take memory.
    knl = kg.make_kernel("{[i]: n-3<=i<n}", "x[i,1] = 1", [kg.GlobalArg("x", shape="n,4"), kg.ValueArg("n", np.int32)])
    x = np.zeros((2**29 + 5, 4), np.int8)
    assert kg.compile(knl)(x=x)[-4:, 1].tolist() == [0, 1, 1, 1]
