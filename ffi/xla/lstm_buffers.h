// The signatures of the CPU LSTM targets. jaxlstm/_lstm/cpu.py is the other side.
#pragma once

#include <vector>

#include "core/lstm.h"
#include "xla/buffers.h"
#include "xla/lstm_cell.h"

namespace jaxlstm {

// One call for each index of the mapped axes.
template <class Call>
struct LstmCalls {
  LstmShape shape;
  std::vector<Call> calls;
};

// Every target has the attribute time_major, and those of lstm_cell.h.

// x, kernel, recurrent_kernel, vectors, c, h, flags, reverse -> y, c, h[, residuals]
LstmCalls<LstmForward> ReadLstmForward(ffi::RemainingArgs args, ffi::RemainingRets results,
                                       ffi::Dictionary attributes, bool has_residuals);

// The forward arguments[, residuals, y], dy, dc, dh
//   -> dc, dh[, dx][, dkernel][, drecurrent_kernel][, dvectors]
//
// The attributes wants_x, wants_kernel, wants_recurrent_kernel and wants_vectors say which of the
// last four there are. The weights' gradients may be summed over mapped axes along which all the
// weights are shared, and then they all must be.
LstmCalls<LstmBackward> ReadLstmBackward(ffi::RemainingArgs args, ffi::RemainingRets results,
                                         ffi::Dictionary attributes, bool has_residuals);

}  // namespace jaxlstm
