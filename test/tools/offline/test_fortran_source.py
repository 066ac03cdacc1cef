"""`kernelgen emit` of a Fortran file. Each program must print what it prints when gfortran builds it alone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import random_fortran
from fortran_programs import STRICT, WARNINGS, assert_same_program, built, emitted, run
from support import command, failure_of, require_tool

import kernelgen

EXAMPLE = Path(__file__).parents[3] / "examples" / "fortran"

MODERN = """module grid
  implicit none
  private
  type, public :: field
    integer :: first = -1, last = 400
    real(8), allocatable :: values(:)
  end type
  real(8), allocatable, public :: weights(:)
  integer, public :: i
  interface twice
    module procedure twice_real, twice_integer
  end interface
  public :: blend, search, report, shifted, through
contains
  elemental real(8) function twice_real(x)
    real(8), intent(in) :: x
    twice_real = 2*x
  end function
  elemental integer function twice_integer(k)
    integer, intent(in) :: k
    twice_integer = k + k + 1
  end function
  subroutine blend(f, extra)
    type(field), intent(inout) :: f
    real(8), intent(in), optional :: extra(:)
    associate (v => f%values)
      do i = f%first, f%last
        v(i) = twice(v(i)) + weights(i) / twice(i)
      end do
    end associate
    if (present(extra)) f%values = f%values + extra
  end subroutine
  pure integer function search(x, limit) result(at)
    real(8), intent(in) :: x(0:), limit
    scan: do at = 0, ubound(x, 1)
      if (x(at) > limit) exit scan
    end do scan
  end function
  subroutine report(x, flags)
    real(8), intent(inout) :: x(:)
    logical, intent(out) :: flags(:)
    integer :: k
    real(8) :: work(size(x)), kept(size(x))
    kept = x(size(x):1:-1)
    do k = 1, 2
      work = x / k; x = work + kept; print *, x(3)
    end do
    where (x > 50)
      x = 50
    elsewhere
      x = x - maxval(x)
    end where
    flags = x < 0
  end subroutine
  subroutine shifted(n, x)
    integer, intent(inout) :: n
    real(8), intent(inout) :: x(n)
    n = n / 2
    x(n+1:) = x(:size(x)-n)
  end subroutine
  subroutine through(n, x, y)
    integer, intent(in) :: n
    real(8) :: x(n), y(n)
    integer :: k
    do k = 1, n
      y(k) = x(k) + 1
    end do
  end subroutine
end module
"""
MODERN_DRIVER = """use grid
type(field) :: f
logical :: flags(402)
real(8) :: x(402)
allocate (f%values(-1:400), weights(-5:500))
x = [(k*0.25d0, k = 1, 402)]
f%values = x; weights = 3
call blend(f); call blend(f, x)
call report(x, flags)
n = 402
call shifted(n, x)
call through(402, x, x)
print *, f%values(::50), i, search(f%values, 99d0), search(x, 1d9), x(::50), count(flags), n
"""


def test_modern_fortran(tmp_path):
    notes = assert_same_program(tmp_path, MODERN, MODERN_DRIVER + "end", flags=["-std=f2018"])
    assert "kernels.f90:46: note: a loop of report stays Fortran: it does input or output" in notes
    assert "routines with loops: 4 converted, 1 converted in part, 0 left" in notes


def test_calls_that_a_kernel_cannot_take_run_as_fortran(tmp_path):
    more = "call through(300, x, x(2)); call report(x(::2), flags(:201)); print *, x(::50)\nend"
    assert_same_program(tmp_path, MODERN, MODERN_DRIVER + more, options="", declines="these loops run as Fortran")


def test_a_message_at_run_time_has_the_letters_of_the_files_name(tmp_path):
    source = "subroutine s(n, x, y)\nreal :: x(n), y(n)\ndo i = 1, n\ny(i) = x(i) + 1\nend do\nend\n"
    driver = "real :: x(301) = 1\ncall s(300, x, x(2))\nprint *, x(2)\nend"
    assert_same_program(tmp_path, source, driver, "größe.f90", options="", declines="größe.f90:3: note")


OLD = """C     Gr\xf6\xdfe
      SUBROUTINE RELAX(N, LDA, A, B, ITER)
      IMPLICIT DOUBLE PRECISION (A-H,O-Z)
      DIMENSION A(LDA,*), B(1)
      COMMON /STATE/ OMEGA, CALLS
      DATA HALF, ZERO /0.5D0, 0.0D0/
      SQ(X) = X*X + HALF
      ITER = 0
    5 DO 10 J = 1, N
      DO 10 I = 1, N
