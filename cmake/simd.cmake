# Our own CPU kernels, as the library jaxlstm_simd. It needs neither Python nor XLA.

find_package(Threads REQUIRED)

set(simd "${ffi}/cpu/simd")
add_library(jaxlstm_simd STATIC
  "${simd}/gemm/packed_matrix.cc"
  "${simd}/gemm/weight_gradient.cc"
  "${simd}/in_place/matrix.cc"
  "${simd}/instruction_sets.cc"
  "${simd}/loop/matrices.cc"
  "${simd}/loop/plan.cc"
  "${simd}/loop/program.cc"
  "${simd}/loop/runner.cc"
  "${simd}/loop/stream.cc"
  "${simd}/loop/workspace.cc"
  "${simd}/memory.cc"
  "${simd}/rnn/backward.cc"
  "${simd}/rnn/depth_split.cc"
  "${simd}/rnn/forward.cc"
  "${simd}/rnn/plan.cc"
  "${simd}/rnn/row_sums.cc"
  "${simd}/rnn/run.cc"
  "${simd}/rnn/schedule.cc"
  "${simd}/rnn/tangent_terms.cc"
  "${simd}/rows/few_columns.cc"
  "${simd}/rows/output_layer.cc"
  "${simd}/rows/run.cc"
  "${simd}/team.cc")
target_include_directories(jaxlstm_simd PUBLIC "${ffi}")
target_compile_options(jaxlstm_simd PRIVATE -Wall -Wextra)
target_link_libraries(jaxlstm_simd PUBLIC Threads::Threads)

# Compiles the inner loops once more, with the given compiler flags.
function(add_instruction_set name)
  add_library(jaxlstm_${name} OBJECT "${simd}/kernels.cc" "${simd}/in_place/kernels.cc"
    "${simd}/gemm/kernels.cc" "${simd}/loop/kernels.cc" "${simd}/rnn/kernels.cc"
    "${simd}/rows/kernels.cc")
  target_include_directories(jaxlstm_${name} PRIVATE "${ffi}")
  target_compile_definitions(jaxlstm_${name} PRIVATE JAXLSTM_INSTRUCTION_SET=${name})
  target_compile_options(jaxlstm_${name} PRIVATE -Wall -Wextra -ffp-contract=fast ${ARGN}
    -fno-math-errno  # which would keep square roots from becoming one vector instruction
    # GCC interleaves independent chains of arithmetic only if asked: see Overlap in isa/functions.h.
    "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
  target_sources(jaxlstm_simd PRIVATE $<TARGET_OBJECTS:jaxlstm_${name}>)
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16 -mfma -mf16c)
endif()
