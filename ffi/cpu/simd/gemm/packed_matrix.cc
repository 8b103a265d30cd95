#include "cpu/simd/gemm/packed_matrix.h"

#include <algorithm>

namespace jaxlstm::simd {
namespace {

// Rows in groups are too many short runs for the CPU's prefetcher to follow, so the next rows are
// prefetched by hand. More can then be read side by side, which makes the writes longer runs.
constexpr int64_t kGroupedPackRows = 2 * kPackRows;

// A left operand of up to this many words stays in a core's cache while the panels stream past.
constexpr int64_t kCachedWords = 1 << 16;

}  // namespace

PackedMatrix::PackedMatrix(const GemmKernels& gemm, Type type, const Layout& layout)
    : gemm_(gemm),
      type_(type),
      layout_(layout),
      per_word_(gemm.PerWord(type)),
      words_(CeilDiv(layout.depth, per_word_)),
      blocks_(CeilDiv(words_, kDepthBlock)),
      vectors_(CeilDiv(layout.columns, gemm.lanes)),
      parts_(std::min<int64_t>(layout.threads, CeilDiv(vectors_, layout.granule))),
      is_by_strip_(layout.rows * words_ <= kCachedWords),
      data_(words_ * vectors_ * gemm.lanes) {
  // With few rows, only the widest tile has enough sums to keep the multipliers busy.
  const int widest = layout.rows < gemm.tile_rows ? kMostTileVectors : gemm.tile_vectors;
  float* data = data_.data();
  for (int64_t part = 0; part < parts_; ++part) {
    first_panel_.push_back(panels_.size());
    first_column_.push_back(FirstVector(part) * gemm.lanes);
    const int64_t first = FirstVector(part), vectors = FirstVector(part + 1) - first;
    const int64_t strips = CeilDiv(vectors, widest);
    for (int64_t i = 0; i < strips * blocks_; ++i) {
      const Range strip = Part(vectors, strips, is_by_strip_ ? i / blocks_ : i % strips);
      const Range depth = Part(words_, blocks_, is_by_strip_ ? i % blocks_ : i / strips);
      const int64_t begin = (first + strip.begin) * gemm.lanes, width = strip.size() * gemm.lanes;
      panels_.push_back({depth, {begin, std::min(begin + width, layout.columns)}, width, data});
      data += depth.size() * width;
    }
  }
  first_panel_.push_back(panels_.size());
  first_column_.push_back(layout.columns);
}

int64_t PackedMatrix::FirstVector(int64_t part) const {
  return std::min(CeilDiv(vectors_, layout_.granule) * part / parts_ * layout_.granule, vectors_);
}

// The part of the depth that some words hold.
Range PackedMatrix::Elements(Range words) const {
  return {words.begin * per_word_, std::min(words.end * per_word_, layout_.depth)};
}

void PackedMatrix::Pack(const void* matrix, int groups, int64_t width, Range parts) {
  PackParts({matrix, groups, width, groups * width}, parts);
}

void PackedMatrix::PackTransposed(const void* matrix, Range parts) {
  PackTransposedParts(matrix, layout_.depth, parts);
}

void PackedMatrix::PackWindow(const void* window, int64_t stride, bool is_transposed) {
  if (is_transposed) return PackTransposedParts(window, stride, {0, parts_});
  PackParts({window, /*groups=*/1, layout_.columns, stride}, {0, parts_});
}

void PackedMatrix::PackParts(const Source& source, Range parts) {
  for (int64_t part = parts.begin; part < parts.end; ++part) {
    for (int64_t block = 0; block < blocks_; ++block) {
      const int64_t strips = (first_panel_[part + 1] - first_panel_[part]) / blocks_;
      const Panel* const first = &panels_[first_panel_[part] + block * (is_by_strip_ ? 1 : strips)];
      PackBlock(source, first, strips, /*apart=*/is_by_strip_ ? blocks_ : 1);
    }
  }
}

// A few rows at a time go to all the panels of one block of depth, so that whole pages are read.
void PackedMatrix::PackBlock(const Source& source, const Panel* first, int64_t strips,
                             int64_t apart) const {
  const Range words = first->words;
  const int64_t at_once = source.groups == 1 ? kPackRows : kGroupedPackRows;
  for (int64_t word = words.begin; word < words.end; word += at_once) {
    const Range depth = Elements({word, std::min(word + at_once, words.end)});
    const void* rows[2 * kGroupedPackRows];
    for (int64_t k = depth.begin; k < depth.end; ++k) {
      rows[k - depth.begin] = Offset(source.matrix, type_, k * source.stride);
    }
    for (int64_t strip = 0; strip < strips; ++strip) {
      const Panel& panel = first[strip * apart];
      PackRows(source, rows, depth.size(), panel, panel.data + (word - words.begin) * panel.width);
    }
  }
}

void PackedMatrix::PackRows(const Source& source, const void* const* rows, int64_t count,
                            const Panel& panel, float* to) const {
  const int64_t lanes = gemm_.lanes, first = panel.columns.begin / lanes;
  int64_t group = first % source.groups, column = first / source.groups * lanes;
  if (source.groups == 1) {
    return gemm_.pack_panel(type_, rows, count, column, panel.columns.size(), to, panel.width);
  }
  for (int64_t j = 0; j < panel.width; j += lanes) {
    const int64_t at = group * source.width + column;
    for (int64_t k = 0; k < count; ++k) {
      __builtin_prefetch(Offset(rows[k], type_, count * source.stride + at), /*write=*/0,
                         /*locality=*/2);
    }
    gemm_.pack_panel(type_, rows, count, at, std::min(lanes, source.width - column), to + j,
                     panel.width);
    if (++group == source.groups) group = 0, column += lanes;
  }
}

void PackedMatrix::PackTransposedParts(const void* matrix, int64_t stride, Range parts) {
  for (int64_t i = first_panel_[parts.begin]; i < first_panel_[parts.end]; ++i) {
    const Panel& panel = panels_[i];
    const Range depth = Elements(panel.words);
    const void* from = Offset(matrix, type_, panel.columns.begin * stride + depth.begin);
    gemm_.pack_transposed(type_, from, stride, panel.columns.size(), depth.size(), panel.data,
                          panel.width);
  }
}

void PackedMatrix::Multiply(const float* const* a, float* const* c, int64_t rows, Range parts,
                            bool accumulate, bool from_the_end) const {
  const int64_t first = first_panel_[parts.begin], end = first_panel_[parts.end];
  const bool goes_back = from_the_end && is_by_strip_;
  for (int64_t i = goes_back ? end - blocks_ : first, left = end - first; left > 0; --left) {
    const Panel& panel = panels_[i];
    // The blocks of a strip are always added in the same order.
    i += goes_back && panel.words.end == words_ ? 1 - 2 * blocks_ : 1;
    const float* const next = left > 1 ? panels_[i].data : panel.data;
    gemm_.multiply(type_, {rows, panel.words.size(), panel.columns.size(), a, panel.words.begin,
                           /*a_is_blocked=*/false, panel.data, c, panel.columns.begin,
                           accumulate || panel.words.begin > 0, next});
  }
}

ScratchMatrix OperandRows(const GemmKernels& gemm, Type type, int64_t rows, int64_t width) {
  ScratchMatrix matrix(rows, width);
  if (width % gemm.PerWord(type) != 0) {
    for (int64_t row = 0; row < rows; ++row) matrix[row][width / 2] = 0;
  }
  return matrix;
}

}  // namespace jaxlstm::simd
