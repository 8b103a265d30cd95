// How a handler gets XLA's stream. The emulator in tests/ has its own version of this file.
#pragma once

#include "xla/ffi/api/ffi.h"

namespace jaxlstm::cuda {

using StreamContext = ::xla::ffi::PlatformStream<void*>;

}  // namespace jaxlstm::cuda
