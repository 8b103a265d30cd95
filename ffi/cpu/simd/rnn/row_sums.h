// The gradients of the vectors among a model's weights, where each row sums its own steps first.
//
// The peepholes' gradient is no matrix product, so it always goes this way. The bias's does if it
// is wanted apart for some of the calls, as when `vmap` gives each example a bias. No two threads
// ever add to one place, and the rows are added in a fixed order.
#pragma once

#include <vector>

#include "cpu/simd/memory.h"
#include "cpu/simd/rnn/schedule.h"

namespace jaxlstm::simd {

class RowSums {
 public:
  // `model` must outlive this object.
  RowSums(const RecurrenceShape& shape, const std::vector<Row<RecurrenceBackward>>& model);

  // The model's gradients that are left to the matrix products.
  WeightGradients Others() const;

  // Those of the row with this number, or null if that gradient does not go this way.
  float* bias(int64_t row) const { return bias_size_ ? sums_[row] : nullptr; }
  float* peephole(int64_t row) const { return peephole_size_ ? sums_[row] + bias_size_ : nullptr; }
  void Zero(int64_t row) const;

  // Writes each call's gradients, once every row has run.
  void Finish(Team& team) const;

 private:
  const std::vector<Row<RecurrenceBackward>>& model_;
  const int64_t bias_size_, peephole_size_;
  const ScratchMatrix sums_;
};

}  // namespace jaxlstm::simd
