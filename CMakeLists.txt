cmake_minimum_required(VERSION 3.24)
project(jaxlstm LANGUAGES CXX)

set(JAXLSTM_ONEDNN AUTO CACHE STRING "Build the onednn implementation: ON, OFF or AUTO")
set(JAXLSTM_CUDA AUTO CACHE STRING "Build the cuda implementation: ON, OFF, AUTO or PIP")
# Only the environment can ask pip for nvcc, since pip installs the build's tools before CMake runs.
if(NOT "$ENV{JAXLSTM_CUDA}" STREQUAL "")
  set(JAXLSTM_CUDA "$ENV{JAXLSTM_CUDA}")
endif()

include(cmake/common.cmake)
include(cmake/simd.cmake)
add_module(_simd ffi/cpu/recurrence_handlers.cc ffi/cpu/module.cc ffi/cpu/softmax_handlers.cc
  ffi/cpu/int8_handlers.cc ffi/cpu/loop_handlers.cc ffi/cpu/output_layer_handlers.cc
  ffi/cpu/stream_binding.cc ffi/cpu/vecmath_handlers.cc)
target_link_libraries(_simd PRIVATE jaxlstm_simd)
include(cmake/onednn.cmake)
include(cmake/cuda.cmake)
