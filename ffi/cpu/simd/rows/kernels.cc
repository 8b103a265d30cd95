// Compiled once for each instruction set: see ../kernels.h.
#include "cpu/simd/kernels.h"

#include "cpu/simd/rows/cross_entropy.h"
#include "cpu/simd/rows/elementwise.h"
#include "cpu/simd/rows/logit_tiles.h"
#include "cpu/simd/rows/softmax.h"

namespace jaxlstm::simd {
namespace {

constexpr RowKernels RowTable() {
  RowKernels table{};
  table.lanes = kLanes;
  table.softmax_forward = SoftmaxLines;
  table.softmax_backward = SoftmaxLines;
  table.cross_entropy_forward = CrossEntropyRows;
  table.cross_entropy_backward = CrossEntropyRows;
  table.elementwise = ApplyElementwise;
  table.add_logits = AddLogits;
  table.merge_logit_sums = MergeLogitSums;
  table.logs_of_sums = LogsOfSums;
  table.logit_gradients = ByType<LogitGradients<F32>, LogitGradients<BF16>, LogitGradients<F32>>;
  return table;
}

}  // namespace

// A constant, so that no code of this instruction set runs when the module is loaded.
constexpr RowKernels JAXLSTM_INSTRUCTION_SET::kRows = RowTable();

}  // namespace jaxlstm::simd
