#include "cuda/recurrent/fast/layout.h"

#include <algorithm>

namespace jaxlstm::cuda::fast {
namespace {

// The kernels count positions in [M, S] in 32 bits.
bool HasFewPositions(const Sizes& sizes) {
  return static_cast<double>(sizes.models) * RoundUp(sizes.batch, kMostTiles * kMmaRows) *
             sizes.steps <
         (int64_t{1} << 30);
}

std::optional<Plan> PlanOf(Variant variant, const Sizes& sizes, const Device& device) {
  Plan plan{variant.kernel, 0, UnitsOfBlock(variant.kernel, variant.width), kMmaRows,
            variant.width};
  plan.blocks = CeilDiv(sizes.units, plan.units);
  if (plan.kernel == Kernel::kFastBlock) return plan;
  if (plan.kernel == Kernel::kFastCluster) {
    plan.blocks = std::max(plan.blocks, 2);
    plan.groups = plan.blocks <= device.cluster_blocks ? device.clusters[plan.blocks] : 0;
  } else if (device.cooperative) {
    plan.groups = std::min(device.multiprocessors, kMostStagedBlocks) / plan.blocks;
  }
  if (plan.groups == 0) return {};
  // Groups that would wait for room take two tiles each, which also hides their messages' latency.
  if (plan.Groups(sizes) > plan.groups && sizes.batch > kMmaRows) plan.rows *= kMostTiles;
  return plan;
}

}  // namespace

std::optional<Plan> PlanFor(Kernel kernel, const Sizes& sizes, const Device& device) {
  if (!JAXLSTM_FAST_KERNELS || !sizes.may_be_fast || !HasFewPositions(sizes)) return {};
  if (device.shared_bytes < kMostSharedBytes) return {};
  for (const Variant& variant : kVariants) {
    if (variant.kernel == kernel && variant.element_bytes == SizeOf(sizes.type) &&
        variant.width >= sizes.units) {
      return PlanOf(variant, sizes, device);
    }
  }
  return {};
}

Layout::Layout(const Sizes& sizes, const Plan& plan, Pass pass)
    : tiles(plan.rows / kMmaRows), groups_of_model(CeilDiv(sizes.batch, plan.rows)) {
  const int element_bytes = SizeOf(sizes.type);
  packing = PackingOf({plan.kernel, element_bytes, plan.width}, sizes.gates, pass);
  packing.slices = plan.blocks;

  const int operand_chunks = CeilDiv(plan.blocks * plan.units * element_bytes, kChunkBytes);
  message_bytes = pass == Pass::kForward ? operand_chunks * kOperandChunkBytes
                                         : plan.blocks * plan.blocks * kSumsTileBytes;
  const int64_t staged_groups = plan.kernel == Kernel::kFastStaged ? plan.groups : 0;
  messages_offset = staged_groups * kMostTiles * kCounterBytes;
  weights_offset = messages_offset + staged_groups * kSlots * message_bytes;
}

}  // namespace jaxlstm::cuda::fast
