// The inner loops of matrix products, as one instruction set's table.
//
// Products read *operands*, which come in 32-bit words. A word holds one float or, where the CPU
// has bfloat16 dot products, two bfloat16 that are neighbours along the depth. Arrays of words are
// typed as float. Results are always floats.
#pragma once

#include <cstdint>

#include "core/types.h"

namespace jaxlstm::simd {

constexpr int kMostTileVectors = 4;

// The most words of depth in a panel of weights. A panel of that depth stays in a near cache while
// all the rows pass it. It also keeps each running sum short, which is more accurate.
constexpr int64_t kDepthBlock = 256;

// Packing reads this many rows side by side: few enough for the cache to hold a line of each.
constexpr int64_t kPackRows = 8;

// c[r][c_offset + j] = (or +=) the sum over k of a[r][a_offset + k] * panel[k][j], for j < columns.
// A row's sum has the same order whichever rows are multiplied with it.
struct Product {
  int64_t rows;
  int64_t depth;          // in words
  int64_t columns;        // from 1 up to kMostTileVectors vectors
  const float* const* a;  // [rows]
  int64_t a_offset;
  bool a_is_blocked;   // whether the words of a row lie a vector apart, and not side by side
  const float* panel;  // [depth, columns rounded up to whole vectors]
  float* const* c;     // [rows]
  int64_t c_offset;
  bool accumulate;
  const float* next;  // what is read after this product; up to a panel's size is prefetched
};

struct GemmKernels {
  int lanes;                    // floats in a vector
  int tile_rows, tile_vectors;  // the best register tile
  Type bf16_operand;            // what the products of bfloat16 arrays read

  // The type of the operands that arrays of a type become, and how many of them a word holds.
  Type Operand(Type type) const { return type == Type::kBF16 ? bf16_operand : Type::kF32; }
  int PerWord(Type type) const { return sizeof(float) / SizeOf(Operand(type)); }

  // Below, the Type is that of the user's arrays, and `void*` arrays have it.
  void (*multiply)(Type, const Product&);

  // Make operands, padded with zeros to whole words and vectors. `depth` and `from_stride` count
  // elements, and `to_stride` counts words.
  //   pack_row          to[k] = from[k]
  //   pack_panel        to[k][j] = from[k][at + j]
  //   pack_transposed   to[k][j] = from[j][k]
  void (*pack_row)(Type, const void* from, int64_t depth, float* to);
  void (*pack_panel)(Type, const void* const* from, int64_t depth, int64_t at, int64_t columns,
                     float* to, int64_t to_stride);
  void (*pack_transposed)(Type, const void* from, int64_t from_stride, int64_t columns,
                          int64_t depth, float* to, int64_t to_stride);
  void (*unpack_row)(Type, const float* from, int64_t depth, void* to);

  // To floats, which are padded with zeros to whole vectors, and back, with ties to even.
  void (*widen)(Type, const void* from, int64_t count, float* to);
  void (*narrow)(Type, const float* from, int64_t count, void* to);
};

}  // namespace jaxlstm::simd
