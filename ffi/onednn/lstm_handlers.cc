#include <set>

#include "onednn/guard.h"
#include "onednn/lstm.h"
#include "xla/lstm_buffers.h"
#include "xla/targets.h"

namespace jaxlstm {
namespace {

bool SharesGradients(const std::vector<LstmForward>&) { return false; }

bool SharesGradients(const std::vector<LstmBackward>& calls) {
  std::set<const float*> distinct;
  for (const LstmBackward& call : calls) distinct.insert(call.dw.kernel);
  return distinct.size() < calls.size();
}

template <auto kRead>
ffi::Error Run(ffi::RemainingArgs args, ffi::RemainingRets results, ffi::Dictionary attributes) {
  return GuardedOneDnn([&] {
    const auto [shape, calls] = kRead(args, results, attributes, /*has_residuals=*/false);
    if (shape.cell.general) throw std::invalid_argument("onednn has only the standard cell");
    const WantedGradients& wanted = shape.wanted;
    if (!(wanted.x && wanted.kernel && wanted.recurrent_kernel && wanted.vectors)) {
      throw std::invalid_argument("onednn writes every gradient");
    }
    if (SharesGradients(calls)) throw std::invalid_argument("onednn cannot sum over mapped axes");
    for (const auto& call : calls) onednn::RunLstm(shape, call);
  });
}

auto Binding() { return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(); }

XLA_FFI_DEFINE_HANDLER(kInference, Run<ReadLstmForward>, Binding());
XLA_FFI_DEFINE_HANDLER(kBackward, Run<ReadLstmBackward>, Binding());

}  // namespace

std::vector<Target> LstmTargets() {
  return {{"jaxlstm_onednn_lstm_inference", kInference},
          {"jaxlstm_onednn_lstm_backward", kBackward}};
}

}  // namespace jaxlstm
