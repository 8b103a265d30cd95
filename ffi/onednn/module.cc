#include "xla/module.h"

#include <nanobind/stl/string.h>

#include "onednn/lstm.h"

NB_MODULE(_onednn, module) {
  jaxlstm::ExportTargets(module, {jaxlstm::LstmTargets(), jaxlstm::SoftmaxTargets()});
  module.def("describe", [] { return "oneDNN " + jaxlstm::onednn::Version(); });
  module.def("has_bfloat16", jaxlstm::onednn::HasBfloat16);
}
