#include "cpu/simd/gemm/weight_gradient.h"

#include <algorithm>
#include <cstring>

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

// The inputs pass a band in *turns*. A few that are left over, such as a bias, would be bound by
// their loads if they went alone, so they join the last turn.
int64_t CountTurns(Range inputs) {
  return std::max<int64_t>((inputs.size() + kInputsAtOnce / 2) / kInputsAtOnce, inputs.size() > 0);
}

Range InputsOfTurn(Range inputs, int64_t turn) {
  const int64_t first = inputs.begin + turn * kInputsAtOnce;
  return {first, turn + 1 < CountTurns(inputs) ? first + kInputsAtOnce : inputs.end};
}

// A word is one float or two bfloat16s. Either is finite unless its exponent is all ones.
bool AreFinite(const float* words, int64_t count, int per_word) {
  const uint32_t high = 0x7f800000, low = per_word == 2 ? high >> 16 : high;
  uint32_t found = 0;
  for (int64_t i = 0; i < count; ++i) {
    uint32_t bits;
    std::memcpy(&bits, words + i, sizeof(bits));
    found |= ((bits & high) == high) | ((bits & low) == low);
  }
  return !found;
}

}  // namespace

struct WeightGradient::Band {
  struct Panel {
    Range columns;
    int64_t width;      // the columns, rounded up to whole vectors
    const float* data;  // [words, width]
  };
  Range words;
  int64_t count;
  Panel panels[kBandPanels];
  bool may_skip_zeros = true;  // not if one would meet an infinity or a NaN, and so give a NaN
};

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
      turns_taken_(CountBands(CeilDiv(columns, PanelWidth(gemm)), threads)) {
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
  const Range bands = Part(turns_taken_.size(), threads_, thread);
  for (int64_t i = bands.begin; i < bands.end; ++i) {
    turns_taken_[i].value.store(0, std::memory_order_relaxed);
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
  const int64_t bands = turns_taken_.size(), words = CeilDiv(rows, gemm_.PerWord(type_));
  const auto columns_of = [&](int64_t band) {
    const Range some = Part(panels, bands, band);
    return Range{some.begin * width, std::min(some.end * width, columns_)};
  };
  const auto [parts, inputs] = ShareOf(bands, left_.size(), threads_, thread);
  if (threads_ == 1 || threads_ >= bands) {
    for (int64_t band = parts.begin; band < parts.end; ++band) {
      AddTo({inputs, columns_of(band), /*offset=*/0}, rows, accumulate, thread);
    }
    return;
  }
  // The sums do not depend on who forms them. So a thread that has finished its share goes on to
  // the others', from their far ends, and a slow core holds nobody up.
  for (int64_t n = 0; n < bands; ++n) {
    const int64_t band = n < parts.size() ? parts.begin + n : (parts.end - 1 - n + bands) % bands;
    const auto take_turn = [&] {
      return turns_taken_[band].value.fetch_add(1, std::memory_order_relaxed);
    };
    int64_t turn = take_turn();
    if (words == 0 || words > MostDepth(gemm_)) {  // one thread must add its blocks, in order
      if (turn == 0) AddTo({inputs, columns_of(band), /*offset=*/0}, rows, accumulate, thread);
    } else if (turn < CountTurns(inputs)) {
      const Band packed = PackBand(columns_of(band), {0, words}, rows, thread);
      for (; turn < CountTurns(inputs); turn = take_turn()) {
        MultiplyBand(packed, InputsOfTurn(inputs, turn), /*offset=*/0, accumulate);
      }
    }
  }
}

void WeightGradient::AddTo(const Window& window, int64_t rows, bool accumulate, int thread) {
  const auto [first, end] = window.columns;
  const int64_t lanes = gemm_.lanes, vectors = CeilDiv(end - first, lanes);
  const int64_t words = CeilDiv(rows, gemm_.PerWord(type_));
  const int64_t blocks = CeilDiv(words, MostDepth(gemm_));
  const int64_t panels = CeilDiv(vectors, gemm_.tile_vectors), bands = CeilDiv(panels, kBandPanels);
  for (int64_t band = 0; band < bands; ++band) {
    const Range some = Part(panels, bands, band);
    const Range columns{first + Part(vectors, panels, some.begin).begin * lanes,
                        std::min(first + Part(vectors, panels, some.end - 1).end * lanes, end)};
    for (int64_t block = 0; block < blocks; ++block) {
      const Band packed = PackBand(columns, Part(words, blocks, block), rows, thread);
      for (int64_t turn = 0; turn < CountTurns(window.inputs); ++turn) {
        MultiplyBand(packed, InputsOfTurn(window.inputs, turn), window.offset,
                     accumulate || block > 0);
      }
    }
  }
}

WeightGradient::Band WeightGradient::PackBand(Range columns, Range words, int64_t rows,
                                              int thread) const {
  const int64_t lanes = gemm_.lanes, vectors = CeilDiv(columns.size(), lanes);
  const int64_t per_word = gemm_.PerWord(type_), first_row = words.begin * per_word;
  const int64_t count = std::min(words.end * per_word, rows) - first_row;
  const auto* const right = reinterpret_cast<const void* const*>(cotangents_ + first_row);
  Band band{words, CeilDiv(vectors, gemm_.tile_vectors), {}};
  int64_t zero_words = 0;  // the most that any weight has in this band
  for (const Weight& weight : weights_) {
    const int64_t end = weight.zero_rows ? std::min(*weight.zero_rows / per_word, words.end) : 0;
    zero_words = std::max(zero_words, end - words.begin);
  }
  float* data = bands_[thread];
  for (int64_t i = 0; i < band.count; ++i) {
    const Range part = Part(vectors, band.count, i);
    const int64_t at = columns.begin + part.begin * lanes, width = part.size() * lanes;
    band.panels[i] = {{at, std::min(at + width, columns.end)}, width, data};
    gemm_.pack_panel(gemm_.Operand(type_), right, count, at, band.panels[i].columns.size(), data,
                     width);
    band.may_skip_zeros &= AreFinite(data, zero_words * width, per_word);
    data += words.size() * width;
  }
  return band;
}

void WeightGradient::MultiplyBand(const Band& band, Range inputs, int64_t offset,
                                  bool accumulate) const {
  const int64_t skipped = band.may_skip_zeros ? ZeroWords(inputs) : 0;
  const int64_t first_word = std::clamp(skipped, band.words.begin, band.words.end);
  const float* const next_inputs = left_[inputs.end < int64_t(left_.size()) ? inputs.end : 0];
  for (int64_t i = 0; i < band.count; ++i) {
    const auto& [columns, width, data] = band.panels[i];
    const float* const panel = data + (first_word - band.words.begin) * width;
    const float* const next = i + 1 < band.count ? band.panels[i + 1].data : next_inputs;
    gemm_.multiply(type_, {inputs.size(), band.words.end - first_word, columns.size(),
                           left_.data() + inputs.begin, first_word, /*a_is_blocked=*/true, panel,
                           out_.data() + inputs.begin, offset + columns.begin, accumulate, next});
  }
}

int64_t WeightGradient::ZeroWords(Range inputs) const {
  int64_t end = 0;
  for (const Weight& weight : weights_) {
    end += weight.width;
    if (inputs.begin >= end) continue;
    return weight.zero_rows && inputs.end <= end ? *weight.zero_rows / gemm_.PerWord(type_) : 0;
  }
  return 0;
}

void WeightGradient::Zero() {
  for (float* row : out_) std::fill_n(row, columns_, 0.f);
}

}  // namespace jaxlstm::simd
