// One thread's view of a loop: the program with an address for every operand.
#pragma once

#include <vector>

#include "cpu/simd/loop/program.h"
#include "cpu/simd/memory.h"
#include "cpu/simd/team.h"

namespace jaxlstm::simd {

// The scratch of one kind of storage or more, for some rows.
class LoopScratch {
 public:
  // Holds the tiles' memories if `steps` is 0, and otherwise those of a step and of a chunk.
  LoopScratch(const Loop& loop, int64_t rows, int64_t steps);

  // The start and the strides of a memory that it holds.
  Operand operator[](size_t memory) const;

 private:
  int64_t LayOut(const Loop& loop, int64_t rows, int64_t steps);

  struct Region {
    int64_t offset, step_stride, row_stride;  // in floats
  };
  std::vector<Region> regions_;
  const bool is_for_tiles_;
  Scratch data_;
};

class Workspace {
 public:
  Workspace(const Loop& loop, int64_t tile_rows, int64_t most_lines);

  // From now on, row 0 and step 0 of every operand are these of the call. A workspace always gets
  // the same scratch.
  void Bind(const LoopScratch& scratch, int64_t model, int64_t first_row, int64_t first_step);

  const BoundInstruction* instructions() const { return instructions_.data(); }

  // Room for the addresses of a product's rows, and of its results'.
  std::vector<float*> lines, results;

 private:
  const Loop& loop_;
  const LoopScratch tiles_;
  std::vector<Operand> memories_;
  std::vector<BoundInstruction> instructions_;
  std::array<int64_t, 3> bound_to_{-1};
};

// Writes the address of each line of some steps and rows.
template <class Pointer>
void ListLines(const Operand& x, Range steps, int64_t rows, int64_t outer, Pointer* to) {
  for (int64_t step = steps.begin; step < steps.end; ++step) {
    for (int64_t row = 0; row < rows; ++row) {
      char* const start = x.data + step * x.step_stride + row * x.row_stride;
      for (int64_t o = 0; o < outer; ++o)
        *to++ = reinterpret_cast<float*>(start + o * x.outer_stride);
    }
  }
}

}  // namespace jaxlstm::simd
