// Everything that the kernels ask of the hardware and the runtime, beyond thread indices and
// __syncthreads. The emulator in tests/ has its own version of this file.
#pragma once

#include <cooperative_groups.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "cuda/grid.h"

namespace jaxlstm::cuda {

__device__ inline char* SharedMemory() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<char*>(shared_memory);
}

// Like __syncthreads, these two also make earlier writes visible to those that they wait for.
__device__ inline void SyncGrid() { cooperative_groups::this_grid().sync(); }

#if __CUDA_ARCH__ >= 900
__device__ inline void SyncCluster() { cooperative_groups::this_cluster().sync(); }

// The same place in the shared memory of another block of the cluster.
__device__ inline char* InBlock(char* shared, int rank) {
  return cooperative_groups::this_cluster().map_shared_rank(shared, rank);
}
#else  // No plan for such a card has clusters.
__device__ inline void SyncCluster() { __trap(); }
__device__ inline char* InBlock(char* shared, int) { return shared; }
#endif

// The value of the lane whose index differs in the bits of `distance`. The whole warp must call it.
__device__ inline float ShuffleXor(float value, int distance) {
  return __shfl_xor_sync(~0u, value, distance);
}

__device__ inline float FromF16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline uint16_t ToF16(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline uint16_t ToBF16(float value) {
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline float RoundToTF32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// c += a b on the tensor cores, with the fragments of the PTX manual. The whole warp must call it.
#define JAXLSTM_DEFINE_MMA(name, shape, type)                                                  \
  __device__ inline void name(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) { \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                       \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"        \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                              \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));          \
  }
JAXLSTM_DEFINE_MMA(MmaF16, "m16n8k16", "f16")
JAXLSTM_DEFINE_MMA(MmaBF16, "m16n8k16", "bf16")
JAXLSTM_DEFINE_MMA(MmaTF32, "m16n8k8", "tf32")
#undef JAXLSTM_DEFINE_MMA

inline void Check(cudaError_t error) {
  if (error != cudaSuccess)
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
}

template <class Argument>
void LaunchKernel(void (*kernel)(Argument), void* stream, const Grid& grid,
                  const Argument& argument) {
  if (grid.blocks > kMostBlocks) throw std::invalid_argument("too many rows for a CUDA grid");
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(grid.blocks);
  config.blockDim = kThreads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  if (grid.shared_bytes > 48 << 10) {
    // Always the card's limit, so that a call on another thread cannot lower it under this one.
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               grid.shared_limit));
  }
  cudaLaunchAttribute attribute{};
  config.attrs = &attribute;
  if (grid.cluster > 1) {
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
    config.numAttrs = 1;
  } else if (grid.cooperative) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
    config.numAttrs = 1;
  }
  Check(cudaLaunchKernelEx(&config, kernel, argument));
}

}  // namespace jaxlstm::cuda
