#include "cpu/simd/rnn/row_sums.h"

#include <algorithm>

namespace jaxlstm::simd {
namespace {

bool ShareBiasGradient(const std::vector<Row<RecurrenceBackward>>& model) {
  const float* const first = model.front().call->dw.bias;
  return std::all_of(model.begin(), model.end(),
                     [&](const auto& row) { return row.call->dw.bias == first; });
}

}  // namespace

RowSums::RowSums(const RecurrenceShape& shape, const std::vector<Row<RecurrenceBackward>>& model)
    : model_(model),
      bias_size_(ShareBiasGradient(model) ? 0 : shape.sums()),
      peephole_size_(model.front().call->dw.peephole ? shape.peepholes() : 0),
      sums_(bias_size_ || peephole_size_ ? model.size() : 0, bias_size_ + peephole_size_) {}

WeightGradients RowSums::Others() const {
  WeightGradients others = model_.front().call->dw;
  others.peephole = nullptr;
  if (bias_size_) others.bias = nullptr;
  return others;
}

void RowSums::Zero(int64_t row) const {
  if (bias_size_ || peephole_size_) std::fill_n(sums_[row], bias_size_ + peephole_size_, 0.f);
}

void RowSums::Finish(Team& team) const {
  const auto add_up = [&](float* WeightGradients::* gradient, int64_t offset, int64_t size) {
    if (size == 0) return;
    team.Run([&](int thread) {
      const Range part = Part(size, team.size(), thread);
      for (const auto& row : model_)
        std::fill_n(row.call->dw.*gradient + part.begin, part.size(), 0.f);
      for (const auto& row : model_) {
        float* const total = row.call->dw.*gradient;
        const float* const sums = sums_[row.number] + offset;
        for (int64_t k = part.begin; k < part.end; ++k) total[k] += sums[k];
      }
    });
  };
  add_up(&WeightGradients::bias, 0, bias_size_);
  add_up(&WeightGradients::peephole, bias_size_, peephole_size_);
}

}  // namespace jaxlstm::simd
