// Turns an operation into its kernels, and launches the one that suits an array.
//
// An operation is a struct with the type of its `Call`, the constants kVector, kLarge and kSumBytes
// that `Needs` describes, and a function template `Run<kLayout>(call, tiling)` for each thread.
#pragma once

#include <stdexcept>

#include "cuda/devices.h"
#include "cuda/rows/softmax.h"
#include "cuda/rows/sums.h"
#include "cuda/rows/team.h"

namespace jaxlstm::cuda::rows {

template <class Op, Layout kLayout>
struct Job {
  typename Op::Call call;
  Tiling tiling;
};

template <class Op, Layout kLayout>
__global__ void __launch_bounds__(kMostThreads, 1)
    Lines(const __grid_constant__ Job<Op, kLayout> job) {
  Op::template Run<kLayout>(job.call, job.tiling);
}

template <class Op, Layout kLayout>
void LaunchLayout(void* stream, const typename Op::Call& call, const Choice& choice) {
  LaunchKernel(Lines<Op, kLayout>, stream, choice.grid, Job<Op, kLayout>{call, choice.tiling});
}

template <class Op>
void LaunchOp(void* stream, const typename Op::Call& call, const Extents& extents) {
  if (extents.models * extents.outer * extents.inner == 0) return;
  const Choice choice = Choose(extents, {Op::kVector, Op::kLarge, Op::kSumBytes}, CurrentDevice());
  switch (choice.layout) {
    case Layout::kShort:
      return LaunchLayout<Op, Layout::kShort>(stream, call, choice);
    case Layout::kBlock:
      return LaunchLayout<Op, Layout::kBlock>(stream, call, choice);
    // Members that merge nothing need neither of the next two: any number of blocks can hold a row.
    case Layout::kCluster:
      if constexpr (Op::kSumBytes > 0) LaunchLayout<Op, Layout::kCluster>(stream, call, choice);
      return;
    case Layout::kStreamed:
      if constexpr (Op::kSumBytes > 0) LaunchLayout<Op, Layout::kStreamed>(stream, call, choice);
      return;
    case Layout::kStrided:
      return LaunchLayout<Op, Layout::kStrided>(stream, call, choice);
  }
}

// Calls `body` with a value of the arithmetic that stores `type`.
template <class Body>
void WithType(Type type, Body body) {
  switch (type) {
    case Type::kF32:
      return body(F32{});
    case Type::kBF16:
      return body(BF16{});
    case Type::kF16:
      return body(F16{});
  }
}

// Launches Op<X, Y, kLog, kMasked> for the types and options of a softmax.
template <template <class, class, bool, bool> class Op, class Call>
void LaunchSoftmax(void* stream, const Call& call) {
  const Extents extents{call.models, call.outer, call.width, call.inner};
  WithType(call.x_type, [&](auto x) {
    using X = std::decay_t<decltype(x)>;
    WithType(call.y_type, [&](auto y) {
      using Y = decltype(y);
      if constexpr (std::is_same_v<X, Y> || std::is_same_v<X, F32> || std::is_same_v<Y, F32>) {
        const auto launch =
            call.log
                ? (call.mask ? LaunchOp<Op<X, Y, true, true>> : LaunchOp<Op<X, Y, true, false>>)
                : (call.mask ? LaunchOp<Op<X, Y, false, true>> : LaunchOp<Op<X, Y, false, false>>);
        launch(stream, call, extents);
      } else {
        throw std::invalid_argument("x and y must have the same type, unless one is float32");
      }
    });
  });
}

}  // namespace jaxlstm::cuda::rows
