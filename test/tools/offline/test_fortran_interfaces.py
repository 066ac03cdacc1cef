"""`--fortran-interfaces`: procedures that take arrays with their shapes."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import command, failure_of, require_tool

KERNELS = """import numpy as np
import kernelgen as kg

def _typed(knl, names="x,y"):
    return kg.add_dtypes(knl, {names: float})

pairs = _typed(kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = x[i,j] + x[i,j+1]"))
halo = [kg.GlobalArg("x", float, "low-1:high+1, 5:6", order="F"), kg.ValueArg("low,high", np.int32)]
halo = kg.make_kernel("{[i]: low<=i<=high}", "x[i,6] = i", halo)
strided = [kg.GlobalArg("x", float, "n", strides="step"), kg.ValueArg("n,step", np.int32)]
strided = kg.make_kernel("{[i]: 0<=i<n}", "x[i] = 7", strided)

@kg.jit(["float32(float32[:], float32[:])", "float64(float64[:], float64[:])"])
def inner(a, b):
    if len(a) != len(b):
        raise ValueError("it's \\\\ \\"wrong\\" \\u00e9")
    return (a * b).sum()

@kg.jit("(float64[:], int64)")
def chunks(a, length):
    sums = np.zeros(len(a) // length)
    for k in range(len(sums)):
        sums[k] = a[k * length : (k + 1) * length].sum()
    return sums, len(sums)

@kg.jit(["void(float64[:, ::1])", "void(float64[::1, :])"])
def mark(a):
    a[0, 1] = 1
"""
MAIN = """program main
  use, intrinsic :: iso_c_binding
  use k
  implicit none
  real(8) :: x(4, 2), y(3, 2), wide(6, 2), h(-3:3, 5:6), line(7), sums(2)
  integer(c_int64_t) :: count, length
  integer :: i, status
  x = reshape([(i, i = 1, 8)], shape(x))
  call in_a_pure_one(x, y)
  if (any(y /= x(:3, :) + x(2:, :))) stop 1
  wide = 0
  call pairs(x, wide(::2, :))
  if (any(wide(::2, :) /= y) .or. any(wide(2::2, :) /= 0)) stop 2
  call pairs(x, wide, status)
  if (status == 0 .or. any(wide(2::2, :) /= 0)) stop 3
  call pairs(x(:, :0), y(:, :0), status)
  if (status /= 0) stop 4
  h = 0
  call halo(h, low=-2)
  if (any(h(:, 6) /= [0, -2, -1, 0, 1, 2, 0])) stop 5
  line = 1
  call strided(line, 3, 3)
  call strided(line, 4, 3, status)
  if (status == 0 .or. any(line /= [7, 1, 1, 7, 1, 1, 7])) stop 6
  if (inner([1., 2.], [3., 4.]) /= 11 .or. kind(inner(line, line)) /= 8) stop 7
  call chunks(line, 3_c_int64_t, sums, count)
  if (count /= 2 .or. any(sums /= 9)) stop 8
  do length = 0, 2
    call chunks(line, length, sums, count, status)
    if (status == 0) stop 9
  end do
  y = 0
  call mark_c(y)
  call mark_f(y)
  if (y(2, 1) + y(1, 2) /= 2) stop 10
  if (command_argument_count() == 1) call pairs(x, wide)
  if (command_argument_count() == 2) print *, inner(line, sums)
contains
  pure subroutine in_a_pure_one(x, y)
    real(8), intent(in) :: x(:, :)
    real(8), intent(out) :: y(:, :)
    call pairs(x, y)
  end subroutine
end program
"""
IN_A_TEAM = """program main
  use, intrinsic :: iso_c_binding
  use k
  implicit none
  real(8) :: x(100000), total
  integer(c_int8_t), allocatable :: room(:)
  integer :: status
  x = 1
  !$omp parallel num_threads(3) private(total, status)
  !$omp single
  allocate(room(twice_workspace_bytes(x)))
  !$omp end single
  total = twice(x, room)
  if (total /= 2 * size(x) - 1) stop 1
  total = twice(x(::2), room, status)
  if (status < 2) stop 2
  total = twice(x, room(2:), status)
  if (status /= 1) stop 3
  !$omp end parallel
  if (any(x(2:) /= 2)) stop 4
end program
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    require_tool("gfortran")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def build(main):
    Path("main.f90").write_text(main)
    strict = ["-fopenmp", "-Wall", "-Wextra", "-Werror", "-c"]
    subprocess.run(["gcc", "-std=c11", *strict, "k.c", "-o", "c.o"], check=True)
    subprocess.run(["gfortran", "-std=f2018", *strict, "k.f90"], check=True)
    subprocess.run(["gfortran", "-fopenmp", "main.f90", "k.o", "c.o"], check=True)


def test_shapes_generic_names_and_pure():
    Path("k.py").write_text(KERNELS)
    command("emit k.py --fortran-interfaces")
    assert "x(low - 1:, 5:)" in Path("k.f90").read_text()
    assert "bounds (low - 1:high + 1, 5:6), Fortran order" in Path("k.h").read_text()
    build(MAIN)
    subprocess.run(["./a.out"], check=True)
    for arguments, said in ((["1"], "pairs: y does not have the shape"), (["1", "2"], "raise ValueError")):
        stopped = subprocess.run(["./a.out", *arguments], capture_output=True, text=True)
        assert stopped.returncode
        assert said in stopped.stderr
    assert "is for the target c" in failure_of("emit k.py --fortran-interfaces --target opencl")


def test_in_a_team_with_a_workspace():
    body = "def twice(x):\n    x[1:] = x[1:] + x[:-1]\n    return x.sum()"
    Path("k.py").write_text(f'import kernelgen as kg\n@kg.jit("float64(float64[:])")\n{body}')
    command("emit k.py --fortran-interfaces --team --workspace --prefix my_")
    assert "module procedure my_" in Path("k.f90").read_text()
    build(IN_A_TEAM)
    subprocess.run(["./a.out"], check=True, timeout=60)
