// Vectors of floats for the instruction set being compiled, and their loads and stores.
//
// Only a kernels.cc may include this, and everything that it compiles has internal linkage. The
// linker keeps one copy of a shared inline function, and an AVX-512 copy would crash other CPUs.
// For that reason too, it calls nothing inline from the standard library.
#pragma once

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "core/types.h"

// The lanes of a and then b that the constant indices name.
#if defined(__clang__)
#define JAXLSTM_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define JAXLSTM_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

#define JAXLSTM_INLINE inline __attribute__((always_inline))
#define JAXLSTM_LAMBDA __attribute__((always_inline))

namespace jaxlstm::simd {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

constexpr uint32_t kSignBit = 0x80000000;

JAXLSTM_INLINE Vec Splat(float value) { return value - Vec{}; }

template <class T>
JAXLSTM_INLINE T Least(T a, T b) {
  return a < b ? a : b;
}

// GCC would do this in two halves.
JAXLSTM_INLINE Bits Extend(Halves v) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)v);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)v);
#else
  return __builtin_convertvector(v, Bits);
#endif
}

JAXLSTM_INLINE Halves HighHalves(Bits v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i high = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi64x(0x0f0e0b0a07060302));
  return (Halves)_mm256_castsi256_si128(_mm256_permute4x64_epi64(high, 0b1000));
#else
  return __builtin_convertvector(v >> 16, Halves);
#endif
}

template <int... kLane>
JAXLSTM_INLINE Ints LaneIndices() {
  if constexpr (sizeof...(kLane) < kLanes) {
    return LaneIndices<kLane..., sizeof...(kLane)>();
  } else {
    return Ints{kLane...};
  }
}

// Storage types. Narrowing rounds to the nearest, ties to even, and keeps NaN a NaN.
struct F32 {
  using Element = float;
  using Packed = Vec;
  static JAXLSTM_INLINE Vec Widen(Vec v) { return v; }
  static JAXLSTM_INLINE Vec Narrow(Vec v) { return v; }
};

struct BF16 {
  using Element = uint16_t;
  using Packed = Halves;
  static JAXLSTM_INLINE Vec Widen(Halves v) { return (Vec)(Extend(v) << 16); }
  // A NaN is cut short, not rounded. It stays one, as it came from arithmetic or from a bfloat16.
  static JAXLSTM_INLINE Halves Narrow(Vec v) {
    const Bits bits = (Bits)v;
    return HighHalves(bits + ((0x7fff + (bits >> 16 & 1)) & (Bits)(v == v)));
  }
};

struct F16 {
  using Element = uint16_t;
  using Packed = Halves;
#if defined(__AVX512F__)
  static JAXLSTM_INLINE Vec Widen(Halves v) { return _mm512_maskz_cvtph_ps(-1, (__m256i)v); }
  static JAXLSTM_INLINE Halves Narrow(Vec v) { return (Halves)_mm512_maskz_cvtps_ph(-1, v, 0); }
#elif defined(__AVX2__)
  static JAXLSTM_INLINE Vec Widen(Halves v) { return _mm256_cvtph_ps((__m128i)v); }
  static JAXLSTM_INLINE Halves Narrow(Vec v) { return (Halves)_mm256_cvtps_ph(v, 0); }
#else
  // Neither makes a subnormal float on the way, since XLA's threads flush those to zero.
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static JAXLSTM_INLINE Vec Widen(Halves v) {
    const Bits bits = __builtin_convertvector(v, Bits), size = bits & 0x7fff;
    const Bits subnormal = (Bits)(__builtin_convertvector((Ints)size, Vec) * 0x1p-24f);
    const Bits normal = (size << 13) + kRebias;
    const Bits value = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + kRebias;
    return (Vec)(value | (bits << 16 & kSignBit));
  }
  static JAXLSTM_INLINE Halves Narrow(Vec v) {
    const Bits size = (Bits)v & ~kSignBit;
    // The last place of 0.5f is 2^-24, so the addition rounds as a subnormal half does.
    const Bits subnormal = (Bits)((Vec)size + 0.5f) - (Bits)Splat(0.5f);
    const Bits normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    const Bits beyond = v == v ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
    const Bits value = (Vec)size < 0x1p-14f ? subnormal : (Vec)size < 0x1p16f ? normal : beyond;
    return __builtin_convertvector(value | ((Bits)v & kSignBit) >> 16, Halves);
  }
#endif
};

