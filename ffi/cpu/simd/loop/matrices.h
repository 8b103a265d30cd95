// The right operands of a loop's products, for one model at a time.
#pragma once

#include <memory>
#include <vector>

#include "cpu/simd/in_place/matrix.h"
#include "cpu/simd/loop/plan.h"

namespace jaxlstm::simd {

class LoopMatrices {
 public:
  LoopMatrices(const Kernels& kernels, const Loop& loop, const LoopPlan& plan);

  // Floats are copied, and int8 stays where the loop has it. A matrix that the models share is
  // packed only the first time.
  void Pack(const Loop& loop, int64_t model, Team& team);

  // One of `threads`' shares of the product that is the given instruction. `turn` counts the uses
  // of these matrices, and changes no result.
  void Multiply(size_t instruction, const float* const* lines, float* const* results, int64_t count,
                int threads, int thread, int64_t turn) const;

 private:
  struct Matrix {
    Instruction first_use;
    PackedMatrix::Layout layout;
    std::unique_ptr<PackedMatrix> packed;
    std::unique_ptr<InPlaceMatrix> int8;
  };

  const Kernels& kernels_;
  std::vector<Matrix> matrices_;
  std::vector<size_t> matrix_of_;  // for each instruction that is a product
  bool is_packed_ = false;
};

}  // namespace jaxlstm::simd
