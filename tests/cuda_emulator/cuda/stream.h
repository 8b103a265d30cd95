// Stands in for ffi/cuda/stream.h. The CPU platform has no stream.
#pragma once

#include "xla/ffi/api/ffi.h"

namespace jaxlstm::cuda {
struct StreamContext {};
}  // namespace jaxlstm::cuda

template <>
struct xla::ffi::CtxDecoding<jaxlstm::cuda::StreamContext> {
  using Type = void*;

  template <class... Unused>
  static std::optional<Type> Decode(Unused&&...) {
    return nullptr;
  }
};
