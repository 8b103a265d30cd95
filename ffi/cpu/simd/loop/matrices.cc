#include "cpu/simd/loop/matrices.h"

#include <algorithm>

namespace jaxlstm::simd {

LoopMatrices::LoopMatrices(const Kernels& kernels, const Loop& loop, const LoopPlan& plan)
    : kernels_(kernels), matrix_of_(loop.instructions.size()) {
  for (size_t i = 0; i < loop.instructions.size(); ++i) {
    const Instruction& in = loop.instructions[i];
    if (in.form() != Form::kProduct) continue;
    const auto is_same = [&](const Matrix& matrix) { return SharesMatrix(matrix.first_use, in); };
    matrix_of_[i] = std::find_if(matrices_.begin(), matrices_.end(), is_same) - matrices_.begin();
    if (matrix_of_[i] < matrices_.size()) continue;
    const int64_t steps = in.phase == Phase::kEachStep ? 1 : plan.chunk_steps;
    // Threads that take rows share only the packing, which is not worth narrower tiles.
    const int granule = plan.groups() > 1 ? kernels.gemm.tile_vectors : kNarrowestPart;
    const PackedMatrix::Layout layout{in.depth, in.inner, granule, plan.team_size(),
                                      steps * plan.group_rows() * in.outer};
    matrices_.push_back({in, layout, nullptr, nullptr});
    if (in.operation == Operation::int8_product) continue;
    matrices_.back().packed = std::make_unique<PackedMatrix>(kernels.gemm, Type::kF32, layout);
  }
}

void LoopMatrices::Pack(const Loop& loop, int64_t model, Team& team) {
  for (Matrix& matrix : matrices_) {
    if (matrix.packed) continue;
    const Instruction& in = matrix.first_use;
    const MatrixView view{loop.Shared<int8_t>(in.b, model), loop.Shared(in.c, model), in.depth,
                          /*groups=*/1, in.inner};
    matrix.int8 = std::make_unique<InPlaceMatrix>(kernels_, Type::kF32, matrix.layout, view);
  }
  team.Run([&](int thread) {
    for (Matrix& matrix : matrices_) {
      const Instruction& in = matrix.first_use;
      if (matrix.int8 || (is_packed_ && loop.memories[in.b.memory].model_stride == 0)) continue;
      const float* const from = loop.Shared(in.b, model);
      const Range parts = Part(matrix.packed->parts(), team.size(), thread);
      in.operation == Operation::transposed_product
          ? matrix.packed->PackTransposed(from, parts)
          : matrix.packed->Pack(from, /*groups=*/1, in.inner, parts);
    }
  });
  is_packed_ = true;
}

void LoopMatrices::Multiply(size_t instruction, const float* const* lines, float* const* results,
                            int64_t count, int threads, int thread, int64_t turn) const {
  const Matrix& matrix = matrices_[matrix_of_[instruction]];
  const int64_t all_parts = matrix.int8 ? matrix.int8->parts() : matrix.packed->parts();
  const auto [parts, rows] = ShareOf(all_parts, count, threads, thread);
  lines += rows.begin, results += rows.begin;
  if (matrix.int8) {
    return matrix.int8->Multiply(lines, results, rows.size(), parts, /*accumulate=*/false,
                                 turn % 2);
  }
  matrix.packed->Multiply(lines, results, rows.size(), parts, /*accumulate=*/false);
}

}  // namespace jaxlstm::simd
