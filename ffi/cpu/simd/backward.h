// The backward pass of rows that share their weights.
#pragma once

#include <vector>

#include "cpu/simd/kernels.h"
#include "cpu/simd/memory.h"
#include "cpu/simd/schedule.h"

namespace jaxlstm::simd {

// The transpose of an [N, 4H] matrix as floats, in panels of up to a tile's width of its N columns.
class TransposedMatrix {
 public:
  // There is a whole number of panels for each of `members`, if there are columns enough.
  TransposedMatrix(const Kernels& kernels, const LstmShape& shape, int64_t columns, int members);

  int64_t panels() const { return panels_; }
  Range Columns(Range panels) const;
  void Pack(const void* matrix, Range panels);

  // out[r][columns of the panels] = dz[r] times those panels, for r < rows.
  void Multiply(const float* const* dz, float* const* out, int64_t rows, Range panels) const;

 private:
  const Kernels& kernels_;
  const Type type_;
  const int64_t depth_, columns_, vectors_, panels_;
  const Scratch data_;
};

struct BackwardWeights {
  BackwardWeights(const Kernels& kernels, const LstmShape& shape, int members);
  void Pack(const LstmWeights& weights, Team& team);

  TransposedMatrix kernel, recurrent_kernel;
};

// Writes dx, dc and dh of `rows`, and the sum of their weight gradients to `dw`. The team divides
// the units of each step.
void RunRows(const Kernels& kernels, const LstmShape& shape, const BackwardWeights& weights,
             const std::vector<Row<LstmBackward>>& rows, Team& team, const LstmWeightGradients& dw);

}  // namespace jaxlstm::simd
