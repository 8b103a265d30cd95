# What every native module needs: Python, nanobind and the XLA FFI headers.

get_filename_component(ffi "${CMAKE_CURRENT_LIST_DIR}/../ffi" ABSOLUTE)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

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

add_library(jaxlstm_xla STATIC "${ffi}/xla/buffers.cc"
  "${ffi}/xla/recurrence_buffers.cc" "${ffi}/xla/softmax_buffers.cc")
target_include_directories(jaxlstm_xla PUBLIC "${ffi}")
target_include_directories(jaxlstm_xla SYSTEM PUBLIC "${jaxlib_dir}/include")
target_compile_options(jaxlstm_xla PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

# Builds and installs the extension module jaxlstm.<name>.
function(add_module name)
  nanobind_add_module(${name} NOMINSIZE NB_DOMAIN ${PROJECT_NAME} NB_SUPPRESS_WARNINGS ${ARGN})
  target_link_libraries(${name} PRIVATE jaxlstm_xla)
  install(TARGETS ${name} LIBRARY DESTINATION jaxlstm)
endfunction()

# Writes a .cu file for each cell of AllCells, so that they compile side by side, and lists them.
function(write_cuda_cells variable)
  set(list "${ffi}/core/cells/all.h")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${list}")
  file(READ "${list}" text)
  string(REGEX MATCH "using AllCells =[ \n]*CellList<([^>]*)>" declaration "${text}")
  string(REGEX MATCHALL "[A-Za-z0-9_]+" cells "${CMAKE_MATCH_1}")
  foreach(cell IN LISTS cells)
    file(CONFIGURE OUTPUT "cells/${cell}.cu" CONTENT [[
#include "cuda/kernels/engine.h"
template struct jaxlstm::cuda::Engine<jaxlstm::${cell}>;
]])
    list(APPEND files "${CMAKE_CURRENT_BINARY_DIR}/cells/${cell}.cu")
  endforeach()
  set(${variable} ${files} PARENT_SCOPE)
endfunction()
