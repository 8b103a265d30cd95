// A fused `lax.scan`. jaxlstm/_loops/native.py is the other side.
#include <cstring>

#include "cpu/pool.h"
#include "cpu/simd/instruction_sets.h"
#include "cpu/simd/loop/runner.h"
#include "xla/targets.h"

namespace jaxlstm {
namespace {

using Numbers = ffi::Span<const int64_t>;
using simd::Storage;

void Require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string("a loop's ") + rule);
}

simd::LoopBuffer Describe(ffi::AnyBuffer buffer, Storage storage) {
  const auto sizes = buffer.dimensions();
  Require(sizes.size() == 4, "buffers must have four axes");
  const int64_t bytes = ffi::ByteWidth(buffer.element_type());
  return {buffer.untyped_data(), {sizes[0], sizes[1], sizes[2], sizes[3]}, bytes, storage};
}

// The last argument is empty, and only its shape [steps, models, rows, 0] is read. The first
// `carries` results start as copies of the first arguments.
ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
               Numbers instructions, Numbers scratch, int64_t carries, bool reverse) {
  return Guarded([&] {
    Require(args.size() > 0, "last argument must give its sizes");
    std::vector<simd::LoopBuffer> buffers;
    for (size_t i = 0; i < args.size(); ++i) {
      buffers.push_back(Describe(*args.get<ffi::AnyBuffer>(i), Storage::kArgument));
    }
    const auto [steps, models, rows, _] = buffers.back().sizes;
    buffers.pop_back();
    const size_t arguments = buffers.size();
    for (size_t i = 0; i < results.size(); ++i) {
      buffers.push_back(Describe(**results.get<ffi::AnyBuffer>(i), Storage::kResult));
    }
    const simd::Loop loop = simd::ReadLoop({steps, models, rows, reverse, {}, {}}, buffers,
                                           {scratch.begin(), scratch.size()},
                                           {instructions.begin(), instructions.size()});
    Require(static_cast<size_t>(carries) <= std::min(arguments, results.size()),
            "carries must be among its arguments and results");

    const bool is_empty = steps == 0 || models == 0 || rows == 0;
    for (size_t i = 0; i < results.size(); ++i) {
      const simd::Memory& result = loop.memories[arguments + i];
      if (result.bytes == 0) continue;
      simd::AdviseHugePages(result.data, result.bytes);
      if (is_empty) std::memset(result.data, 0, result.bytes);
      if (i >= static_cast<size_t>(carries)) continue;
      Require(loop.memories[i].bytes == result.bytes, "carries must keep their sizes");
      std::memcpy(result.data, loop.memories[i].data, result.bytes);
    }
    if (!is_empty) simd::RunLoop(simd::ActiveKernels(), Borrow(pool), loop);
  });
}

XLA_FFI_DEFINE_HANDLER(kLoop, Run,
                       BindWithPool()
                           .Attr<Numbers>("instructions")
                           .Attr<Numbers>("scratch")
                           .Attr<int64_t>("carries")
                           .Attr<bool>("reverse"));

}  // namespace

std::vector<Target> LoopTargets() { return {{"jaxlstm_simd_loop", kLoop}}; }

}  // namespace jaxlstm
