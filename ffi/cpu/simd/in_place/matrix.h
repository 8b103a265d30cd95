// The right operand of a product, read where it lies. It has the interface of a PackedMatrix.
#pragma once

#include "cpu/simd/gemm/packed_matrix.h"
#include "cpu/simd/kernels.h"

namespace jaxlstm::simd {

class InPlaceMatrix {
 public:
  // `type` is that of the call. The layout's columns are those of a result.
  InPlaceMatrix(const Kernels& kernels, Type type, const PackedMatrix::Layout& layout,
                const MatrixView& view);

  int64_t parts() const { return parts_; }
  Range Columns(Range parts) const;

  // As in PackedMatrix. Taking turns with `from_the_end` starts each product on the columns that
  // the last one left in the cache.
  void Multiply(const float* const* a, float* const* c, int64_t rows, Range parts, bool accumulate,
                bool from_the_end) const;

 private:
  int64_t FirstVector(int64_t part) const { return part * vectors_ / parts_; }

  const Kernels& kernels_;
  const Type type_;
  const MatrixView view_;
  const int64_t columns_, vectors_, parts_;  // `vectors_` counts those of one group
};

// y = x times an int8 matrix of one group. x is [rows, depth] of `type`, and y is [rows, width].
void RunInt8Product(const Kernels& kernels, const ThreadPool& pool, Type type, const void* x,
                    int64_t rows, const MatrixView& matrix, float* y);

}  // namespace jaxlstm::simd
