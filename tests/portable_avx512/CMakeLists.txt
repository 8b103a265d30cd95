cmake_minimum_required(VERSION 3.24)
project(jaxlstm_portable_avx512 LANGUAGES CXX)

add_library(tables MODULE tables.cc)
set_target_properties(tables PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
target_include_directories(tables PRIVATE . ../../ffi)
# GCC splits these wide vectors into scalars, which it would take many minutes to optimise.
target_compile_options(tables PRIVATE -O0 -Wno-psabi)
