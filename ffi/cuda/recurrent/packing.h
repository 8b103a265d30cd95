// Copies the recurrent kernel to the workspace, with each block's slice in the order in which that
// block will read it. The whole card does this at once, and the blocks then load 16 bytes at a time.
#pragma once

#include <cstdint>

#include "core/types.h"

namespace jaxlstm::cuda {

constexpr int kMmaOutputs = 16;  // the m of an mma, which runs over the weights' rows
constexpr int kMmaRows = 8;      // its n, which runs over the batch
constexpr int kChunkBytes = 64;  // of depth: 16 bytes for each of the four lanes on a row

// A slice is a matrix of *outputs* by *depth*. Each of those axes runs over some gates, and within
// each gate over some units. Whatever lies past the last gate or unit is zero.
struct PackedAxis {
  int gates, units;
  bool is_sliced;  // whether the units are the block's own, or start from the first
  bool is_column;  // of the recurrent kernel; if not, it is a row
};

struct Packing {
  PackedAxis output, depth;
  int slices;   // of a model
  int outputs;  // of a slice; a multiple of kMmaOutputs
  int chunks;   // from one output to the next
  // Whether a slice is [outputs / 16, chunks, 2, 32 lanes] of mma's A fragments, or is row-major.
  bool in_fragments;

  constexpr int64_t SliceBytes() const { return int64_t{outputs} * chunks * kChunkBytes; }
};

struct Recurrence;

// Queues the copy, which rounds to TF32 if the call's products do.
void PackWeights(void* stream, const Recurrence& call, const Packing& packing, char* to);

}  // namespace jaxlstm::cuda
