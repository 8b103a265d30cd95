// Gives Python the native half of `jaxlstm.Stream`. jaxlstm/_loops/stream.py is the other side.
#pragma once

#include <nanobind/nanobind.h>

namespace jaxlstm {

void ExportStream(nanobind::module_& module);

}  // namespace jaxlstm
