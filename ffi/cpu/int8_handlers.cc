// The product of rows and an int8 matrix. jaxlstm/_int8_product/native.py is the other side.
#include "cpu/pool.h"
#include "cpu/simd/in_place/matrix.h"
#include "cpu/simd/instruction_sets.h"
#include "xla/targets.h"

namespace jaxlstm {
namespace {

// x, values, scales -> y
ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] {
    BufferReader r(args, results, /*result_rank=*/2);
    const auto sizes = r.SizesOf(0, "x", 2);
    const int64_t rows = sizes[0], depth = sizes[1], width = r.SizesOf(2, "scales", 1)[0];
    if (std::min({rows, depth, width}) == 0) throw std::invalid_argument("no size may be 0");
    const Type type = r.TypeOf(0, "x");
    const MappedBuffer x = r.Argument("x", ToXla(type), sizes);
    const MappedBuffer values = r.Argument("values", ffi::S8, Int8Shape(depth, 1, width));
    const MappedBuffer scales = r.Argument("scales", ffi::F32, {width});
    const MappedBuffer y = r.Result("y", ffi::F32, {rows, width});
    r.Finish();
    for (int64_t i = 0; i < r.slices(); ++i) {
      const simd::MatrixView matrix{values.Slice(i), scales.Slice<float>(i), depth, 1, width};
      simd::RunInt8Product(simd::ActiveKernels(), Borrow(pool), type, x.Slice(i), rows, matrix,
                           y.Slice<float>(i));
    }
  });
}

XLA_FFI_DEFINE_HANDLER(kProduct, Run, BindWithPool());

}  // namespace

std::vector<Target> Int8Targets() { return {{"jaxlstm_simd_product_int8", kProduct}}; }

}  // namespace jaxlstm
