// Copies between users' arrays and the operands that the products read, laid out as in kernels.h.
#pragma once

#include "cpu/simd/isa/transpose.h"
#include "cpu/simd/isa/vector.h"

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
  constexpr int kPer = kPerWord<Operand>;
  // A row at a time, since each may lie in a page of its own.
  for (int64_t k = 0; k < depth; k += kPer, to += to_stride) {
    const void* const row = from[k];
    const void* const odd_row = kPer == 2 && k + 1 < depth ? from[k + 1] : nullptr;
    const auto pack = [=](int64_t j, int lanes) JAXLSTM_LAMBDA {
      Bits words = (Bits)Load<T>(row, at + j, lanes);
      if constexpr (kPer == 2) {  // a widened bfloat16 is the high half of its word
        words = words >> 16 | (Bits)(odd_row ? Load<T>(odd_row, at + j, lanes) : Vec{});
      }
      Store((Vec)words, to, j);
    };
    int64_t j = 0;
    for (; j + kLanes <= columns; j += kLanes) pack(j, kLanes);
    if (j < columns) pack(j, columns - j);
  }
}

// A vector of words from `count` elements of a row.
template <class T, class Operand>
JAXLSTM_INLINE Vec LoadWords(const void* row, int64_t at, int count) {
  if constexpr (kPerWord<Operand> == 1) {
    return Load<T>(row, at, count);
  } else {  // pairs lie along the row already
    Vec words{};
    const char* const from = static_cast<const char*>(row) + 2 * at;
    if (count == 2 * kLanes) return Load(from, 0);
    __builtin_memcpy(&words, from, 2 * count);
    return words;
  }
}

template <class T, class Operand>
void PackTransposed(const void* from, int64_t from_stride, int64_t columns, int64_t depth,
                    float* to, int64_t to_stride) {
  constexpr int kPer = kPerWord<Operand>;
  for (int64_t j = 0; j < columns; j += kLanes) {
    for (int64_t k = 0; k < depth; k += kPer * kLanes) {
      const int count = Least<int64_t>(kPer * kLanes, depth - k);
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) {
        const int64_t at = (j + r) * from_stride + k;
        square[r] = j + r < columns ? LoadWords<T, Operand>(from, at, count) : Vec{};
      }
      Transpose(square);
#pragma GCC unroll 16
      for (int l = 0; l < kLanes; ++l) {
        if (l * kPer < count) Store(square[l], to, (k / kPer + l) * to_stride + j);
      }
    }
  }
}

}  // namespace
}  // namespace jaxlstm::simd
