# cmake -S . -B build -Dkernelgen_DIR="$(kernelgen cmake-dir)" && cmake --build build && ctest --test-dir build
cmake_minimum_required(VERSION 3.20)
project(embedded C CXX Fortran)
find_package(kernelgen CONFIG REQUIRED)
enable_testing()

kernelgen_add_library(physics physics.py FORTRAN OPTIONS --auto)

add_executable(from_cxx main.cpp)
target_link_libraries(from_cxx physics)
add_test(NAME from_cxx COMMAND from_cxx)

add_executable(from_fortran main.f90)
target_link_libraries(from_fortran physics)
add_test(NAME from_fortran COMMAND from_fortran)

find_package(OpenCL)
if(OpenCL_FOUND)
  kernelgen_add_library(physics_opencl physics.py TARGET opencl OPTIONS --auto)
  add_executable(on_opencl on_opencl.c)
  target_link_libraries(on_opencl physics_opencl m)
  add_test(NAME on_opencl COMMAND on_opencl)
endif()
