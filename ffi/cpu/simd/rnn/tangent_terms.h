// What a forward pass of tangents has besides the products of an ordinary one.
//
// The tangent of a product a * M is da * M + a * dM. The pass itself forms the first term, since it
// carries da in the place of a. The second needs only what the primal pass left, so it is formed
// here for a whole chunk of tokens at once.
#pragma once

#include <optional>
#include <vector>

#include "cpu/simd/rnn/schedule.h"
#include "cpu/simd/rnn/weight_matrix.h"

namespace jaxlstm::simd {

// Each is laid out as its matrix is, and is absent if that matrix has no tangent.
struct MatrixTangents {
  std::optional<WeightMatrix> kernel, recurrent_kernel, projection;
};

class TangentTerms {
 public:
  // For chunks of up to `capacity` tokens.
  TangentTerms(const GemmKernels& gemm, const RecurrenceShape& shape,
               const MatrixTangents& matrices, int64_t capacity);

  // Notes what token `n` of the chunk read in the primal pass.
  void Gather(int64_t n, const Token& token, const Row<RecurrenceForward>& row);
  const PrimalToken* tokens() const { return tokens_.data(); }

  // These add the terms of some tokens to their sums, whose rows are counted within the chunk. A
  // cell with separate gates has nothing in `from_h` yet, so there the term is written.
  void AddToSums(float* const* from_x, float* const* from_h, Share share) const;
  void AddToProjected(float* const* projected, Share share) const;

 private:
  const GemmKernels& gemm_;
  const RecurrenceShape& shape_;
  const MatrixTangents& matrices_;
  // Operands, for each token. A float32 x or h is one already, and is read where it lies.
  const ScratchMatrix x_, old_h_, unprojected_;
  const std::vector<float> zeros_;
  std::vector<const float*> x_rows_, old_h_rows_, unprojected_rows_;
  std::vector<PrimalToken> tokens_;
};

}  // namespace jaxlstm::simd
