// Compiled once for each instruction set: see ../kernels.h.
#include "cpu/simd/kernels.h"

#include "cpu/simd/in_place/floats.h"
#include "cpu/simd/in_place/int8.h"

namespace jaxlstm::simd {
namespace {

// The products of bfloat16 arrays read `Operand`, and those of int8 go through `Dot`.
template <class Operand, class Dot>
constexpr InPlaceKernels InPlaceTable() {
  InPlaceKernels table{};
  table.multiply =
      ByType<MultiplyFloats<F32, F32>, MultiplyFloats<BF16, Operand>, MultiplyFloats<F16, F32>>;
  table.multiply_widened =
      ByType<MultiplyFloats<F32, F32>, MultiplyFloats<BF16, F32>, MultiplyFloats<F16, F32>>;
  table.multiply_int8 = MultiplyInt8<Dot>;
  return table;
}

}  // namespace

// Constants, so that no code of this instruction set runs when the module is loaded.
constexpr InPlaceKernels JAXLSTM_INSTRUCTION_SET::kInPlace = InPlaceTable<F32, DefaultDot>();
#if defined(__AVX512BF16__)
constexpr InPlaceKernels JAXLSTM_INSTRUCTION_SET::kVnniInPlace = InPlaceTable<F32, VnniDot>();
constexpr InPlaceKernels JAXLSTM_INSTRUCTION_SET::kBf16InPlace = InPlaceTable<BF16, VnniDot>();
#endif

}  // namespace jaxlstm::simd
