// The signatures of the softmax and cross-entropy targets, which every implementation shares.
// jaxlstm/_softmax/native.py and jaxlstm/_cross_entropy/native.py are the other side.
#pragma once

#include "core/softmax.h"
#include "xla/buffers.h"

namespace jaxlstm {

// x, scale[, mask] -> y
SoftmaxForward ReadSoftmaxForward(ffi::RemainingArgs, ffi::RemainingRets, bool log);
// y, dy, scale[, mask] -> dx
SoftmaxBackward ReadSoftmaxBackward(ffi::RemainingArgs, ffi::RemainingRets, bool log);
// logits, labels -> loss, log-sum-exp
CrossEntropyForward ReadCrossEntropyForward(ffi::RemainingArgs, ffi::RemainingRets,
                                            float smoothing);
// logits, labels, log-sum-exp, dloss -> dlogits
CrossEntropyBackward ReadCrossEntropyBackward(ffi::RemainingArgs, ffi::RemainingRets,
                                              float smoothing);

}  // namespace jaxlstm
