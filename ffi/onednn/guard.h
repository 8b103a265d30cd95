// Surrounds every call of oneDNN: its failed allocations get the same error as ours, and it leaves
// the calling thread on the cores where it found it.
#pragma once

#include <new>
#include <oneapi/dnnl/dnnl.hpp>

#include "xla/buffers.h"

#if defined(__linux__)
#include <sched.h>
#endif

namespace jaxlstm {

// With OMP_PROC_BIND set, OpenMP pins any thread that starts a parallel region to the first core.
// Those threads are XLA's or the user's, which would then all share that core.
class KeepAffinity {
#if defined(__linux__)
 public:
  KeepAffinity() : is_known_(sched_getaffinity(0, sizeof(cores_), &cores_) == 0) {}

  ~KeepAffinity() {
    cpu_set_t now;
    if (is_known_ && sched_getaffinity(0, sizeof(now), &now) == 0 && !CPU_EQUAL(&now, &cores_)) {
      sched_setaffinity(0, sizeof(cores_), &cores_);
    }
  }

 private:
  cpu_set_t cores_;
  const bool is_known_;
#endif
};

template <class Body>
ffi::Error GuardedOneDnn(Body body) noexcept {
  return Guarded([&] {
    [[maybe_unused]] const KeepAffinity unpinned;
    try {
      body();
    } catch (const dnnl::error& error) {
      if (error.status == dnnl_out_of_memory) throw std::bad_alloc();
      throw;
    }
  });
}

}  // namespace jaxlstm
