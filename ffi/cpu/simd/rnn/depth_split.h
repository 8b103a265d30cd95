// The two products of a single step of a few rows, divided among threads along their depth.
//
// Such a step only waits for the weights to arrive. Threads that divide the units each read short
// runs of every row of the matrices, which is up to half as fast as reading whole rows. So here
// each thread takes whole blocks of depth. Their sums are then added in the order in which one
// product adds them, which gives the same bits.
#pragma once

#include <vector>

#include "cpu/simd/rnn/forward.h"

namespace jaxlstm::simd {

class DepthSplit {
 public:
  // Whether a call is of that kind, and has blocks that keep the threads equally busy.
  static bool Suits(const RecurrenceShape& shape, int64_t rows, int threads);

  DepthSplit(const Kernels& kernels, const RecurrenceShape& shape, const Weights& weights,
             int64_t columns, int64_t rows, int threads);

  // All the threads multiply, and after that each adds up its part of the sums.
  void Multiply(const float* const* x, const float* const* h, int64_t rows, int thread) const;
  void AddUp(float* const* from_x, float* const* from_h, Range rows, Range columns) const;

 private:
  struct Block {
    bool is_of_h;
    Range depth;
    int thread;
  };

  static std::vector<Block> BlocksOf(const RecurrenceShape& shape, int threads);

  const Kernels& kernels_;
  const RecurrenceShape& shape_;
  const Weights& weights_;
  const int64_t columns_, most_rows_;
  const std::vector<Block> blocks_;
  const ScratchMatrix sums_;  // [blocks, most_rows_] of `columns_`
};

}  // namespace jaxlstm::simd
