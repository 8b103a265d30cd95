// Stands in for ffi/cuda/kernels/device.h, and for the parts of CUDA C++ that the kernels use.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <typeinfo>

#include "cuda/grid.h"

#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

namespace jaxlstm::cuda {

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, blockDim;

void __syncthreads();
void SyncWarp();
void ArriveAtCluster();
void WaitForCluster();
inline void AnnounceToCluster() { ArriveAtCluster(); }
inline void SyncCluster() {
  ArriveAtCluster();
  WaitForCluster();
}
void Trap();
void IncrementCounter(uint32_t* counter);
uint32_t LoadCounter(const uint32_t* counter);
uint64_t Nanoseconds();
inline void Prefetch(const void* address) { (void)*static_cast<const volatile char*>(address); }
inline void LoadFromL2(uint32_t (&words)[4], const void* address) {
  std::memcpy(words, address, sizeof words);
}
inline void AddTo(float* address, float value) { *address += value; }

char* SharedMemory();
char* InBlock(char* shared, int rank);

inline float __uint_as_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint32_t __float_as_uint(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

template <class T, class Element>
T* AlignedAs(Element* address) {
  if (reinterpret_cast<uintptr_t>(address) % alignof(T)) Trap();
  return reinterpret_cast<T*>(address);
}

template <int kCount>
void StoreWordsIf(bool wanted, void* address, const uint32_t (&words)[kCount]) {
  if (!wanted) return;
  if (reinterpret_cast<uintptr_t>(address) % sizeof words) Trap();
  std::memcpy(address, words, sizeof words);
}

float ShuffleXor(float value, int distance);

inline uint32_t Pinned(uint32_t value) {
  SyncWarp();  // which shows up a call by only part of a warp
  return value;
}
template <class T>
T* PinnedShared(T* pointer) {
  return pointer + Pinned(0);
}
inline char* PinnedGlobal(char* pointer) { return pointer + Pinned(0); }
inline void Forget(int&) {}
inline char* Advanced(const void* start, uint32_t count, uint32_t pitch) {
  return const_cast<char*>(static_cast<const char*>(start)) + uint64_t{count} * pitch;
}

float FromF16(uint16_t bits);
uint16_t ToF16(float value);
uint16_t ToBF16(float value);
inline uint32_t PackF16(float low, float high) { return ToF16(low) | uint32_t{ToF16(high)} << 16; }
inline uint32_t PackBF16(float low, float high) {
  return ToBF16(low) | uint32_t{ToBF16(high)} << 16;
}
uint32_t LargerF16(uint32_t a, uint32_t b);
uint32_t LargerBF16(uint32_t a, uint32_t b);
float RoundToTF32(float value);

float Exp2(float x);
float Reciprocal(float x);
float RoughTanh(float x);

void MmaF16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);
void MmaBF16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);
void MmaTF32(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);

inline void Clear(void* /*stream*/, void* address, int64_t bytes) {
  std::memset(address, 0, bytes);
}

// Runs `thread` as every thread of the grid. Throws std::runtime_error where a card would fail.
void Emulate(const Grid& grid, const std::function<void()>& thread);

// Appends a line about a launch to the file that EMULATOR_LOG names, if it names one.
void LogLaunch(const std::type_info& argument, const Grid& grid);

template <class Argument>
void LaunchKernel(void (*kernel)(Argument), void* /*stream*/, const Grid& grid,
                  const Argument& argument) {
  LogLaunch(typeid(Argument), grid);
  Emulate(grid, [&] { kernel(argument); });
}

}  // namespace jaxlstm::cuda
