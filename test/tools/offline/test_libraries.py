"""`kernelgen_add_library`: several libraries of one file, callers without the header, and the flags for CUDA."""

import json
import subprocess
import sys
from pathlib import Path

from support import require_tool

import kernelgen

SCALE = """import kernelgen as kg
print("-this is no flag")
scale = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i] + x[i]*x[i]")
"""
CALLER = """{declaration}
int {function}(void) {{
  {real} x[] = {{1, 3}}, y[2];
  return scale(2, x, y) || y[1] != 15;
}}
"""
FORTRAN_CALLER = """function from_fortran() bind(c)
  use iso_c_binding
  use k
  integer(c_int) :: from_fortran
  real(c_double) :: y(2)
  from_fortran = scale(2_c_int64_t, [1d0, 3d0], y)
  if (y(2) /= 15) from_fortran = 1
end function
"""
HEADER = '#include "k.h"'
OWN_PROTOTYPE = "#include <stdint.h>\nint scale(int64_t, const float *, float *);"


def cmake(folder, *words):
    return subprocess.run(["cmake", *words], cwd=folder, capture_output=True, text=True)


def configure(folder, languages, commands, files):
    require_tool("cmake")
    opening = f"cmake_minimum_required(VERSION 3.20)\nproject(p {languages})\nfind_package(kernelgen CONFIG REQUIRED)\n"
    for name, text in {"k.py": SCALE, "CMakeLists.txt": opening + commands, **files}.items():
        (folder / name).write_text(text)
    settings = {
        "kernelgen_DIR": Path(kernelgen.__file__).with_name("cmake"),
        "KERNELGEN_EXECUTABLE": Path(sys.executable).with_name("kernelgen"),
        "CMAKE_C_FLAGS": "-Wall -Wextra -Werror",
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
    }
    done = cmake(folder, "-S.", "-Bbuild", *(f"-D{name}={value}" for name, value in settings.items()))
    assert done.returncode == 0, done.stderr


def build(folder, target):
    done = cmake(folder, "--build", "build", "--target", target)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder / "build" / target


def test_two_libraries_of_one_file(tmp_path):
    require_tool("gfortran")
    commands = """
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(cpus CPU haswell x86-64-v2)
endif()
kernelgen_add_library(k32 k.py ${cpus} OPTIONS --dtype x=float32)
kernelgen_add_library(k64 k.py ${cpus} FORTRAN OPTIONS --dtype x=float64)
add_library(single STATIC single.c)
target_link_libraries(single PRIVATE k32)
add_library(twice STATIC twice.c twice.f90)
target_link_libraries(twice PRIVATE k64)
add_executable(main main.c)
target_link_libraries(main single twice)
add_executable(ambiguous ambiguous.c)
target_link_libraries(ambiguous k64 k32)
"""
    files = {
        "single.c": CALLER.format(declaration=HEADER, function="single", real="float"),
        "twice.c": CALLER.format(declaration=HEADER, function="twice", real="double"),
        "twice.f90": FORTRAN_CALLER,
        "main.c": "int single(void), twice(void), from_fortran(void);\n"
        "int main(void) { return single() || twice() || from_fortran(); }\n",
        "ambiguous.c": CALLER.format(declaration=OWN_PROTOTYPE, function="main", real="float"),
    }
    configure(tmp_path, "C Fortran", commands, files)
    subprocess.run(build(tmp_path, "main"), check=True)
    assert "undefined reference to `scale'" in cmake(tmp_path, "--build", "build", "--target", "ambiguous").stderr


def test_one_library_keeps_its_plain_symbols_and_gets_its_build_options(tmp_path):
    commands = """
kernelgen_add_library(k k.py OPTIONS --dtype x=float32)
add_executable(main main.c)
target_link_libraries(main k)
"""
    files = {
        "k.py": SCALE + "scale = kg.set_options(scale, build_options='-D WANTED')",
        "main.c": CALLER.format(declaration=OWN_PROTOTYPE, function="main", real="float"),
    }
    configure(tmp_path, "C", commands, files)
    subprocess.run(build(tmp_path, "main"), check=True)
    assert "-D WANTED" in command_for(tmp_path, "k_kernelgen/k.c")


def command_for(folder, source):
    commands = json.loads((folder / "build" / "compile_commands.json").read_text())
    return next(entry["command"] for entry in commands if entry["file"].endswith(source))


def test_cuda_is_built_without_fma_where_the_file_asks(tmp_path):
    """The project only claims to have the CUDA toolkit, and writes down the flags of the .cu file."""
    commands = """
set(CMAKE_CUDA_COMPILER_LOADED ON)
set(CMAKE_MODULE_PATH "${CMAKE_SOURCE_DIR}")
kernelgen_add_library(k k.py TARGET cuda OPTIONS --dtype x=float32)
set_target_properties(k PROPERTIES LINKER_LANGUAGE C)
get_source_file_property(flags "${CMAKE_BINARY_DIR}/k_kernelgen/k.cu" COMPILE_OPTIONS)
file(WRITE "${CMAKE_BINARY_DIR}/flags" "${flags}")
add_custom_target(nothing)
"""
    configure(tmp_path, "C", commands, {"FindCUDAToolkit.cmake": ""})
    flags = tmp_path / "build" / "flags"
    assert "fmad" not in flags.read_text()
    (tmp_path / "k.py").write_text(SCALE + "scale = kg.set_options(scale, fma=False)")
    build(tmp_path, "nothing")
    assert flags.read_text() == "--fmad=false"