template <class T>
constexpr int kPerWord = 4 / sizeof(typename T::Element);

// Calls `body` with a value of the storage type that `type` names.
template <class Body>
JAXLSTM_INLINE void WithType(Type type, Body body) {
  switch (type) {
    case Type::kF32:
      return body(F32{});
    case Type::kBF16:
      return body(BF16{});
    case Type::kF16:
      return body(F16{});
  }
}

// Takes a Type, and passes the other arguments to the function for that type.
template <auto kF32, auto kBF16, auto kF16, class... Args>
void ByType(Type type, Args... args) {
  switch (type) {
    case Type::kF32:
      return kF32(args...);
    case Type::kBF16:
      return kBF16(args...);
    case Type::kF16:
      return kF16(args...);
  }
}

// `count` bytes, one to a lane, and 0 in the other lanes.
JAXLSTM_INLINE Ints LoadBytes(const uint8_t* from, int count) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepu8_epi32(-1, _mm_maskz_loadu_epi8((1u << count) - 1, from));
#else
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  Bytes bytes{};
  __builtin_memcpy(&bytes, from, count);
  return __builtin_convertvector(bytes, Ints);
#endif
}

// Reads `count` elements, at least one, from `at` on. The other lanes are 0.
template <class T = F32>
JAXLSTM_INLINE Vec Load(const void* array, int64_t at, int count = kLanes) {
  const auto* from = static_cast<const typename T::Element*>(array) + at;
  typename T::Packed packed;
  if (__builtin_expect(count == kLanes, 1)) {
    __builtin_memcpy(&packed, from, sizeof packed);
    return T::Widen(packed);
  }
#if defined(__AVX512F__)
  if constexpr (sizeof *from == 4) {
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
  } else {
    return T::Widen((Halves)_mm256_maskz_loadu_epi16((1u << count) - 1, from));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof *from == 4) {
    return _mm256_maskload_ps(from, (__m256i)(LaneIndices() < count));
  } else {
    // The narrowest masked load moves pairs, so the last element is set apart.
    const Halves lane = {0, 1, 2, 3, 4, 5, 6, 7};
    const uint16_t last = count - 1;
    const Halves pairs =
        (Halves)_mm_maskload_epi32(reinterpret_cast<const int*>(from), (__m128i)(lane <= last));
    return T::Widen(lane == last ? Halves{} + from[last] : pairs);
  }
#else
  typename T::Packed part{};
  __builtin_memcpy(&part, from, count * sizeof *from);
  return T::Widen(part);
#endif
}

template <class T = F32>
JAXLSTM_INLINE void Store(Vec v, void* array, int64_t at, int count = kLanes) {
  auto* to = static_cast<typename T::Element*>(array) + at;
  const typename T::Packed packed = T::Narrow(v);
  if (__builtin_expect(count == kLanes, 1)) {
    __builtin_memcpy(to, &packed, sizeof packed);
    return;
  }
#if defined(__AVX512F__)
  if constexpr (sizeof *to == 4) {
    _mm512_mask_storeu_ps(to, (1u << count) - 1, packed);
  } else {
    _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)packed);
  }
#elif defined(__AVX2__)
  if constexpr (sizeof *to == 4) {
    _mm256_maskstore_ps(to, (__m256i)(LaneIndices() < count), packed);
  } else {
    const Halves lane = {0, 1, 2, 3, 4, 5, 6, 7};
    const uint16_t last = count - 1;
    _mm_maskstore_epi32(reinterpret_cast<int*>(to), (__m128i)(lane <= last), (__m128i)packed);
    to[last] = packed[last];
  }
#else
  const typename T::Packed part = packed;
  __builtin_memcpy(to, &part, count * sizeof *to);
#endif
}

// Fetches an element's line into the cache. It may lie past the array's end, where a pointer must
// not point.
template <class T>
JAXLSTM_INLINE void Prefetch(const void* array, int64_t at) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(array) + at * sizeof(typename T::Element);
  __builtin_prefetch(reinterpret_cast<const void*>(address), /*write=*/0, /*locality=*/2);
}

// How many of the elements [at, end) one vector holds.
JAXLSTM_INLINE int LanesUpTo(int64_t at, int64_t end) { return Least<int64_t>(kLanes, end - at); }

}  // namespace
}  // namespace jaxlstm::simd
