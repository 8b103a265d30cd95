// Compiled once for each instruction set, with JAXLSTM_INSTRUCTION_SET as its name.
#include "cpu/simd/kernels.h"

#include "cpu/simd/cells.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/cross_entropy.h"
#include "cpu/simd/elementwise.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/softmax.h"

#define JAXLSTM_QUOTE_AS_IS(name) #name
#define JAXLSTM_QUOTE(name) JAXLSTM_QUOTE_AS_IS(name)

namespace jaxlstm::simd {
namespace {

// Takes a Type, and passes the other arguments to the function for that type.
template <auto kF32, auto kBF16, auto kF16, class... Args>
void ByType(Type type, Args... args) {
  (type == Type::kF32 ? kF32 : type == Type::kBF16 ? kBF16 : kF16)(args...);
}

#define JAXLSTM_BY_TYPE(f) ByType<f<F32, F32>, f<BF16, Operand>, f<F16, F32>>

// The products of a bfloat16 call read `Operand`.
template <class Operand>
constexpr Kernels Table(const char* name) {
  return {name,
          kLanes,
          kTileRows,
          kTileVectors,
          kPerWord<Operand> == 2 ? Type::kBF16 : Type::kF32,
          JAXLSTM_BY_TYPE(Multiply),
          JAXLSTM_BY_TYPE(ForwardCells),
          JAXLSTM_BY_TYPE(BackwardCells),
          JAXLSTM_BY_TYPE(PackRow),
          JAXLSTM_BY_TYPE(PackPanel),
          JAXLSTM_BY_TYPE(PackTransposed),
          JAXLSTM_BY_TYPE(UnpackRow),
          ByType<PackRow<F32>, PackRow<BF16>, PackRow<F16>>,
          ByType<UnpackRow<F32>, UnpackRow<BF16>, UnpackRow<F16>>,
          SoftmaxLines,
          SoftmaxLines,
          CrossEntropyRows,
          CrossEntropyRows,
          ApplyElementwise};
}

}  // namespace

const Kernels JAXLSTM_INSTRUCTION_SET::kKernels =
    Table<F32>(JAXLSTM_QUOTE(JAXLSTM_INSTRUCTION_SET));

#if defined(__AVX512BF16__)
const Kernels avx512::kBf16Kernels = Table<BF16>("avx512_bf16");
#endif

}  // namespace jaxlstm::simd
