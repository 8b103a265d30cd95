#include "onednn/guard.h"
#include "onednn/lstm.h"
#include "xla/lstm_buffers.h"
#include "xla/targets.h"

namespace jaxlstm {
namespace {

template <auto kRead>
ffi::Error Run(ffi::RemainingArgs args, ffi::RemainingRets results, bool time_major,
               CellAttribute cell) {
  return GuardedOneDnn([&] {
    const auto [shape, calls] = kRead(args, results, time_major, cell, /*has_residuals=*/false);
    if (shape.cell.general) throw std::invalid_argument("onednn has only the standard cell");
    if (!shape.input_gradient) throw std::invalid_argument("dx is missing");
    for (const auto& call : calls) onednn::RunLstm(shape, call);
  });
}

auto Binding() {
  return ffi::Ffi::Bind()
      .RemainingArgs()
      .RemainingRets()
      .Attr<bool>("time_major")
      .Attr<CellAttribute>("cell");
}

XLA_FFI_DEFINE_HANDLER(kInference, Run<ReadLstmForward>, Binding());
XLA_FFI_DEFINE_HANDLER(kBackward, Run<ReadLstmBackward>, Binding());

}  // namespace

std::vector<Target> LstmTargets() {
  return {{"jaxlstm_onednn_lstm_inference", kInference},
          {"jaxlstm_onednn_lstm_backward", kBackward}};
}

}  // namespace jaxlstm
