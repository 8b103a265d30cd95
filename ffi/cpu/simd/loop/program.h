// A loop as a program: what `lax.scan` would do with one step's jaxpr, as a list of instructions.
//
// The program says what happens to one row of one model in one step. Rows and models never meet,
// except in sums, so their number is the call's business, as is the number of steps.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "cpu/simd/loop/kernels.h"

namespace jaxlstm::simd {

struct OperationInfo {
  const char* name;
  Form form;
  int sources, result_bytes, source_bytes;
};

// In the order of Operation.
const std::vector<OperationInfo>& Operations();

inline const OperationInfo& InfoOf(Operation operation) {
  return Operations()[static_cast<size_t>(operation)];
}

// Steps run in chunks. A product is most efficient on many rows at once, so one that need not wait
// for the carry takes a whole chunk before its steps, and one that the carry does not need, after.
enum class Phase : int64_t { kBeforeSteps, kEachStep, kAfterSteps, kSums };

// Scratch is kept for no more rows than its value's lifetime requires.
enum class Storage : int64_t {
  kTile,   // the few rows that pass through one stage together, in the nearest cache
  kStep,   // all the rows, within one step
  kChunk,  // all the rows of all the steps of a chunk
  kArgument,
  kResult,
};

struct Memory {
  Storage storage;
  int64_t width;  // the elements in each row
  int64_t element_bytes = sizeof(float);
  // Only for the call's own buffers. A stride is in bytes, and is 0 where the buffer is shared.
  char* data = nullptr;
  int64_t step_stride = 0, model_stride = 0, row_stride = 0;
  int64_t bytes = 0;
};

// Where an operand lies within each row of a memory, in elements.
struct Place {
  int64_t memory, offset, outer_stride, inner_stride;
};

// A stage is a run of instructions of one phase. They are either all products, none of which reads
// another, or they all stay within a row.
struct Instruction {
  Operation operation;
  Phase phase;
  int64_t stage;
  int64_t outer, inner, depth, stride;  // as Form describes them
  Place to, a, b, c, d;

  Form form() const { return InfoOf(operation).form; }
};

// Whether two products read the same matrix in the same way.
inline bool SharesMatrix(const Instruction& x, const Instruction& y) {
  const auto is_same = [](Place p, Place q) {
    return p.memory == q.memory && p.offset == q.offset;
  };
  return x.operation == y.operation && x.depth == y.depth && x.inner == y.inner &&
         is_same(x.b, y.b) && (x.operation != Operation::int8_product || is_same(x.c, y.c));
}

struct Loop {
  int64_t steps, models, rows;
  bool reverse;
  std::vector<Memory> memories;
  std::vector<Instruction> instructions;

  // The start of an operand that the steps and rows of a model share.
  template <class T = float>
  T* Shared(const Place& place, int64_t model) const {
    const Memory& memory = memories[place.memory];
    return reinterpret_cast<T*>(memory.data + model * memory.model_stride) + place.offset;
  }
};

struct LoopBuffer {
  void* data;
  std::array<int64_t, 4> sizes;  // steps, models, rows and width, with 1 where it is shared
  int64_t element_bytes;
  Storage storage;
};

struct Numbers {
  const int64_t* data;
  size_t size;
};

// Adds memories and instructions to a loop that has its sizes. The memories are the buffers, and
// then the (storage, width) pairs of `scratch`. `instructions` has the fields of each in turn.
// Throws std::invalid_argument unless every instruction stays inside its memories.
Loop ReadLoop(Loop loop, const std::vector<LoopBuffer>& buffers, Numbers scratch,
              Numbers instructions);

}  // namespace jaxlstm::simd
