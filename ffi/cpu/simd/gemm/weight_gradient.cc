#include "cpu/simd/gemm/weight_gradient.h"

#include <algorithm>

namespace jaxlstm::simd {
namespace {

// A *band* of this many panels of cotangents is packed at once, and stays in the core's own cache.
// The inputs pass it this many at a time. So they come from further away once for each band, and
// the gradients are visited in runs as wide as the band.
constexpr int64_t kBandPanels = 4, kInputsAtOnce = 48;

int64_t PanelWidth(const GemmKernels& gemm) { return gemm.tile_vectors * gemm.lanes; }

// As many for each thread, if there are panels enough.
int64_t CountBands(int64_t panels, int threads) {
  return std::min(panels, RoundUp(CeilDiv(panels, kBandPanels), threads));
}

int64_t CountBlocks(const std::vector<WeightGradient::Weight>& weights, int lanes) {
  int64_t blocks = 0;
  for (const auto& weight : weights) blocks += weight.gradient ? CeilDiv(weight.width, lanes) : 0;
  return blocks;
}

}  // namespace

// Each block of depth reads and writes all the gradients. A panel of 16 lanes does not fit the
// nearest cache even at kDepthBlock, so it loses nothing by being deeper.
int64_t WeightGradient::MostDepth(const GemmKernels& gemm) {
  return gemm.lanes < 16 ? kDepthBlock : 576;
}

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
      bands_(threads, std::min(most_rows, MostDepth(gemm)) * kBandPanels * PanelWidth(gemm)),
      is_taken_(CountBands(CeilDiv(columns, PanelWidth(gemm)), threads)) {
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
  const Range bands = Part(is_taken_.size(), threads_, thread);
  for (int64_t i = bands.begin; i < bands.end; ++i) {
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
  const int64_t width = PanelWidth(gemm_), panels = CeilDiv(columns_, width);
  const int64_t bands = is_taken_.size();
  const Share share = ShareOf(bands, left_.size(), threads_, thread);
  const auto add = [&](int64_t band) {
    const Range some = Part(panels, bands, band);
    const Range columns{some.begin * width, std::min(some.end * width, columns_)};
    AddTo({share.rows, columns, /*offset=*/0}, rows, accumulate, thread);
  };
  const auto [first, end] = share.parts;
  if (threads_ == 1 || threads_ >= bands) {
    for (int64_t band = first; band < end; ++band) add(band);
    return;
  }
  // A band's sums do not depend on who forms them. So a thread that has finished its share goes on
  // to the others', from their far ends, and a slow core holds nobody up.
  for (int64_t n = 0; n < bands; ++n) {
    const int64_t band = first + n < end ? first + n : (end - 1 - n + bands) % bands;
    if (!is_taken_[band].exchange(true, std::memory_order_relaxed)) add(band);
  }
}

void WeightGradient::AddTo(const Window& window, int64_t rows, bool accumulate, int thread) {
  const int64_t lanes = gemm_.lanes, vectors = CeilDiv(window.columns.size(), lanes);
  const int64_t per_word = gemm_.PerWord(type_), words = CeilDiv(rows, per_word);
  const int64_t blocks = CeilDiv(words, MostDepth(gemm_));
  const int64_t panels = CeilDiv(vectors, gemm_.tile_vectors), bands = CeilDiv(panels, kBandPanels);
  for (int64_t band = 0; band < bands; ++band) {
    const Range some = Part(panels, bands, band);
    for (int64_t block = 0; block < blocks; ++block) {
      const Range depth = Part(words, blocks, block);
      const int64_t first_row = depth.begin * per_word;
      const int64_t count = std::min(depth.end * per_word, rows) - first_row;
      const auto* const right = reinterpret_cast<const void* const*>(cotangents_ + first_row);
      Product products[kBandPanels] = {};
      float* packed = bands_[thread];
      for (int64_t i = 0; i < some.size(); ++i) {
        const Range part = Part(vectors, panels, some.begin + i);
        const int64_t at = window.columns.begin + part.begin * lanes, width = part.size() * lanes;
        Product& product = products[i];
        product.depth = depth.size();
        product.columns = std::min(width, window.columns.end - at);
        product.a_offset = depth.begin;
        product.a_is_blocked = true;
        product.panel = packed;
        product.c_offset = window.offset + at;
        product.accumulate = accumulate || block > 0;
        gemm_.pack_panel(gemm_.Operand(type_), right, count, at, product.columns, packed, width);
        packed += depth.size() * width;
      }
      MultiplyBand(products, some.size(), window.inputs);
    }
  }
}

void WeightGradient::MultiplyBand(Product* panels, int64_t count, Range inputs) const {
  for (int64_t first = inputs.begin, rows; first < inputs.end; first += rows) {
    // A few that are left over, such as a bias, would be bound by their loads if they went alone.
    rows = inputs.end - first < kInputsAtOnce * 3 / 2 ? inputs.end - first : kInputsAtOnce;
    for (Product* product = panels; product != panels + count; ++product) {
      product->rows = rows;
      product->a = left_.data() + first;
      product->c = out_.data() + first;
      gemm_.multiply(type_, *product);
    }
  }
}

void WeightGradient::Zero() {
  for (float* row : out_) std::fill_n(row, columns_, 0.f);
}

}  // namespace jaxlstm::simd
