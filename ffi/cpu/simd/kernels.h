// The inner loops. kernels.cc is compiled once for each instruction set, and offers them through a
// table; everything that plans, allocates or threads is compiled once, for the baseline.
#pragma once

#include <cstdint>

#include "core/lstm.h"
#include "core/softmax.h"

namespace jaxlstm::simd {

// The width of a register tile in vectors. It is one vector for each gate in the forward pass.
constexpr int kTileVectors = kGates;

// c[r][c_offset + j] = (or +=) the sum over k of a[r][k * a_step] * panel[k][j], for j < columns.
// A row's sum has the same order whichever rows are multiplied with it.
struct Product {
  int64_t rows;
  int64_t depth;
  int64_t columns;        // at most kTileVectors vectors
  const float* const* a;  // [rows]
  int64_t a_step;
  const float* panel;  // [depth, columns rounded up to whole vectors]
  float* const* c;     // [rows]
  int64_t c_offset;
  bool accumulate;
};

// One step of one row, going forward. The scratch rows are padded to whole vectors.
struct ForwardCell {
  const float* z;       // scratch [vectors, 4, lanes]: the pre-activations without the bias
  const float* old_c;   // scratch [H]
  const float* old_h;   // scratch [H]
  float* c;             // scratch [H]; may be old_c
  float* h;             // scratch [H], rounded to the call's type; never old_h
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
  float* dz;            // scratch [4H]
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
  int lanes;      // floats in a vector
  int tile_rows;  // rows of a register tile

  void (*multiply)(const Product&);

  // `bias` is laid out like ForwardCell::z. `peephole` is [3, H] of the call's type.
  void (*forward_cells)(Type, const CellOptions&, const ForwardCell*, int64_t count, Units,
                        const float* bias, const void* peephole);
  void (*backward_cells)(Type, const CellOptions&, const BackwardCell*, int64_t count, Units,
                         const void* peephole);

  // Converts `rows` runs of `count` values. Each run of floats is padded with zeros to a whole
  // number of vectors. Strides are in elements.
  void (*widen)(Type, const void* from, int64_t from_stride, float* to, int64_t to_stride,
                int64_t rows, int64_t count);
  // The same, but to[j * to_stride + r] = from[r * from_stride + j], and it is r that is padded.
  void (*widen_transposed)(Type, const void* from, int64_t from_stride, float* to,
                           int64_t to_stride, int64_t rows, int64_t count);
  // Rounds one run to the nearest, ties to even.
  void (*narrow)(Type, const float* from, void* to, int64_t count);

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
extern const Kernels kKernels;
}

}  // namespace jaxlstm::simd
