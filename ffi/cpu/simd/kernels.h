// The inner loops of one instruction set.
//
// Each file named kernels.cc, here and in the folders below, is compiled once for every instruction
// set, and offers its loops through a table. Everything that plans, allocates or threads is
// compiled once, for the baseline, and calls through the table that was chosen at run time.
#pragma once

#include "cpu/simd/gemm/kernels.h"
#include "cpu/simd/in_place/kernels.h"
#include "cpu/simd/loop/kernels.h"
#include "cpu/simd/rnn/kernels.h"
#include "cpu/simd/rows/kernels.h"

namespace jaxlstm::simd {

struct Kernels {
  const char* name;
  const GemmKernels& gemm;
  const RnnKernels& rnn;
  const RowKernels& rows;
  const InPlaceKernels& in_place;
  const LoopKernels& loop;
};

#if defined(JAXLSTM_INSTRUCTION_SET)
namespace JAXLSTM_INSTRUCTION_SET {
// Those with Vnni or Bf16 in their names are for a CPU with int8 or also bfloat16 dot products.
extern const GemmKernels kGemm, kBf16Gemm;
extern const RnnKernels kRnn, kBf16Rnn;
extern const RowKernels kRows;
extern const InPlaceKernels kInPlace, kVnniInPlace, kBf16InPlace;
extern const LoopKernels kLoop;
}  // namespace JAXLSTM_INSTRUCTION_SET
#endif

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels, kVnniKernels, kBf16Kernels;
}

}  // namespace jaxlstm::simd
