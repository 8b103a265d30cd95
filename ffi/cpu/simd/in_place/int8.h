// Multiplies rows by an int8 matrix. jaxlstm/_runtime/int8.py is the definition.
//
// Each row is scaled to [-127, 127] and rounded. A lane of a vector holds a *quad*, which is four
// weights down one column, and a `Dot` adds their products with four entries of a row to that
// lane's 32-bit sum. No Dot rounds or saturates.
//
// The matrix is [groups, strips, quads, kStrip, kQuad]. A strip of columns is so one run of whole
// vectors of quads, which a tile can read with no packing.
#pragma once

#if defined(__SSE2__) && !defined(__AVX2__)
#include <emmintrin.h>
#endif

#include "cpu/simd/gemm/tile.h"
#include "cpu/simd/in_place/columns.h"

namespace jaxlstm::simd {
namespace {

typedef int16_t Shorts __attribute__((vector_size(sizeof(Vec))));
typedef uint16_t UnsignedShorts __attribute__((vector_size(sizeof(Vec))));

JAXLSTM_INLINE Bits BroadcastWord(const uint32_t* word) {
  return (Bits)Broadcast(reinterpret_cast<const float*>(word));
}

// A product, rounded before it is added to anything. A compiler fuses the two in some copies of a
// loop and not in others, and int8's rounding would turn that last bit into a whole step.
JAXLSTM_INLINE Vec Unfused(Vec product) {
#if defined(__x86_64__) && !defined(JAXLSTM_PORTABLE)
  asm("" : "+v"(product));
#elif defined(__aarch64__)
  asm("" : "+w"(product));
#else
  asm("" : "+m"(product));
#endif
  return product;
}

// In each lane, the sum of the products of its two halves.
JAXLSTM_INLINE Bits MultiplyPairs(Shorts a, Shorts b) {
#if defined(JAXLSTM_PORTABLE) || !defined(__SSE2__)
  const auto low = [](Shorts v) JAXLSTM_LAMBDA { return (Ints)((Bits)v << 16) >> 16; };
  return (Bits)(low(a) * low(b) + ((Ints)a >> 16) * ((Ints)b >> 16));
#elif defined(__AVX512F__)
  return (Bits)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  return (Bits)_mm_madd_epi16((__m128i)a, (__m128i)b);
#endif
}

// A Dot stores the rounded entries of a row in its own form. Each of that row's sums starts at the
// total of `Start` over those entries.

// For any CPU: both sides are widened to 16 bits.
struct WidenedDot {
  static constexpr int kRows = kLanes == 16 ? 5 : 4, kVectors = kLanes == 16 ? 4 : 2;
  static constexpr int kWordsPerQuad = 2;  // of a row: entries 0 and 2, and then 1 and 3

  struct Weights {
    Shorts even, odd;
  };

  static JAXLSTM_INLINE void StoreRow(Ints entries, uint32_t* to) {
    const Ints lane = LaneIndices(), swapped = (lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1;
    Halves halves;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) halves[i] = entries[swapped[i]];
    __builtin_memcpy(to, &halves, sizeof halves);
  }
  static JAXLSTM_INLINE Bits Start(Ints) { return Bits{}; }
  static JAXLSTM_INLINE Weights Prepare(Bits quads) {
    return {(Shorts)((UnsignedShorts)quads << 8) >> 8, (Shorts)quads >> 8};
  }
  static JAXLSTM_INLINE Bits Add(Bits sums, const Weights& weights, const uint32_t* row) {
    return sums + MultiplyPairs(weights.even, (Shorts)BroadcastWord(row)) +
           MultiplyPairs(weights.odd, (Shorts)BroadcastWord(row + 1));
  }
};

#if defined(__AVX512F__)
// VNNI multiplies unsigned bytes by signed ones. So 128 is added to the weights, and each sum
// starts at -128 times the total of its row.
struct VnniDot {
  static constexpr int kRows = 6, kVectors = 4;
  static constexpr int kWordsPerQuad = 1;

  using Weights = Bits;

