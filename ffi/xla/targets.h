// The handlers that a module offers.
#pragma once

#include <string>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jaxlstm {

struct Target {
  std::string name;  // jaxlstm_<implementation>_<op>_<pass>, where a recurrent op is its cell
  XLA_FFI_Handler* handler;
};

// Each module defines those of these that its implementation has.
std::vector<Target> Int8Targets();
std::vector<Target> LoopTargets();
std::vector<Target> RecurrenceTargets();
std::vector<Target> SoftmaxTargets();
std::vector<Target> OutputLayerTargets();
std::vector<Target> VecmathTargets();

}  // namespace jaxlstm
