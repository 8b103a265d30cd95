cmake_minimum_required(VERSION 3.24)
project(jaxlstm LANGUAGES CXX)

set(JAXLSTM_ONEDNN AUTO CACHE STRING "Build the onednn implementation: ON, OFF or AUTO")
set(JAXLSTM_CUDA AUTO CACHE STRING "Build the cuda implementation: ON, OFF or AUTO")

include(cmake/common.cmake)
include(cmake/simd.cmake)
include(cmake/onednn.cmake)
include(cmake/cuda.cmake)
