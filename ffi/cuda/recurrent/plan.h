// Chooses a kernel, and how its blocks divide the work. It is arithmetic on sizes, with no CUDA
// call.
//
// A *group* of blocks runs one tile of batch rows of one model, and each block owns some units. At
// every step a block multiplies its slice of the recurrent weights by the *operand*, which is the
// tile's h going forward and its gates' cotangents going backward. It then updates its own units,
// and publishes their part of the next operand.
//
// The general engine takes any cell, type and size. The fast one keeps the weights in registers,
// and is built for the standard cells at a few widths.
#pragma once

#include <cstdint>
#include <iterator>
#include <optional>

#include "core/types.h"
#include "cuda/card.h"

namespace jaxlstm::cuda {

enum class Kernel {
  kStep,         // one launch for each step; weights and operand in global memory
  kBlock,        // a group is one block; weights and operand in shared memory
  kCluster,      // a group is a cluster; each block has a copy of the operand
  kCooperative,  // weights in shared memory, operand in global memory
  kFastBlock,    // a group is one block
  kFastCluster,  // a group is a cluster, whose blocks send to each other's shared memory
  kFastStaged,   // a group's blocks send through global memory, under a cooperative launch
};
constexpr const char* kKernelNames[] = {"step",       "block",        "cluster",    "cooperative",
                                        "fast-block", "fast-cluster", "fast-staged"};

constexpr bool IsFast(Kernel kernel) { return kernel >= Kernel::kFastBlock; }

// The kernel with that index in kKernelNames. Any other number stands for none.
inline std::optional<Kernel> KernelAt(int index) {
  if (index < 0 || index >= static_cast<int>(std::size(kKernelNames))) return {};
  return static_cast<Kernel>(index);
}

enum class Pass { kForward, kBackward };

struct Sizes {
  int64_t models, batch, steps, units;
  int gates;  // of the cell
  Type type;
  bool may_be_fast;       // the cell has a kMemoryGate, and the products may use the tensor cores
  bool is_exact = false;  // the products are float32, and may not use them
};

struct Plan {
  Kernel kernel;
  int blocks;      // in a group
  int units;       // of a block; a multiple of kMmaOutputs
  int rows;        // of a group; a multiple of kMmaRows
  int width = 0;   // the H that a fast kernel was compiled for
  int groups = 0;  // how many are on the card at once, or 0 if the choice did not ask

  constexpr int64_t Groups(const Sizes& sizes) const {
    return sizes.models * CeilDiv(sizes.batch, rows);
  }
};

// Of the kernels that fit, the one with the least time by model.h; or `forced` if that fits.
std::optional<Plan> Choose(const Sizes& sizes, const Device& device,
                           std::optional<Kernel> forced = {});

// The size of a workspace that is enough for whichever plan the device turns out to get. It comes
// in parts, so that Python can apply it to a batch whose size is symbolic.
struct Workspace {
  Workspace(int64_t units, int gates, Type type, bool may_be_fast, Pass pass,
            std::optional<Kernel> forced);

  int64_t Bytes(int64_t models, int64_t batch) const {
    return fixed_bytes + models * (bytes_per_model + CeilDiv(batch, tile_rows) * bytes_per_tile);
  }

  int64_t tile_rows, bytes_per_tile, bytes_per_model, fixed_bytes;
};

// The largest H, which keeps offsets within a block in 32 bits.
constexpr int64_t kMostUnits = 1 << 18;

}  // namespace jaxlstm::cuda
