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

simd::LoopBuffer Describe(ffi::AnyBuffer buffer, Storage storage, Numbers sizes) {
  Require(sizes.size() == 4, "buffers must have four axes");
  Require(static_cast<double>(sizes[0]) * sizes[1] * sizes[2] * sizes[3] == buffer.element_count(),
          "outputs must have a row of their width for each step, model and row");
  const int64_t bytes = ffi::ByteWidth(buffer.element_type());
  return {buffer.untyped_data(), {sizes[0], sizes[1], sizes[2], sizes[3]}, bytes, storage};
}

// The last argument is empty, and only its shape [0, steps, models, rows] is read. The first
// `carries` results start as copies of the first arguments. The last results are the outputs, which
// are flat and have rows of `output_widths`.
ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
               Numbers instructions, Numbers scratch, Numbers output_widths, int64_t carries,
               bool reverse) {
  return Guarded([&] {
    Require(args.size() > 0, "last argument must give its sizes");
    std::vector<simd::LoopBuffer> buffers;
    for (size_t i = 0; i < args.size(); ++i) {
      const ffi::AnyBuffer argument = *args.get<ffi::AnyBuffer>(i);
      buffers.push_back(Describe(argument, Storage::kArgument, argument.dimensions()));
    }
    const auto [_, steps, models, rows] = buffers.back().sizes;
    buffers.pop_back();
    const size_t arguments = buffers.size();
    Require(output_widths.size() <= results.size(), "outputs must be among its results");
    const size_t first_output = results.size() - output_widths.size();
    for (size_t i = 0; i < results.size(); ++i) {
      const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
      if (i < first_output) {
        buffers.push_back(Describe(result, Storage::kResult, result.dimensions()));
        continue;
      }
      const int64_t sizes[] = {steps, models, rows, output_widths[i - first_output]};
      buffers.push_back(Describe(result, Storage::kResult, {sizes, 4}));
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
                           .Attr<Numbers>("output_widths")
                           .Attr<int64_t>("carries")
                           .Attr<bool>("reverse"));

}  // namespace

std::vector<Target> LoopTargets() { return {{"jaxlstm_simd_loop", kLoop}}; }

}  // namespace jaxlstm
