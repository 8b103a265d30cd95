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

// The most classes in one tile of an output layer's logits.
constexpr int64_t kTileClasses = 256;

constexpr float kLowestFloat = -__FLT_MAX__;

struct LogitTile {
  int64_t rows, first_class, width;
  float* const* logits;           // [rows] of [width]
  const float* bias = nullptr;    // [width]; only `add_logits` reads it
  const float* shares = nullptr;  // [width]: what smoothing adds to the target, if anything
  float soft_cap = 0;             // if there is one. `add_logits` applies it after the bias.
};

// What the tiles so far have shown of each row. Before the first it is kLowestFloat, -1 and 0.
struct LogitSums {
  float* largest;
  float* others;  // the sum of exp(logit - largest), less 1, so that a small one keeps its digits
  float* spread;  // the sum of each logit times its share
};

// With p the softmax of a row, its gradient is
// dloss * (on_label * (p - one_hot(label)) + on_all * p - shares).
struct RowSlope {
  LogSumExp saved;
  int32_t label;
  float dloss, on_label, on_all;
};

struct RowKernels {
  int lanes;  // floats in a vector

  // Each does a range of lines, rows or elements. A line of a softmax is a row if I is 1, and
  // otherwise up to `lanes` neighbouring columns.
  void (*softmax_forward)(const SoftmaxForward&, int64_t begin, int64_t end);
  void (*softmax_backward)(const SoftmaxBackward&, int64_t begin, int64_t end);
  void (*cross_entropy_forward)(const CrossEntropyForward&, int64_t begin, int64_t end);
  void (*cross_entropy_backward)(const CrossEntropyBackward&, int64_t begin, int64_t end);
  void (*elementwise)(const Elementwise&, int64_t begin, int64_t end);

  // For the output layer. The first applies the bias and the cap, and adds the tile to the sums.
  void (*add_logits)(const LogitTile&, const LogitSums&);
  void (*merge_logit_sums)(const LogitSums& from, int64_t begin, int64_t end,
                           const LogitSums& into);
  void (*logs_of_sums)(float* others, int64_t count);  // log(1 + others), in place
  // Writes each row's gradient as operands of the given type, padded with zeros to whole vectors,
  // and adds their sum to `dbias` unless that is null.
  void (*logit_gradients)(Type, const LogitTile&, const RowSlope*, float* const* gradients,
                          float* dbias);
};

}  // namespace jaxlstm::simd
