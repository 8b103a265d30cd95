// Stores into another block's shared memory that count their own bytes, on sm_90 and later. The
// emulator in tests/ has its own version of this file.
//
// An mbarrier is a word of shared memory that goes through phases. Each phase of ours ends when one
// thread has said how many bytes to expect, and that many have landed, in either order.
#pragma once

#include <cuda/ptx>

#include "cuda/kernels/device.h"

namespace jaxlstm::cuda {

// A place in the shared memory of a block of the cluster. Adding to it moves within that block.
using ClusterAddress = uint32_t;

#if __CUDA_ARCH__ >= 900
namespace ptx = ::cuda::ptx;

// A cluster barrier must come between this and any other block's store.
__device__ inline void InitMbarrier(uint64_t* mbarrier) {
  ptx::mbarrier_init(mbarrier, 1);
  ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
}

// This publishes nothing, so the block's scope is enough. The cluster's would cost two fences.
__device__ inline void ExpectBytes(uint64_t* mbarrier, uint32_t bytes) {
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, mbarrier,
                                 bytes);
}

// Whether the current phase, or the one before it, has this parity and has ended. If so, the stores
// that it counted are visible.
__device__ inline bool PhaseHasEnded(uint64_t* mbarrier, uint32_t parity) {
  return ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, mbarrier, parity);
}

__device__ inline ClusterAddress AddressInBlock(const void* shared, int rank) {
  const auto local = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  ClusterAddress address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(local), "r"(rank));
  return address;
}

// Sends 16 aligned bytes, which an mbarrier of the same block counts when they land.
__device__ inline void StoreAsync(ClusterAddress to, const uint32_t (&words)[4],
                                  ClusterAddress mbarrier) {
  // The wrapper in libcu++ takes generic pointers, which would each need a second register.
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(to),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(mbarrier)
      : "memory");
}
#else  // No plan for such a card has clusters.
__device__ inline void InitMbarrier(uint64_t*) { Trap(); }
__device__ inline void ExpectBytes(uint64_t*, uint32_t) {}
__device__ inline bool PhaseHasEnded(uint64_t*, uint32_t) { return true; }
__device__ inline ClusterAddress AddressInBlock(const void*, int) { return 0; }
__device__ inline void StoreAsync(ClusterAddress, const uint32_t (&)[4], ClusterAddress) {}
#endif

}  // namespace jaxlstm::cuda
