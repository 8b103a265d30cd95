// The forward pass of rows that share their weights.
#pragma once

#include <vector>

#include "cpu/simd/gemm/packed_matrix.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/rnn/schedule.h"

namespace jaxlstm::simd {

struct ForwardWeights {
  // For `threads` that divide the units of `rows` rows.
  ForwardWeights(const Kernels& kernels, const RecurrenceShape& shape, int threads, int64_t rows);

  void Pack(const RecurrenceShape& shape, const Weights& weights, Team& team);

  const int64_t columns;  // of the two kernels, where each vector of units has its gates together
  PackedMatrix kernel, recurrent_kernel;
  PackedMatrix projection;  // with no columns if there is none
};

// Writes every output of `rows`. The team divides the units of each step.
void RunRows(const Kernels& kernels, const RecurrenceShape& shape, const ForwardWeights& weights,
             const std::vector<Row<RecurrenceForward>>& rows, Team& team);

}  // namespace jaxlstm::simd
