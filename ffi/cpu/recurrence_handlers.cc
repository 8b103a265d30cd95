// The `simd` targets of every cell.
#include "cpu/pool.h"
#include "cpu/simd/instruction_sets.h"
#include "cpu/simd/rnn/run.h"
#include "xla/recurrence_buffers.h"
#include "xla/targets.h"

namespace jaxlstm {
namespace {

template <int kCell, auto kRead, bool kHasResiduals>
ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
               ffi::Dictionary attributes) {
  return Guarded([&] {
    const auto [shape, calls] = kRead(kCell, args, results, attributes, kHasResiduals);
    simd::RunRecurrence(simd::ActiveKernels(), Borrow(pool), shape, calls);
  });
}

template <auto kRun>
XLA_FFI_Error* Handler(XLA_FFI_CallFrame* frame) {
  static const auto* handler = BindWithPool().Attrs().To(kRun).release();
  return handler->Call(frame);
}

template <int... kCell>
std::vector<Target> TargetsOf(std::integer_sequence<int, kCell...>) {
  const auto name = [](int cell, const char* pass) {
    return std::string("jaxlstm_simd_") + AllCells::kKinds[cell].name + "_" + pass;
  };
  return {{name(kCell, "inference"), Handler<Run<kCell, ReadForward, false>>}...,
          {name(kCell, "forward"), Handler<Run<kCell, ReadForward, true>>}...,
          {name(kCell, "backward"), Handler<Run<kCell, ReadBackward, true>>}...};
}

}  // namespace

std::vector<Target> RecurrenceTargets() { return TargetsOf(CellIndices{}); }

}  // namespace jaxlstm
