// The softmax family on CUDA. Arrays are in device memory, and each starts at a multiple of 16
// bytes, as XLA's do.
//
// A *line* is the run of elements that is normalised together: a row, or a column if other axes
// follow the normalised one. A *team* of threads takes each line, and each *member* of the team
// keeps its *share* of the line in registers. So a line is read once and written once. A line that
// is too long for that is taken in *rounds*, and all but the last round are read a second time.
//
// tiling.h chooses the teams, share.h moves a share, team.h merges the members' sums, and launch.h
// joins the three. The .cu files hold the arithmetic.
#pragma once

#include "core/softmax.h"

namespace jaxlstm::cuda {

// Each queues one kernel on `stream`. They throw std::runtime_error if the launch fails, and
// std::invalid_argument if one of x and y is bfloat16 and the other float16.
void Launch(void* stream, const SoftmaxForward&);
void Launch(void* stream, const SoftmaxBackward&);
void Launch(void* stream, const CrossEntropyForward&);
void Launch(void* stream, const CrossEntropyBackward&);

}  // namespace jaxlstm::cuda
