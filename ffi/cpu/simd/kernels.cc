// Joins the tables of the instruction set that JAXLSTM_INSTRUCTION_SET names.
#include "cpu/simd/kernels.h"

#define JAXLSTM_QUOTE_AS_IS(name) #name
#define JAXLSTM_QUOTE(name) JAXLSTM_QUOTE_AS_IS(name)

namespace jaxlstm::simd::JAXLSTM_INSTRUCTION_SET {

const Kernels kKernels{JAXLSTM_QUOTE(JAXLSTM_INSTRUCTION_SET), kGemm, kRnn, kRows, kInPlace, kLoop};

#if defined(__AVX512BF16__)
const Kernels kVnniKernels{"avx512_vnni", kGemm, kRnn, kRows, kVnniInPlace, kLoop};
const Kernels kBf16Kernels{"avx512_bf16", kBf16Gemm, kBf16Rnn, kRows, kBf16InPlace, kLoop};
#endif

}  // namespace jaxlstm::simd::JAXLSTM_INSTRUCTION_SET
