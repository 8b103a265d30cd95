// Softmax and log-softmax on oneDNN's primitives, which oneDNN's own cache keeps.
#pragma once

#include "core/softmax.h"

namespace jaxlstm::onednn {

// Both throw std::invalid_argument for a mask, a scale other than 1, f16 or mixed types.
void Run(const SoftmaxForward& call);
void Run(const SoftmaxBackward& call);

}  // namespace jaxlstm::onednn
