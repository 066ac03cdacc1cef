# kernelgen_add_library(<name> <file.py> [TARGET c|opencl|cuda] [CPU <cpu>] [FORTRAN]
#                       [OPTIONS <more options of kernelgen emit>...] [DEPENDS <files that it imports>...])
#
# A static library of a Python file's kernels. They are emitted when the project is built, and again when the file
# changes. Linking the library gives its header, and with FORTRAN its module.

if(CMAKE_VERSION VERSION_LESS 3.20)
  message(FATAL_ERROR "kernelgen needs CMake 3.20 or later")
endif()

# pip puts the command in bin/, beside lib/pythonX.Y/site-packages/.
find_program(KERNELGEN_EXECUTABLE kernelgen HINTS "${CMAKE_CURRENT_LIST_DIR}/../../../../../bin" REQUIRED)

function(kernelgen_add_library name file)
  cmake_parse_arguments(PARSE_ARGV 2 arg "FORTRAN" "TARGET;CPU" "OPTIONS;DEPENDS")
  if(arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "kernelgen_add_library does not take: ${arg_UNPARSED_ARGUMENTS}")
  endif()
  if(NOT arg_TARGET)
    set(arg_TARGET c)
  endif()
  if(NOT arg_CPU)
    set(arg_CPU native)
  endif()
  get_filename_component(file "${file}" ABSOLUTE)
  get_filename_component(stem "${file}" NAME_WLE)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${name}_kernelgen")
  set(base "${folder}/${stem}")

  if(arg_TARGET STREQUAL "c")
    set(sources "${base}.c")
    set(languages C)
  elseif(arg_TARGET STREQUAL "opencl")
    set(sources "${base}_host.c" "${base}.cl")
    set(languages C)
  elseif(arg_TARGET STREQUAL "cuda")
    set(sources "${base}.cu")
    set(languages CUDA)
  else()
    message(FATAL_ERROR "kernelgen_add_library: TARGET is c, opencl or cuda, not ${arg_TARGET}")
  endif()
  if(arg_FORTRAN)
    list(APPEND sources "${base}.f90")
    list(APPEND languages Fortran)
    list(APPEND arg_OPTIONS --fortran)
  endif()
  foreach(language IN LISTS languages)
    if(NOT CMAKE_${language}_COMPILER_LOADED)
      message(FATAL_ERROR "kernelgen_add_library(${name}) needs ${language} among the project's languages")
    endif()
  endforeach()

  add_custom_command(
    OUTPUT ${sources} "${base}.h"
    COMMAND "${KERNELGEN_EXECUTABLE}" emit "${file}" --target ${arg_TARGET} --cpu ${arg_CPU} -o "${folder}" ${arg_OPTIONS}
    DEPENDS "${file}" ${arg_DEPENDS}
    COMMENT "Emitting the kernels of ${stem}.py"
    VERBATIM)
  add_library(${name} STATIC ${sources} "${base}.h")
  file(MAKE_DIRECTORY "${folder}")
  target_include_directories(${name} PUBLIC "${folder}")
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON Fortran_MODULE_DIRECTORY "${folder}")

  if(arg_TARGET STREQUAL "c")
    set(compiler "")
    if(CMAKE_C_COMPILER_ID MATCHES "Clang|LLVM")
      set(compiler --clang)
    endif()
    execute_process(COMMAND "${KERNELGEN_EXECUTABLE}" flags --cpu ${arg_CPU} ${compiler}
                    OUTPUT_VARIABLE flags COMMAND_ERROR_IS_FATAL ANY)
    separate_arguments(flags UNIX_COMMAND "${flags}")
    set_source_files_properties("${base}.c" PROPERTIES COMPILE_OPTIONS "${flags}")
    target_link_libraries(${name} PRIVATE m)
    find_package(OpenMP COMPONENTS C)
    if(OpenMP_C_FOUND)
      target_link_libraries(${name} PRIVATE OpenMP::OpenMP_C)
    else()
      message(WARNING "The C compiler has no OpenMP, so the kernels of ${name} will run on one thread")
    endif()
  elseif(arg_TARGET STREQUAL "opencl")
    find_package(OpenCL REQUIRED)
    target_link_libraries(${name} PUBLIC OpenCL::OpenCL)
  else()
    find_package(CUDAToolkit REQUIRED)
    target_include_directories(${name} PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  endif()
endfunction()
