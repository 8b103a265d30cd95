// Softmax along an axis that has only a few columns after it, which would leave most lanes idle.
//
// The arrays are *blocks* of [N, I]. A few blocks at a time are transposed into scratch, where they
// are rows, and the result is transposed back. XLA would hold a whole transposed array to do that.
#pragma once

#include "cpu/simd/rows/kernels.h"

namespace jaxlstm::simd {

inline bool HasFewColumns(const SoftmaxSetup& call) { return call.inner > 1 && call.inner < 8; }

// Runs the blocks [begin, end) of the M * O that the call has.
void RunAsRows(const RowKernels&, const SoftmaxForward&, int64_t begin, int64_t end);
void RunAsRows(const RowKernels&, const SoftmaxBackward&, int64_t begin, int64_t end);

}  // namespace jaxlstm::simd
