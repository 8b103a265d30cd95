#include "cuda/recurrent/plan.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/recurrent/fast/layout.h"
#include "cuda/recurrent/general/layout.h"

namespace jaxlstm::cuda {
namespace {

void CheckUnits(int64_t units) {
  if (units < 1 || units > kMostUnits) {
    throw std::invalid_argument("H must be from 1 to " + std::to_string(kMostUnits) +
                                " on CUDA, but is " + std::to_string(units));
  }
}

constexpr Kernel kFastKernels[] = {Kernel::kFastBlock, Kernel::kFastCluster, Kernel::kFastStaged};

}  // namespace

std::optional<Plan> Choose(const Sizes& sizes, const Device& device, std::optional<Kernel> forced) {
  CheckUnits(sizes.units);
  if (forced) return (IsFast(*forced) ? fast::PlanFor : general::PlanFor)(*forced, sizes, device);
  for (const Kernel kernel : kFastKernels) {
    if (const auto plan = fast::PlanFor(kernel, sizes, device)) return plan;
  }
  return general::BestPlan(sizes, device);
}

Workspace::Workspace(int64_t units, int gates, Type type, bool may_be_fast, Pass pass, std::optional<Kernel> forced)
    : tile_rows(general::kMostRows), fixed_bytes(0) {
  CheckUnits(units);
  const Sizes one_tile{/*models=*/1, tile_rows, /*steps=*/1, units, gates, type, may_be_fast};
  // No card gives a kernel more room than this one does.
  Device roomy{/*capability=*/0, fast::kMostStagedBlocks, /*shared_bytes=*/227 << 10,
               kLargestCluster, /*cooperative=*/true};
  roomy = WithNominalClusters(roomy);

  // No general kernel has taller tiles than the step kernel, or more to keep for each.
  const general::Layout step(one_tile, *general::PlanFor(Kernel::kStep, one_tile, roomy), pass);
  bytes_per_tile = step.weights_offset;
  bytes_per_model = general::MostWeightBytes(one_tile, pass);
  for (const Kernel kernel : kFastKernels) {
    const auto plan = fast::PlanFor(kernel, one_tile, roomy);
    if (!plan || (forced && kernel != *forced)) continue;
    const fast::Layout layout(one_tile, *plan, pass);
    bytes_per_model = std::max(bytes_per_model, plan->blocks * layout.packing.SliceBytes());
    fixed_bytes = std::max(fixed_bytes, layout.weights_offset);
    if (kernel == Kernel::kFastBlock) break;  // which every card can run
  }
}

}  // namespace jaxlstm::cuda