\tIF (A(I,J) .LT. ZERO) GO TO 10
\tA(I,J) = OMEGA*SQ(A(I,J))/
\t1  (DABS(B(I)) + 1)
   10 CONTINUE
      DO 20 J = 1, N
   20 CALL AXPY(N, -HALF, A(1,J), B)
      ITER = ITER + 1
      IF (ITER - 3) 5, 30, 30
   30 CALLS = CALLS + J
      END
      SUBROUTINE AXPY(N, A, X, Y)
      DOUBLE PRECISION A, X(*), Y(*)
      DO 10 I = 1, N
   10 Y(I) = Y(I) + A*X(I)
      END
"""
OLD_DRIVER = """real(8) :: a(40, 37), b(37), omega, calls
common /state/ omega, calls
omega = 0.75; calls = 0; b = 1
a = reshape([(mod(k, 7) - 2, k = 1, 1480)], [40, 37])
call relax(37, 40, a, b, iter)
print *, a(::9, ::9), b(::9), iter, calls
end"""


def test_fortran_77_as_it_was_saved(tmp_path):
    source = OLD.replace("\n", "\r\n").encode("latin-1")
    notes = assert_same_program(tmp_path, source, OLD_DRIVER, name="old.f", flags=["-std=legacy"])
    assert "loops: 2 converted," in notes
    assert b"Gr\xf6\xdfe" in (tmp_path / "out" / "old.f").read_bytes()


TEAMS = """module teams
  implicit none
contains
  subroutine orphan(n, x, total)
    integer :: n, i
    real(8) :: x(n), total
    !$omp do
    do i = 1, n
      x(i) = x(i) + 1
      total = total + x(i)
    end do
  end subroutine
  subroutine increment(n, x)
    integer :: n, i
    real(8) :: x(n)
    !$omp do
    do i = 1, n
      x(i) = x(i) + 1
    end do
    !$omp end do nowait
  end subroutine
  subroutine owner(n, x, keys, bins)
    integer :: n, i, keys(n)
    real(8) :: x(n), bins(0:6)
    !$omp parallel private(i)
    !$omp do
    do i = 1, n
      x(i) = 2*x(i)
    end do
    if (n > 0) call increment(n, x)
    !$omp barrier
    !$omp do
    do i = 1, n
      !$omp atomic
      bins(keys(i)) = bins(keys(i)) + x(i)
    end do
    !$omp end parallel
  end subroutine
  subroutine mixed(n, x)
    !$ use omp_lib
    integer :: n, i, threads
    real(8) :: x(n)
    threads = 1
    !$omp parallel
    !$omp do
    do i = 1, n
      x(i) = x(i) + 3
    end do
    !$omp single
    !$ threads = omp_get_num_threads()
    !$omp end single
    !$omp end parallel
    !$omp parallel do
    do i = 1, n
      x(i) = x(i) + 1
      !$ x(i) = x(i) + threads
    end do
  end subroutine
end module
"""
TEAMS_DRIVER = """use teams
use omp_lib
integer, parameter :: n = 50001
real(8) :: x(n, 3), total, bins(0:6, 3)
integer :: keys(n)
call omp_set_num_threads(3)
x = 1; total = 0; bins = 0; keys = [(mod(k, 7), k = 1, n)]
!$omp parallel reduction(+: total)
call orphan(n, x, total)
!$omp end parallel
call orphan(n, x, total)
!$omp parallel do
do k = 1, 2
  call owner(n, x(:, k), keys, bins(:, k))
end do
call owner(n, x(:, 3), keys, bins(:, 3))
call mixed(n, x)
print *, sum(x, 1), total, bins
end"""


def test_teams_do_the_work_once(tmp_path):
    notes = assert_same_program(tmp_path, TEAMS, TEAMS_DRIVER, flags=["-fopenmp"])
    assert "increment stays Fortran: it is a `nowait` loop" in notes
    assert "a loop of mixed stays Fortran: it has a line that only OpenMP compiles" in notes
    assert "routines with loops: 2 converted, 1 converted in part, 1 left" in notes


GATHER = """subroutine gather(n, keys, x, y)
  integer keys(n)
  real x(n), y(n)
  do i = 1, n
    y(i) = x(keys(i))
  end do
end
"""


PITFALLS = """subroutine permute(n, x, keys)
  real(8) :: x(n)
  integer :: keys(n)
  x(abs(keys)) = x
