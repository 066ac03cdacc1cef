! A sine wave keeps its shape under the heat equation, and shrinks by a known factor in each step.
program main
  use, intrinsic :: iso_c_binding
  use physics
  implicit none
  integer(c_int32_t), parameter :: n = 301, m = 203
  real(c_double), parameter :: rate = 0.2d0, x = acos(-1d0) / (n - 1), y = acos(-1d0) / (m - 1)
  ! The kernels' last axis is the fastest, so it comes first here.
  real(c_double), allocatable :: u(:, :), v(:, :)
  real(c_double) :: after, expected
  integer :: i, j

  allocate(u(m, n), v(m, n), source=0d0)
  do concurrent (i = 2:n - 1, j = 2:m - 1)
    u(j, i) = sin((i - 1) * x) * sin((j - 1) * y)
  end do

  if (heat(v, u, rate, n, m) /= 0) error stop "heat failed"
  if (norm(v, size(v, 2, c_int64_t), size(v, 1, c_int64_t), after) /= 0) error stop "norm failed"

  expected = norm2(u) * (1 + rate * (2 * cos(x) + 2 * cos(y) - 4))
  print *, "norm", after, "expected", expected
  if (.not. abs(after / expected - 1) < 1d-12) error stop "wrong"
end program
