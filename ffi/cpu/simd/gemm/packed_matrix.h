// The right operand of a product, copied into the order in which the tiles read it.
//
// The columns are cut into a *part* for each thread, so that each core keeps its own weights in its
// cache. Each part is cut into *strips* of columns as wide as a tile, and into blocks of depth. One
// block of one strip is a *panel*, which is contiguous. The panels lie in the order of their use:
//
// - For many rows, block by block, so that the rows' share of one block stays in the cache.
// - For few rows, which stay there whole, strip by strip. Strips do not depend on each other, so a
//   recurrence can take them to and fro, and start each step on those that are still in the cache.
#pragma once

#include <vector>

#include "cpu/simd/gemm/kernels.h"
#include "cpu/simd/memory.h"
#include "cpu/simd/team.h"

namespace jaxlstm::simd {

// In vectors. A narrower part would be bound by its loads, so threads divide the rows instead.
constexpr int kNarrowestPart = 2;

class PackedMatrix {
 public:
  struct Layout {
    int64_t depth, columns;
    int granule;  // a part's width is a multiple of this many vectors
    int threads;
    int64_t rows;  // how many rows are usually multiplied at once
  };

  PackedMatrix(const GemmKernels& gemm, Type type, const Layout& layout);

  int64_t parts() const { return parts_; }
  Range Columns(Range parts) const {
    return {first_column_[parts.begin], first_column_[parts.end]};
  }

  // From [depth, groups, width]. The packed columns take a vector from each group in turn, and each
  // group is padded with zeros to whole vectors. With one group they are just the matrix's columns.
  void Pack(const void* matrix, int groups, int64_t width, Range parts);
  // From [columns, depth].
  void PackTransposed(const void* matrix, Range parts);
  // All the parts, from [depth, columns] or its transpose, within a matrix whose rows have `stride`
  // elements.
  void PackWindow(const void* window, int64_t stride, bool is_transposed);

  // c[r][the columns of the parts] = (or +=) a[r] times those parts, for r < rows.
  // `from_the_end` is a hint to take the strips in reverse, which changes no result.
  void Multiply(const float* const* a, float* const* c, int64_t rows, Range parts, bool accumulate,
                bool from_the_end = false) const;

 private:
  struct Panel {
    Range words, columns;
    int64_t width;  // the columns, rounded up to whole vectors
    float* data;    // [words, width]
  };

  struct Source {
    const void* matrix;
    int groups;
    int64_t width, stride;
  };

  int64_t FirstVector(int64_t part) const;
  Range Elements(Range words) const;
  void PackParts(const Source& source, Range parts);
  void PackTransposedParts(const void* matrix, int64_t stride, Range parts);
  void PackBlock(const Source& source, const Panel* first, int64_t strips, int64_t apart) const;
  void PackRows(const Source& source, const void* const* rows, int64_t count, const Panel& panel,
                float* to) const;

  const GemmKernels& gemm_;
  const Type type_;
  const Layout layout_;
  const int64_t per_word_, words_, blocks_, vectors_, parts_;
  const bool is_by_strip_;
  const Scratch data_;
  std::vector<Panel> panels_;
  std::vector<int64_t> first_panel_, first_column_;  // of each part, and then the end
};

// Scratch rows for a left operand. If an odd width leaves half a word over, that half is zero.
ScratchMatrix OperandRows(const GemmKernels& gemm, Type type, int64_t rows, int64_t width);

}  // namespace jaxlstm::simd
