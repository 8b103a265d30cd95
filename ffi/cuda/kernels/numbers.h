// The types that the kernels store and multiply.
#pragma once

#include "core/types.h"
#include "cuda/kernels/device.h"

namespace jaxlstm::cuda {

// Each has an Element type, conversions to and from it, and Factor, which rounds a value for use in
// a product.
struct F32 {
  using Element = float;
  static constexpr Type kType = Type::kF32;
  static constexpr bool kTensorCores = false;
  static __device__ float Widen(float value) { return value; }
  static __device__ float Narrow(float value) { return value; }
  static __device__ float Factor(float value) { return value; }
};

struct TF32 : F32 {
  static constexpr bool kTensorCores = true;
  static __device__ float Factor(float value) { return RoundToTF32(value); }  // mma would truncate
  static __device__ void Mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
    MmaTF32(c, a, b);
  }
};

struct BF16 {
  using Element = uint16_t;
  static constexpr Type kType = Type::kBF16;
  static constexpr bool kTensorCores = true;
  static __device__ float Widen(uint16_t bits) { return __uint_as_float(uint32_t{bits} << 16); }
  static __device__ uint16_t Narrow(float value) { return ToBF16(value); }
  static __device__ uint16_t Factor(float value) { return ToBF16(value); }
  static __device__ void Mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
    MmaBF16(c, a, b);
  }
};

struct F16 {
  using Element = uint16_t;
  static constexpr Type kType = Type::kF16;
  static constexpr bool kTensorCores = true;
  static __device__ float Widen(uint16_t bits) { return FromF16(bits); }
  static __device__ uint16_t Narrow(float value) { return ToF16(value); }
  static __device__ uint16_t Factor(float value) { return ToF16(value); }
  static __device__ void Mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
    MmaF16(c, a, b);
  }
};

// Sixteen bytes that move in one instruction.
template <class Element>
struct alignas(16) Vector {
  static constexpr int kSize = 16 / sizeof(Element);
  Element at[kSize];
};

template <class Element>
__device__ Vector<Element> LoadVector(const char* address) {
  return *reinterpret_cast<const Vector<Element>*>(address);
}

}  // namespace jaxlstm::cuda
