// What the kernels ask of the hardware and the runtime, beyond thread indices and __syncthreads.
// The emulator in tests/ has its own version of this file.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <new>
#include <stdexcept>
#include <string>

#include "cuda/grid.h"

namespace jaxlstm::cuda {

__device__ inline char* SharedMemory() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<char*>(shared_memory);
}

// Like __syncthreads, the barriers below also make earlier writes visible to those who wait.
__device__ inline void SyncWarp() { __syncwarp(); }

// Ends the kernel, and makes its launch fail.
__device__ inline void Trap() { __trap(); }

#if __CUDA_ARCH__ >= 900
// The two halves of a cluster's barrier. Only writes before the first are waited for.
__device__ inline void ArriveAtCluster() {
  asm volatile("barrier.cluster.arrive.release;" ::: "memory");
}
__device__ inline void WaitForCluster() {
  asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
}
// An arrival that only shows that the thread has started, and so needs no fence.
__device__ inline void AnnounceToCluster() { asm volatile("barrier.cluster.arrive.relaxed;"); }

// The same place in the shared memory of another block of the cluster.
__device__ inline char* InBlock(char* shared, int rank) {
  return static_cast<char*>(__cluster_map_shared_rank(shared, rank));
}
#else  // No plan for such a card has clusters.
__device__ inline void ArriveAtCluster() { Trap(); }
__device__ inline void WaitForCluster() { Trap(); }
__device__ inline void AnnounceToCluster() { Trap(); }
__device__ inline char* InBlock(char* shared, int) { return shared; }
#endif

__device__ inline void SyncCluster() {
  ArriveAtCluster();
  WaitForCluster();
}

// Adds one to a counter in global memory. A thread that reads the sum with LoadCounter then sees
// this thread's earlier writes, and those that a barrier had made visible to it.
__device__ inline void IncrementCounter(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(__cvta_generic_to_global(counter))
               : "memory");
}

__device__ inline uint32_t LoadCounter(const uint32_t* counter) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
               : "=r"(value)
               : "l"(__cvta_generic_to_global(counter))
               : "memory");
  return value;
}

__device__ inline uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Starts to bring a line of global memory to the L2 cache.
__device__ inline void Prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// An address that is a multiple of the alignment of T. The emulator checks that it is.
template <class T, class Element>
__device__ T* AlignedAs(Element* address) {
  return reinterpret_cast<T*>(address);
}

// One aligned store to global memory, if `wanted`. Given a plain assignment under an `if`, nvcc
// branches around it, and may store word by word.
__device__ inline void StoreWordsIf(bool wanted, void* address, const uint32_t (&words)[2]) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }"
               :
               : "r"(uint32_t{wanted}), "l"(__cvta_generic_to_global(address)), "r"(words[0]),
                 "r"(words[1])
               : "memory");
}
__device__ inline void StoreWordsIf(bool wanted, void* address, const uint32_t (&words)[4]) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
               :
               : "r"(uint32_t{wanted}), "l"(__cvta_generic_to_global(address)), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Reads 16 aligned bytes that another block has written, which this block will not read again.
__device__ inline void LoadFromL2(uint32_t (&words)[4], const void* address) {
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(__cvta_generic_to_global(address))
               : "memory");
}

// Adds to a float in global memory without waiting for it. One thread's additions keep their order.
__device__ inline void AddTo(float* address, float value) { atomicAdd(address, value); }

// The value of the lane whose index differs in the bits of `distance`. The whole warp must call it.
__device__ inline float ShuffleXor(float value, int distance) {
  return __shfl_xor_sync(~0u, value, distance);
}

// These return their argument, which then stays in a register. The assembler would otherwise work
// it out again at every turn of a loop, and it cannot see through a shuffle. The whole warp must
// call them.
__device__ inline uint32_t Pinned(uint32_t value) { return __shfl_xor_sync(~0u, value, 0); }

template <class T>
__device__ T* PinnedShared(T* pointer) {
  void* const pinned = __cvta_shared_to_generic(Pinned(__cvta_generic_to_shared(pointer)));
  return static_cast<T*>(__builtin_assume_aligned(pinned, alignof(T)));
}

__device__ inline char* PinnedGlobal(char* pointer) {
  const unsigned long long address = __cvta_generic_to_global(pointer);
  return static_cast<char*>(__cvta_global_to_generic(__shfl_xor_sync(~0u, address, 0)));
}

// The opposite: what depends on the value is worked out again after this, and holds no registers.
__device__ inline void Forget(int& value) { asm volatile("" : "+r"(value)); }

// start + count * pitch in global memory, as one instruction, which the compiler would make
// several.
__device__ inline char* Advanced(const void* start, uint32_t count, uint32_t pitch) {
  size_t address;
  asm("mad.wide.u32 %0, %1, %2, %3;"
      : "=l"(address)
      : "r"(count), "r"(pitch), "l"(__cvta_generic_to_global(start)));
  return static_cast<char*>(__cvta_global_to_generic(address));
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

// Two values in one register.
__device__ inline uint32_t PackF16(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

__device__ inline uint32_t PackBF16(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// The larger value in each half of two registers. As in fmaxf, a number wins over a NaN.
__device__ inline uint32_t LargerF16(uint32_t a, uint32_t b) {
  asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ inline uint32_t LargerBF16(uint32_t a, uint32_t b) {
  asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ inline float RoundToTF32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// Single instructions, whose errors are at most 2 ulps, 1 ulp and a part in 2^11. The first two
// take subnormal arguments and results for zero.
#define JAXLSTM_DEFINE_APPROXIMATION(name, instruction) \
  __device__ inline float name(float x) {               \
    float y;                                            \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x));     \
    return y;                                           \
  }
JAXLSTM_DEFINE_APPROXIMATION(Exp2, "ex2.approx.ftz.f32")
JAXLSTM_DEFINE_APPROXIMATION(Reciprocal, "rcp.approx.ftz.f32")
JAXLSTM_DEFINE_APPROXIMATION(RoughTanh, "tanh.approx.f32")
#undef JAXLSTM_DEFINE_APPROXIMATION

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

// A lack of memory is no fault of a kernel, so it reaches XLA as RESOURCE_EXHAUSTED.
inline void Check(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) throw std::bad_alloc();
  if (error != cudaSuccess)
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
}

// Queues the zeroing of some global memory.
inline void Clear(void* stream, void* address, int64_t bytes) {
  Check(cudaMemsetAsync(address, 0, bytes, static_cast<cudaStream_t>(stream)));
}

template <class Argument>
void LaunchKernel(void (*kernel)(Argument), void* stream, const Grid& grid,
                  const Argument& argument) {
  if (grid.blocks > kMostBlocks) throw std::invalid_argument("too many rows for a CUDA grid");
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(grid.blocks);
  config.blockDim = grid.threads;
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
