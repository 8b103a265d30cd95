// The backward pass of rows that share their matrices.
//
// The cotangents of a token's sums lie in the user's order, with a block of H for each gate, unlike
// the sums of the forward pass. They are the depth of the products that give dh and dx, and the
// columns of the weights' gradients, which can so be written straight into the user's arrays. They
// are kept for only a chunk of steps, until its dx and its part of those gradients are formed.
#pragma once

#include <vector>

#include "cpu/simd/gemm/packed_matrix.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/rnn/row_sums.h"
#include "cpu/simd/rnn/schedule.h"

namespace jaxlstm::simd {

struct BackwardWeights {
  // For `threads` that divide the units of `rows` rows.
  BackwardWeights(const Kernels& kernels, const RecurrenceShape& shape, int threads, int64_t rows,
                  bool wants_dx);

  void Pack(const RecurrenceShape& shape, const RecurrenceBackward& call, Team& team);

  // All are transposed. One that is absent or not needed has no columns.
  PackedMatrix kernel, recurrent_kernel, projection;
};

// Writes dx, dc and dh of `rows`, their `row_sums`, and the sum of their other weight gradients to
// `dw`. The team divides the units of each step.
void RunRows(const Kernels& kernels, const RecurrenceShape& shape, const BackwardWeights& weights,
             const std::vector<Row<RecurrenceBackward>>& rows, Team& team,
             const WeightGradients& dw, const RowSums& row_sums);

}  // namespace jaxlstm::simd
