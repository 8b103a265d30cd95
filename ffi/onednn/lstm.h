// The LSTM on oneDNN's primitive, which runs on oneDNN's own threads.
#pragma once

#include <string>

#include "core/lstm.h"

namespace jaxlstm::onednn {

std::string Version();

// Whether oneDNN has a bf16 LSTM on this CPU.
bool HasBfloat16();

// Neither uses residuals: the backward pass runs the forward one again. They throw
// std::invalid_argument for f16 and for any flag but kLive, and dnnl::error if oneDNN fails.
void RunLstm(const LstmShape& shape, const LstmForward& call);
void RunLstm(const LstmShape& shape, const LstmBackward& call);

}  // namespace jaxlstm::onednn