end
subroutine keeps_original(n, x, t)
  real(8) :: x(n), t
  !$omp parallel do private(t)
  do i = 1, n
    t = 2*x(i)
    x(i) = t + 1
  end do
end
subroutine interleaved(n, x)
  real(8) :: x(n), t, third, half
  third(t) = t/3
  real(8) :: c
  half(t) = t/2
  dimension index(2)
  data seed /7./, mask /z'f'/
  index = int(advance(seed)) + mask
  do i = 1, n
    c = third(x(i))
    x(i) = c + half(x(i)) + seed + index(2)
  end do
#ifdef _OPENMP
  x(1) = 0
#endif
end
subroutine rows(m, a)
  real(8) :: a(m, m)
  do j = 1, m
    call double(m, a(j, 1), m)
  end do
end
subroutine double(n, x, step)
  real(8) :: x(*)
  integer :: step
  do i = 1, n*step, step
    x(i) = 2*x(i)
  end do
end
subroutine numbered(n, x)
  real(8) :: x(n)
  calls = 0
  call add_count(x)
  x = x + 1
contains
  impure elemental subroutine add_count(y)
    real(8), intent(inout) :: y
    calls = calls + 1
    y = y + calls
  end subroutine
end
"""
PITFALLS_DRIVER = """real(8) :: x(400), t = 5
x = [(k, k = 1, 400)]
call permute(400, x, [(k - 401, k = 1, 400)])
call keeps_original(400, x, t)
call interleaved(400, x)
call rows(20, x)
call numbered(400, x)
print '(es20.12)', x(::21), t
end
function advance(seed)
  seed = 3*seed
  advance = 1
end"""


def test_statements_that_mean_more_than_they_seem_to(tmp_path):
    flags = ["-fopenmp", "-fallow-invalid-boz"]
    notes = assert_same_program(tmp_path, PITFALLS, PITFALLS_DRIVER, name="pitfalls.F90", flags=flags)
    assert "keeps_original stays Fortran: t is private" in notes
    assert "rows stays Fortran: an element of a is passed as an array, which may leave its column" in notes
    emitted_text = (tmp_path / "out" / "pitfalls.F90").read_text()
    assert "pitfalls_permute_line4 replaces" in emitted_text and "pitfalls_interleaved_line22 replaces" in emitted_text


STRUCTURES = """module physics
  real(8) :: gravity = 9.75
  type tile
    integer :: visits = 0
    real(8), allocatable :: u(:)
  end type
  enum, bind(c)
    enumerator :: dry = 3, wet
  end enum
contains
  subroutine push(t, i)
    type(tile) :: t
    t%visits = t%visits + 1
    t%u(i) = t%u(i) + gravity*t%visits + wet
  end subroutine
end module
module steps
  use physics, only: tile, push
contains
  subroutine step(t, tiles, weights, shift)
    type(tile) :: t, tiles(:)
    real(8), optional :: weights(:), shift
    associate (u => t%u, n => size(t%u), tail => t%u(2:))
      do i = 1, n
        call push(t, i)
      end do
      print *, t%visits
      tail = tail + [(2*i, i = 2, n)]
      do k = 1, 2
        do i = 1, n
          if (present(weights)) tiles(k)%u(i) = tiles(k)%u(i)*weights(i)
          if (present(shift)) tiles(k)%u(i) = tiles(k)%u(i) + u(i) - shift
        end do
      end do
    end associate
  end subroutine
end module
"""
STRUCTURES_DRIVER = """use steps
type(tile) :: t, tiles(2)
real(8) :: w(301)
w = [(k, k = 1, 301)]
t%u = w; tiles = t
call step(t, tiles); call step(t, tiles, w); call step(t, tiles, shift=2d0); call step(t, tiles, w, 3d0)
print *, t%u(::60), tiles(1)%u(::60), tiles(2)%u(::60)
end"""


def test_derived_types_associate_names_and_optional_arguments(tmp_path):
    assert_same_program(tmp_path, STRUCTURES, STRUCTURES_DRIVER, options="", flags=["-std=f2018"])
    # Two loops, and the last one for the three combinations of arguments in which it does anything.
    assert (tmp_path / "out" / "kernels.f90").read_text().count("call kg_run") == 5


def test_a_call_with_little_work_stays_in_fortran(tmp_path):
    source = """subroutine s(n, x, y)
