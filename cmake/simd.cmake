# jaxlstm._simd: our own CPU kernels.

find_package(Threads REQUIRED)

add_module(_simd
  ffi/cpu/lstm_handlers.cc
  ffi/cpu/module.cc
  ffi/cpu/simd/backward.cc
  ffi/cpu/simd/forward.cc
  ffi/cpu/simd/instruction_sets.cc
  ffi/cpu/simd/lstm.cc
  ffi/cpu/simd/memory.cc
  ffi/cpu/simd/panels.cc
  ffi/cpu/simd/rows.cc
  ffi/cpu/simd/schedule.cc
  ffi/cpu/simd/team.cc
  ffi/cpu/simd/weight_gradient.cc
  ffi/cpu/softmax_handlers.cc
  ffi/cpu/vecmath_handlers.cc)
target_link_libraries(_simd PRIVATE Threads::Threads)

# Compiles the inner loops once more, with the given compiler flags.
function(add_instruction_set name)
  add_library(jaxlstm_${name} OBJECT ffi/cpu/simd/kernels.cc)
  target_include_directories(jaxlstm_${name} PRIVATE ffi)
  target_compile_definitions(jaxlstm_${name} PRIVATE JAXLSTM_INSTRUCTION_SET=${name})
  target_compile_options(jaxlstm_${name} PRIVATE -Wall -Wextra -ffp-contract=fast ${ARGN}
    # GCC interleaves independent chains of arithmetic only if asked: see Abreast in functions.h.
    "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
  target_link_libraries(_simd PRIVATE jaxlstm_${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16
    -mfma -mf16c)
endif()
