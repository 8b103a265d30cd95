// The AVX-512 kernels, on the intrinsics in this folder.
#include <immintrin.h>

#include <initializer_list>

#define __AVX2__ 1
#define __AVX512F__ 1
#define __AVX512BF16__ 1
#define JAXLSTM_PORTABLE
#define JAXLSTM_INSTRUCTION_SET avx512
#include "cpu/simd/gemm/kernels.cc"
#include "cpu/simd/in_place/kernels.cc"
#include "cpu/simd/kernels.cc"
#include "cpu/simd/loop/kernels.cc"
#include "cpu/simd/rnn/kernels.cc"
#include "cpu/simd/rows/kernels.cc"

extern "C" __attribute__((visibility("default"))) const void* Table(const char* name) {
  using namespace jaxlstm::simd::avx512;
  for (const auto* table : {&kKernels, &kVnniKernels, &kBf16Kernels}) {
    if (std::strcmp(table->name, name) == 0) return table;
  }
  return nullptr;
}
