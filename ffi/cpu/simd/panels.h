// The right operand of a product, packed in the order in which the tiles read it.
#pragma once

#include <vector>

#include "cpu/simd/kernels.h"
#include "cpu/simd/memory.h"
#include "cpu/simd/team.h"

namespace jaxlstm::simd {

// A [depth, columns] matrix. Its columns are cut into a part for each member of a team, each part
// into blocks of depth, and each block into panels as wide as a tile.
class Panels {
 public:
  struct Layout {
    int64_t depth, columns;
    int granule;  // a part's width is a multiple of this many vectors
    int members;
    int64_t rows;  // how many rows are usually multiplied at once
  };

  Panels(const Kernels& kernels, Type type, const Layout& layout);

  int64_t parts() const { return parts_; }
  Range Columns(Range parts) const;

  // From [depth, 4H]. Each vector of units has its four gates side by side.
  void PackGates(const void* matrix, int64_t units, Range parts);
  // From [columns, depth].
  void PackTransposed(const void* matrix, Range parts);

  // c[r][the columns of the parts] = (or +=) a[r] times those parts, for r < rows.
  void Multiply(const float* const* a, float* const* c, int64_t rows, Range parts,
                bool accumulate) const;

 private:
  struct Panel {
    Range words, columns;
    int64_t width;  // the columns, rounded up to whole vectors
    float* data;    // [words, width]
  };

  int64_t FirstVector(int64_t part) const;

  const Kernels& kernels_;
  const Type type_;
  const Layout layout_;
  const int64_t per_word_, vectors_, parts_;
  const Scratch data_;
  std::vector<Panel> panels_;
  std::vector<int64_t> first_panel_;  // of each part, and then the end
};

}  // namespace jaxlstm::simd
