// The `simd` targets of every cell.
#include "cpu/pool.h"
#include "cpu/simd/instruction_sets.h"
#include "cpu/simd/rnn/run.h"
#include "xla/recurrence_buffers.h"
#include "xla/targets.h"

namespace jaxlstm {
namespace {

// `kVariant` is any further argument of `kRead`.
template <int kCell, auto kRead, bool... kVariant>
ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
               ffi::Dictionary attributes) {
  return Guarded([&] {
    const auto [shape, calls] = kRead(kCell, args, results, attributes, kVariant...);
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
  return {{name(kCell, "inference"), Handler<Run<kCell, ReadInference, false>>}...,
          {name(kCell, "int8"), Handler<Run<kCell, ReadInference, true>>}...,
          {name(kCell, "forward"), Handler<Run<kCell, ReadForward, true>>}...,
          {name(kCell, "tangents"), Handler<Run<kCell, ReadTangents>>}...,
          {name(kCell, "backward"), Handler<Run<kCell, ReadBackward, true>>}...};
}

}  // namespace

std::vector<Target> RecurrenceTargets() { return TargetsOf(CellIndices{}); }

}  // namespace jaxlstm
