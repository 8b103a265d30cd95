// A dense layer and the cross-entropy of its logits, as the kernels see them. Arrays are dense and
// row-major, no output overlaps another array, and all of them outlive the call.
//
// jaxlstm/_cross_entropy/reference.py defines the loss. A row whose label is ignored is never read,
// and gets zeros.
#pragma once

#include <cstdint>

#include "core/softmax.h"

namespace jaxlstm {

// A value for each class, [G, V]. The rows make G equal groups of neighbours, and each group has
// its own values. So examples that share a kernel can differ in their bias, and still make one
// product.
template <class T>
struct ByClass {
  T* data = nullptr;
  int64_t groups = 1;  // G
};

// There are three kinds of call:
//   - forward alone, without `dloss`;
//   - forward with `dloss`, which also forms the gradients while it has the logits;
//   - backward, without `loss`. It reads `saved` and `logits`.
struct OutputLayer {
  int64_t rows, inputs, classes;  // R, D, V
  Type type;                      // of x and the kernel
  bool transposed;                // whether the kernel and its gradient are [V, D]
  float smoothing, z_loss;
  float soft_cap;     // the logits become soft_cap * tanh(logits / soft_cap), unless it is 0
  int64_t most_rows;  // whose logits may be held at once, besides `logits`

  const void* x;          // [R, D]; may be null in a backward pass without dkernel
  const void* kernel;     // [D, V]
  const int32_t* labels;  // [R]
  ByClass<const float> bias;
  ByClass<const float> class_weights;  // its data may be null
  const float* dloss;                  // [R], or null

  float* loss;       // [R], or null
  LogSumExp* saved;  // [R]
  float* logits;     // [R, V], if they are kept from one pass to the other; or null

  // Each is null if it is not wanted.
  float *dx, *dkernel;
  ByClass<float> dbias;  // grouped as the bias is
};

}  // namespace jaxlstm
