// The signatures of the softmax and cross-entropy targets, which every implementation shares.
// jaxlstm/_softmax/native.py and jaxlstm/_cross_entropy/native.py are the other side. Arrays keep
// all their axes, because XLA on the CPU copies a bfloat16 array to reshape it.
#pragma once

#include "core/softmax.h"
#include "xla/buffers.h"

namespace jaxlstm {

// x, scale[, mask] -> y. `scale` has the mapped axes, which lead the others.
SoftmaxForward ReadSoftmaxForward(ffi::RemainingArgs, ffi::RemainingRets, bool log, int64_t axis);
// y, dy, scale[, mask] -> dx
SoftmaxBackward ReadSoftmaxBackward(ffi::RemainingArgs, ffi::RemainingRets, bool log, int64_t axis);

// The attributes of a cross-entropy. CUDA's targets have only the first.
struct CrossEntropyForm {
  float smoothing;
  int64_t axis = -1;  // of the classes, counted from the end
  bool has_targets = false;
  bool has_residuals = true;  // if not, the forward pass gives only the loss
};

// logits, labels[, targets] -> loss[, log-sum-exp]
CrossEntropyForward ReadCrossEntropyForward(ffi::RemainingArgs, ffi::RemainingRets,
                                            const CrossEntropyForm&);
// logits, labels[, targets], log-sum-exp, dloss[, dlse] -> dlogits
CrossEntropyBackward ReadCrossEntropyBackward(ffi::RemainingArgs, ffi::RemainingRets,
                                              const CrossEntropyForm&);

}  // namespace jaxlstm
