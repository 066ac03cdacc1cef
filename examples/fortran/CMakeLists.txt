# cmake -S . -B build -Dkernelgen_DIR="$(kernelgen cmake-dir)" && cmake --build build && build/main
cmake_minimum_required(VERSION 3.20)
project(shallow_water C Fortran)
find_package(kernelgen CONFIG REQUIRED)

# One program for two kinds of machine, with the same Fortran in two precisions.
set(cpus haswell znver4)
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(cpus native)
endif()
kernelgen_add_library(single shallow_water.F90 FORTRAN CPU ${cpus} OPTIONS --auto -DBYTES=4 -DMODULE_NAME=water_single)
kernelgen_add_library(double shallow_water.F90 FORTRAN CPU ${cpus} OPTIONS --auto -DBYTES=8 -DMODULE_NAME=water_double)

add_executable(main main.f90)
target_link_libraries(main single double)
