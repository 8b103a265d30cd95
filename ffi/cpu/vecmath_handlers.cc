#include "cpu/pool.h"
#include "cpu/simd/instruction_sets.h"
#include "cpu/simd/rows/run.h"
#include "xla/targets.h"

namespace jaxlstm {
namespace {

// x -> y
template <simd::Function kFunction>
ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] {
    BufferReader r(args, results);
    const auto sizes = r.SizesOf(0, "x");
    const bool f64 = args.get<ffi::AnyBuffer>(0)->element_type() == ffi::F64;
    const Type type = f64 ? Type::kF32 : r.TypeOf(0, "x");
    const ffi::DataType element = f64 ? ffi::F64 : ToXla(type);
    const simd::Elementwise call{kFunction,
                                 f64,
                                 type,
                                 Count(sizes, 0, sizes.size()),
                                 r.Argument("x", element, sizes).data,
                                 r.Result("y", element, sizes).data};
    r.Finish();
    simd::Run(simd::ActiveKernels().rows, Borrow(pool), call);
  });
}

XLA_FFI_DEFINE_HANDLER(kExp, Run<simd::Function::kExp>, BindWithPool());
XLA_FFI_DEFINE_HANDLER(kLog, Run<simd::Function::kLog>, BindWithPool());
XLA_FFI_DEFINE_HANDLER(kErf, Run<simd::Function::kErf>, BindWithPool());
XLA_FFI_DEFINE_HANDLER(kTanh, Run<simd::Function::kTanh>, BindWithPool());
XLA_FFI_DEFINE_HANDLER(kSigmoid, Run<simd::Function::kSigmoid>, BindWithPool());

}  // namespace

std::vector<Target> VecmathTargets() {
  return {{"jaxlstm_simd_exp_forward", kExp},
          {"jaxlstm_simd_log_forward", kLog},
          {"jaxlstm_simd_erf_forward", kErf},
          {"jaxlstm_simd_tanh_forward", kTanh},
          {"jaxlstm_simd_sigmoid_forward", kSigmoid}};
}

}  // namespace jaxlstm
