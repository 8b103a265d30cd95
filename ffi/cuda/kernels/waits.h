// Waits for other blocks. Each is bounded, so a fault fails the launch and cannot hang the card.
#pragma once

#include "cuda/kernels/device.h"

namespace jaxlstm::cuda {

// A step takes microseconds. The rest is for a card that other processes take turns on.
constexpr uint64_t kPatienceInNanoseconds = 10'000'000'000;
constexpr int kTriesBetweenClockReads = 16;  // a try at an mbarrier may itself sleep

template <class Condition>
__device__ __forceinline__ void WaitUntil(Condition holds) {
  if (__builtin_expect(holds(), true)) return;
  // Only the ticks that pass between two reads of the clock are counted, and at most a few for each
  // pair, so that a process which was suspended does not trap as it wakes.
  constexpr int kTickShift = 20, kMostTicksAtOnce = 64;  // a tick is about a millisecond
  uint32_t last = 0, waited = 0;
#pragma unroll 1
  for (uint32_t tries = 1;; ++tries) {
    if (tries % kTriesBetweenClockReads == 0) {
      const uint32_t now = Nanoseconds() >> kTickShift;
      waited += now - last < kMostTicksAtOnce ? now - last : kMostTicksAtOnce;
      last = now;
      if (waited > kPatienceInNanoseconds >> kTickShift) Trap();
    }
    if (holds()) return;
  }
}

// A barrier in two halves for the blocks of a group, which a cooperative launch has put on the card
// together. The counter starts at zero and counts every arrival. Whole blocks call both halves.
// The last two warps act for the block, since they are the least likely to have other work. One
// polls while the other is still in its fence.
__device__ inline void ArriveAtCounter(uint32_t* counter) {
  __syncthreads();
  if (threadIdx.x == blockDim.x - 1) IncrementCounter(counter);
}

__device__ inline void WaitForCounter(const uint32_t* counter, uint32_t arrivals) {
  if (threadIdx.x == blockDim.x - 33) {
    // The difference stays right when the counter wraps around.
    WaitUntil([&] { return static_cast<int32_t>(LoadCounter(counter) - arrivals) >= 0; });
  }
  __syncthreads();
}

}  // namespace jaxlstm::cuda
