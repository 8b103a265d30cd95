// The matrix product that all the LSTM's arithmetic goes through.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/vector.h"

namespace jaxlstm::simd {
namespace {

// How much of the depth goes through all the rows before the next part does. That part of the panel
// is then read from far memory once. It also keeps each running sum short, which is more accurate.
constexpr int64_t kDepthBlock = 256;

constexpr int kLineFloats = 16;

// Rows [row, row + kRows) over depths [k, k + depth), with the sums in registers. It prefetches a
// cache line from `ahead` on for each unit of depth.
template <int kRows, int kVectors>
__attribute__((noinline)) void Tile(const Product& p, int64_t row, int64_t k, int64_t depth,
                                    const float* ahead) {
  const int64_t step = p.a_step;
  const float* a[kRows];
  Vec sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    a[r] = p.a[row + r] + k * step;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = Vec{};
      __builtin_prefetch(p.c[row + r] + p.c_offset + v * kLanes, /*write=*/1);
    }
  }

  const float* panel = p.panel + k * kVectors * kLanes;
  const float* const end = panel + depth * kVectors * kLanes;
#pragma GCC unroll 2
  for (int64_t at = 0; panel != end; at += step, panel += kVectors * kLanes) {
    __builtin_prefetch(ahead, /*write=*/0, /*locality=*/2);
    ahead += kLineFloats;
    // Whichever operand is fewer vectors stays in registers, while the other passes through one.
    if constexpr (kRows < kVectors) {
      Vec left[kRows];
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) left[r] = Splat(a[r][at]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        Vec right = Load(panel, v * kLanes);
#if defined(__x86_64__)
        asm("" : "+v"(right));  // or the compiler loads it again for every row
#endif
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) sums[r][v] += left[r] * right;
      }
    } else {
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[r][v] += a[r][at] * Load(panel, v * kLanes);
      }
    }
  }

  const bool accumulate = p.accumulate || k > 0;
  const int last_lanes = p.columns - (kVectors - 1) * kLanes;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    float* c = p.c[row + r] + p.c_offset;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const int lanes = v + 1 < kVectors ? kLanes : last_lanes;
      const Vec before = accumulate ? Load(c, v * kLanes, lanes) : Vec{};
      Store(before + sums[r][v], c, v * kLanes, lanes);
    }
  }
}

using TileFunction = void (*)(const Product&, int64_t, int64_t, int64_t, const float*);

template <int kRows = kTileRows, int kVectors = kTileVectors>
TileFunction TileOf(int rows, int vectors) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return TileOf<kRows - 1, kVectors>(rows, vectors);
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return TileOf<kRows, kVectors - 1>(rows, vectors);
  }
  return Tile<kRows, kVectors>;
}

void Multiply(const Product& p) {
  if (p.rows == 0 || p.columns == 0) return;
  const int vectors = (p.columns + kLanes - 1) / kLanes;
  const int64_t width = vectors * kLanes;
  // Tiles of nearly equal height, because a last tile of one row would be bound by its loads.
  const int64_t tiles = (p.rows + kTileRows - 1) / kTileRows;
  const int height = p.rows / tiles;
  const int64_t taller = p.rows % tiles;
  const TileFunction functions[] = {TileOf(height, vectors), TileOf(height + 1, vectors)};

  for (int64_t k = 0; k < p.depth; k += kDepthBlock) {
    const int64_t depth = Least(kDepthBlock, p.depth - k);
    // Panels lie in the order of use, so what follows this block is needed next. The first few
    // tiles fetch a part of it each; the rest point at what is already here.
    const float* const block = p.panel + k * width;
    for (int64_t tile = 0, row = 0; tile < tiles; row += height + (tile++ < taller)) {
      const int64_t done = tile * kLineFloats;
      const float* ahead = done < width ? block + (width + done) * depth : block;
      functions[tile < taller](p, row, k, depth, ahead);
    }
  }
}

}  // namespace
}  // namespace jaxlstm::simd
