// The signatures of the CPU LSTM targets. jaxlstm/_lstm/native.py is the other side.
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

// x, kernel, recurrent_kernel, vectors, c, h, flags, reverse -> y, c, h[, residuals]
LstmCalls<LstmForward> ReadLstmForward(ffi::RemainingArgs args, ffi::RemainingRets results,
                                       bool time_major, CellAttribute cell, bool has_residuals);

// The forward arguments[, residuals, y], dy, dc, dh -> the gradients of arguments 2 to 6[, dx]
LstmCalls<LstmBackward> ReadLstmBackward(ffi::RemainingArgs args, ffi::RemainingRets results,
                                         bool time_major, CellAttribute cell, bool has_residuals);

}  // namespace jaxlstm
