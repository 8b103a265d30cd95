// How a loop's work is divided among threads, and into pieces that fit the caches.
#pragma once

#include "cpu/simd/gemm/kernels.h"
#include "cpu/simd/loop/program.h"

namespace jaxlstm::simd {

// A tile's rows pass through the elementwise instructions together, within the nearest cache.
constexpr int64_t kTileBytes = 24 << 10, kMostTileRows = 64;

struct LoopPlan {
  enum class Split {
    kModels,
    kRows,     // threads meet once in each chunk, but each reads all the weights
    kColumns,  // each has a part of every matrix, and they meet after each stage
  };

  Split split;
  int threads;
  int64_t block_rows;  // the most rows of a model that go through all the steps together
  int64_t chunk_steps;
  int64_t tile_rows;
  double cycles;  // an estimate for all the work on one thread

  // The threads that work on one model, and the groups of them that have their own rows.
  int team_size() const { return split == Split::kModels ? 1 : threads; }
  int groups() const { return split == Split::kRows ? threads : 1; }
  int64_t group_rows() const { return CeilDiv(block_rows, groups()); }
};

// It depends only on its arguments, so that every run adds in the same order. A stream has
// its matrices packed and its helpers awake already, and runs its models in turn.
LoopPlan PlanLoop(const GemmKernels& gemm, const Loop& loop, int64_t most_threads, bool is_stream);

}  // namespace jaxlstm::simd
