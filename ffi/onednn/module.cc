#include "xla/module.h"

#include <nanobind/stl/string.h>

#include <oneapi/dnnl/dnnl.hpp>

#include "onednn/lstm.h"

NB_MODULE(_onednn, module) {
  // Every 3.x has the same file name, so the linker may have found an older one than the headers'.
  if (dnnl::version()->minor < DNNL_VERSION_MINOR) {
    throw std::runtime_error("it was built for oneDNN 3." + std::to_string(DNNL_VERSION_MINOR) +
                             ", but the library that loaded is " + jaxlstm::onednn::Version());
  }
  jaxlstm::ExportTargets(module, {jaxlstm::RecurrenceTargets(), jaxlstm::SoftmaxTargets()});
  module.def("describe", [] { return "oneDNN " + jaxlstm::onednn::Version(); });
  module.def("has_bfloat16", jaxlstm::onednn::HasBfloat16);
}
