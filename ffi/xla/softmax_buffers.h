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
// logits, labels -> loss, log-sum-exp
CrossEntropyForward ReadCrossEntropyForward(ffi::RemainingArgs, ffi::RemainingRets,
                                            float smoothing);
// logits, labels, log-sum-exp, dloss -> dlogits
CrossEntropyBackward ReadCrossEntropyBackward(ffi::RemainingArgs, ffi::RemainingRets,
                                              float smoothing);

}  // namespace jaxlstm