  static JAXLSTM_INLINE void StoreRow(Ints entries, uint32_t* to) {
    typedef int8_t Bytes __attribute__((vector_size(kLanes)));
    const Bytes bytes = __builtin_convertvector(entries, Bytes);
    __builtin_memcpy(to, &bytes, sizeof bytes);
  }
  static JAXLSTM_INLINE Bits Start(Ints entries) { return (Bits)entries * -128u; }
  static JAXLSTM_INLINE Weights Prepare(Bits quads) { return quads ^ 0x80808080; }
  static JAXLSTM_INLINE Bits Add(Bits sums, Weights weights, const uint32_t* row) {
    const Bits entries = BroadcastWord(row);
#if defined(JAXLSTM_PORTABLE)
    for (int shift = 0; shift < 32; shift += 8) {
      sums += (weights >> shift & 255) * (Bits)((Ints)(entries << (24 - shift)) >> 24);
    }
#else
    // With the flag that the intrinsic needs, a compiler could put VNNI into WidenedDot too.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(entries));
#endif
    return sums;
  }
};
#elif defined(__AVX2__)
// AVX2 multiplies unsigned bytes by signed ones too. It adds pairs in 16 bits, which would saturate
// unless the unsigned side is under 128. So a row gives its sizes, and its signs go to the weights.
// Where an entry is negative, the weight's bits are flipped, which any port can do. That gives
// -w - 1, so each sum starts at the total size of the negative entries.
struct FlippingDot {
  static constexpr int kRows = 3, kVectors = 4;
  static constexpr int kWordsPerQuad = 2;  // of a row: the sizes, and then the signs as masks

  using Weights = Bits;

  static JAXLSTM_INLINE void StoreRow(Ints entries, uint32_t* to) {
    const __m256i shorts =
        _mm256_packs_epi32(_mm256_abs_epi32((__m256i)entries), (__m256i)(entries >> 31));
    const __m256i bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(shorts, shorts), 0b1000);
    __builtin_memcpy(to, &bytes, sizeof bytes / 2);
  }
  static JAXLSTM_INLINE Bits Start(Ints entries) { return -(Bits)(entries & (entries >> 31)); }
  static JAXLSTM_INLINE Weights Prepare(Bits quads) { return quads; }
  static JAXLSTM_INLINE Bits Add(Bits sums, Weights weights, const uint32_t* row) {
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)BroadcastWord(row),
                                               (__m256i)(weights ^ BroadcastWord(row + 1)));
    sums += MultiplyPairs((Shorts)pairs, Shorts{} + 1);
    asm volatile("" : "+x"(sums));  // in this order, all the sums stay in registers
    return sums;
  }
};
#endif

// The fastest that needs no VNNI.
#if defined(__AVX2__) && !defined(__AVX512F__)
using DefaultDot = FlippingDot;
#else
using DefaultDot = WidenedDot;
#endif

// Rows as a Dot reads them.
struct Int8Rows {
  uint32_t* words;
  int64_t stride;
  float scales[kInt8Rows];
  uint32_t starts[kInt8Rows];  // of the sums
};

template <class Operand, class Dot>
void QuantizeRow(const float* from, int64_t depth, Int8Rows& to, int64_t row) {
  const auto each_vector = [&](auto use) JAXLSTM_LAMBDA {
    int64_t k = 0;
    for (; k + kLanes <= depth; k += kLanes) use(k, Load<Operand>(from, k));
    if (k < depth) use(k, Load<Operand>(from, k, depth - k));
  };
  // As integers, sizes keep their order, and NaN comes after infinity.
  Ints sizes = (Ints)Splat(kSmallestInt8Range);
  each_vector([&](int64_t, Vec v) JAXLSTM_LAMBDA {
    const Ints size = (Ints)((Bits)v & ~kSignBit);
    sizes = size > sizes ? size : sizes;
  });
  int32_t largest = 0;
  for (int i = 0; i < kLanes; ++i) largest = sizes[i] > largest ? sizes[i] : largest;
  const float range = ((Vec)(Ints{} + largest))[0], factor = 127 / range;
  to.scales[row] = range < __builtin_inff() ? range / 127 : __builtin_nanf("");

  Bits starts{};
  uint32_t* const words = to.words + row * to.stride;
  each_vector([&](int64_t k, Vec v) JAXLSTM_LAMBDA {
    // Adding this leaves the nearest integer in the low bits.
    const Vec shift = Splat(0x1.8p23f);
    const Bits entries = (Bits)(Unfused(v * factor) + shift) - (Bits)shift;
    starts += Dot::Start((Ints)entries);
    Dot::StoreRow((Ints)entries, words + k / kQuad * Dot::kWordsPerQuad);
  });
  uint32_t start = 0;
  for (int i = 0; i < kLanes; ++i) start += starts[i];
  to.starts[row] = start;
}

constexpr int64_t kQuadBytes = kStrip * kQuad;  // from one quad of a column to the next

// The columns of one tile.
template <class Dot>
struct Int8Panel {
  ColumnVector columns[Dot::kVectors];
  const char* quads[Dot::kVectors];
  Vec scales[Dot::kVectors];
  bool is_whole;  // whether c has room for all of every vector
};

