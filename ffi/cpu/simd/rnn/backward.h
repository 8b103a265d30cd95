// The backward pass of rows that share their weights.
#pragma once

#include <vector>

#include "cpu/simd/gemm/packed_matrix.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/rnn/schedule.h"

namespace jaxlstm::simd {

struct BackwardWeights {
  // For `threads` that divide the units of `rows` rows.
  BackwardWeights(const Kernels& kernels, const RecurrenceShape& shape, int threads, int64_t rows,
                  bool wants_dx);

  void Pack(const RecurrenceShape& shape, const Weights& weights, Team& team);

  // All are transposed. One that is absent or not needed has no columns.
  PackedMatrix kernel, recurrent_kernel, projection;
};

// Writes dx, dc and dh of `rows`, and the sum of their weight gradients to `dw`. The team divides
// the units of each step.
void RunRows(const Kernels& kernels, const RecurrenceShape& shape, const BackwardWeights& weights,
             const std::vector<Row<RecurrenceBackward>>& rows, Team& team,
             const WeightGradients& dw);

}  // namespace jaxlstm::simd
