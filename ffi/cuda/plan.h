// Chooses a kernel and lays out its blocks and memory. It is arithmetic on sizes, with no CUDA
// call.
//
// A *group* of blocks runs one tile of batch rows of one model, and each block owns some units. At
// every step a block multiplies its slice of the recurrent weights by the *operand*, which is the
// tile's whole h going forward and its gates' cotangents going backward. It then updates its own
// units, and publishes their part of the next operand. The kernels differ only in where the weights
// and the operand live, and in how a group synchronises.
#pragma once

#include <cstdint>
#include <optional>

#include "core/types.h"
#include "cuda/grid.h"

namespace jaxlstm::cuda {

constexpr int kUnitsPerThread = 2;  // their state and next inputs stay in registers
constexpr int kMmaOutputs = 16;     // the m of an mma, which runs over the weights' rows
constexpr int kMmaRows = 8;         // its n, which runs over the batch
constexpr int kMmasPerLoad = 4;     // how many tiles of the batch share one load of weights
constexpr int kChunkBytes = 64;     // of depth: 16 bytes for each of the four lanes on a row

enum class Kernel {
  kStep,         // one launch for each step; weights and operand in global memory
  kBlock,        // a group is one block; weights and operand in shared memory
  kCluster,      // a group is a cluster; each block has a copy of the operand
  kCooperative,  // weights in shared memory, operand in global memory; the whole grid synchronises
};
constexpr const char* kKernelNames[] = {"step", "block", "cluster", "cooperative"};

// The kernel with that index in kKernelNames. Any other number stands for none.
inline std::optional<Kernel> KernelAt(int index) {
  if (index < 0 || index > static_cast<int>(Kernel::kCooperative)) return {};
  return static_cast<Kernel>(index);
}

enum class Pass { kForward, kBackward };

struct Device {
  int capability;       // 90 for sm_90
  int multiprocessors;  // each is given one block at a time
  int shared_bytes;     // the most that a block may ask for
  int cluster_blocks;   // the largest cluster; 1 if there are none
  bool cooperative;     // whether a cooperative launch may be used
};

struct Sizes {
  int64_t models, batch, units;
  int gates;  // of the cell
  Type type;
};

struct Plan {
  Kernel kernel;
  int blocks;  // in a group
  int units;   // of a block; a multiple of kMmaOutputs
  int rows;    // of a tile; a multiple of kMmaRows
};

// The best kernel that fits, or `forced` if that fits. Both passes use the same plan.
std::optional<Plan> Choose(const Sizes& sizes, const Device& device,
                           std::optional<Kernel> forced = {});

// What follows from a plan for one pass.
struct Layout {
  Layout(const Sizes& sizes, const Plan& plan, Pass pass);

  Plan plan;
  int64_t tiles;   // of a model
  int64_t grid;    // blocks in all
  int outputs;     // rows of a block's weights
  int depth;       // columns of the weights and of the operand
  int chunks;      // the depth in chunks, padded with zeros
  int pitch;       // bytes from row to row, in both
  int splits;      // parts of the depth that different warps sum
  int sums_pitch;  // floats from row to row of the sums, which are [splits, rows, outputs]

  // Shared memory holds the sums, then any weights, then any operand.
  int64_t sums_bytes, weights_bytes, operand_bytes, shared_bytes;
  // The workspace holds each group's operand, then each block's state, then each model's weights.
  int64_t state_offset, weights_offset, workspace_bytes;
};

// The size of a workspace that is enough for whichever plan the device turns out to get. It comes
// in parts, so that Python can apply it to a batch whose size is symbolic.
struct Workspace {
  Workspace(int64_t units, int gates, Type type, Pass pass);

  int64_t Bytes(int64_t models, int64_t batch) const {
    return models * (bytes_per_model + CeilDiv(batch, tile_rows) * bytes_per_tile);
  }

  int64_t tile_rows, bytes_per_tile, bytes_per_model;
};

// The largest H, which keeps offsets within a block in 32 bits.
constexpr int64_t kMostUnits = 1 << 18;

}  // namespace jaxlstm::cuda
