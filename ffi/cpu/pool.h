// XLA's thread pool in the form that the kernels take.
#pragma once

#include "cpu/simd/team.h"
#include "xla/buffers.h"

namespace jaxlstm {

inline simd::ThreadPool Borrow(ffi::ThreadPool& pool) {
  return {pool.num_threads(),
          [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

inline auto BindWithPool() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets();
}

}  // namespace jaxlstm
