"""`parse_fortran`: whole routines as kernels."""

import numpy as np
import pytest
import random_fortran
from support import SIZES, assert_same, error_of, random

import kernelgen as kg

HEAT = """
subroutine heat(nx, ny, u, v, rate)
  implicit none
  integer, intent(in) :: nx, ny
  real(8), intent(in) :: u(0:nx+1, 0:ny+1), rate
  real(8), intent(out) :: v(nx, ny)
  integer :: i, j
  do j = 1, ny
    do i = 1, nx
      v(i,j) = u(i,j) + rate*(u(i-1,j) + u(i+1,j) + u(i,j-1) + u(i,j+1) - 4*u(i,j))
    end do
  end do
end subroutine
"""


def heated(u, rate):
    return u[1:-1, 1:-1] + rate * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])


def result_of(statement, declarations, **arguments):
    kernel = kg.parse_fortran(f"subroutine s({', '.join([*arguments, 'y'])})\n{declarations}\n{statement}\nend")
    return kg.compile(kernel)(**arguments)


def test_a_routine_runs_with_a_schedule(target):
    kernel = kg.parse_fortran(HEAT)
    by_hand = kg.split_iname(kernel, "i", 8, outer_tag="g.0", inner_tag="l.0")
    for scheduled in (by_hand, kg.auto_schedule(kernel, target)):
        for n in SIZES:
            u = random(n + 2, 5)
            assert_same(kg.compile(scheduled, target)(u=u, rate=0.1), heated(u, 0.1))


def test_integer_division_truncates_and_mod_follows_the_dividend(target):
    source = """
    subroutine s(a, b, y)
      integer :: a(:), b(:), y(size(a), 5)
      y(:,1) = a/b; y(:,2) = mod(a, b); y(:,3) = modulo(a, b); y(:,4) = sign(a, b)
      do i = 1, size(a)
        y(i,5) = (i - 3)/2 + 2**(i - 3)
      end do
    end"""
    y = kg.compile(kg.parse_fortran(source), target)(a=np.int32([7, -7, 7, -7]), b=np.int32([2, 2, -2, -2]))
    assert y.T.tolist() == [[3, -3, -3, 3], [1, -1, 1, -1], [1, 1, -1, -1], [7, 7, -7, -7], [-1, 0, 1, 2]]


def test_arguments_keep_names_that_look_like_generated_ones():
    names = {"x_1": 1.0, "x": 2.0, "x_2": 3.0, "x_01": 4.0}
    y = result_of("y = [x_1, x, x_2, x_01]", "real(8) x_1, x, x_2, x_01, y(4)", **names)
    assert y.tolist() == [1, 2, 3, 4]
    kernel = kg.parse_fortran("subroutine s(t, t_now, v, v_size1)\nreal v(:), v_size1(2)\nt = t_now + v(1)\nend")
    assert list(kernel.arg_dict)[:4] == ["t", "t_now", "v", "v_size1"]


def test_a_loop_that_starts_at_one_of_many_values_sets_its_variable():
    loop = "i = 1; y = 0; do i = n/2/2/2, 6, 2; y(i) = i; end do"
    assert result_of(loop, "integer n, i, y(6)", n=16).tolist() == [0, 2, 0, 4, 0, 6]


def test_a_plain_literal_has_single_precision():
    y = result_of("y = [x*0.1, x*0.1d0, x*(1/3), x*(1./3), x*0.1_8]", "real(8) x, y(5)", x=1.0)
    assert y.tolist() == [float(np.float32(0.1)), 0.1, 0, float(np.float32(1) / 3), 0.1]


def test_an_integer_takes_the_precision_of_a_real():
    y = result_of("y = k*x", "integer k(1)\nreal x\nreal(8) y(1)", k=np.int32([2**24 + 1]), x=1.0)
    assert y == [2**24]


def test_products_and_rearrangements():
    a, x = random(5, 7), random(7)
    declarations = "real(8) a(:,:), x(:), y(size(x))"
    assert_same(result_of("y = matmul(transpose(a), matmul(a, x))", declarations, a=a, x=x), a.T @ (a @ x))
    assert_same(
        result_of("y = norm2(a, 1) + cshift(x, 2)", declarations, a=a, x=x), np.hypot.reduce(a) + np.roll(x, -2)
    )
    assert_same(result_of("y = maxval(a*spread(x, 1, size(a, 1)), 1)", declarations, a=a, x=x), (a * x).max(0))


