#include "cpu/simd/rnn/depth_split.h"

#include <algorithm>
#include <functional>

namespace jaxlstm::simd {
namespace {

constexpr int64_t kMostRows = 8;         // more are bound by their arithmetic
constexpr double kMostImbalance = 1.25;  // the busiest thread's depth, as a multiple of the mean

}  // namespace

// Each block goes to the thread that has the least so far.
std::vector<DepthSplit::Block> DepthSplit::BlocksOf(const RecurrenceShape& shape, int threads) {
  std::vector<Block> blocks;
  std::vector<int64_t> loads(threads);
  for (const bool is_of_h : {false, true}) {
    const int64_t total = is_of_h ? shape.outputs : shape.inputs;
    const int64_t count = CeilDiv(total, kDepthBlock);
    for (int64_t i = 0; i < count; ++i) {
      const auto least = std::min_element(loads.begin(), loads.end());
      blocks.push_back({is_of_h, Part(total, count, i), static_cast<int>(least - loads.begin())});
      *least += blocks.back().depth.size();
    }
  }
  return blocks;
}

bool DepthSplit::Suits(const RecurrenceShape& shape, int64_t rows, int threads) {
  const bool has_floats = shape.type == Type::kF32 && !shape.quantized;
  if (threads == 1 || shape.steps > 1 || rows > kMostRows || !has_floats) return false;
  std::vector<int64_t> loads(threads);
  for (const Block& block : BlocksOf(shape, threads)) loads[block.thread] += block.depth.size();
  const int64_t most = *std::max_element(loads.begin(), loads.end());
  return most * threads <= kMostImbalance * (shape.inputs + shape.outputs);
}

DepthSplit::DepthSplit(const Kernels& kernels, const RecurrenceShape& shape, const Weights& weights,
                       int64_t columns, int64_t rows, int threads)
    : kernels_(kernels),
      shape_(shape),
      weights_(weights),
      columns_(columns),
      most_rows_(rows),
      blocks_(BlocksOf(shape, threads)),
      sums_(blocks_.size() * rows, columns) {}

void DepthSplit::Multiply(const float* const* x, const float* const* h, int64_t rows,
                          int thread) const {
  const Type type = shape_.MatrixType();
  const int gates = shape_.kind().gates;
  for (size_t i = 0; i < blocks_.size(); ++i) {
    const Block& block = blocks_[i];
    if (block.thread != thread) continue;
    const float* left[kMostRows];
    float* sums[kMostRows];
    for (int64_t row = 0; row < rows; ++row) {
      left[row] = (block.is_of_h ? h : x)[row] + block.depth.begin;
      sums[row] = sums_[i * most_rows_ + row];
    }
    const void* const whole = block.is_of_h ? weights_.recurrent_kernel : weights_.kernel;
    const void* const values = Offset(whole, type, block.depth.begin * shape_.gates());
    const InPlaceMatrix matrix(kernels_, shape_.type,
                               {block.depth.size(), columns_, gates, 1, rows},
                               {values, nullptr, block.depth.size(), gates, shape_.units, type});
    matrix.Multiply(left, sums, rows, {0, 1}, /*accumulate=*/false, /*from_the_end=*/false);
  }
}

void DepthSplit::AddUp(float* const* from_x, float* const* from_h, Range rows,
                       Range columns) const {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (size_t i = 0; i < blocks_.size(); ++i) {
      const Block& block = blocks_[i];
      const float* const sums = sums_[i * most_rows_ + row] + columns.begin;
      float* const total = (block.is_of_h ? from_h : from_x)[row] + columns.begin;
      // Unless the cell has separate gates, h's product goes on top of x's.
      const bool is_first =
          block.depth.begin == 0 && (!block.is_of_h || from_h[row] != from_x[row]);
      if (is_first) {
        std::copy_n(sums, columns.size(), total);
      } else {
        std::transform(sums, sums + columns.size(), total, total, std::plus<>());
      }
    }
  }
}

}  // namespace jaxlstm::simd
