#include "cuda/recurrent/general/layout.h"

#include <algorithm>

namespace jaxlstm::cuda::general {
namespace {

constexpr int kMostRowUnits = kThreads * kUnitsPerThread;
constexpr int kPortableCluster = 8;  // larger ones leave multiprocessors idle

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
    Plan plan = Divided(Kernel::kCluster, sizes, blocks);
    plan.groups = device.clusters[blocks];
    const bool better = !best || (blocks <= kPortableCluster && plan.units < best->units &&
                                  plan.Groups(sizes) <= plan.groups);
    if (better && plan.groups > 0 && Fits(sizes, plan, device)) best = plan;
  }
  return best;
}

// The lowest tiles with which every block is on the card at once.
std::optional<Plan> Cooperative(const Sizes& sizes, const Device& device) {
  for (int rows = kMmaRows; device.cooperative && rows <= kMostRows; rows *= 2) {
    Plan plan = Spread(Kernel::kCooperative, sizes, rows);
    plan.groups = device.multiprocessors / plan.blocks;
    if (plan.Groups(sizes) <= plan.groups && Fits(sizes, plan, device)) return plan;
  }
  return {};
}

// The tallest tiles that the batch fills, since each tile reads all the weights at every step.
std::optional<Plan> Step(const Sizes& sizes, const Device&) {
  int rows = kMmaRows;
  while (rows < std::min<int64_t>(sizes.batch, kMostRows)) rows *= 2;
  return Spread(Kernel::kStep, sizes, rows);
}

}  // namespace

std::optional<Plan> PlanFor(Kernel kernel, const Sizes& sizes, const Device& device) {
  constexpr decltype(&Step) kByKernel[] = {Step, Block, Cluster, Cooperative};
  return kByKernel[static_cast<int>(kernel)](sizes, device);
}

int64_t MostWeightBytes(const Sizes& sizes, Pass pass) {
  // Larger clusters round the units up further, until every block has the fewest that it can.
  Plan plan = Divided(Kernel::kCluster, sizes, 2);
  while (plan.units > kMmaOutputs && plan.blocks < kLargestCluster) {
    plan = Divided(Kernel::kCluster, sizes, 2 * plan.blocks);
  }
  return plan.blocks * Layout(sizes, plan, pass).weights_bytes;
}

Layout::Layout(const Sizes& sizes, const Plan& chosen, Pass pass)
    : plan(chosen), tiles(CeilDiv(sizes.batch, plan.rows)), grid(plan.Groups(sizes) * plan.blocks) {
  const bool is_forward = pass == Pass::kForward;
  const int units = sizes.units;
  packing.output = {is_forward ? sizes.gates : 1, plan.units, /*is_sliced=*/true, is_forward};
  packing.depth = {is_forward ? 1 : sizes.gates, units, /*is_sliced=*/false, !is_forward};
  packing.slices = plan.blocks;
  packing.outputs = packing.output.gates * plan.units;
  packing.in_fragments = false;
  depth = packing.depth.gates * units;
  chunks = CeilDiv(depth * SizeOf(sizes.type), kChunkBytes);
  // A quarter of a warp loads a chunk from each of two rows. An odd pitch puts those in different
  // banks, and the four floats after each row of the sums do the same for their stores.
  packing.chunks = chunks | 1;
  pitch = packing.chunks * kChunkBytes;
  sums_pitch = packing.outputs + 4;

  const int bands = CeilDiv(plan.rows, kBandRows);
  const int across = std::min(packing.outputs / kMmaOutputs, kWarps / bands);
  splits = std::min(kWarps / (across * bands), chunks);
  output_stride = across * kMmaOutputs;
  for (int warp = 0; warp < kWarps; ++warp) {
    parts[warp] = {static_cast<int16_t>(warp % across * kMmaOutputs),
                   static_cast<int16_t>(warp / across % bands * kBandRows),
                   static_cast<int16_t>(warp / (across * bands))};
  }

  sums_bytes = RoundUp(int64_t{splits} * plan.rows * sums_pitch * sizeof(float), 2 * kChunkBytes);
  weights_bytes = packing.SliceBytes();
  operand_bytes = int64_t{2} * plan.rows * pitch;  // one to read while the next is written
  const bool operand_is_shared = plan.kernel == Kernel::kBlock || plan.kernel == Kernel::kCluster;
  shared_bytes = sums_bytes + (plan.kernel == Kernel::kStep ? 0 : weights_bytes) +
                 (operand_is_shared ? operand_bytes : 0);

  state_offset = operand_is_shared ? 0 : plan.Groups(sizes) * operand_bytes;
  const int64_t state_bytes = grid * plan.units * plan.rows * 2 * sizeof(float);
  weights_offset = operand_is_shared ? 0 : state_offset + state_bytes;
}

}  // namespace jaxlstm::cuda::general
