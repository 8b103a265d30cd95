#include "cuda/plan.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace jaxlstm::cuda {
namespace {

constexpr int kMostRowUnits = kThreads * kUnitsPerThread;
constexpr int kMostRows = kMostRowUnits / kMmaOutputs;
constexpr int kPortableCluster = 8;  // larger ones leave multiprocessors idle

// Clusters that do not all fit on the card at once take turns. Past this many turns, a cooperative
// launch with taller tiles is expected to win.
constexpr int kMostClusterWaves = 2;

int64_t Blocks(const Sizes& sizes, const Plan& plan) {
  return sizes.models * CeilDiv(sizes.batch, plan.rows) * plan.blocks;
}

bool Fits(const Sizes& sizes, const Plan& plan, const Device& device) {
  return plan.units * plan.rows <= kMostRowUnits &&
         Layout(sizes, plan, Pass::kForward).shared_bytes <= device.shared_bytes &&
         Layout(sizes, plan, Pass::kBackward).shared_bytes <= device.shared_bytes;
}

// The units divided among so many blocks, for the lowest tile.
Plan Divided(Kernel kernel, const Sizes& sizes, int blocks) {
  const int units = RoundUp(CeilDiv(sizes.units, blocks), kMmaOutputs);
  return {kernel, blocks, units, kMmaRows};
}

// As many blocks as the units allow.
Plan Spread(Kernel kernel, const Sizes& sizes, int rows) {
  return {kernel, static_cast<int>(CeilDiv(sizes.units, kMmaOutputs)), kMmaOutputs, rows};
}

std::optional<Plan> Block(const Sizes& sizes, const Device& device) {
  const Plan plan = Divided(Kernel::kBlock, sizes, 1);
  return Fits(sizes, plan, device) ? std::optional(plan) : std::nullopt;
}

// The smallest cluster that fits, made larger while that shortens a step and the card has room.
std::optional<Plan> Cluster(const Sizes& sizes, const Device& device) {
  std::optional<Plan> best;
  for (int blocks = 2; blocks <= device.cluster_blocks; blocks *= 2) {
    const Plan plan = Divided(Kernel::kCluster, sizes, blocks);
    const bool better = !best || (blocks <= kPortableCluster && plan.units < best->units &&
                                  Blocks(sizes, plan) <= device.multiprocessors);
    if (better && Fits(sizes, plan, device)) best = plan;
  }
  return best;
}

// The lowest tiles with which every block is on the card at once.
std::optional<Plan> Cooperative(const Sizes& sizes, const Device& device) {
  for (int rows = kMmaRows; device.cooperative && rows <= kMostRows; rows *= 2) {
    const Plan plan = Spread(Kernel::kCooperative, sizes, rows);
    if (Blocks(sizes, plan) <= device.multiprocessors && Fits(sizes, plan, device)) return plan;
  }
  return {};
}

// The tallest tiles that the batch fills, since each tile reads all the weights at every step.
std::optional<Plan> Step(const Sizes& sizes, const Device&) {
  int rows = kMmaRows;
  while (rows < std::min<int64_t>(sizes.batch, kMostRows)) rows *= 2;
  return Spread(Kernel::kStep, sizes, rows);
}

void CheckSizes(const Sizes& sizes) {
  if (sizes.units < 1 || sizes.units > kMostUnits) {
    throw std::invalid_argument("H must be from 1 to " + std::to_string(kMostUnits) +
                                " on CUDA, but is " + std::to_string(sizes.units));
  }
}

}  // namespace

std::optional<Plan> Choose(const Sizes& sizes, const Device& device, std::optional<Kernel> forced) {
  CheckSizes(sizes);
  if (forced) {
    constexpr decltype(&Step) kByKernel[] = {Step, Block, Cluster, Cooperative};
    return kByKernel[static_cast<int>(*forced)](sizes, device);
  }
  if (const auto block = Block(sizes, device)) return block;
  const auto cluster = Cluster(sizes, device), cooperative = Cooperative(sizes, device);
  const bool crowded =
      cluster && Blocks(sizes, *cluster) > kMostClusterWaves * device.multiprocessors;
  if (cluster && !(crowded && cooperative)) return cluster;
  return cooperative ? cooperative : Step(sizes, device);
}

Layout::Layout(const Sizes& sizes, const Plan& chosen, Pass pass)
    : plan(chosen), tiles(CeilDiv(sizes.batch, plan.rows)), grid(Blocks(sizes, plan)) {
  outputs = plan.units * (pass == Pass::kForward ? sizes.gates : 1);
  depth = sizes.units * (pass == Pass::kForward ? 1 : sizes.gates);
  chunks = CeilDiv(depth * SizeOf(sizes.type), kChunkBytes);
  // A quarter of a warp loads a chunk from each of two rows. An odd pitch puts those in different
  // banks, and the four floats after each row of the sums do the same for their stores.
  pitch = (chunks | 1) * kChunkBytes;
  sums_pitch = outputs + 4;
  const int pieces = outputs / kMmaOutputs * CeilDiv(plan.rows, kMmaRows * kMmasPerLoad);
  splits = std::clamp(kWarps / pieces, 1, chunks);

  sums_bytes = RoundUp(int64_t{splits} * plan.rows * sums_pitch * sizeof(float), 2 * kChunkBytes);
  weights_bytes = int64_t{outputs} * pitch;
  operand_bytes = int64_t{2} * plan.rows * pitch;  // one to read while the next is written
  const bool operand_is_shared = plan.kernel == Kernel::kBlock || plan.kernel == Kernel::kCluster;
  shared_bytes = sums_bytes + (plan.kernel == Kernel::kStep ? 0 : weights_bytes) +
                 (operand_is_shared ? operand_bytes : 0);

  state_offset = sizes.models * tiles * operand_bytes;
  weights_offset = state_offset + grid * plan.units * plan.rows * 2 * sizeof(float);
  workspace_bytes = weights_offset + sizes.models * plan.blocks * weights_bytes;
}

Workspace::Workspace(int64_t units, int gates, Type type, Pass pass) : tile_rows(kMostRows) {
  const Sizes one_tile{/*models=*/1, /*batch=*/kMostRows, units, gates, type};
  CheckSizes(one_tile);
  // A cooperative launch never has taller tiles than this, and uses only the operands.
  const Layout layout(one_tile, *Step(one_tile, {}), pass);
  bytes_per_tile = layout.weights_offset;
  bytes_per_model = layout.workspace_bytes - layout.weights_offset;
}

}  // namespace jaxlstm::cuda
