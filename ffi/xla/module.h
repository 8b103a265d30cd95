// What jaxlstm/_runtime/extension.py expects of every native module, besides `describe()`.
#pragma once

#include <nanobind/nanobind.h>

#include "xla/targets.h"

namespace jaxlstm {

inline void ExportTargets(nanobind::module_& module, std::vector<std::vector<Target>> ops) {
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("targets", [ops] {
    nanobind::dict targets;
    for (const std::vector<Target>& op : ops) {
      for (const Target& target : op) {
        targets[target.name.c_str()] = nanobind::capsule(reinterpret_cast<void*>(target.handler));
      }
    }
    return targets;
  });
}

}  // namespace jaxlstm
