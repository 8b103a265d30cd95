// The AVX-512 intrinsics that the kernels use, one lane at a time, for a CPU that lacks them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace portable {

template <class T, int kCount>
struct Of {
  typedef T Vector __attribute__((vector_size(sizeof(T) * kCount)));
};
template <class T, int kCount>
using Vector = typename Of<T, kCount>::Vector;

// lane(i) where the mask has bit i. The other lanes are 0, and are not evaluated.
template <class T, int kCount, class Lane>
__attribute__((noinline)) Vector<T, kCount> Fill(unsigned mask, Lane lane) {
  Vector<T, kCount> v{};
  for (int i = 0; i < kCount; ++i) {
    if (mask >> i & 1) v[i] = lane(i);
  }
  return v;
}

template <class T>
Vector<T, 16> Load(unsigned mask, const void* from) {
  return Fill<T, 16>(mask, [=](int i) { return static_cast<const T*>(from)[i]; });
}

template <class T>
__attribute__((noinline)) void Store(void* to, unsigned mask, Vector<T, 16> v) {
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1) static_cast<T*>(to)[i] = v[i];
  }
}

// A bfloat16 as the dot product reads it: subnormals count as 0.
inline float Widen(uint16_t half) {
  const uint32_t bits = (half & 0x7f80 ? half : half & 0x8000) << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace portable

using __m128i = portable::Vector<uint8_t, 16>;
using __m256i = portable::Vector<uint16_t, 16>;
using __m512i = portable::Vector<uint32_t, 16>;
using __m512bh = portable::Vector<uint16_t, 32>;
using __m512 = portable::Vector<float, 16>;
using __m512d = portable::Vector<double, 8>;

#define _mm_maskz_loadu_epi8 portable::Load<uint8_t>
#define _mm256_maskz_loadu_epi16 portable::Load<uint16_t>
#define _mm512_maskz_loadu_ps portable::Load<float>
#define _mm256_mask_storeu_epi16 portable::Store<uint16_t>
#define _mm512_mask_storeu_ps portable::Store<float>

#define PORTABLE(name, T, count, lane, ...)                             \
  inline portable::Vector<T, count> name(unsigned mask, __VA_ARGS__) {  \
    return portable::Fill<T, count>(mask, [&](int i) { return lane; }); \
  }

using Float16s = portable::Vector<_Float16, 16>;
using OneFloat16 = portable::Vector<_Float16, 1>;
using OneHalf = portable::Vector<uint16_t, 1>;

PORTABLE(_mm512_maskz_cvtepu8_epi32, uint32_t, 16, a[i], __m128i a)
PORTABLE(_mm512_maskz_cvtepu16_epi32, uint32_t, 16, a[i], __m256i a)
PORTABLE(_mm512_maskz_cvtph_ps, float, 16, ((Float16s)a)[i], __m256i a)
PORTABLE(_mm512_maskz_cvtps_ph, uint16_t, 16, ((OneHalf)OneFloat16{(_Float16)a[i]})[0], __m512 a,
         int)
PORTABLE(_mm512_maskz_max_ps, float, 16, a[i] > b[i] ? a[i] : b[i], __m512 a, __m512 b)
PORTABLE(_mm512_maskz_min_ps, float, 16, a[i] < b[i] ? a[i] : b[i], __m512 a, __m512 b)
PORTABLE(_mm512_maskz_max_pd, double, 8, a[i] > b[i] ? a[i] : b[i], __m512d a, __m512d b)
PORTABLE(_mm512_maskz_min_pd, double, 8, a[i] < b[i] ? a[i] : b[i], __m512d a, __m512d b)

// The odd element of each pair is added first.
inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  return portable::Fill<float, 16>(-1, [&](int i) {
    using portable::Widen;
    const float odd = std::fma(Widen(a[2 * i + 1]), Widen(b[2 * i + 1]), sum[i]);
    return std::fma(Widen(a[2 * i]), Widen(b[2 * i]), odd);
  });
}
