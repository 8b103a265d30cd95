# What every native module needs: Python, nanobind and the XLA FFI headers.

get_filename_component(ffi "${CMAKE_CURRENT_LIST_DIR}/../ffi" ABSOLUTE)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT})

# Sets `variable` to what the Python code prints, which is nothing if it fails.
function(ask_python variable code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
find_package(nanobind CONFIG REQUIRED)

ask_python(jaxlib_dir "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])")
if(NOT EXISTS "${jaxlib_dir}/include/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "The XLA FFI headers are missing: install jaxlib for ${Python_EXECUTABLE}.")
endif()

# Compiles `file` with `macro` defined as a digest of the files that follow.
function(define_digest file macro)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  set(digest "")
  foreach(source IN LISTS ARGN)
    file(SHA256 "${source}" of_source)
    string(SHA256 digest "${digest}${of_source}")
  endforeach()
  string(SUBSTRING "${digest}" 0 16 digest)
  set_source_files_properties("${file}" PROPERTIES COMPILE_DEFINITIONS "${macro}=\"${digest}\"")
endfunction()

# The digest that tells this build's programs from those of any other: see ffi/xla/build.h.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${ffi}/*.h" "${ffi}/*.cc" "${ffi}/*.cu")
define_digest("${ffi}/xla/build.cc" JAXLSTM_BUILD ${sources})

# A table of verdicts names the CUDA kernels by a narrower one. It takes a card to make a table, so
# a change to the CPU's code must not outdate it.
list(FILTER sources INCLUDE REGEX "/ffi/(cuda/|core/cells/|core/(recurrence|softmax|types)[.]h)")
define_digest("${ffi}/cuda/module.cc" JAXLSTM_SOURCE_DIGEST ${sources})

add_library(jaxlstm_xla STATIC "${ffi}/xla/buffers.cc" "${ffi}/xla/build.cc"
  "${ffi}/xla/recurrence_buffers.cc" "${ffi}/xla/softmax_buffers.cc")
target_include_directories(jaxlstm_xla PUBLIC "${ffi}")
target_include_directories(jaxlstm_xla SYSTEM PUBLIC "${jaxlib_dir}/include")
target_compile_options(jaxlstm_xla PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

# Builds and installs the extension module jaxlstm.<name>.
function(add_module name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_DOMAIN ${PROJECT_NAME} NB_SUPPRESS_WARNINGS
    ${ARGN})
  target_link_libraries(${name} PRIVATE jaxlstm_xla)
  install(TARGETS ${name} LIBRARY DESTINATION jaxlstm)
endfunction()

# The parts of the CUDA module that are plain C++.
set(cuda_host_sources module.cc recurrence_handlers.cc softmax_handlers.cc recurrent/plan.cc
  recurrent/model.cc recurrent/fast/layout.cc recurrent/general/layout.cc rows/tiling.cc)
list(TRANSFORM cuda_host_sources PREPEND "${ffi}/cuda/")

# The kernels of the softmax family.
set(cuda_row_sources cross_entropy.cu softmax_backward.cu softmax_forward.cu)
list(TRANSFORM cuda_row_sources PREPEND "${ffi}/cuda/rows/")

# Lists the sources of the recurrent kernels, for the engines that are named after `variable`. It
# writes a .cu file for each engine and each cell of AllCells, so that they compile side by side.
function(write_cuda_cells variable)
  set(list "${ffi}/core/cells/all.h")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${list}")
  file(READ "${list}" text)
  string(REGEX MATCH "using AllCells =[ \n]*CellList<([^>]*)>" declaration "${text}")
  string(REGEX MATCHALL "[A-Za-z0-9_]+" cells "${CMAKE_MATCH_1}")
  set(files "${ffi}/cuda/recurrent/packing.cu")
  foreach(engine IN LISTS ARGN)
    string(TOLOWER ${engine} folder)
    foreach(cell IN LISTS cells)
      file(CONFIGURE OUTPUT "${folder}/${cell}.cu" CONTENT [[
#include "cuda/recurrent/${folder}/engine.h"
namespace jaxlstm::cuda {
template void Launch${engine}<${cell}>(void*, const Device&, const Plan&, const Recurrence&, const ForwardArrays&);
template void Launch${engine}<${cell}>(void*, const Device&, const Plan&, const Recurrence&, const BackwardArrays&);
}
]])
      list(APPEND files "${CMAKE_CURRENT_BINARY_DIR}/${folder}/${cell}.cu")
    endforeach()
  endforeach()
  set(${variable} ${files} PARENT_SCOPE)
endfunction()