@pytest.mark.parametrize(("function", "sign"), [("maxval", -1), ("minval", 1)])
def test_a_masked_extreme_may_be_infinite_and_is_huge_only_for_no_elements(function, sign):
    a = sign * np.array([[np.inf, 7, 3], [1, 7, 2]], order="F")
    k = np.array([[1, 0, 1], [0, 0, 1]], np.int32, order="F")
    declarations, huge = "real(8) a(:,:), y(3); integer k(:,:)", np.finfo(float).max
    by_columns = result_of(f"y = {function}(a, 1, k > 0)", declarations, a=a, k=k)
    assert list(sign * by_columns) == [np.inf, huge, 2]
    wholes = (f"{function}(a(:,1), k(:,1) > 0)", f"{function}(a, k(1,1) > 1)", f"{function}(a, k > 0)")
    assert list(sign * result_of(f"y = [{', '.join(wholes)}]", declarations, a=a, k=k)) == [np.inf, huge, 2]


def test_the_math_functions():
    x = abs(random(9)) / 2 + 0.1
    y = result_of(
        "y = log10(x) + atan2(x, 2*x) + asin(x)*tanh(x) + x**1.5d0 + x**(-7)", "real(8) x(:), y(size(x))", x=x
    )
    assert_same(y, np.log10(x) + np.arctan2(x, 2 * x) + np.arcsin(x) * np.tanh(x) + x**1.5 + x**-7.0)


def test_functions_and_the_variables_of_modules():
    program = kg.parse_fortran("""
    module constants
      integer, parameter :: dp = selected_real_kind(12)
      real(dp) :: offset
    end module
    module sums
      use constants, only: wp => dp, offset
    contains
      real(wp) function total(x)
        real(wp), intent(in) :: x(:)
        total = sum(x) + offset
      end function
      subroutine count_above(x, limit, found)
        real(wp) :: x(:), limit
        integer :: found
        found = found + count(x > limit + total(x))
      end subroutine
    end module""")
    assert kg.compile(program["total"])(x=[1.0, 2], offset=0.5) == 3.5
    assert kg.compile(program["count_above"])(x=[-4.0, 1, 2], limit=2, offset=0, found=np.array(10, np.int32)) == 11


def test_a_condition_on_data_may_keep_an_index_in_bounds():
    kernel = kg.parse_fortran("""
    subroutine s(n, has_left, x, y)
      logical has_left(n)
      real x(n), y(n)
      do i = 1, n
        if (has_left(i)) y(i) = x(i - 1)
      end do
    end""")
    x = np.float32([1, 2, 3])
    assert kg.compile(kernel)(has_left=np.int32([0, 1, 1]), x=x).tolist() == [0, 1, 2]
    assert "out of bounds" in error_of(kg.compile(kernel), has_left=np.int32([1, 1, 1]), x=x)


def test_a_temporary_that_the_caller_sees_leaves_the_loop_parallel():
    kernel = kg.parse_fortran("""
    subroutine s(a, t, i, j)
      real(8) a(:,:), t
      do j = 1, size(a, 2)
        do i = 1, size(a, 1)
          t = 2*a(i,j)
          a(i,j) = t*t
        end do
      end do
    end""")
    (outer,) = {instruction.loops[0] for instruction in kernel.instructions if instruction.loops}
    compiled, a = kg.compile(kg.tag_inames(kernel, {outer: "g.0"})), random(5, 3)
    squares, t, i, j = compiled(a=a.copy())
    assert (squares.tolist(), t, i, j) == ((4 * a * a).tolist(), 2 * a[-1, -1], 6, 4)


@pytest.mark.parametrize("directive", ["", "!$omp parallel do reduction(+: s)"])
def test_only_a_directive_lets_a_sum_be_regrouped(directive):
    kernel = kg.parse_fortran(
        f"function s(n, x)\nreal x(n)\ns = 0\n{directive}\ndo i = 1, n\ns = s + x(i)\nend do\nend"
    )
    total = kg.compile(kg.auto_schedule(kernel))(x=np.float32([2**24, *[1] * 999]))
    assert (total > 2**24) == bool(directive)


