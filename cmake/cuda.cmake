# jaxlstm._cuda. The CUDA runtime is linked statically, so the module loads without a driver.

if(NOT JAXLSTM_CUDA)
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # the second comes with PTX, for newer cards
endif()

if(JAXLSTM_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    return()
  endif()
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_version)
  if(NOT nvcc_version MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
    message(STATUS "jaxlstm: skipping the CUDA kernels, which need nvcc 12 or later")
    return()
  endif()
endif()

enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

write_cuda_cells(cells)
add_library(jaxlstm_cuda_kernels OBJECT ffi/cuda/devices.cu ${cells})
target_sources(jaxlstm_cuda_kernels PRIVATE ffi/cuda/rows/cross_entropy.cu
  ffi/cuda/rows/softmax_backward.cu ffi/cuda/rows/softmax_forward.cu)
target_include_directories(jaxlstm_cuda_kernels PRIVATE ffi)
target_compile_options(jaxlstm_cuda_kernels PRIVATE --threads=2)

add_module(_cuda ffi/cuda/recurrence_handlers.cc ffi/cuda/module.cc ffi/cuda/plan.cc
  ffi/cuda/softmax_handlers.cc ffi/cuda/rows/tiling.cc $<TARGET_OBJECTS:jaxlstm_cuda_kernels>)
find_package(CUDAToolkit REQUIRED)
target_link_libraries(_cuda PRIVATE CUDA::cudart_static)
# Keeps our copy of the runtime apart from JAX's and PyTorch's.
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
