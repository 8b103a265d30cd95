cmake_minimum_required(VERSION 3.24)
project(jaxlstm_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
get_filename_component(ffi "../../../ffi" ABSOLUTE)
include(../../../cmake/simd.cmake)

add_executable(kernels main.cc)
target_link_libraries(kernels PRIVATE jaxlstm_simd)
