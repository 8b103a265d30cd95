// Copies between users' arrays and the float scratch that the products read.
#pragma once

#include "cpu/simd/vector.h"

namespace jaxlstm::simd {
namespace {

template <class T>
void Widen(const void* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
           int64_t count) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t j = 0; j < count; j += kLanes) {
      Store(Load<T>(from, r * from_stride + j, LanesUpTo(j, count)), to, r * to_stride + j);
    }
  }
}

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

template <class T>
void WidenTransposed(const void* from, int64_t from_stride, float* to, int64_t to_stride,
                     int64_t rows, int64_t count) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t j = 0; j < count; j += kLanes) {
      const int lanes = LanesUpTo(j, count);
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) {
        square[r] = row + r < rows ? Load<T>(from, (row + r) * from_stride + j, lanes) : Vec{};
      }
      Transpose(square);
#pragma GCC unroll 16
      for (int l = 0; l < kLanes; ++l) {
        if (l < lanes) Store(square[l], to, (j + l) * to_stride + row);
      }
    }
  }
}

template <class T>
void Narrow(const float* from, void* to, int64_t count) {
  for (int64_t j = 0; j < count; j += kLanes) {
    const int lanes = LanesUpTo(j, count);
    Store<T>(Load(from, j, lanes), to, j, lanes);
  }
}

}  // namespace
}  // namespace jaxlstm::simd
