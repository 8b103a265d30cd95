// Transposes a square of floats in registers.
#pragma once

#include "cpu/simd/isa/vector.h"

namespace jaxlstm::simd {
namespace {

// Lanes from the low (0) or high (1) halves of a and b, in turn.
template <int kHalf, int... kLane>
JAXLSTM_INLINE Vec Interleave(Vec a, Vec b) {
  if constexpr (sizeof...(kLane) < kLanes) {
    return Interleave<kHalf, kLane..., sizeof...(kLane)>(a, b);
  } else {
    return JAXLSTM_SHUFFLE(a, b, (kLane % 2 * kLanes + (kHalf * kLanes + kLane) / 2)...);
  }
}

// Each round of interleaving rotates the bits of (row, lane) by one, so log2(kLanes) swap them.
JAXLSTM_INLINE void Transpose(Vec (&square)[kLanes]) {
#pragma GCC unroll 4
  for (int done = 1; done < kLanes; done *= 2) {
    Vec next[kLanes];
#pragma GCC unroll 8
    for (int r = 0; r < kLanes / 2; ++r) {
      next[2 * r] = Interleave<0>(square[r], square[r + kLanes / 2]);
      next[2 * r + 1] = Interleave<1>(square[r], square[r + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int r = 0; r < kLanes; ++r) square[r] = next[r];
  }
}

}  // namespace
}  // namespace jaxlstm::simd
