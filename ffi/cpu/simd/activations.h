// Sigmoid and tanh of vectors. Both keep their relative accuracy near 0, reach their limits exactly
// and pass NaN on.
#pragma once

#include "cpu/simd/vector.h"

namespace jaxlstm::simd {
namespace {

// exp(x) = scale * (1 + fraction), where scale is a power of two. Needs x in [-87, 89]; from 88.4
// up, scale is infinite.
struct Exponential {
  Vec scale, fraction;
};

JAXLSTM_INLINE Exponential Exp(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer n, and leaves n + 127 in the low bits.
  constexpr float kRound = 0x1.8p23f + 127;
  // ln 2 in two parts, the first short enough for n times it to be exact.
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Vec shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  const Vec r = x - n * kLn2High - n * kLn2Low;
  // A Chebyshev fit of (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2.
  const Vec p =
      (((r * 0.00139261759f + 0.00836317334f) * r + 0.0416665561f) * r + 0.166665778f) * r + 0.5f;
  return {(Vec)((Bits)shifted << 23), r * r * p + r};
}

// Written so that NaN, which fails every comparison, stays.
JAXLSTM_INLINE Vec AtLeast(Vec x, float bound) { return bound > x ? Splat(bound) : x; }
JAXLSTM_INLINE Vec AtMost(Vec x, float bound) { return bound < x ? Splat(bound) : x; }

JAXLSTM_INLINE Vec Sigmoid(Vec x) {
  const Exponential e = Exp(AtMost(AtLeast(-x, -87), 89));
  return 1 / (e.scale * (1 + e.fraction) + 1);
}

// With m = exp(-2|x|) - 1, tanh |x| = -m / (2 + m), and nothing cancels.
JAXLSTM_INLINE Vec Tanh(Vec x) {
  const Exponential e = Exp(AtLeast((Vec)((Bits)(x + x) | kSignBit), -87));
  const Vec m = e.scale * e.fraction + (e.scale - 1);
  return (Vec)(((Bits)(m / (2 + m)) & ~kSignBit) | ((Bits)x & kSignBit));
}

}  // namespace
}  // namespace jaxlstm::simd
