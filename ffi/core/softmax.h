// The softmax family as the kernels see it. Arrays are dense and row-major, and all of them
// outlive the call. No output overlaps another array, except that the CPU's kernels may write y
// over x, dx over dy and dlogits over the logits.
#pragma once

#include <cstdint>

#include "core/types.h"

namespace jaxlstm {

// What both passes of a softmax share. It normalises scale * x along N of [M, O, N, I].
struct SoftmaxSetup {
  int64_t models, outer, width, inner;  // M, O, N, I
  Type x_type, y_type;
  bool log;
  const float* scale;   // [M]: the reciprocal of the temperature, of either sign
  const uint8_t* mask;  // [M, O, N, I], or null. Where it is 0, y is 0 or -inf and dx is 0.
};

struct SoftmaxForward : SoftmaxSetup {
  const void* x;
  void* y;
};

struct SoftmaxBackward : SoftmaxSetup {
  const void* y;
  const void* dy;  // of y's type
  void* dx;        // of x's type
};

// As in jaxlstm/_cross_entropy/types.py. Any other label outside [0, V) gives NaN.
constexpr int32_t kIgnoredLabel = -1;

// The logits are [R / I, V, I], and a *row* is the V of them that have one loss.
struct CrossEntropySetup {
  int64_t rows, width;  // R, V
  Type type;
  float smoothing;
  const void* logits;
  const int32_t* labels;  // [R]

  // Only the CPU's kernels take anything but these defaults.
  int64_t inner = 1;  // I
  // As the logits. With these, smoothing means nothing, and a label only tells if its row counts.
  const void* targets = nullptr;
  Type target_type = Type::kF32;  // that, or the logits' type
  // Mapped examples may share their targets. Then each run of `shared_rows` rows of targets serves
  // `sharers` such runs of logits, one after another.
  int64_t shared_rows = 0, sharers = 1;
};

// A row's log-sum-exp in two parts. Their sum would round the second away if the logits are large.
struct LogSumExp {
  float largest, log_sum;
};

struct CrossEntropyForward : CrossEntropySetup {
  float* loss;       // [R]
  LogSumExp* saved;  // [R]; zeros where the label is not a class. On a CPU it may be null.
};

struct CrossEntropyBackward : CrossEntropySetup {
  const LogSumExp* saved;       // [R]
  const float* dloss;           // [R]
  void* dlogits;                // as the logits
  const float* dlse = nullptr;  // [R]: the cotangent of the log-sum-exp, if it has one
};

}  // namespace jaxlstm
