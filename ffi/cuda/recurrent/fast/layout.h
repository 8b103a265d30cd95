// The widths that the fast engine is compiled for, and how it lays out the workspace.
//
// A group of blocks takes one tile of 8 rows, or two in turn, so that it works on one while the
// other's *message* is on its way. A message is all that a block needs from its group for one step.
#pragma once

#include "cuda/recurrent/packing.h"
#include "cuda/recurrent/plan.h"

namespace jaxlstm::cuda::fast {

constexpr int kBlockWarps = 8;
constexpr int kBlockThreads = 32 * kBlockWarps;
constexpr int kMostTiles = 2;
constexpr int kSlots = 2 * kMostTiles;  // for each tile, one message to read and one to write

constexpr int kOperandChunkBytes =
    kMmaRows * kChunkBytes;  // an operand is [chunks, rows, 64 bytes]
constexpr int kSumsTileBytes = kMmaOutputs * kMmaRows * sizeof(float);
constexpr int kCounterBytes = 128;          // each has a cache line to itself
constexpr int kMostStagedBlocks = 160;      // in one launch, which bounds the workspace
constexpr int kMostSharedBytes = 99 << 10;  // which every card from sm_80 on gives a block

struct Variant {
  Kernel kernel;
  int element_bytes;
  int width;  // the largest H; each thread holds up to 128 registers of weights
};

constexpr Variant kVariants[] = {
    {Kernel::kFastBlock, 2, 64},    {Kernel::kFastBlock, 2, 128},  {Kernel::kFastCluster, 2, 256},
    {Kernel::kFastCluster, 2, 512}, {Kernel::kFastStaged, 2, 512}, {Kernel::kFastStaged, 2, 768},
    {Kernel::kFastStaged, 2, 1024}, {Kernel::kFastBlock, 4, 64},   {Kernel::kFastCluster, 4, 256},
    {Kernel::kFastStaged, 4, 256},  {Kernel::kFastStaged, 4, 512}};

constexpr int UnitsOfBlock(Kernel kernel, int width) {
  return kernel == Kernel::kFastBlock ? width : kernel == Kernel::kFastCluster ? 32 : 16;
}

// Going forward, a block multiplies the whole h by the columns of its own units. Going backward, it
// multiplies its own units' cotangents by those same columns, which gives its part of every dh.
constexpr Packing PackingOf(Variant variant, int gates, Pass pass) {
  const int units = UnitsOfBlock(variant.kernel, variant.width);
  const PackedAxis columns{gates, units, /*is_sliced=*/true, /*is_column=*/true};
  const PackedAxis rows{1, variant.width, /*is_sliced=*/false, /*is_column=*/false};
  const bool is_forward = pass == Pass::kForward;
  // A lone block divides its backward depth into four, whatever the number of gates.
  const int padded_gates = variant.kernel == Kernel::kFastBlock ? RoundUp(gates, 4) : gates;
  const int depth = is_forward ? variant.width : padded_gates * units;
  return {is_forward ? columns : rows,
          is_forward ? rows : columns,
          /*slices=*/0,
          /*outputs=*/is_forward ? gates * units : variant.width,
          static_cast<int>(CeilDiv(depth * variant.element_bytes, kChunkBytes)),
          /*in_fragments=*/true};
}

std::optional<Plan> PlanFor(Kernel kernel, const Sizes& sizes, const Device& device);

// What follows from a plan for one pass. The workspace holds the staged kernel's counters, then its
// messages, then each model's weights.
struct Layout {
  Layout(const Sizes& sizes, const Plan& plan, Pass pass);

  Packing packing;
  int tiles;            // of a group
  int groups_of_model;  // the batch divided by their rows
  int message_bytes;    // in the workspace, for a whole group
  int64_t messages_offset, weights_offset;
};

}  // namespace jaxlstm::cuda::fast
