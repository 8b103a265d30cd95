#include "cpu/simd/gemm/weight_gradient.h"

#include <algorithm>

namespace jaxlstm::simd {
namespace {

int64_t CountBlocks(const std::vector<WeightGradient::Weight>& weights, int lanes) {
  int64_t blocks = 0;
  for (const auto& weight : weights) blocks += weight.gradient ? CeilDiv(weight.width, lanes) : 0;
  return blocks;
}

}  // namespace

WeightGradient::WeightGradient(const GemmKernels& gemm, Type type,
                               const std::vector<Weight>& weights, const float* const* cotangents,
                               int64_t columns, int64_t most_rows, int threads)
    : gemm_(gemm),
      type_(type),
      cotangents_(cotangents),
      columns_(columns),
      threads_(threads),
      ones_(most_rows, &one_),
      blocks_(CountBlocks(weights, gemm.lanes), most_rows * gemm.lanes),
      panels_(threads, kDepthBlock * gemm.tile_vectors * gemm.lanes),
      is_taken_(CeilDiv(columns, gemm.tile_vectors * gemm.lanes)) {
  const float one = 1;
  gemm.narrow(type, &one, 1, &one_);
  int64_t first_block = 0;
  for (Weight weight : weights) {
    if (!weight.gradient) continue;
    if (!weight.inputs) weight.inputs = ones_.data();
    weights_.push_back(weight);
    for (int64_t k = 0; k < weight.width; ++k) {
      left_.push_back(blocks_[first_block + k / gemm.lanes] + k % gemm.lanes);
      out_.push_back(weight.gradient + k * columns);
    }
    first_block += CeilDiv(weight.width, gemm.lanes);
  }
}

void WeightGradient::Gather(int64_t rows, int thread) {
  const int64_t lanes = gemm_.lanes;
  const Range panels = Part(is_taken_.size(), threads_, thread);
  for (int64_t i = panels.begin; i < panels.end; ++i) {
    is_taken_[i].store(false, std::memory_order_relaxed);
  }
  const Range groups = Part(CeilDiv(rows, kPackRows), threads_, thread);
  for (int64_t n = groups.begin * kPackRows; n < groups.end * kPackRows; n += kPackRows) {
    const int64_t offset = n / gemm_.PerWord(type_) * lanes;
    int64_t block = 0;
    for (const Weight& weight : weights_) {
      for (int64_t at = 0; at < weight.width; at += lanes, ++block) {
        gemm_.pack_panel(type_, weight.inputs + n, std::min(kPackRows, rows - n), at,
                         std::min(lanes, weight.width - at), blocks_[block] + offset, lanes);
      }
    }
  }
}

void WeightGradient::Add(int64_t rows, bool accumulate, int thread) {
  if (out_.empty()) return;
  const int64_t width = gemm_.tile_vectors * gemm_.lanes;
  const int64_t panels = is_taken_.size();
  const auto [own, inputs] = ShareOf(panels, left_.size(), threads_, thread);
  const auto add = [&, inputs = inputs](Range some) {
    const Range columns{some.begin * width, std::min(some.end * width, columns_)};
    AddTo({inputs, columns, /*offset=*/0}, rows, accumulate, thread);
  };
  if (threads_ == 1 || threads_ >= panels) return add(own);
  // A panel's sums do not depend on who forms them. So a thread that has finished its own goes on
  // to the others', from their far ends, and a slow core holds nobody up.
  for (int64_t n = 0; n < panels; ++n) {
    const int64_t panel = n < own.size() ? own.begin + n : (own.end - 1 - n + panels) % panels;
    if (!is_taken_[panel].exchange(true, std::memory_order_relaxed)) add({panel, panel + 1});
  }
}

void WeightGradient::AddTo(const Window& window, int64_t rows, bool accumulate, int thread) {
  const int64_t lanes = gemm_.lanes, vectors = CeilDiv(window.columns.size(), lanes);
  const int64_t per_word = gemm_.PerWord(type_), words = CeilDiv(rows, per_word);
  const int64_t blocks = CeilDiv(words, kDepthBlock), panels = CeilDiv(vectors, gemm_.tile_vectors);
  Product product{};
  product.rows = window.inputs.size();
  product.a = left_.data() + window.inputs.begin;
  product.a_is_blocked = true;
  product.panel = panels_[thread];
  product.c = out_.data() + window.inputs.begin;
  // A panel's part of the gradients stays in the cache from one block of depth to the next.
  for (int64_t panel = 0; panel < panels; ++panel) {
    const Range part = Part(vectors, panels, panel);
    const int64_t at = window.columns.begin + part.begin * lanes;
    product.columns = std::min(part.size() * lanes, window.columns.end - at);
    product.c_offset = window.offset + at;
    for (int64_t block = 0; block < blocks; ++block) {
      const Range depth = Part(words, blocks, block);
      const Range own{depth.begin * per_word, std::min(depth.end * per_word, rows)};
      const auto* const right = reinterpret_cast<const void* const*>(cotangents_ + own.begin);
      product.depth = depth.size();
      product.a_offset = depth.begin;
      product.accumulate = accumulate || block > 0;
      gemm_.pack_panel(gemm_.Operand(type_), right, own.size(), at, product.columns,
                       panels_[thread], RoundUp(product.columns, lanes));
      gemm_.multiply(type_, product);
    }
  }
}

void WeightGradient::Zero() {
  for (float* row : out_) std::fill_n(row, columns_, 0.f);
}

}  // namespace jaxlstm::simd
