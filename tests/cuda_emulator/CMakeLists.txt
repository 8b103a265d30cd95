# The real CUDA module, built for the CPU. The headers in this folder take the place of those in
# ffi/ that touch the hardware.
cmake_minimum_required(VERSION 3.24)
project(jaxlstm_cuda_emulator LANGUAGES CXX)

include(../../cmake/common.cmake)

write_cuda_cells(cells General Fast)
set(kernels ${cells} ${cuda_row_sources})
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
# The softmax family has hundreds of kernels, which would take longer to optimise than to run.
# At -O2, GCC 12 also folds functions that differ in their array bounds, and gives wrong results.
set_source_files_properties(${cuda_row_sources} PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(${cells} PROPERTIES COMPILE_OPTIONS -O1)
add_module(_cuda barriers.cc emulator.cc instructions.cc log.cc mbarriers.cc
  ${kernels} ${cuda_host_sources})
target_compile_definitions(_cuda PRIVATE JAXLSTM_FAST_KERNELS=1)
target_include_directories(_cuda BEFORE PRIVATE .)
# Fibers jump between stacks, which a fortified longjmp refuses.
target_compile_options(_cuda PRIVATE -O2 -U_FORTIFY_SOURCE -fno-strict-aliasing -Wno-unknown-pragmas)
