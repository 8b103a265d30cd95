#include "cpu/simd/rows/few_columns.h"

#include <algorithm>
#include <cstring>

#include "cpu/simd/memory.h"

namespace jaxlstm::simd {
namespace {

constexpr int64_t kElementsAtOnce = 2048;  // so that the copies stay in the nearest cache

// Some neighbouring blocks of one model.
struct Blocks {
  const SoftmaxSetup& call;
  int64_t first, count;

  // The call on their transposed copies.
  SoftmaxSetup AsRows(float* mask_copy) const {
    SoftmaxSetup rows = call;
    rows.models = 1, rows.outer = count * call.inner, rows.inner = 1;
    rows.scale += first / call.outer;
    if (call.mask) {
      rows.mask = reinterpret_cast<const uint8_t*>(mask_copy);
      Move<1, true>(call.mask + Start(), mask_copy);
    }
    return rows;
  }

  const void* Read(Type type, const void* array, float* copy) const {
    const void* const from = Offset(array, type, Start());
    SizeOf(type) == 4 ? Move<4, true>(from, copy) : Move<2, true>(from, copy);
    return copy;
  }

  void Write(Type type, const float* copy, void* array) const {
    void* const to = Offset(array, type, Start());
    SizeOf(type) == 4 ? Move<4, false>(copy, to) : Move<2, false>(copy, to);
  }

  int64_t Start() const { return first * call.width * call.inner; }

  template <int kBytes, bool kToRows>
  void Move(const void* from, void* to) const {
    const int64_t width = call.width, inner = call.inner;
    for (int64_t start = 0; start < count * width * inner; start += width * inner) {
      for (int64_t column = 0; column < inner; ++column) {
#pragma GCC unroll 4
        for (int64_t entry = 0; entry < width; ++entry) {
          const int64_t in_block = start + entry * inner + column;
          const int64_t in_rows = start + column * width + entry;
          std::memcpy(static_cast<char*>(to) + (kToRows ? in_rows : in_block) * kBytes,
                      static_cast<const char*>(from) + (kToRows ? in_block : in_rows) * kBytes,
                      kBytes);
        }
      }
    }
  }
};

// Calls run(blocks, copies) for a few at a time. `copies` has a row for each of so many arrays.
template <class Run>
void InTurns(const SoftmaxSetup& call, int64_t begin, int64_t end, int arrays, Run run) {
  const int64_t size = call.width * call.inner, most = CeilDiv(kElementsAtOnce, size);
  const ScratchMatrix copies(arrays, most * size);
  for (int64_t first = begin, count; first < end; first += count) {
    count = std::min({most, end - first, call.outer - first % call.outer});
    run(Blocks{call, first, count}, copies);
  }
}

}  // namespace

void RunAsRows(const RowKernels& kernels, const SoftmaxForward& call, int64_t begin, int64_t end) {
  InTurns(call, begin, end, 3, [&](const Blocks& blocks, const ScratchMatrix& copies) {
    const void* const x = blocks.Read(call.x_type, call.x, copies[1]);
    const SoftmaxForward rows{blocks.AsRows(copies[0]), x, copies[2]};
    kernels.softmax_forward(rows, 0, rows.outer);
    blocks.Write(call.y_type, copies[2], call.y);
  });
}

void RunAsRows(const RowKernels& kernels, const SoftmaxBackward& call, int64_t begin, int64_t end) {
  InTurns(call, begin, end, 4, [&](const Blocks& blocks, const ScratchMatrix& copies) {
    const void* const y = blocks.Read(call.y_type, call.y, copies[1]);
    const void* const dy = blocks.Read(call.y_type, call.dy, copies[2]);
    const SoftmaxBackward rows{blocks.AsRows(copies[0]), y, dy, copies[3]};
    kernels.softmax_backward(rows, 0, rows.outer);
    blocks.Write(call.x_type, copies[3], call.dx);
  });
}

}  // namespace jaxlstm::simd
