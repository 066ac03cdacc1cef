! The shallow-water equations on a grid with one row of ghost cells, by finite volumes.
! Build it with -DBYTES=4 for single precision.
#ifndef BYTES
#define BYTES 8
#endif
#ifndef MODULE_NAME
#define MODULE_NAME shallow_water
#endif
module MODULE_NAME
  implicit none
  integer, parameter :: wp = BYTES
  real(wp), parameter :: gravity = 9.81_wp

contains

  ! The speed of the fastest wave in a cell.
  elemental real(wp) function speed(h, momentum)
    real(wp), intent(in) :: h, momentum
    speed = abs(momentum / h) + sqrt(gravity * h)
  end function

  ! Walls reflect the flow.
  subroutine set_walls(nx, ny, h, hu, hv)
    integer, intent(in) :: nx, ny
    real(wp), dimension(0:nx+1, 0:ny+1), intent(inout) :: h, hu, hv
    h(0, :) = h(1, :);  hu(0, :) = -hu(1, :);  hv(0, :) = hv(1, :)
    h(nx+1, :) = h(nx, :);  hu(nx+1, :) = -hu(nx, :);  hv(nx+1, :) = hv(nx, :)
    h(:, 0) = h(:, 1);  hu(:, 0) = hu(:, 1);  hv(:, 0) = -hv(:, 1)
    h(:, ny+1) = h(:, ny);  hu(:, ny+1) = hu(:, ny);  hv(:, ny+1) = -hv(:, ny)
  end subroutine

  real(wp) function stable_step(nx, ny, h, hu, hv, dx)
    integer, intent(in) :: nx, ny
    real(wp), dimension(0:nx+1, 0:ny+1), intent(in) :: h, hu, hv
    real(wp), intent(in) :: dx
    real(wp) :: fastest
    integer :: i, j
    fastest = 0
    !$omp parallel do reduction(max: fastest)
    do j = 1, ny
      do i = 1, nx
        fastest = max(fastest, speed(h(i,j), hu(i,j)), speed(h(i,j), hv(i,j)))
      end do
    end do
    if (fastest > 1000) write (*, *) 'the flow is unstable'
    stable_step = 0.2_wp * dx / fastest
  end function

  ! Rusanov's flux between two cells. `along` is the momentum towards the second one.
  pure subroutine flux(h, along, across, h2, along2, across2, f)
    real(wp), intent(in) :: h, along, across, h2, along2, across2
    real(wp), intent(out) :: f(3)
    real(wp) :: c
    c = max(speed(h, along), speed(h2, along2))
    f(1) = along + along2 - c * (h2 - h)
    f(2) = along**2 / h + along2**2 / h2 + gravity / 2 * (h**2 + h2**2) - c * (along2 - along)
    f(3) = along * across / h + along2 * across2 / h2 - c * (across2 - across)
    f = f / 2
  end subroutine

  subroutine advance(nx, ny, h, hu, hv, ratio)
    integer, intent(in) :: nx, ny
    real(wp), dimension(0:nx+1, 0:ny+1), intent(inout) :: h, hu, hv
    real(wp), intent(in) :: ratio
    real(wp) :: east(0:nx, ny, 3), north(nx, 0:ny, 3)
    integer :: i, j
    !$omp parallel
    !$omp do
    do j = 1, ny
      do i = 0, nx
        call flux(h(i,j), hu(i,j), hv(i,j), h(i+1,j), hu(i+1,j), hv(i+1,j), east(i,j,:))
      end do
    end do
    !$omp do
    do j = 0, ny
      do i = 1, nx
        call flux(h(i,j), hv(i,j), hu(i,j), h(i,j+1), hv(i,j+1), hu(i,j+1), north(i,j,:))
      end do
    end do
    !$omp do
    do j = 1, ny
      do i = 1, nx
        h(i,j) = h(i,j) - ratio * (east(i,j,1) - east(i-1,j,1) + north(i,j,1) - north(i,j-1,1))
        hu(i,j) = hu(i,j) - ratio * (east(i,j,2) - east(i-1,j,2) + north(i,j,3) - north(i,j-1,3))
        hv(i,j) = hv(i,j) - ratio * (east(i,j,3) - east(i-1,j,3) + north(i,j,2) - north(i,j-1,2))
      end do
    end do
    !$omp end parallel
  end subroutine

  ! Let a column of water collapse, and return the greatest height after some steps.
  real(wp) function dam_break(nx, ny, steps)
    integer, intent(in) :: nx, ny, steps
    real(wp), allocatable, dimension(:, :) :: h, hu, hv
    integer :: step
    allocate (h(0:nx+1, 0:ny+1), hu(0:nx+1, 0:ny+1), hv(0:nx+1, 0:ny+1))
    h = 1;  hu = 0;  hv = 0
    h(:nx/4, :ny/3) = 2
    do step = 1, steps
      call set_walls(nx, ny, h, hu, hv)
      call advance(nx, ny, h, hu, hv, stable_step(nx, ny, h, hu, hv, 1.0_wp))
    end do
    dam_break = maxval(h(1:nx, 1:ny))
  end function
end module
