#include "cuda/rows/softmax.h"
#include "cuda/stream.h"
#include "xla/softmax_buffers.h"
#include "xla/targets.h"

namespace jaxlstm {
namespace {

template <auto kRead, class... Options>
ffi::Error Run(void* stream, ffi::RemainingArgs args, ffi::RemainingRets results,
               Options... options) {
  return Guarded([&] { cuda::Launch(stream, kRead(args, results, options...)); });
}

template <class Option>
auto Binding(const char* option) {
  return ffi::Ffi::Bind().Ctx<cuda::StreamContext>().RemainingArgs().RemainingRets().Attr<Option>(
      option);
}

XLA_FFI_DEFINE_HANDLER(kForward, (Run<ReadSoftmaxForward, bool, int64_t>),
                       Binding<bool>("log").Attr<int64_t>("axis"),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kBackward, (Run<ReadSoftmaxBackward, bool, int64_t>),
                       Binding<bool>("log").Attr<int64_t>("axis"),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kLoss, (Run<ReadCrossEntropyForward, float>), Binding<float>("smoothing"),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kLossBackward, (Run<ReadCrossEntropyBackward, float>),
                       Binding<float>("smoothing"), {ffi::Traits::kCmdBufferCompatible});

}  // namespace

std::vector<Target> SoftmaxTargets() {
  return {{"jaxlstm_cuda_softmax_forward", kForward},
          {"jaxlstm_cuda_softmax_backward", kBackward},
          {"jaxlstm_cuda_cross_entropy_forward", kLoss},
          {"jaxlstm_cuda_cross_entropy_backward", kLossBackward}};
}

}  // namespace jaxlstm