template <class Dot>
JAXLSTM_INLINE void FindPanel(const InPlaceProduct& p, int64_t index, Int8Panel<Dot>& panel) {
  const MatrixView& m = p.matrix;
  const int64_t strips = (m.width + kStrip - 1) / kStrip, quads = (m.depth + kQuad - 1) / kQuad;
  panel.is_whole = true;
  ColumnWalk walk(p, index * Dot::kVectors);
#pragma GCC unroll 4
  for (int v = 0; v < Dot::kVectors; ++v) {
    const ColumnVector at = walk.Next();
    panel.columns[v] = at;
    const int64_t strip = at.group * strips + at.column / kStrip;
    panel.quads[v] = static_cast<const char*>(m.values) + strip * quads * kQuadBytes +
                     at.column % kStrip * kQuad;
    panel.scales[v] = at.lanes ? Load(m.scales, at.group * m.width + at.column, at.lanes) : Vec{};
    panel.is_whole &= at.c_lanes == kLanes;
  }
}

// Rows [row, row + kRows), with the sums in registers. It prefetches a line for each quad.
template <class Dot, int kRows>
JAXLSTM_IN_ORDER void Int8Tile(const InPlaceProduct& p, const Int8Panel<Dot>& panel,
                               const Int8Rows& a, float* const* c, int64_t row, const char* ahead) {
  constexpr int kVectors = Dot::kVectors;
  Bits sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[r][v] = BroadcastWord(a.starts + row + r);
  }
  const int64_t stride = a.stride, end = (p.matrix.depth + kQuad - 1) / kQuad * kQuadBytes;
  const uint32_t* words = a.words + row * stride;
  for (int64_t at = 0; at < end; at += kQuadBytes, words += Dot::kWordsPerQuad) {
    if (kRows > 2) __builtin_prefetch(ahead + at, /*write=*/0, /*locality=*/2);
    typename Dot::Weights weights[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v)
      weights[v] = Dot::Prepare((Bits)Load(panel.quads[v] + at, 0));
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = Dot::Add(sums[r][v], weights[v], words + r * stride);
      }
    }
  }
  const bool accumulate = p.accumulate;
  const auto write = [&](bool is_whole) JAXLSTM_LAMBDA {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      float* const to = c[row + r];
      const Vec scale = Splat(a.scales[row + r]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = panel.columns[v].in_c;
        const int lanes = is_whole ? kLanes : panel.columns[v].c_lanes;
        if (lanes == 0) continue;
        const Vec scaled = __builtin_convertvector((Ints)sums[r][v], Vec) * panel.scales[v];
        Store((accumulate ? Load(to, at, lanes) : Vec{}) + Unfused(scaled * scale), to, at, lanes);
      }
    }
  };
  panel.is_whole ? write(true) : write(false);
}

template <class Dot, int kRows = Dot::kRows, class... Args>
JAXLSTM_INLINE void Int8TileOf(int rows, const Args&... args) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return Int8TileOf<Dot, kRows - 1>(rows, args...);
  }
  Int8Tile<Dot, kRows>(args...);
}

template <class Dot>
void MultiplyInt8(Type operand, const InPlaceProduct& p, void* scratch) {
  const int64_t depth = p.matrix.depth;
  const int64_t panels = (ColumnWalk::Count(p) + Dot::kVectors - 1) / Dot::kVectors;
  const auto place = [&](int64_t i) { return p.from_the_end ? panels - 1 - i : i; };
  Int8Rows a;
  a.words = static_cast<uint32_t*>(scratch);
  a.stride = Int8RowWords(depth);
  for (int64_t first = 0; first < p.rows; first += kInt8Rows) {
    const int rows = Least(kInt8Rows, p.rows - first);
    for (int r = 0; r < rows; ++r) {
      ByType<QuantizeRow<F32, Dot>, QuantizeRow<BF16, Dot>, QuantizeRow<F16, Dot>, const float*,
             int64_t, Int8Rows&>(operand, p.a[first + r], depth, a, r);
    }
    // Tiles of nearly equal height, because a last tile of one row would be bound by its loads.
    const int tiles = (rows + Dot::kRows - 1) / Dot::kRows;
    const int height = rows / tiles, taller = rows % tiles;
    Int8Panel<Dot> both[2];
    FindPanel(p, place(0), both[0]);
    for (int64_t i = 0; i < panels; ++i) {
      Int8Panel<Dot>& next = both[(i + 1) % 2];
      FindPanel(p, place(Least(i + 1, panels - 1)), next);
      for (int tile = 0, row = 0; tile < tiles; row += height + (tile++ < taller)) {
        Int8TileOf<Dot>(height + (tile < taller), p, both[i % 2], a, p.c + first, row,
                        next.quads[tile % Dot::kVectors]);
      }
    }
  }
}

}  // namespace
}  // namespace jaxlstm::simd
