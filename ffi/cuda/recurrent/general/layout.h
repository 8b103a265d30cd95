// How the general engine's four kernels divide a call among blocks and warps, and lay out memory.
#pragma once

#include "cuda/grid.h"
#include "cuda/recurrent/packing.h"
#include "cuda/recurrent/plan.h"

namespace jaxlstm::cuda::general {

constexpr int kUnitsPerThread = 2;  // their state and next inputs stay in registers
constexpr int kMmasPerLoad = 4;     // how many tiles of the batch share one load of weights
constexpr int kBandRows = kMmaRows * kMmasPerLoad;
constexpr int kMostRows = kThreads * kUnitsPerThread / kMmaOutputs;

std::optional<Plan> PlanFor(Kernel kernel, const Sizes& sizes, const Device& device);

// The most that one model's packed weights take, under any plan.
int64_t MostWeightBytes(const Sizes& sizes, Pass pass);

// What follows from a plan for one pass.
struct Layout {
  Layout(const Sizes& sizes, const Plan& plan, Pass pass);

  Plan plan;
  int64_t tiles;    // of a model
  int64_t grid;     // blocks in all
  Packing packing;  // of the weights
  int depth;        // columns of the weights and of the operand
  int chunks;       // the depth in chunks, padded with zeros
  int pitch;        // bytes from row to row, in both
  int splits;       // parts of the depth that different warps sum
  int sums_pitch;   // floats from row to row of the sums, which are [splits, rows, outputs]

  // A warp takes one band of rows and one split, for every so many outputs from its first. They are
  // listed here, so that no step has to divide.
  struct WarpsPart {
    int16_t first_output, row, split;
  } parts[kWarps];
  int output_stride;

  // Shared memory holds the sums, then any weights, then any operand.
  int64_t sums_bytes, weights_bytes, operand_bytes, shared_bytes;
  // The workspace holds each group's operand, then each block's state or each group's counter, then
  // each model's weights.
  int64_t state_offset, weights_offset;
};

}  // namespace jaxlstm::cuda::general
