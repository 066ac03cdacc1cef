"""Emitted files in a host's build: versions for several CPUs, a running team of threads, and a workspace."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import command, failure_of, require_tool, run_opencl_program

HERE = Path(__file__).parent
STRICT = ["-std=c11", "-O1", "-Wall", "-Wextra", "-Werror"]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has versions")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def run(*words):
    require_tool(words[0])
    environment = os.environ | {"OMP_NUM_THREADS": "3", "OMP_WAIT_POLICY": "passive"}
    done = subprocess.run(words, capture_output=True, text=True, env=environment, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    command(f"emit {HERE}/builds.py --cpu haswell --cpu x86-64-v4 --team --workspace --prefix my_ -o {folder}")
    return folder


@on_x86
@pytest.mark.parametrize("compiler", ["gcc -fsanitize=address", "clang"])
def test_versions_team_and_workspace_together(everything, compiler):
    sources = everything / "builds.c", HERE / "in_a_host.c"
    run(
        *compiler.split(),
        *STRICT,
        "-fopenmp",
        f"-I{everything}",
        "-DTEAM",
        "-DWORKSPACE",
        "-DVERSIONS",
        *sources,
        "-lm",
    )
    flags = Path("/proc/cpuinfo").read_text().split()
    assert run("./a.out") == ("x86-64-v4" if "avx512dq" in flags else "haswell" if "avx2" in flags else "x86-64")
    assert not re.search(r"alloc|free\(", sources[0].read_text())
    # The loops that threads share have the version's instructions too.
    functions = run("objdump", "-d", "a.out").split("\n\n")
    for version, register in (("haswell", "ymm"), ("x86_64_v4", "zmm")):
        assert any(register in text for text in functions if re.match(rf"\w+ <kg_on_{version}_multiply_loop", text))


def test_a_team_needs_openmp_in_the_file():
    Path("k.py").write_text('import kernelgen as kg\nmore = kg.make_kernel("{[i]: 0<=i<n}", "x[i] = x[i] + 1")')
    Path("main.c").write_text("""#include "k.h"
int main(void) {
  double x = 0;
  int sum = more(1, &x);
  #pragma omp parallel num_threads(2) reduction(+: sum)
  sum += more(1, &x);
  return !(x == 1 && sum == 2 + 2);
}""")
    command("emit k.py --dtype x=float64 --auto --team")
    assert "Returns 2 if a team of threads calls it, but it was built without OpenMP" in Path("k.h").read_text()
    run("gcc", *STRICT, "-c", "k.c")
    run("gcc", "-fopenmp", "main.c", "k.o")
    run("./a.out")


BY_WIDTH = """import kernelgen as kg
from widths import LANES
fill = kg.make_kernel("{[i]: 0<=i<n}", f"y[i] = {LANES} + 2*x[k[i]]",
                      [kg.GlobalArg("x", float, "4"), kg.GlobalArg("k", "i4", "n"), ...])
if LANES > 16:
    fill = kg.assume(fill, "n >= 2")
