// The handlers that a module offers.
#pragma once

#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jaxlstm {

struct Target {
  const char* name;  // jaxlstm_<implementation>_<op>_<pass>
  XLA_FFI_Handler* handler;
};

// Each module defines those of these that its implementation has.
std::vector<Target> LstmTargets();
std::vector<Target> SoftmaxTargets();
std::vector<Target> VecmathTargets();

}  // namespace jaxlstm
