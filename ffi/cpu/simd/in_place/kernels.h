// The inner loops of products that read a matrix where it lies, as one instruction set's table.
//
// Packing a matrix costs more than multiplying a few rows by it, so short calls read floats from
// the user's own array. An int8 matrix is stored in the order of its tiles, and is never packed.
// Operands and words are as in gemm/kernels.h.
#pragma once

#include <cstdint>

#include "core/types.h"

namespace jaxlstm::simd {

// A matrix of `groups` blocks of `width` columns, such as a block for each gate.
struct MatrixView {
  const void* values;   // floats [depth, groups, width], or int8 as in core/types.h
  const float* scales;  // [groups, width] for int8, and otherwise null
  int64_t depth, groups, width;
  Type type = Type::kF32;  // of floats
};

// c[r] = (or +=) a[r] times the matrix, for r < rows, in some vectors of each group. As with a
// packed matrix, c takes a vector from each group in turn.
struct InPlaceProduct {
  MatrixView matrix;
  int64_t first_vector, end_vector;
  int64_t rows;
  const float* const* a;  // [rows] of operands
  float* const* c;        // [rows]
  int64_t c_columns;      // nothing is written from here on
  bool accumulate;
  bool from_the_end;  // a hint to take the columns in reverse, which changes no result
};

// An int8 product quantises this many rows at a time. Each takes Int8RowWords(depth) of scratch.
constexpr int64_t kInt8Rows = 128;
constexpr int64_t Int8RowWords(int64_t depth) { return (RoundUp(depth, 32) / 32 | 1) * 16; }

struct InPlaceKernels {
  // The Type is that of the matrix. Each sum has the order that it has with a packed matrix, so a
  // sequence gives the same bits whether it runs whole or in short calls.
  void (*multiply)(Type, const InPlaceProduct&);
  // The same for rows of floats, whatever the matrix's type.
  void (*multiply_widened)(Type, const InPlaceProduct&);
  // The Type is that of the operands. The sums are exact, and so the same on every CPU.
  void (*multiply_int8)(Type, const InPlaceProduct&, void* scratch);
};

}  // namespace jaxlstm::simd