def test_a_routine_outside_the_subset_is_named():
    with pytest.warns(UserWarning, match=r"report is no kernel, because it does input or output\nFortran, line 16"):
        program = kg.parse_fortran(
            HEAT + "\nsubroutine report(x)\n  print *, x\nend\n".lstrip("\n").replace("(x)", "(x)\n")
        )
    assert program.name == "heat"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("call other(y)", "it calls other"),
        ("y = f(y)", "it calls f"),
        ("10 y = y + 1\nif (y < 3) goto 10", "goes backwards"),
        ("real(16) y\ny = 1", "real(16) is not supported"),
        ("character(4) c\nc = 'a'", "the type character"),
        ("use absent\ny = scale", "scale may come from absent"),
        ("real z(3)\nz(4) = y\ny = z(4)", "out of bounds"),
        ("equivalence (a, b)\na = 1\ny = b", "equivalence"),
        ("call s(y)", "calls itself"),
    ],
)
def test_refusals(body, reason):
    assert reason in error_of(kg.parse_fortran, f"subroutine s(y)\n{body}\nend")


def test_a_local_array_can_become_a_rule():
    kernel = kg.parse_fortran("""
subroutine s(n, x, y)
  real(8) :: x(n), y(2:n), squares(n)
  do i = 1, n
    squares(i) = i*x(i)**2
  end do
  do i = 2, n
    y(i) = squares(i) - squares(i - 1)
  end do
end""")
    kernel, x = kg.assignment_to_subst(kernel, "squares"), np.arange(7.0)
    assert not kernel.temporary_variables
    assert_same(kg.compile(kernel)(x=x), np.diff(np.arange(1, 8) * x**2))


def test_transforms_in_comments():
    source = (
        HEAT.replace("      v(i,j) =", "!$loopy begin tagged: update\n      v(i,j) =")
        + """
    !$loopy begin
    ! heat = lp.parse_fortran(lp.c_preprocess(SOURCE, ["rate speed"]), FILENAME)
    ! heat = lp.split_iname(heat, "i", width, within="tag:update")
    ! RESULT = lp.add_prefetch(heat, "u", ["i_inner"], default_tag=None)
    !$loopy end
    """
    )
    kernel = kg.parse_transformed_fortran(source, pre_transform_code="width = 4")
    assert "i_outer" in kernel.all_inames()
    assert_same(kg.compile(kernel)(u=(u := random(12, 5)), speed=0.1), heated(u, 0.1))
    assert "no code between" in error_of(kg.parse_transformed_fortran, HEAT)


@pytest.mark.parametrize(("seed", "mode"), [(0, "c"), pytest.param(1, "opencl", marks=pytest.mark.slow)])
def test_random_routines_agree_with_gfortran(seed, mode, tmp_path):
    random_fortran.check(seed, mode, tmp_path)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_while_loop_with_a_return_ends_in_either_branch(sign, target):
    kernel = kg.parse_fortran("""
subroutine s(x, y)
  real(8), intent(inout) :: x(3), y(1)
  if (x(1) > 100) return
  if (x(2) > 0) then
    y(1) = -1
  else
    do while (y(1) < 3)
      y(1) = y(1) + 1
      if (x(3) > 100) return
    end do
    y(1) = 2*y(1)
  end if
end""")
    kg.compile(kernel, target)(x=np.full(3, float(sign)), y=(y := np.zeros(1)))
    assert y[0] == (-1 if sign > 0 else 6)


def test_sizes_that_leave_a_local_array_do_not_refuse_the_others():
    kernel = kg.parse_fortran("""
subroutine s(n, y)
  real(8), intent(inout) :: y(1)
  real(8) :: w(0:n+1)
  w = 1
  do while (y(1) < 3)
    y(1) = y(1) + w(n)
    w(n) = 5
  end do
end""")
    compiled = kg.compile(kernel)
    compiled(n=2, y=(y := np.zeros(1)))
    assert y[0] == 6
    assert "n=-1" in error_of(compiled, n=-1, y=np.zeros(1))


def test_a_bad_index_in_a_branch_for_no_elements_only_rules_that_size_out():
    compiled = kg.compile(kg.parse_fortran("subroutine s(n, y)\nreal y(n)\ny = 2\nif (n == 0) y(1) = 0\nend"))
    assert_same(compiled(n=3), np.full(3, 2, np.float32))
    assert "y[1] is out of bounds" in error_of(compiled, n=0)
