// Copies between users' arrays and the operands that the products read.
#pragma once

#include "cpu/simd/vector.h"

namespace jaxlstm::simd {
namespace {

template <class T, class Operand = F32>
void PackRow(const void* from, int64_t depth, float* to) {
  for (int64_t k = 0; k < depth; k += kLanes) {
    Store<Operand>(Load<T>(from, k, LanesUpTo(k, depth)), to, k);
  }
}

template <class T, class Operand = F32>
void UnpackRow(const float* from, int64_t depth, void* to) {
  for (int64_t k = 0; k < depth; k += kLanes) {
    const int lanes = LanesUpTo(k, depth);
    Store<T>(Load<Operand>(from, k, lanes), to, k, lanes);
  }
}

template <class T, class Operand>
void PackPanel(const void* const* from, int64_t depth, int64_t at, int64_t columns, float* to,
               int64_t to_stride) {
  const auto pack = [=](int64_t j, int lanes) JAXLSTM_LAMBDA {
    for (int64_t k = 0; k < depth; k += kPerWord<Operand>) {
      Bits words = (Bits)Load<T>(from[k], at + j, lanes);
      if constexpr (kPerWord<Operand> == 2) {  // a widened bfloat16 is the high half of its word
        words = words >> 16 | (Bits)(k + 1 < depth ? Load<T>(from[k + 1], at + j, lanes) : Vec{});
      }
      Store((Vec)words, to, k / kPerWord<Operand> * to_stride + j);
    }
  };
  int64_t j = 0;
  for (; j + kLanes <= columns; j += kLanes) pack(j, kLanes);
  if (j < columns) pack(j, columns - j);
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

template <class T, class Operand>
void PackTransposed(const void* from, int64_t from_stride, int64_t columns, int64_t words,
                    float* to, int64_t to_stride) {
  // Pairs lie along the rows of `from` already, so they move as floats do.
  if constexpr (kPerWord<Operand> == 2) {
    return PackTransposed<F32, F32>(from, from_stride, columns, words, to, to_stride);
  }
  for (int64_t j = 0; j < columns; j += kLanes) {
    for (int64_t k = 0; k < words; k += kLanes) {
      const int lanes = LanesUpTo(k, words);
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) {
        square[r] = j + r < columns ? Load<T>(from, (j + r) * from_stride + k, lanes) : Vec{};
      }
      Transpose(square);
#pragma GCC unroll 16
      for (int l = 0; l < kLanes; ++l) {
        if (l < lanes) Store(square[l], to, (k + l) * to_stride + j);
      }
    }
  }
}

}  // namespace
}  // namespace jaxlstm::simd
