#include "cpu/simd/weight_gradient.h"

#include <algorithm>

#include "cpu/simd/team.h"

namespace jaxlstm::simd {

WeightGradient::WeightGradient(const Kernels& kernels, const LstmShape& shape,
                               const LstmWeightGradients& dw, int64_t most_slots, int members)
    : kernels_(kernels),
      type_(shape.type),
      gates_(kGates * shape.units),
      members_(members),
      x_{shape.wanted.kernel ? shape.inputs : 0, 0, std::vector<const void*>(most_slots)},
      h_{shape.wanted.recurrent_kernel ? shape.units : 0, CeilDiv(x_.width, kernels.lanes),
         x_.slots},
      ones_{shape.wanted.vectors ? 1 : 0, h_.first_strip + CeilDiv(h_.width, kernels.lanes),
            std::vector<const void*>(most_slots, &one_)},
      strips_(ones_.first_strip + 1, most_slots * kernels.lanes),
      panels_(members, kDepthBlock * kernels.tile_vectors * kernels.lanes) {
  const float one = 1;
  kernels.narrow(type_, &one, 1, &one_);
  const auto add_rows = [&](const Source& source, float* gradient) {
    for (int64_t k = 0; k < source.width; ++k) {
      left_.push_back(strips_[source.first_strip + k / kernels.lanes] + k % kernels.lanes);
      out_.push_back(gradient + k * gates_);
    }
  };
  add_rows(x_, dw.kernel);
  add_rows(h_, dw.recurrent_kernel);
  add_rows(ones_, dw.vectors);
}

void WeightGradient::SetSources(int64_t slot, const void* x, const void* h) {
  x_.slots[slot] = x;
  h_.slots[slot] = h;
}

void WeightGradient::Gather(int64_t slots, int member) {
  const int64_t lanes = kernels_.lanes;
  const Range groups = Part(CeilDiv(slots, kPackRows), members_, member);
  for (int64_t n = groups.begin * kPackRows; n < groups.end * kPackRows; n += kPackRows) {
    const int64_t offset = n / kernels_.PerWord(type_) * lanes;
    for (const Source* source : {&x_, &h_, &ones_}) {
      for (int64_t at = 0, strip = source->first_strip; at < source->width; at += lanes, ++strip) {
        kernels_.pack_panel(type_, source->slots.data() + n, std::min(kPackRows, slots - n), at,
                            std::min(lanes, source->width - at), strips_[strip] + offset, lanes);
      }
    }
  }
}

void WeightGradient::Add(const float* const* dz, int64_t slots, bool accumulate, int member) {
  if (out_.empty()) return;
  const int64_t lanes = kernels_.lanes, width = kernels_.tile_vectors * lanes;
  const int64_t per_word = kernels_.PerWord(type_), words = CeilDiv(slots, per_word);
  const int64_t blocks = CeilDiv(words, kDepthBlock);
  const auto [parts, rows] = ShareOf(CeilDiv(gates_, width), left_.size(), members_, member);
  float* const panel = panels_[member];
  for (int64_t block = 0; block < blocks; ++block) {
    const Range depth = Part(words, blocks, block);
    const int64_t first = depth.begin * per_word,
                  count = std::min(depth.end * per_word, slots) - first;
    for (int64_t at = parts.begin * width; at < parts.end * width; at += width) {
      const int64_t columns = std::min(width, gates_ - at);
      kernels_.pack_panel(kernels_.Operand(type_), reinterpret_cast<const void* const*>(dz + first),
                          count, at, columns, panel, RoundUp(columns, lanes));
      kernels_.multiply(
          type_,
          {rows.size(), depth.size(), columns, left_.data() + rows.begin, depth.begin,
           /*a_is_strips=*/true, panel, out_.data() + rows.begin, at, accumulate || block > 0});
    }
  }
}

void WeightGradient::Zero() {
  for (float* row : out_) std::fill_n(row, gates_, 0.f);
}

}  // namespace jaxlstm::simd
