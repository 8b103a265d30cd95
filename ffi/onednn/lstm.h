// The LSTM on oneDNN's primitive, which runs on oneDNN's own threads.
#pragma once

#include <string>
#include <string_view>

#include "core/recurrence.h"

namespace jaxlstm::onednn {

// oneDNN has only the standard cell, which is this one of AllCells.
constexpr int kLstmCell = 0;
static_assert(std::string_view(AllCells::kKinds[kLstmCell].name) == Lstm<NoMath>::kName);

std::string Version();

// Whether oneDNN has a bf16 LSTM on this CPU.
bool HasBfloat16();

// Neither uses residuals: the backward pass runs the forward one again. They throw
// std::invalid_argument for f16 and for any flag but kLive, and dnnl::error if oneDNN fails.
void RunLstm(const RecurrenceShape& shape, const RecurrenceForward& call);
void RunLstm(const RecurrenceShape& shape, const RecurrenceBackward& call);

}  // namespace jaxlstm::onednn
