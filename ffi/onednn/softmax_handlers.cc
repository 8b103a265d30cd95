#include "onednn/guard.h"
#include "onednn/softmax.h"
#include "xla/softmax_buffers.h"
#include "xla/targets.h"

namespace jaxlstm {
namespace {

template <auto kRead>
ffi::Error Run(ffi::RemainingArgs args, ffi::RemainingRets results, bool log, int64_t axis) {
  return GuardedOneDnn([&] { onednn::Run(kRead(args, results, log, axis)); });
}

auto Binding() {
  return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<bool>("log").Attr<int64_t>("axis");
}

XLA_FFI_DEFINE_HANDLER(kForward, Run<ReadSoftmaxForward>, Binding());
XLA_FFI_DEFINE_HANDLER(kBackward, Run<ReadSoftmaxBackward>, Binding());

}  // namespace

std::vector<Target> SoftmaxTargets() {
  return {{"jaxlstm_onednn_softmax_forward", kForward},
          {"jaxlstm_onednn_softmax_backward", kBackward}};
}

}  // namespace jaxlstm
