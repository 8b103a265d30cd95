// The sums of a loop, such as its weights' gradients, which grow by one chunk of steps at a time.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "cpu/simd/gemm/weight_gradient.h"
#include "cpu/simd/loop/workspace.h"

namespace jaxlstm::simd {

// Neighbouring sums that have the same `b`, which is then packed only once.
class SumGroup {
 public:
  SumGroup(const GemmKernels& gemm, const Loop& loop, size_t first, int64_t model, int64_t tokens,
           int threads)
      : first_(first), outer_(loop.instructions[first].outer), rights_(tokens * outer_) {
    const Instruction& lead = loop.instructions[first];
    std::vector<WeightGradient::Weight> weights;
    for (size_t i = first; i < loop.instructions.size(); ++i) {
      const Instruction& in = loop.instructions[i];
      if (in.b.memory != lead.b.memory || in.b.offset != lead.b.offset || in.inner != lead.inner ||
          in.b.outer_stride != lead.b.outer_stride || in.outer != lead.outer) {
        break;
      }
      const void* const* lefts = lefts_.emplace_back(tokens * outer_).data();
      const bool has_left = in.operation == Operation::sum_of_outer_products;
      weights.push_back({loop.Shared(in.to, model), in.depth, has_left ? lefts : nullptr});
    }
    sum_.emplace(gemm, Type::kF32, weights, rights_.data(), lead.inner, tokens * outer_, threads);
  }

  size_t size() const { return lefts_.size(); }

  // Notes where one workspace's rows of a chunk are. They follow `tokens_before` others.
  void List(const Workspace& workspace, int64_t steps, int64_t rows, int64_t tokens_before) {
    const BoundInstruction* in = workspace.instructions() + first_;
    ListLines(in->b, {0, steps}, rows, outer_, rights_.data() + tokens_before * outer_);
    for (auto& lefts : lefts_) {
      ListLines((in++)->a, {0, steps}, rows, outer_, lefts.data() + tokens_before * outer_);
    }
  }
  void Gather(int64_t tokens, int thread) { sum_->Gather(tokens * outer_, thread); }
  void Add(int64_t tokens, bool accumulate, int thread) {
    sum_->Add(tokens * outer_, accumulate, thread);
  }

 private:
  const size_t first_;
  const int64_t outer_;
  std::vector<const float*> rights_;
  std::deque<std::vector<const void*>> lefts_;
  std::optional<WeightGradient> sum_;
};

}  // namespace jaxlstm::simd
