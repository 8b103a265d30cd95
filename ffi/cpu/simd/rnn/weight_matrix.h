// One matrix of the forward pass: a packed copy of it, or the user's own array.
#pragma once

#include <optional>

#include "cpu/simd/in_place/matrix.h"

namespace jaxlstm::simd {

class WeightMatrix {
 public:
  WeightMatrix(const Kernels& kernels, Type type, const PackedMatrix::Layout& layout, bool packs)
      : kernels_(kernels), type_(type), layout_(layout) {
    if (packs) packed_.emplace(kernels.gemm, type, layout);
  }

  const PackedMatrix::Layout& layout() const { return layout_; }
  bool packs() const { return packed_.has_value(); }

  // Takes a model's values. If it packs, each of `threads` must call this, and otherwise thread 0.
  void Load(const MatrixView& view, int threads, int thread) {
    if (packed_) {
      packed_->Pack(view.values, view.groups, view.width, Part(packed_->parts(), threads, thread));
    } else if (thread == 0) {
      in_place_.emplace(kernels_, type_, layout_, view);
    }
  }

  // These are as in InPlaceMatrix.
  int64_t parts() const { return packed_ ? packed_->parts() : in_place_->parts(); }
  Range Columns(Range parts) const {
    return packed_ ? packed_->Columns(parts) : in_place_->Columns(parts);
  }
  void Multiply(const float* const* a, float* const* c, int64_t rows, Range parts, bool accumulate,
                bool from_the_end = false) const {
    if (packed_) return packed_->Multiply(a, c, rows, parts, accumulate, from_the_end);
    in_place_->Multiply(a, c, rows, parts, accumulate, from_the_end);
  }

 private:
  const Kernels& kernels_;
  const Type type_;
  const PackedMatrix::Layout layout_;
  std::optional<PackedMatrix> packed_;
  std::optional<InPlaceMatrix> in_place_;
};

}  // namespace jaxlstm::simd
