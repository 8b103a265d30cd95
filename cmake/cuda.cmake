# jaxlstm._cuda. The CUDA runtime is linked statically, so the module loads without a driver.

if(NOT JAXLSTM_CUDA)
  return()
endif()

if(JAXLSTM_CUDA STREQUAL "PIP")
  ask_python(nvcc "from importlib.metadata import files; print(*(f.locate() for f in files('nvidia-cuda-nvcc') if f.name == 'nvcc'))")
  if(NOT nvcc)
    message(FATAL_ERROR "JAXLSTM_CUDA is PIP, but pip has not installed nvcc for this build. Set it "
      "in the environment, and leave build isolation on: JAXLSTM_CUDA=PIP pip install .")
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}")
  # nvcc looks for the runtime in lib64, and its wheels have it in lib.
  get_filename_component(libraries "${nvcc}/../../lib" ABSOLUTE)
  set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -L\"${libraries}\"")
elseif(JAXLSTM_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "jaxlstm: skipping the CUDA kernels, as there is no nvcc. JAXLSTM_CUDA=PIP gets one.")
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
# Not from FindCUDAToolkit, which insists on a libcudart.so that the wheels lack.
find_library(cudart cudart_static REQUIRED HINTS ${libraries} ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
target_link_libraries(_cuda PRIVATE "${cudart}" Threads::Threads ${CMAKE_DL_LIBS} rt)
# Keeps our copy of the runtime apart from JAX's and PyTorch's.
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