fill = kg.auto_schedule(fill)
"""
PRINT_CHOICE = """#include <stdio.h>
#include "k.h"
int main(void) {
  double x[4] = {0}, y[99];
  int k[99] = {0};
  const int status = fill(x, k, 99, y), small = fill(x, k, 1, y);
  k[50] = 4;
  printf("%s %g %d %d %d", k_cpu(), y[0], status, small, fill(x, k, 99, y));
}"""


@on_x86
def test_each_cpu_gets_its_version():
    Path("widths.py").write_text("import kernelgen as kg\nLANES = kg.vector_bytes()")
    Path("k.py").write_text(BY_WIDTH)
    Path("main.c").write_text(PRINT_CHOICE)
    command("emit k.py --cpu skylake-avx512,haswell,znver2")
    header = Path("k.h").read_text()
    too_small = re.search(r"Returns (\d+) if .*assumes", header)[1]
    run("gcc", *STRICT, "-O3", "k.c", "main.c")
    for model, expected in {
        "qemu64": "x86-64 16 0 0",
        "SandyBridge": "x86-64 16 0 0",
        "Haswell": f"haswell 32 0 {too_small}",
        "Haswell,-fma": "x86-64 16 0 0",
        "EPYC-Rome": f"znver2 32 0 {too_small}",
    }.items():
        printed, _, outside = run("qemu-x86_64", "-cpu", model, "a.out").rpartition(" ")
        assert printed == expected
        assert re.search(f"Returns {outside} if .* out of bounds", header)


def test_flags_notes_and_mistakes(capsys):
    Path("k.py").write_text('import kernelgen as kg\nf = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = i")')
    command("flags --cpu haswell,znver4")
    assert "-march" not in capsys.readouterr().out
    command("emit k.py")
    assert "may not run on another CPU" in capsys.readouterr().err
    assert "tuned for the machine that emitted it" in Path("k.c").read_text()
    command("emit k.py --cpu haswell")
    assert not capsys.readouterr().err
    assert "native cannot be one of several" in failure_of("emit k.py --cpu native,haswell")
    assert "neoverse-n1 is Arm's" in failure_of("emit k.py --cpu neoverse-n1,haswell")
    assert "Did you mean 'znver3'" in failure_of("flags --cpu haswell,znver33")
    assert "--team is for the target c" in failure_of("emit k.py --team --target cuda")
    for more, options, said in (
        ("f_workspace_bytes = f.copy(name='f_workspace_bytes')", "--workspace", "the size of f's workspace"),
        ("if kg.vector_bytes() > 16: g = f.copy(name='g')", "--cpu haswell,x86-64", "some of the CPUs only"),
        ("if kg.vector_bytes() > 16: f = kg.add_dtypes(f, {'y': 'f4'})", "--cpu haswell,x86-64", "no one signature"),
    ):
        Path("more.py").write_text(f"{Path('k.py').read_text()}\n{more}")
        assert said in failure_of(f"emit more.py {options}")


# A temporary, a table that is too large for constant memory, a check, and a number as the result.
ON_DEVICES = """import numpy as np
import kernelgen as kg
_table = kg.TemporaryVariable("t", initializer=np.arange(9000.0), read_only=True)
look_up = kg.make_kernel("{[i]: 0<=i<n<=9000}", "x[i] = t[i]", [kg.GlobalArg("x", float, "n"), _table, ...])

@kg.jit("float64(float64[:], int64)")
def smooth(x, k):
    x[1:-1] = x[:-2] * x[2:]
    return x[k]
"""
USE_WORKSPACE = """
  const int64_t bytes = smooth_workspace_bytes(7, 99), table_bytes = look_up_workspace_bytes(99);
  double found = 0;
  if (bytes < 97 * 8 || look_up(ON, x, 99, room, table_bytes)) return 1;
  if (smooth(ON, x, 7, 99, &found, room, bytes - 1) != 1 || smooth(ON, x, 7, 99, &found, 0, bytes) != 1) return 2;
  if (smooth(ON, x, 7, 99, &found, room, bytes) || found != 6 * 8) return 3;
  return smooth(ON, x, 99, 99, &found, room, smooth_workspace_bytes(99, 99)) == 3 ? 0 : 4;
}"""


def test_a_workspace_on_opencl(tmp_path):
    Path("k.py").write_text(ON_DEVICES)
    command("emit k.py --auto --workspace --target opencl")
    assert "clCreateBuffer" not in Path("k_host.c").read_text()
    opening = """#include "k.h"
#define ON queue, program
int main(void) {
  cl_platform_id platform;
  cl_device_id device;
  cl_int error;
  if (clGetPlatformIDs(1, &platform, NULL) || clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL)) return 9;
  cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, &error);
  cl_command_queue queue = clCreateCommandQueue(context, device, 0, &error);
  cl_program program = k_build(context, device, &error);
  cl_mem x = clCreateBuffer(context, CL_MEM_READ_WRITE, 99 * 8, NULL, &error);
  cl_mem room = clCreateBuffer(context, CL_MEM_READ_WRITE, (size_t)look_up_workspace_bytes(99), NULL, &error);
  if (look_up(ON, x, 99, x, 1 << 20) != CL_INVALID_VALUE) return 8;"""
    Path("main.c").write_text(opening + USE_WORKSPACE)
    run_opencl_program(tmp_path, "main.c", "k_host.c")


def test_a_workspace_on_cuda():
    """It runs on the CPU, behind a stand-in for the CUDA runtime."""
    Path("k.py").write_text(ON_DEVICES)
    command("emit k.py --auto --workspace --target cuda")
    assert not re.search("cudaMalloc|cudaFree", Path("k.cu").read_text())
    opening = '#include "k.h"\n#define ON 0\nint main() {\n  static double x[99];\n  static char all[9999];'
    Path("main.cu").write_text(f"{opening}\n  char *room = all + 3;{USE_WORKSPACE}")
    run("g++", "-std=c++17", "-w", f"-I{HERE}", "-xc++", "k.cu", "main.cu")
    run("./a.out")
