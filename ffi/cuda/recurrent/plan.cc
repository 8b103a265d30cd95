#include "cuda/recurrent/plan.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/recurrent/fast/layout.h"
#include "cuda/recurrent/general/layout.h"
#include "cuda/recurrent/model.h"

namespace jaxlstm::cuda {
namespace {

void CheckUnits(int64_t units) {
  if (units < 1 || units > kMostUnits) {
    throw std::invalid_argument("H must be from 1 to " + std::to_string(kMostUnits) +
                                " on CUDA, but is " + std::to_string(units));
  }
}

constexpr Kernel kFastKernels[] = {Kernel::kFastBlock, Kernel::kFastCluster, Kernel::kFastStaged};

std::optional<Plan> PlanFor(Kernel kernel, const Sizes& sizes, const Device& device) {
  return (IsFast(kernel) ? fast::PlanFor : general::PlanFor)(kernel, sizes, device);
}

}  // namespace

std::optional<Plan> Choose(const Sizes& sizes, const Device& device, std::optional<Kernel> forced) {
  CheckUnits(sizes.units);
  if (forced) return PlanFor(*forced, sizes, device);
  std::optional<Plan> best;
  double least_time = 0;
  for (int index = 0; const auto kernel = KernelAt(index); ++index) {
    const auto plan = PlanFor(*kernel, sizes, device);
    if (!plan) continue;
    const double time = model::KernelTime(sizes, *plan, device);
    if (!best || time < least_time) best = plan, least_time = time;
    // The wider fast kernels only add an exchange to this one, so the workspace has no room for
    // them.
    if (*kernel == Kernel::kFastBlock) break;
  }
  return best;
}

Workspace::Workspace(int64_t units, int gates, Type type, bool may_be_fast, Pass pass,
                     std::optional<Kernel> forced)
    : tile_rows(general::kMostRows), fixed_bytes(0) {
  CheckUnits(units);
  const Sizes one_tile{/*models=*/1, tile_rows, /*steps=*/1, units,
                       gates,        type,      may_be_fast};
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
