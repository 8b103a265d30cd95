#include "cpu/simd/rnn/tangent_terms.h"

#include <algorithm>

namespace jaxlstm::simd {
namespace {

void Multiply(const std::optional<WeightMatrix>& matrix, const std::vector<const float*>& rows,
              float* const* sums, Share share, bool accumulate) {
  if (!matrix) return;
  const int64_t first = share.rows.begin;
  matrix->Multiply(rows.data() + first, sums + first, share.rows.size(), share.parts, accumulate);
}

}  // namespace

TangentTerms::TangentTerms(const GemmKernels& gemm, const RecurrenceShape& shape,
                           const MatrixTangents& matrices, int64_t capacity)
    : gemm_(gemm),
      shape_(shape),
      matrices_(matrices),
      x_(matrices.kernel && shape.type != Type::kF32 ? capacity : 0, shape.inputs),
      old_h_(matrices.recurrent_kernel && shape.type != Type::kF32 ? capacity : 0, shape.outputs),
      unprojected_(OperandRows(gemm, shape.type, matrices.projection ? capacity : 0, shape.units)),
      zeros_(shape.outputs),
      x_rows_(capacity),
      old_h_rows_(capacity),
      tokens_(capacity) {
  for (int64_t n = 0; matrices.projection && n < capacity; ++n) {
    unprojected_rows_.push_back(unprojected_[n]);
  }
}

void TangentTerms::Gather(int64_t n, const Token& token, const Row<RecurrenceForward>& row) {
  const Linearization& at = *row.call->linearization;
  const Type type = shape_.type;
  tokens_[n] = {ResidualsAt(at.saved, shape_, token.position), at.peephole,
                matrices_.projection ? unprojected_[n] : nullptr};
  const auto operand = [&](const void* values, int64_t width, const ScratchMatrix& copies) {
    if (type == Type::kF32) return static_cast<const float*>(values);
    gemm_.pack_row(type, values, width, copies[n]);
    return static_cast<const float*>(copies[n]);
  };
  if (matrices_.kernel) {
    x_rows_[n] = operand(Offset(at.x, type, token.position * shape_.inputs), shape_.inputs, x_);
  }
  if (!matrices_.recurrent_kernel) return;
  const void* const h = token.previous < 0 ? Offset(at.h, type, row.index * shape_.outputs)
                                           : Offset(at.y, type, token.previous * shape_.outputs);
  old_h_rows_[n] = token.fresh ? zeros_.data() : operand(h, shape_.outputs, old_h_);
}

void TangentTerms::AddToSums(float* const* from_x, float* const* from_h, Share share) const {
  Multiply(matrices_.kernel, x_rows_, from_x, share, /*accumulate=*/true);
  Multiply(matrices_.recurrent_kernel, old_h_rows_, from_h, share,
           /*accumulate=*/shape_.kind().separate_gates == 0);
}

void TangentTerms::AddToProjected(float* const* projected, Share share) const {
  Multiply(matrices_.projection, unprojected_rows_, projected, share, /*accumulate=*/true);
}

}  // namespace jaxlstm::simd
