#include "cpu/pool.h"
#include "cpu/simd/instruction_sets.h"
#include "cpu/simd/rows/run.h"
#include "xla/softmax_buffers.h"
#include "xla/targets.h"

namespace jaxlstm {
namespace {

template <auto kRead, class... Options>
ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
               Options... options) {
  return Guarded([&] {
    simd::Run(simd::ActiveKernels().rows, Borrow(pool), kRead(args, results, options...));
  });
}

XLA_FFI_DEFINE_HANDLER(kForward, (Run<ReadSoftmaxForward, bool, int64_t>),
                       BindWithPool().Attr<bool>("log").Attr<int64_t>("axis"));
XLA_FFI_DEFINE_HANDLER(kBackward, (Run<ReadSoftmaxBackward, bool, int64_t>),
                       BindWithPool().Attr<bool>("log").Attr<int64_t>("axis"));
XLA_FFI_DEFINE_HANDLER(kLoss, (Run<ReadCrossEntropyForward, float>),
                       BindWithPool().Attr<float>("smoothing"));
XLA_FFI_DEFINE_HANDLER(kLossBackward, (Run<ReadCrossEntropyBackward, float>),
                       BindWithPool().Attr<float>("smoothing"));

}  // namespace

std::vector<Target> SoftmaxTargets() {
  return {{"jaxlstm_simd_softmax_forward", kForward},
          {"jaxlstm_simd_softmax_backward", kBackward},
          {"jaxlstm_simd_cross_entropy_forward", kLoss},
          {"jaxlstm_simd_cross_entropy_backward", kLossBackward}};
}

}  // namespace jaxlstm
