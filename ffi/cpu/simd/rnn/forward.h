// The forward pass of rows that share their matrices, or of their tangents.
//
// A user's kernel has a block of H columns for each gate. Here its columns, and so a token's sums,
// lie as [vectors of units, gates, lanes], with H padded to whole vectors. A run of columns then
// holds every gate of some units, so a thread can go from its product to its cells without waiting
// for another. The saved gates keep the user's order.
#pragma once

#include <vector>

#include "cpu/simd/kernels.h"
#include "cpu/simd/rnn/schedule.h"
#include "cpu/simd/rnn/tangent_terms.h"
#include "cpu/simd/rnn/weight_matrix.h"

namespace jaxlstm::simd {

// Whether a call reads its matrices where they lie. Python asks too.
bool IsShort(int64_t steps, int64_t rows);

// Whether `rows` rows use the matrices of floats often enough to repay packing them.
bool RepaysPacking(const RecurrenceShape& shape, int64_t rows);

struct ForwardWeights {
  // For `threads` that divide the units of `rows` rows, of calls like this one.
  ForwardWeights(const Kernels& kernels, const RecurrenceShape& shape,
                 const RecurrenceForward& call, int threads, int64_t rows);

  // Packs them, or only notes where they lie.
  void Pack(const RecurrenceShape& shape, const RecurrenceForward& call, Team& team);

  const int64_t columns;  // of the two kernels, where each vector of units has its gates together
  WeightMatrix kernel, recurrent_kernel;
  WeightMatrix projection;  // with no columns if there is none
  MatrixTangents tangents;
};

// Writes every output of `rows`. The team divides the units of each step.
void RunRows(const Kernels& kernels, const RecurrenceShape& shape, const ForwardWeights& weights,
             const std::vector<Row<RecurrenceForward>>& rows, Team& team);

}  // namespace jaxlstm::simd
