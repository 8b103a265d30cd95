#include <set>

#include "onednn/guard.h"
#include "onednn/lstm.h"
#include "xla/recurrence_buffers.h"
#include "xla/targets.h"

namespace jaxlstm {
namespace {

void CheckGradients(const std::vector<RecurrenceForward>&) {}

void CheckGradients(const std::vector<RecurrenceBackward>& calls) {
  std::set<const float*> distinct;
  for (const RecurrenceBackward& call : calls) {
    if (!(call.dh && call.dx && call.dw.kernel && call.dw.recurrent_kernel && call.dw.bias)) {
      throw std::invalid_argument("onednn writes every gradient");
    }
    distinct.insert({call.dw.kernel, call.dw.recurrent_kernel, call.dw.bias});
  }
  if (distinct.size() < 3 * calls.size()) {
    throw std::invalid_argument("onednn cannot sum over mapped axes");
  }
}

template <auto kRead>
ffi::Error Run(ffi::RemainingArgs args, ffi::RemainingRets results, ffi::Dictionary attributes) {
  return GuardedOneDnn([&] {
    const auto [shape, calls] =
        kRead(onednn::kLstmCell, args, results, attributes, /*has_residuals=*/false);
    if (shape.projected) throw std::invalid_argument("onednn has no projection");
    CheckGradients(calls);
    for (const auto& call : calls) onednn::RunLstm(shape, call);
  });
}

auto Binding() { return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(); }

XLA_FFI_DEFINE_HANDLER(kInference, Run<ReadForward>, Binding());
XLA_FFI_DEFINE_HANDLER(kBackward, Run<ReadBackward>, Binding());

}  // namespace

std::vector<Target> RecurrenceTargets() {
  return {{"jaxlstm_onednn_lstm_inference", kInference},
          {"jaxlstm_onednn_lstm_backward", kBackward}};
}

}  // namespace jaxlstm
