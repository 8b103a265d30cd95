// The innermost loop of every matrix product: a tile of sums that stays in registers, while a panel
// of the right operand and a few rows of the left one stream past it.
//
// The panel is [depth, vectors, lanes], so it is read as one run. Each left row is found through a
// pointer and read a word at a time, so it needs no packing, and the rows need not be neighbours.
#pragma once

#include "cpu/simd/gemm/kernels.h"
#include "cpu/simd/isa/vector.h"

namespace jaxlstm::simd {
namespace {

// A tile keeps kTileRows * kTileVectors sums in registers, and needs a few more for the operands.
#if defined(__AVX512F__)
constexpr int kTileRows = 6, kTileVectors = 4;  // 32 registers
#elif defined(__AVX2__)
constexpr int kTileRows = 4, kTileVectors = 3;  // 16 registers; 4 rows divide the usual batches
#elif defined(__aarch64__)
constexpr int kTileRows = 5, kTileVectors = 4;  // 32 registers
#else
constexpr int kTileRows = 2, kTileVectors = 4;  // 16 registers, and products need one of their own
#endif

// A tile that is narrower or wider than that may have as many sums.
constexpr int MostRows(int vectors) {
  const int rows = kTileRows * kTileVectors / vectors;
  return rows < 6 ? rows : 6;
}

constexpr int kLineFloats = 16;

// sum + a * b, where each lane is a word of `Operand`s.
template <class Operand>
JAXLSTM_INLINE Vec MultiplyAdd(Vec sum, Vec a, Vec b) {
#if defined(__AVX512BF16__)
  if constexpr (kPerWord<Operand> == 2) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
  return sum + a * b;
}

// The word in every lane, with no arithmetic on it.
JAXLSTM_INLINE Vec Broadcast(const float* word) {
  uint32_t bits;
  __builtin_memcpy(&bits, word, sizeof bits);
  return (Vec)(Bits{} + bits);
}

// What a tile prefetches: `stride` floats further on for each word of depth.
struct Ahead {
  const float* next;
  int64_t stride;
};

// The scheduling that Overlap needs would move a tile's loads up, and push its sums to memory.
#if defined(__clang__)
#define JAXLSTM_IN_ORDER __attribute__((noinline))
#else
#define JAXLSTM_IN_ORDER __attribute__((noinline, optimize("no-schedule-insns")))
#endif

// Rows [row, row + kRows), with the sums in registers.
template <class Operand, int kStep, int kRows, int kVectors>
JAXLSTM_IN_ORDER void Tile(const Product& p, int64_t row, Ahead ahead) {
  const float* a[kRows];
  Vec sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    a[r] = p.a[row + r] + p.a_offset * kStep;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = Vec{};
      __builtin_prefetch(p.c[row + r] + p.c_offset + v * kLanes, /*write=*/1);
    }
  }

  const float* panel = p.panel;
  const float* const end = panel + p.depth * kVectors * kLanes;
#pragma GCC unroll 4
  for (int64_t at = 0; panel != end; at += kStep, panel += kVectors * kLanes) {
    __builtin_prefetch(ahead.next, /*write=*/0, /*locality=*/2);
    ahead.next += ahead.stride;
    // Whichever operand is fewer vectors stays in registers, while the other passes through one.
    Vec left[kRows], right[kVectors];
    if constexpr (kRows < kVectors) {
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) left[r] = Broadcast(a[r] + at);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        right[v] = Load(panel, v * kLanes);
#if defined(__x86_64__) && !defined(JAXLSTM_PORTABLE)
        asm("" : "+v"(right[v]));  // or the compiler loads it again for every row
#endif
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r)
          sums[r][v] = MultiplyAdd<Operand>(sums[r][v], left[r], right[v]);
      }
    } else {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) right[v] = Load(panel, v * kLanes);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        left[r] = Broadcast(a[r] + at);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v)
          sums[r][v] = MultiplyAdd<Operand>(sums[r][v], left[r], right[v]);
      }
    }
  }

  // Every load comes before the first store, since one that follows a store may wait for it.
  float* c[kRows];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) c[r] = p.c[row + r] + p.c_offset;
  const auto write = [&](bool accumulate, int last_lanes) JAXLSTM_LAMBDA {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const int lanes = v + 1 < kVectors ? kLanes : last_lanes;
        sums[r][v] = (accumulate ? Load(c[r], v * kLanes, lanes) : Vec{}) + sums[r][v];
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        Store(sums[r][v], c[r], v * kLanes, v + 1 < kVectors ? kLanes : last_lanes);
    }
  };
  const int last_lanes = p.columns - (kVectors - 1) * kLanes;
  if (last_lanes != kLanes) return write(p.accumulate, last_lanes);
  p.accumulate ? write(true, kLanes) : write(false, kLanes);
}

using TileFunction = void (*)(const Product&, int64_t, Ahead);

template <class Operand, int kStep, int kVectors, int kRows = MostRows(kVectors)>
TileFunction TileOf(int rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return TileOf<Operand, kStep, kVectors, kRows - 1>(rows);
  }
  return Tile<Operand, kStep, kRows, kVectors>;
}

template <class Operand, int kStep, int kVectors = kMostTileVectors>
void Tiles(const Product& p) {
  constexpr int kWidth = kVectors * kLanes;
  if constexpr (kVectors > 1) {
    if (p.columns <= kWidth - kLanes) return Tiles<Operand, kStep, kVectors - 1>(p);
  }
  if (p.rows <= MostRows(kVectors)) {  // the same as below, but without its slow divisions
    const Ahead ahead{p.next, Least(kLineFloats, kWidth)};
    return TileOf<Operand, kStep, kVectors>(p.rows)(p, 0, ahead);
  }
  // Tiles of nearly equal height, because a last tile of one row would be bound by its loads.
  const int64_t tiles = (p.rows + MostRows(kVectors) - 1) / MostRows(kVectors);
  const int height = p.rows / tiles;
  const int64_t taller = p.rows % tiles;
  const TileFunction functions[] = {TileOf<Operand, kStep, kVectors>(height),
                                    TileOf<Operand, kStep, kVectors>(height + 1)};
  // The tiles each fetch a part of what is needed next, at an even pace.
  const int64_t stride = Least<int64_t>(kLineFloats, (kWidth + tiles - 1) / tiles);
  for (int64_t tile = 0, row = 0; tile < tiles; row += height + (tile++ < taller)) {
    const int64_t done = tile * stride;
    const Ahead ahead{p.next + done * p.depth, stride};
    functions[tile < taller](p, row, done < kWidth ? ahead : Ahead{p.panel, 0});
  }
}

template <class Operand>
void Multiply(const Product& p) {
  if (p.rows > 0) p.a_is_blocked ? Tiles<Operand, kLanes>(p) : Tiles<Operand, 1>(p);
}

}  // namespace
}  // namespace jaxlstm::simd
