#include "cpu/pool.h"
#include "cpu/simd/instruction_sets.h"
#include "cpu/simd/lstm.h"
#include "xla/lstm_buffers.h"
#include "xla/targets.h"

namespace jaxlstm {
namespace {

template <bool kSave>
ffi::Error Forward(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return Guarded([&] {
    const auto [shape, calls] = ReadLstmForward(args, results, attributes, kSave);
    simd::RunLstm(simd::ActiveKernels(), Borrow(pool), shape, calls);
  });
}

ffi::Error Backward(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                    ffi::Dictionary attributes) {
  return Guarded([&] {
    const auto [shape, calls] = ReadLstmBackward(args, results, attributes, /*has_residuals=*/true);
    simd::RunLstm(simd::ActiveKernels(), Borrow(pool), shape, calls);
  });
}

XLA_FFI_DEFINE_HANDLER(kInference, Forward<false>, BindWithPool().Attrs());
XLA_FFI_DEFINE_HANDLER(kForward, Forward<true>, BindWithPool().Attrs());
XLA_FFI_DEFINE_HANDLER(kBackward, Backward, BindWithPool().Attrs());

}  // namespace

std::vector<Target> LstmTargets() {
  return {{"jaxlstm_simd_lstm_inference", kInference},
          {"jaxlstm_simd_lstm_forward", kForward},
          {"jaxlstm_simd_lstm_backward", kBackward}};
}

}  // namespace jaxlstm
