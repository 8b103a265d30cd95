// Gives oneDNN's failed allocations the same error as ours.
#pragma once

#include <new>
#include <oneapi/dnnl/dnnl.hpp>

#include "xla/buffers.h"

namespace jaxlstm {

template <class Body>
ffi::Error GuardedOneDnn(Body body) noexcept {
  return Guarded([&] {
    try {
      body();
    } catch (const dnnl::error& error) {
      if (error.status == dnnl_out_of_memory) throw std::bad_alloc();
      throw;
    }
  });
}

}  // namespace jaxlstm
