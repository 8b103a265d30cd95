// The fast engine's kernels, and their launches.
#pragma once

#include <algorithm>
#include <utility>

#include "cuda/recurrent/cell_math.h"
#include "cuda/recurrent/fast/worker.h"

namespace jaxlstm::cuda::fast {
namespace {

template <class Shape>
__global__ void __launch_bounds__(kBlockThreads, 1)
    RecurFast(const __grid_constant__ typename Worker<Shape>::OwnJob job) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
  if constexpr (Shape::kKernel == Kernel::kFastCluster) return Trap();  // no plan has it
#endif
  Worker<Shape>(job).Run();
}

template <class Shape, class Arrays>
void LaunchPass(void* stream, const Device& device, const Plan& plan, const Recurrence& call,
                const Arrays& arrays) {
  Job<Arrays> job{Layout(call.sizes, plan, Shape::CellPass::kPass), call, arrays,
                  static_cast<uint32_t>(plan.blocks), 0};
  PackWeights(stream, call, job.layout.packing, call.workspace + job.layout.weights_offset);

  static_assert(sizeof(typename Worker<Shape>::Shared) <= kMostSharedBytes);
  Grid grid{0, sizeof(typename Worker<Shape>::Shared), device.shared_bytes};
  grid.cluster = Shape::kKernel == Kernel::kFastCluster ? plan.blocks : 1;
  grid.cooperative = Shape::kKernel == Kernel::kFastStaged;
  grid.threads = kBlockThreads;
  // A cooperative launch must fit on the card, so there may be several, one after another.
  const int64_t groups = plan.Groups(call.sizes), at_once = grid.cooperative ? plan.groups : groups;
  for (; job.first_group < groups; job.first_group += at_once) {
    grid.blocks = std::min(at_once, groups - job.first_group) * plan.blocks;
    if (grid.cooperative) Clear(stream, call.workspace, job.layout.messages_offset);
    LaunchKernel(RecurFast<Shape>, stream, grid, job);
  }
}

template <class CellPass, size_t... kIndices>
void LaunchVariant(void* stream, const Device& device, const Plan& plan, const Recurrence& call,
                   const typename CellPass::Arrays& arrays, std::index_sequence<kIndices...>) {
  const auto launch_if_planned = [&](auto index) {
    constexpr Variant kVariant = kVariants[decltype(index)::value];
    if constexpr (kVariant.element_bytes == sizeof(typename CellPass::Math::Element)) {
      if (kVariant.kernel != plan.kernel || kVariant.width != plan.width) return;
      using Own = Shape<CellPass, kVariant.kernel, kVariant.width>;
      LaunchPass<Own>(stream, device, plan, call, arrays);
    }
  };
  (launch_if_planned(std::integral_constant<size_t, kIndices>{}), ...);
}

}  // namespace
}  // namespace jaxlstm::cuda::fast

namespace jaxlstm::cuda {

template <template <class> class Cell, class Arrays>
void LaunchFast(void* stream, const Device& device, const Plan& plan, const Recurrence& call,
                const Arrays& arrays) {
  [[maybe_unused]] const auto launch = [&](auto math) {
    using CellPass = PassOf<Arrays, decltype(math), Cell<FastMath<decltype(math)>>>;
    fast::LaunchVariant<CellPass>(stream, device, plan, call, arrays,
                                  std::make_index_sequence<std::size(fast::kVariants)>{});
  };
  if constexpr (Cell<NoMath>::kMemoryGate >= 0) {  // no other cell is given a fast plan
    switch (call.sizes.type) {
      case Type::kBF16:
        return launch(BF16{});
      case Type::kF16:
        return launch(F16{});
      case Type::kF32:
        return launch(TF32{});
    }
  }
}

}  // namespace jaxlstm::cuda
