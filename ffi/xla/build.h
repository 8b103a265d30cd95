// Keeps a program from running on kernels that it was not made for.
//
// An exported or cached program outlives the installation that made it, and the meaning of a
// handler's buffers and attributes may change in between. So every call names its build, in the
// attribute `_build`. jaxlstm/_runtime/extension.py is the other side.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace jaxlstm {

// A digest of the sources in ffi/. It is the same whichever compiler built them.
extern const char kBuild[];

// A handler that refuses the calls of other builds, and passes ours on without that attribute.
XLA_FFI_Handler* ForThisBuildOnly(XLA_FFI_Handler* handler);

}  // namespace jaxlstm
