// The inner loops of the ops whose rows or elements are independent, as one instruction set's
// table.
#pragma once

#include <cstdint>

#include "core/softmax.h"

namespace jaxlstm::simd {

// A softmax along an inner axis takes up to this many vectors of neighbouring columns together, so
// that it reads memory in long runs.
constexpr int kMostColumnVectors = 32;

enum class Function { kExp, kLog, kErf, kTanh, kSigmoid };

// y = function(x), for `count` elements.
struct Elementwise {
  Function function;
  bool f64;  // if so, `type` means nothing
  Type type;
  int64_t count;
  const void* x;
  void* y;
};

struct RowKernels {
  int lanes;  // floats in a vector

  // Each does a range of lines, rows or elements. A line is a row if I is 1, and otherwise up to
  // `lanes` neighbouring columns.
  void (*softmax_forward)(const SoftmaxForward&, int64_t begin, int64_t end);
  void (*softmax_backward)(const SoftmaxBackward&, int64_t begin, int64_t end);
  void (*cross_entropy_forward)(const CrossEntropyForward&, int64_t begin, int64_t end);
  void (*cross_entropy_backward)(const CrossEntropyBackward&, int64_t begin, int64_t end);
  void (*elementwise)(const Elementwise&, int64_t begin, int64_t end);
};

}  // namespace jaxlstm::simd
