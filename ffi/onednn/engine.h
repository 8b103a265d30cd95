// The engine that all our oneDNN primitives share.
#pragma once

#include <oneapi/dnnl/dnnl.hpp>

namespace jaxlstm::onednn {

// Never destroyed, since XLA's threads may still be running when the process exits.
inline const dnnl::engine& Engine() {
  static const auto* engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

}  // namespace jaxlstm::onednn
