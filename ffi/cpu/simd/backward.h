// The backward pass of rows that share their weights.
#pragma once

#include <vector>

#include "cpu/simd/kernels.h"
#include "cpu/simd/panels.h"
#include "cpu/simd/schedule.h"

namespace jaxlstm::simd {

struct BackwardWeights {
  // For `members` that divide the units of `rows` rows.
  BackwardWeights(const Kernels& kernels, const LstmShape& shape, int members, int64_t rows);

  void Pack(const LstmWeights& weights, Team& team);

  Panels kernel, recurrent_kernel;  // transposed; the first has no columns if dx is not wanted
};

// Writes dx, dc and dh of `rows`, and the sum of their weight gradients to `dw`. The team divides
// the units of each step.
void RunRows(const Kernels& kernels, const LstmShape& shape, const BackwardWeights& weights,
             const std::vector<Row<LstmBackward>>& rows, Team& team, const LstmWeightGradients& dw);

}  // namespace jaxlstm::simd
