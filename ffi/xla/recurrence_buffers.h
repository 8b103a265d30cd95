// The signatures of the recurrent targets on a CPU. jaxlstm/_recurrence/cpu.py is the other side.
#pragma once

#include <vector>

#include "core/recurrence.h"
#include "xla/buffers.h"
#include "xla/cell_options.h"

namespace jaxlstm {

// One call for each index of the mapped axes.
template <class Call>
struct RecurrenceCalls {
  RecurrenceShape shape;
  std::vector<Call> calls;
};

// `cell` is an index in AllCells. Every target has the attributes time_major and projected, and
// those of cell_options.h.

// x, kernel, recurrent_kernel, bias, c, h, flags, reverse[, peephole][, projection]
//   -> y, c, h[, residuals]
RecurrenceCalls<RecurrenceForward> ReadForward(int cell, ffi::RemainingArgs args,
                                               ffi::RemainingRets results,
                                               ffi::Dictionary attributes, bool has_residuals);

// The same without residuals. The attributes without_flags and without_y, if they are there and
// true, leave those buffers out. If it is `quantized`, the matrices are int8, and their scales
// follow the other arguments. With the attribute without_kernel_scales, the kernel is floats even
// so. Matrices of floats may have 16 bits in a float32 call.
RecurrenceCalls<RecurrenceForward> ReadInference(int cell, ffi::RemainingArgs args,
                                                 ffi::RemainingRets results,
                                                 ffi::Dictionary attributes, bool quantized);

// The forward arguments, residuals, y, dbias, dc, dh[, dx][, dkernel][, drecurrent_kernel]
// [, dpeephole][, dprojection] -> the tangents of y, c and h
//
// The attributes has_dx, has_dkernel and so on say which of those tangents there are.
RecurrenceCalls<RecurrenceForward> ReadTangents(int cell, ffi::RemainingArgs args,
                                                ffi::RemainingRets results,
                                                ffi::Dictionary attributes);

// The forward arguments[, residuals, y], dy, dc, dh
//   -> dc[, dh][, dx][, dkernel][, drecurrent_kernel][, dbias][, dpeephole][, dprojection]
//
// The attributes wants_h, wants_x, wants_kernel and so on say which of those there are. A weight's
// gradient may be summed over a mapped axis along which all the matrices and their gradients are
// shared.
RecurrenceCalls<RecurrenceBackward> ReadBackward(int cell, ffi::RemainingArgs args,
                                                 ffi::RemainingRets results,
                                                 ffi::Dictionary attributes, bool has_residuals);

}  // namespace jaxlstm
