// The elementwise loops of a recurrence, as one instruction set's table.
//
// A *token* is one step of one row. Scratch rows are floats, padded to whole vectors. Operands are
// as in gemm/kernels.h, and `void*` arrays have the call's type.
#pragma once

#include <cstdint>

#include "core/recurrence.h"

namespace jaxlstm::simd {

struct ForwardToken {
  // The two products, as scratch [vectors, gates, lanes]. Both are overwritten. Unless the cell has
  // separate gates, the first holds their sum and the second is not used.
  float *from_x, *from_h;
  const float *bias, *peephole;  // those of this token's call
  const float* old_c;            // scratch [H]
  float* c;                      // scratch [H]; may be old_c
  float* h;                      // operands [H], rounded to the call's type
  void* y;                       // [H]; null if h is yet to be projected
  Residuals saved;               // this token's, or null
};

// With a ForwardToken that holds tangents, the step at which they are taken.
struct PrimalToken {
  Residuals saved;
  const float* peephole;
  float* h;  // operands [H]: the output again, for the projection's tangent; or null
};

struct BackwardToken {
  Residuals saved;        // this token's
  const float* peephole;  // that of its call
  const void* dy;         // [H]
  const float* dh;        // scratch [H], from the later steps or from the projection
  const float* dc;        // scratch [H], from the later steps
  float* old_dc;          // scratch [H]; may be dc
  // The cotangents of the two products, as operands [G]. Unless the cell has separate gates they
  // are equal, and only the first is written.
  float *d_from_x, *d_from_h;
  float *dbias, *dpeephole;  // its row's sums, which are added to; or null
  void* h;                   // [H]: the output again, for the projection's gradient; or null
};

// The elements [begin, end) of a row of `total`, where `begin` is a whole number of vectors.
struct Span {
  int64_t begin, end, total;
};

struct RnnKernels {
  struct Passes {
    void (*forward)(Type, const CellOptions&, const ForwardToken*, int64_t count, Span units);
    void (*tangents)(Type, const CellOptions&, const ForwardToken*, const PrimalToken*,
                     int64_t count, Span units);
    void (*backward)(Type, const CellOptions&, const BackwardToken*, int64_t count, Span units);
  };
  Passes cells[AllCells::kCount];

  // For a projection. The first rounds scratch to y and to the operands h. The second adds dy to
  // the scratch dh, and writes the total as operands.
  void (*write_output)(Type, const float* projected, Span outputs, void* y, float* h);
  void (*add_cotangents)(Type, const float* dh, const void* dy, Span outputs, float* total);
};

}  // namespace jaxlstm::simd
