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

template <auto kRead>
ffi::Error RunLoss(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                   float smoothing, int64_t axis, bool has_targets, bool has_residuals) {
  return Run<kRead>(pool, args, results,
                    CrossEntropyForm{smoothing, axis, has_targets, has_residuals});
}

auto BindLoss() {
  return BindWithPool()
      .Attr<float>("smoothing")
      .Attr<int64_t>("axis")
      .Attr<bool>("has_targets")
      .Attr<bool>("has_residuals");
}

// x -> x, normally in the same buffer. XLA cannot fuse it, which is all that it is for.
ffi::Error Identity(ffi::ThreadPool, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] {
    BufferReader r(args, results);
    const Type type = r.TypeOf(0, "x");
    const BufferReader::Shape sizes = r.SizesOf(0, "x");
    const char* const from = r.Argument("x", ToXla(type), sizes).data;
    char* const to = r.Result("the result", ToXla(type), sizes).data;
    r.Finish();
    if (to != from) std::copy_n(from, Count(sizes, 0, sizes.size()) * SizeOf(type), to);
  });
}

XLA_FFI_DEFINE_HANDLER(kIdentity, Identity, BindWithPool());
XLA_FFI_DEFINE_HANDLER(kForward, (Run<ReadSoftmaxForward, bool, int64_t>),
                       BindWithPool().Attr<bool>("log").Attr<int64_t>("axis"));
XLA_FFI_DEFINE_HANDLER(kBackward, (Run<ReadSoftmaxBackward, bool, int64_t>),
                       BindWithPool().Attr<bool>("log").Attr<int64_t>("axis"));
XLA_FFI_DEFINE_HANDLER(kLoss, RunLoss<ReadCrossEntropyForward>, BindLoss());
XLA_FFI_DEFINE_HANDLER(kLossBackward, RunLoss<ReadCrossEntropyBackward>, BindLoss());

}  // namespace

std::vector<Target> SoftmaxTargets() {
  return {{"jaxlstm_simd_softmax_forward", kForward},
          {"jaxlstm_simd_softmax_backward", kBackward},
          {"jaxlstm_simd_cross_entropy_forward", kLoss},
          {"jaxlstm_simd_cross_entropy_backward", kLossBackward},
          {"jaxlstm_simd_cross_entropy_logits", kIdentity}};
}

}  // namespace jaxlstm
