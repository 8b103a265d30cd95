// What jaxlstm/_runtime/extension.py expects of every native module, besides `describe()`.
#pragma once

#include <nanobind/nanobind.h>

#include "xla/build.h"
#include "xla/targets.h"

namespace jaxlstm {

inline void ExportTargets(nanobind::module_& module, std::vector<std::vector<Target>> ops) {
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.attr("build") = static_cast<const char*>(kBuild);
  std::vector<Target> all;
  for (const std::vector<Target>& op : ops) {
    for (const Target& target : op) all.push_back({target.name, ForThisBuildOnly(target.handler)});
  }
  module.def("targets", [all] {
    nanobind::dict targets;
    for (const Target& target : all) {
      targets[target.name.c_str()] = nanobind::capsule(reinterpret_cast<void*>(target.handler));
    }
    return targets;
  });
}

}  // namespace jaxlstm
