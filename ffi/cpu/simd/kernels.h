// The inner loops. kernels.cc is compiled once for each instruction set, and offers them through a
// table; everything that plans, allocates or threads is compiled once, for the baseline.
#pragma once

#include <cstdint>

#include "core/lstm.h"
#include "core/softmax.h"

namespace jaxlstm::simd {

// Products read their operands in 32-bit words. A word holds one float or, where the CPU has
// bfloat16 dot products, two neighbours along the depth. Arrays of words are typed as float.

constexpr int kMostTileVectors = 4;

// The most words of depth in one product. A panel of that depth stays in the nearest cache while
// all the rows pass it. It also keeps each running sum short, which is more accurate.
constexpr int64_t kDepthBlock = 256;

// Packing reads this many rows side by side: few enough for the cache to hold a line of each.
constexpr int64_t kPackRows = 8;

// A softmax along an inner axis takes up to this many vectors of neighbouring columns together, so
// that it reads memory in long runs.
constexpr int kMostColumnVectors = 32;

// c[r][c_offset + j] = (or +=) the sum over k of a[r][a_offset + k] * panel[k][j], for j < columns.
// A row's sum has the same order whichever rows are multiplied with it.
struct Product {
  int64_t rows;
  int64_t depth;          // in words
  int64_t columns;        // from 1 up to kMostTileVectors vectors
  const float* const* a;  // [rows]
  int64_t a_offset;
  bool a_is_strips;    // whether the words of a row lie a vector apart, and not side by side
  const float* panel;  // [depth, columns rounded up to whole vectors]
  float* const* c;     // [rows]
  int64_t c_offset;
  bool accumulate;
};

// One step of one row, going forward. The scratch rows are padded to whole vectors.
struct ForwardCell {
  float* z;             // scratch [vectors, 4, lanes]: pre-activations less the bias; overwritten
  const float* old_c;   // scratch [H]
  float* c;             // scratch [H]; may be old_c
  float* h;             // operands [H], rounded to the call's type
  void* y;              // [H]
  LstmResiduals saved;  // this step's, or null
};

// One step of one row, going backward.
struct BackwardCell {
  LstmResiduals saved;  // this step's
  const void* dy;       // [H]
  const float* dh;      // scratch [H], from the later steps
  const float* dc;      // scratch [H], from the later steps
  float* old_dc;        // scratch [H]; may be dc
  float* dz;            // operands [4H]
  float* dpeephole;     // scratch [3H], which is added to; null without peepholes
};

// The units [begin, end) of H, where `begin` is a whole number of vectors.
struct Units {
  int64_t begin, end, total;
};

enum class Function { kExp, kLog, kErf, kTanh, kSigmoid };

// y = function(x), for `count` elements.
struct Elementwise {
  Function function;
  bool f64;  // if so, `type` means nothing
  Type type;
  int64_t count;
  const void* x;
  void* y;
};

struct Kernels {
  const char* name;
  int lanes;                    // floats in a vector
  int tile_rows, tile_vectors;  // the best register tile
  Type bf16_operand;            // what the products of a bfloat16 call read

  // The type of a call's operands, and how many of them a word holds.
  Type Operand(Type type) const { return type == Type::kBF16 ? bf16_operand : Type::kF32; }
  int PerWord(Type type) const { return sizeof(float) / SizeOf(Operand(type)); }

  // Below, the Type is that of the call, and `void*` arrays have it.
  void (*multiply)(Type, const Product&);

  // `bias` is laid out like ForwardCell::z. `peephole` is [3, H] of the call's type.
  void (*forward_cells)(Type, const CellOptions&, const ForwardCell*, int64_t count, Units,
                        const float* bias, const void* peephole);
  void (*backward_cells)(Type, const CellOptions&, const BackwardCell*, int64_t count, Units,
                         const void* peephole);

  // Make operands, padded with zeros to whole words and vectors. Strides are in words.
  //   pack_row          to[k] = from[k]
  //   pack_panel        to[k][j] = from[k][at + j]
  //   pack_transposed   to[k][j] = from[j][k]
  void (*pack_row)(Type, const void* from, int64_t depth, float* to);
  void (*pack_panel)(Type, const void* const* from, int64_t depth, int64_t at, int64_t columns,
                     float* to, int64_t to_stride);
  void (*pack_transposed)(Type, const void* from, int64_t from_stride, int64_t columns,
                          int64_t words, float* to, int64_t to_stride);
  void (*unpack_row)(Type, const float* from, int64_t depth, void* to);

  // To floats, which are padded with zeros to whole vectors, and back, with ties to even.
  void (*widen)(Type, const void* from, int64_t count, float* to);
  void (*narrow)(Type, const float* from, int64_t count, void* to);

  // Each does a range of lines, rows or elements. A line is a row if I is 1, and otherwise up to
  // `lanes` neighbouring columns.
  void (*softmax_forward)(const SoftmaxForward&, int64_t begin, int64_t end);
  void (*softmax_backward)(const SoftmaxBackward&, int64_t begin, int64_t end);
  void (*cross_entropy_forward)(const CrossEntropyForward&, int64_t begin, int64_t end);
  void (*cross_entropy_backward)(const CrossEntropyBackward&, int64_t begin, int64_t end);
  void (*elementwise)(const Elementwise&, int64_t begin, int64_t end);
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels, kBf16Kernels;
}

}  // namespace jaxlstm::simd
