// The softmax family on CUDA. Arrays are in device memory, and each starts at a multiple of 16
// bytes, as XLA's do.
#pragma once

#include "core/softmax.h"

namespace jaxlstm::cuda {

// Each queues one kernel on `stream`. They throw std::runtime_error if the launch fails.
void Launch(void* stream, const SoftmaxForward&);
void Launch(void* stream, const SoftmaxBackward&);
void Launch(void* stream, const CrossEntropyForward&);
void Launch(void* stream, const CrossEntropyBackward&);

}  // namespace jaxlstm::cuda
