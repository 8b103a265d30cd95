#include "cpu/simd/panels.h"

#include <algorithm>

namespace jaxlstm::simd {

Panels::Panels(const Kernels& kernels, Type type, const Layout& layout)
    : kernels_(kernels),
      type_(type),
      layout_(layout),
      per_word_(kernels.PerWord(type)),
      vectors_(CeilDiv(layout.columns, kernels.lanes)),
      parts_(std::min<int64_t>(layout.members, CeilDiv(vectors_, layout.granule))),
      data_(CeilDiv(layout.depth, per_word_) * vectors_ * kernels.lanes) {
  // With few rows, only the widest tile has enough sums to keep the multipliers busy.
  const int widest = layout.rows < kernels.tile_rows ? kMostTileVectors : kernels.tile_vectors;
  const int64_t words = CeilDiv(layout.depth, per_word_), blocks = CeilDiv(words, kDepthBlock);
  float* data = data_.data();
  for (int64_t part = 0; part < parts_; ++part) {
    first_panel_.push_back(panels_.size());
    const int64_t first = FirstVector(part), vectors = FirstVector(part + 1) - first;
    const int64_t across = CeilDiv(vectors, widest);
    for (int64_t block = 0; block < blocks; ++block) {
      for (int64_t i = 0; i < across; ++i) {
        const Range own = Part(vectors, across, i), depth = Part(words, blocks, block);
        const int64_t begin = (first + own.begin) * kernels.lanes,
                      width = own.size() * kernels.lanes;
        panels_.push_back({depth, {begin, std::min(begin + width, layout.columns)}, width, data});
        data += depth.size() * width;
      }
    }
  }
  first_panel_.push_back(panels_.size());
}

int64_t Panels::FirstVector(int64_t part) const {
  return std::min(CeilDiv(vectors_, layout_.granule) * part / parts_ * layout_.granule, vectors_);
}

Range Panels::Columns(Range parts) const {
  const auto edge = [&](int64_t part) {
    return std::min(FirstVector(part) * kernels_.lanes, layout_.columns);
  };
  return {edge(parts.begin), edge(parts.end)};
}

void Panels::PackGates(const void* matrix, int64_t units, Range parts) {
  const int64_t lanes = kernels_.lanes;
  const Panel* const end = panels_.data() + first_panel_[parts.end];
  for (const Panel *first = panels_.data() + first_panel_[parts.begin], *last; first != end;
       first = last) {
    const Range words = first->words;
    last = std::find_if(first, end, [&](const Panel& p) { return p.words.begin != words.begin; });
    // A few rows at a time go to all the panels of a block, so that whole pages are read.
    for (int64_t word = words.begin; word < words.end; word += kPackRows) {
      const int64_t k = word * per_word_;
      const int64_t depth =
          std::min(std::min(word + kPackRows, words.end) * per_word_, layout_.depth) - k;
      const void* rows[2 * kPackRows];
      for (int64_t r = 0; r < depth; ++r) rows[r] = Offset(matrix, type_, (k + r) * kGates * units);
      for (const Panel* panel = first; panel != last; ++panel) {
        float* const to = panel->data + (word - words.begin) * panel->width;
        for (int64_t j = 0, vector = panel->columns.begin / lanes; j < panel->width;
             j += lanes, ++vector) {
          const int64_t unit = vector / kGates * lanes;
          kernels_.pack_panel(type_, rows, depth, vector % kGates * units + unit,
                              std::min(lanes, units - unit), to + j, panel->width);
        }
      }
    }
  }
}

void Panels::PackTransposed(const void* matrix, Range parts) {
  for (int64_t i = first_panel_[parts.begin]; i < first_panel_[parts.end]; ++i) {
    const Panel& panel = panels_[i];
    const int64_t at = panel.columns.begin * layout_.depth + panel.words.begin * per_word_;
    kernels_.pack_transposed(type_, Offset(matrix, type_, at), layout_.depth / per_word_,
                             panel.columns.size(), panel.words.size(), panel.data, panel.width);
  }
}

void Panels::Multiply(const float* const* a, float* const* c, int64_t rows, Range parts,
                      bool accumulate) const {
  for (int64_t i = first_panel_[parts.begin]; i < first_panel_[parts.end]; ++i) {
    const Panel& panel = panels_[i];
    kernels_.multiply(type_, {rows, panel.words.size(), panel.columns.size(), a, panel.words.begin,
                              /*a_is_strips=*/false, panel.data, c, panel.columns.begin,
                              accumulate || panel.words.begin > 0});
  }
}

}  // namespace jaxlstm::simd
