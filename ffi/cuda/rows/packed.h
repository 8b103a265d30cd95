// A few neighbouring elements of an array, which move in one instruction and stay in registers as
// they lay in memory.
#pragma once

#include <cmath>
#include <type_traits>

#include "cuda/kernels/numbers.h"

namespace jaxlstm::cuda::rows {

// The element type of a mask.
struct Flag {
  using Element = uint8_t;
};

// The elements in a vector: 16 bytes of the wider type.
template <class A, class B = A>
constexpr int kVectorOf = std::is_same_v<A, F32> || std::is_same_v<B, F32> ? 4 : 8;

// A word with a constant in each of its elements.
template <class Math>
struct Repeated {
  static constexpr bool kWide = std::is_same_v<Math, F32>;
  static constexpr uint32_t kSign = kWide ? 0x80000000 : 0x80008000;
  static constexpr uint32_t kMinusInfinity = kWide                        ? 0xff800000
                                             : std::is_same_v<Math, BF16> ? 0xff80ff80
                                                                          : 0xfc00fc00;
};

template <class Math, int kLength>
struct Packed {
  using Element = typename Math::Element;
  static constexpr int kBytes = kLength * sizeof(Element);
  static constexpr int kWords = (kBytes + 3) / 4, kInWord = 4 / sizeof(Element);

  struct alignas(4 * kWords) Words {
    uint32_t at[kWords];
  } words;

  __device__ __forceinline__ void Fill(uint32_t word) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words.at[i] = word;
  }

  __device__ __forceinline__ void Flip(uint32_t bits) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words.at[i] ^= bits;
  }

  __device__ __forceinline__ void Load(const Element* from) {
    if constexpr (kBytes < 4) {
      words.at[0] = *from;
    } else {
      words = *AlignedAs<const Words>(from);
    }
  }

  // A float, or a bool from a mask.
  __device__ __forceinline__ auto operator[](int i) const {
    const uint32_t word = words.at[i / kInWord];
    if constexpr (std::is_same_v<Math, Flag>) {
      return (word & 0xffu << i % 4 * 8) != 0;
    } else if constexpr (std::is_same_v<Math, F32>) {
      return __uint_as_float(word);
    } else if constexpr (std::is_same_v<Math, BF16>) {
      return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
    } else {
      return FromF16(word >> i % 2 * 16);
    }
  }

  // Keeps the larger of each pair of elements. A number wins over a NaN.
  __device__ __forceinline__ void RaiseTo(const Packed& other) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      uint32_t& word = words.at[i];
      if constexpr (std::is_same_v<Math, F32>) {
        word = __float_as_uint(fmaxf((*this)[i], other[i]));
      } else if constexpr (std::is_same_v<Math, BF16>) {
        word = LargerBF16(word, other.words.at[i]);
      } else {
        word = LargerF16(word, other.words.at[i]);
      }
    }
  }

  // Rounds kLength values, and stores them.
  static __device__ __forceinline__ void StoreIf(bool wanted, Element* to, const float* values) {
    if constexpr (kLength == 1) {
      if (wanted) *to = Math::Narrow(values[0]);
    } else {
      Words words;
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        if constexpr (std::is_same_v<Math, F32>) {
          words.at[i] = __float_as_uint(values[i]);
        } else if constexpr (std::is_same_v<Math, BF16>) {
          words.at[i] = PackBF16(values[2 * i], values[2 * i + 1]);
        } else {
          words.at[i] = PackF16(values[2 * i], values[2 * i + 1]);
        }
      }
      StoreWordsIf(wanted, to, words.at);
    }
  }
};

}  // namespace jaxlstm::cuda::rows