real(8) :: x(n), y(n)
y = y + x
print *, y(1)
end"""
    (tmp_path / "short.f90").write_text(source)
    emitted(tmp_path, "short.f90", always_calls=False)
    for n, calls_c in [(30, False), (3000, True)]:
        # The arrays overlap, which the C reports if it is called.
        done = run(built(tmp_path, "short.f90", f"real(8) :: x(4000) = 1; call s({n}, x(2), x); end"), "./a.out")
        assert float(done.stdout) == 2
        assert ("overlaps" in done.stderr) == calls_c


def test_a_bad_index_stops_the_program_at_its_line(tmp_path):
    (tmp_path / "gather.f90").write_text(GATHER)
    emitted(tmp_path, "gather.f90")
    driver = "real :: x(3) = 0, y(3)\ncall gather(3, [1, 4, 2], x, y)\nend"
    done = subprocess.run(["./a.out"], cwd=built(tmp_path, "gather.f90", driver), capture_output=True, text=True)
    assert done.returncode
    assert done.stderr == "gather.f90:5: error: subscript 1 of x is out of bounds\n"


def test_a_fixed_size_is_tested(tmp_path):
    driver = """real :: x(300) = 2, y(300)
    do n = 299, 300
      call gather(n, [(k, k = 1, n)], x, y)
      print *, sum(y(:n))
    end do
    end"""
    assert_same_program(tmp_path, GATHER, driver, options="--fix n=300", declines="a fixed size has another value")


def test_whole_routines_for_callers_in_c(tmp_path, capsys):
    (tmp_path / "gather.f90").write_text(GATHER + "subroutine hello\nprint *, 1\nend\n")
    command(f"emit {tmp_path}/gather.f90 --auto -o {tmp_path}")
    assert "gather.f90:9: note: hello is no kernel: it does input or output" in capsys.readouterr().err
    main = "int main(void) { float y[2]; return gather(2, (int[]){2, 1}, (float[]){3, 4}, y) || y[0] != 4; }"
    (tmp_path / "main.c").write_text(f'#include "gather.h"\n{main}')
    run(tmp_path, "gcc", *WARNINGS, "main.c", "gather.c", "-lm")
    run(tmp_path, "./a.out")
    assert "hello is no kernel" in failure_of(f"emit {tmp_path}/gather.f90 -k HELLO -o {tmp_path}")


def test_the_source_is_never_replaced(tmp_path):
    (tmp_path / "gather.f90").write_text(GATHER)
    assert "will not replace it" in failure_of(f"emit {tmp_path}/gather.f90 --fortran -o {tmp_path}")
    assert [path.name for path in tmp_path.iterdir()] == ["gather.f90"]


def test_a_jitted_function_without_a_signature_is_named(tmp_path, capsys):
    text = 'import kernelgen as kg\n@kg.jit\ndef loose(x): return x\n@kg.jit("int64(int64)")\ndef typed(x): return x\n'
    (tmp_path / "two.py").write_text(text)
    command(f"emit {tmp_path}/two.py -o {tmp_path}")
    assert "two.py:3: note: loose is left out, since it has no signature" in capsys.readouterr().err


@pytest.mark.parametrize("seed", [3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (4, 5, 6))])
def test_random_programs_agree_with_gfortran(seed, tmp_path):
    assert random_fortran.check(seed, "emitted", tmp_path) == []


@pytest.mark.slow
def test_cmake_builds_the_example_for_two_cpus_and_two_precisions(tmp_path):
    require_tool("cmake")
    require_tool("gfortran")
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    folder, executable = Path(kernelgen.__file__).with_name("cmake"), Path(sys.executable).with_name("kernelgen")
    run(tmp_path, "cmake", "-S.", "-Bbuild", f"-Dkernelgen_DIR={folder}", f"-DKERNELGEN_EXECUTABLE={executable}")
    run(tmp_path, "cmake", "--build", "build")
    for size, name in (4, "single"), (8, "double"):
        macros = f"-DBYTES={size}", f"-DMODULE_NAME=water_{name}"
        run(tmp_path, "gfortran", *STRICT, *macros, "-c", "shallow_water.F90", "-o", f"{name}.o")
    run(tmp_path, "gfortran", "main.f90", "single.o", "double.o")
    done = run(tmp_path, "build/main")
    assert (done.stdout, done.stderr) == (run(tmp_path, "./a.out").stdout, "")
    if os.uname().machine == "x86_64":
        assert "versions for znver4, haswell" in (tmp_path / "build/single_kernelgen/shallow_water.c").read_text()
