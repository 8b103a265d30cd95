// One thread's addresses in the arrays that a pass reads and writes at every step.
#pragma once

#include "cuda/recurrent/passes.h"

namespace jaxlstm::cuda::fast {

// It keeps the thread's address at position 0 of each, so an access costs one multiply-add more.
template <class Shape>
class Streams {
  using CellPass = typename Shape::CellPass;
  using Arrays = typename CellPass::Arrays;
  static constexpr int kCount = CellPass::kLoads + CellPass::kStores;
  static constexpr int kPrefetches = CeilDiv(Shape::kThreadUnits, 2);

 public:
  // `first_unit` is this thread's. If that is padding, it repeats the last unit's loads.
  __device__ __forceinline__ Streams(const Recurrence& call, const Arrays& arrays,
                                     uint32_t first_unit)
      : arrays_(arrays), units_(call.sizes.units) {
    const auto start = [&](Stream stream, uint32_t unit) {
      return PinnedGlobal(stream.At({0, unit < units_ ? unit : units_ - 1, units_}));
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) starts_[i] = start(CellPass::StreamOf(arrays, i), first_unit);

    // The 16 lanes on a row prefetch from different arrays and for two of their units, so that one
    // instruction serves them all.
    static_assert(CellPass::kLoads < 8);
    const int index = Shape::Lane() % 8,
              second = Shape::kThreadUnits > 1 && Shape::Lane() % 16 >= 8;
    const bool takes_flags = index >= CellPass::kLoads;
    const Stream stream =
        takes_flags ? Stream{call.flags, 0, 0, 0} : CellPass::StreamOf(arrays, index);
    prefetch_pitch_ = Pinned(takes_flags ? 1 : Pitch(stream));
#pragma unroll
    for (int i = 0; i < kPrefetches; ++i) {
      prefetched_[i] = start(stream, first_unit + 32 * (2 * i + second));
    }
  }

  // For Fetch and Store, with the thread's i-th unit.
  __device__ __forceinline__ auto At(uint32_t position, int i) const {
    return [this, position, i](int index) {
      const Stream stream = CellPass::StreamOf(arrays_, index);
      return Advanced(starts_[index], position, Pitch(stream)) + 32 * i * stream.element_bytes;
    };
  }

  __device__ __forceinline__ void PrefetchAt(uint32_t position) const {
#pragma unroll
    for (char* const start : prefetched_) Prefetch(Advanced(start, position, prefetch_pitch_));
  }

 private:
  __device__ uint32_t Pitch(Stream stream) const {
    return stream.blocks * units_ * stream.element_bytes;
  }

  const Arrays& arrays_;
  const uint32_t units_;
  char* starts_[kCount];
  char* prefetched_[kPrefetches];
  uint32_t prefetch_pitch_;
};

}  // namespace jaxlstm::cuda::fast
