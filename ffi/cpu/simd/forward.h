// The forward pass of rows that share their weights.
#pragma once

#include <vector>

#include "cpu/simd/kernels.h"
#include "cpu/simd/panels.h"
#include "cpu/simd/schedule.h"

namespace jaxlstm::simd {

class ForwardWeights {
 public:
  // For `members` that divide the units of `rows` rows.
  ForwardWeights(const Kernels& kernels, const LstmShape& shape, int members, int64_t rows);

  void Pack(const LstmWeights& weights, Team& team);

  const int64_t columns;  // each vector of units has its four gates side by side
  Panels kernel, recurrent_kernel;
  const Scratch bias;  // [columns]

 private:
  const Kernels& kernels_;
  const LstmShape& shape_;
};

// Writes every output of `rows`. The team divides the units of each step.
void RunRows(const Kernels& kernels, const LstmShape& shape, const ForwardWeights& weights,
             const std::vector<Row<LstmForward>>& rows, Team& team);

}  // namespace jaxlstm::simd
