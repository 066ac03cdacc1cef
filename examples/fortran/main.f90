program main
  use water_single, only: in_single => dam_break
  use water_double, only: in_double => dam_break
  implicit none
  print '(a, f8.4)', 'single precision:', in_single(101, 67, 150)
  print '(a, f14.10)', 'double precision:', in_double(101, 67, 150)
end program
