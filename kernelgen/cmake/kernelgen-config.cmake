# kernelgen_add_library(<name> <file> [TARGET c|opencl|cuda] [CPU <cpu>...] [FORTRAN]
#                       [OPTIONS <more options of kernelgen emit>...] [DEPENDS <files that it imports>...])
#
# A static library of a Python or Fortran file's kernels. They are emitted when the project is built, and again when the file
# changes. Linking the library gives its header, and with FORTRAN its module. Both lead to symbols that only this
# library has, so one program can link several libraries that are made of one file.

if(CMAKE_VERSION VERSION_LESS 3.20)
  message(FATAL_ERROR "kernelgen needs CMake 3.20 or later")
endif()

# pip puts the command in bin/, beside lib/pythonX.Y/site-packages/.
find_program(KERNELGEN_EXECUTABLE kernelgen HINTS "${CMAKE_CURRENT_LIST_DIR}/../../../../../bin" REQUIRED)

# Sets <result> to the compiler flags that the results of a file's kernels depend on. The other arguments are those of
# kernelgen emit.
function(_kernelgen_required_flags result target file dependencies)
  # Where the file cannot be asked yet, the flag that is never wrong stands in. The build reports any error.
  set(flags "")
  if(target STREQUAL "cuda")
    set(flags --fmad=false)
  endif()
  set(${result} "${flags}" PARENT_SCOPE)
  set(inputs "")
  foreach(input IN LISTS file dependencies)
    get_filename_component(input "${input}" ABSOLUTE)
    get_source_file_property(is_generated "${input}" GENERATED)
    if(is_generated OR NOT EXISTS "${input}")
      return()
    endif()
    list(APPEND inputs "${input}")
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${inputs})
  execute_process(COMMAND "${KERNELGEN_EXECUTABLE}" emit "${file}" --target ${target} ${ARGN} --print-flags
                  WORKING_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}" OUTPUT_VARIABLE flags RESULT_VARIABLE status ERROR_QUIET)
  if(status EQUAL 0)
    separate_arguments(flags UNIX_COMMAND "${flags}")
    set(${result} "${flags}" PARENT_SCOPE)
  endif()
endfunction()

# Callers that declare a function themselves link against its plain name. A library has those symbols too, unless another
# is made of the same file for the same target: the linker would then take whichever it met first.
function(_kernelgen_add_plain_names name target file base)
  set(source "${base}_plain_names.c")
  if(target STREQUAL "cuda")
    set(source "${base}_plain_names.cu")
  endif()
  get_filename_component(header "${base}.h" NAME)
  file(GENERATE OUTPUT "${source}" CONTENT "#define KERNELGEN_LINKAGE\n#include \"${header}\"\n")
  target_sources(${name} PRIVATE "$<$<NOT:$<BOOL:$<TARGET_PROPERTY:${name},KERNELGEN_HAS_SIBLINGS>>>:${source}>")

  get_filename_component(file "${file}" REALPATH)
  string(MD5 key "${target} ${file}")
  get_property(earlier GLOBAL PROPERTY KERNELGEN_LIBRARIES_${key})
  if(earlier)
    set_target_properties(${earlier} ${name} PROPERTIES KERNELGEN_HAS_SIBLINGS ON)
  endif()
  set_property(GLOBAL APPEND PROPERTY KERNELGEN_LIBRARIES_${key} ${name})
endfunction()

function(kernelgen_add_library name file)
  cmake_parse_arguments(PARSE_ARGV 2 arg "FORTRAN" "TARGET" "CPU;OPTIONS;DEPENDS")
  if(arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "kernelgen_add_library does not take: ${arg_UNPARSED_ARGUMENTS}")
  endif()
  if(NOT arg_TARGET)
    set(arg_TARGET c)
  endif()
  if(NOT arg_CPU)
    set(arg_CPU native)
  endif()
  list(JOIN arg_CPU "," arg_CPU)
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
  get_filename_component(file_name "${file}" NAME)
  set(depfile "")
  if(NOT file_name MATCHES "\\.py$")
    # The kernels hold the constants of the modules and included files that a Fortran file uses.
    set(depfile DEPFILE "${base}.d")
    list(APPEND arg_OPTIONS --depfile "${base}.d")
  endif()
  if(arg_FORTRAN)
    if(depfile AND arg_TARGET STREQUAL "c")
      list(APPEND sources "${folder}/${file_name}")
    else()
      list(APPEND sources "${base}.f90")
    endif()
    list(APPEND languages Fortran)
    list(APPEND arg_OPTIONS --fortran)
  endif()
  foreach(language IN LISTS languages)
    if(NOT CMAKE_${language}_COMPILER_LOADED)
      message(FATAL_ERROR "kernelgen_add_library(${name}) needs ${language} among the project's languages")
    endif()
  endforeach()

  # The hash keeps apart names such as a-b and a_b, and keeps the symbols apart from the user's own.
  string(MAKE_C_IDENTIFIER "${name}" readable)
  string(SUBSTRING "${readable}" 0 20 readable)
  string(MD5 hash "${name}")
  string(SUBSTRING "${hash}" 0 8 hash)

  add_custom_command(
    OUTPUT ${sources} "${base}.h"
    COMMAND "${KERNELGEN_EXECUTABLE}" emit "${file}" --target ${arg_TARGET} --cpu ${arg_CPU} -o "${folder}"
            --prefix "k${hash}_${readable}_" ${arg_OPTIONS}
    DEPENDS "${file}" ${arg_DEPENDS}
    ${depfile}
    COMMENT "Emitting the kernels of ${file_name}"
    VERBATIM)
  add_library(${name} STATIC ${sources} "${base}.h")
  file(MAKE_DIRECTORY "${folder}")
  target_include_directories(${name} PUBLIC "${folder}")
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON Fortran_MODULE_DIRECTORY "${folder}")
  _kernelgen_add_plain_names(${name} ${arg_TARGET} "${file}" "${base}")
  if(NOT arg_TARGET STREQUAL "opencl")
    _kernelgen_required_flags(required ${arg_TARGET} "${file}" "${arg_DEPENDS}" --cpu ${arg_CPU} ${arg_OPTIONS})
  endif()

  if(arg_TARGET STREQUAL "c")
    set(compiler "")
    if(CMAKE_C_COMPILER_ID MATCHES "Clang|LLVM")
      set(compiler --clang)
    endif()
    execute_process(COMMAND "${KERNELGEN_EXECUTABLE}" flags --cpu ${arg_CPU} ${compiler}
                    OUTPUT_VARIABLE flags COMMAND_ERROR_IS_FATAL ANY)
    separate_arguments(flags UNIX_COMMAND "${flags}")
    list(APPEND flags ${required})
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
    set_source_files_properties("${base}.cu" PROPERTIES COMPILE_OPTIONS "${required}")
    find_package(CUDAToolkit REQUIRED)
    target_include_directories(${name} PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  endif()
endfunction()
