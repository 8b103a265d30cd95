# jaxlstm._cuda. The CUDA runtime is linked statically, so the module loads without a driver.

if(NOT JAXLSTM_CUDA)
  return()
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

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
endif()
if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(chooses_architectures ON)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # the second comes with PTX, for newer cards
endif()
enable_language(CUDA)
# A driver takes many seconds to assemble that PTX, so Blackwell gets machine code where nvcc has it.
if(chooses_architectures AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

set(engines General)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.5)  # whose libcu++ wraps the mbarriers
  list(APPEND engines Fast)
endif()
write_cuda_cells(cells ${engines})
add_library(jaxlstm_cuda_kernels OBJECT ffi/cuda/devices.cu ${cuda_row_sources} ${cells})
target_include_directories(jaxlstm_cuda_kernels PRIVATE ffi)
target_compile_options(jaxlstm_cuda_kernels PRIVATE --threads=2)

add_module(_cuda ${cuda_host_sources} $<TARGET_OBJECTS:jaxlstm_cuda_kernels>)
target_compile_definitions(_cuda PRIVATE "JAXLSTM_FAST_KERNELS=$<IN_LIST:Fast,${engines}>")
find_package(CUDAToolkit REQUIRED)
target_link_libraries(_cuda PRIVATE CUDA::cudart_static)
# Keeps our copy of the runtime apart from JAX's and PyTorch's.
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
