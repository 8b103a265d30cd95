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

#define JAXLSTM_BY_TYPE(function) ByType<function<F32>, function<BF16>, function<F16>>

}  // namespace

const Kernels JAXLSTM_INSTRUCTION_SET::kKernels = {
    JAXLSTM_QUOTE(JAXLSTM_INSTRUCTION_SET),
    kLanes,
    kTileRows,
    Multiply,
    JAXLSTM_BY_TYPE(ForwardCells),
    JAXLSTM_BY_TYPE(BackwardCells),
    JAXLSTM_BY_TYPE(Widen),
    JAXLSTM_BY_TYPE(WidenTransposed),
    JAXLSTM_BY_TYPE(Narrow),
    SoftmaxLines,
    SoftmaxLines,
    CrossEntropyRows,
    CrossEntropyRows,
    ApplyElementwise,
};

}  // namespace jaxlstm::simd
