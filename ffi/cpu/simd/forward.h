// The forward pass of rows that share their weights.
#pragma once

#include <vector>

#include "cpu/simd/kernels.h"
#include "cpu/simd/memory.h"
#include "cpu/simd/schedule.h"

namespace jaxlstm::simd {

// The weights as floats, in panels that each hold the four gates of one vector of units.
class ForwardWeights {
 public:
  ForwardWeights(const Kernels& kernels, const LstmShape& shape, int members);

  void Pack(const LstmWeights& weights, Team& team);

  const int64_t panels, width;
  const Scratch kernel;            // [panels, D, width]
  const Scratch recurrent_kernel;  // [panels, H, width]
  const Scratch bias;              // [panels, width]

 private:
  const Kernels& kernels_;
  const LstmShape& shape_;
};

// Writes every output of `rows`. The team divides the units of each step.
void RunRows(const Kernels& kernels, const LstmShape& shape, const ForwardWeights& weights,
             const std::vector<Row<LstmForward>>& rows, Team& team);

}  // namespace jaxlstm::simd
