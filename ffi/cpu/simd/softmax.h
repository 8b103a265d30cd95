// Softmax and log-softmax. A line is read once from memory and then again from the cache, so 16-bit
// input needs no float copy.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/lines.h"

namespace jaxlstm::simd {
namespace {

template <class X, class Y, class Line>
__attribute__((noinline)) void OneLine(const SoftmaxForward& call, const Line line, float scale) {
  const void* const x = call.x;
  // The largest is subtracted before scaling, where the subtraction is exact.
  const float sign = scale < 0 ? -1 : 1, size = scale * sign;
  const Vec largest = line.Largest([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
    return line.Keep(Load<X>(x, at, lanes) * sign, at, lanes, -kInfinity);
  });
  const auto shifted = [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
    return (Load<X>(x, at, lanes) * sign - largest) * size;
  };
  const Vec others = line.SumOfOthers([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
    return line.Keep(shifted(at, lanes), at, lanes, -kInfinity);
  });
  if (call.log) {
    const Vec log_sum = Log1p(others);
    line.template Write<Y>(call.y, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return line.Keep(shifted(at, lanes) - log_sum, at, lanes, -kInfinity);
    });
  } else {
    const Vec share = 1 / (1 + others);
    line.template Write<Y>(call.y, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return line.Keep(ExpOfNegative(shifted(at, lanes)) * share, at, lanes, 0);
    });
  }
}

template <class X, class Y, class Line>
__attribute__((noinline)) void OneLine(const SoftmaxBackward& call, const Line line, float scale) {
  const void *const ys = call.y, *const dys = call.dy;
  const bool log = call.log;
  const Vec total = line.Sum([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
    const Vec dy = Load<Y>(dys, at, lanes);
    return line.Keep(log ? dy : dy * Load<Y>(ys, at, lanes), at, lanes, 0);
  });
  line.template Write<X>(call.dx, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
    const Vec y = Load<Y>(ys, at, lanes), dy = Load<Y>(dys, at, lanes);
    Vec dx;
    if (log) {
      // For the likeliest entry, exp(y) - 1 keeps the digits that dy - total would cancel.
      const Reduced<Vec> e = Reduce(y);
      const Vec power = PowerOfTwo(e.shifted) * total;
      dx = y < Format<Vec>::kExpIsNormal ? dy : (dy - power) - power * e.fraction;
    } else {
      dx = y * (dy - total);
    }
    return line.Keep(dx * scale, at, lanes, 0);
  });
}

template <class X, class Y, class Call>
void SomeLines(const Call& call, int64_t begin, int64_t end) {
  const int64_t width = call.width, inner = call.inner, across = (inner + kLanes - 1) / kLanes;
  for (int64_t index = begin; index < end; ++index) {
    if (inner == 1) {
      const float scale = call.scale[call.models == 1 ? 0 : index / call.outer];
      if (call.mask) {
        OneLine<X, Y>(call, Line<false, true>{index * width, width, 1, kLanes, call.mask}, scale);
      } else {
        OneLine<X, Y>(call, Line<false>{index * width, width, 1, kLanes, nullptr}, scale);
      }
    } else {
      const int64_t row = index / across, column = index % across * kLanes;
      const Line<true, true> line{row * width * inner + column, width, inner,
                                  LanesUpTo(column, inner), call.mask};
      OneLine<X, Y>(call, line, call.scale[row / call.outer]);
    }
  }
}

template <class Call>
void SoftmaxLines(const Call& call, int64_t begin, int64_t end) {
  WithType(call.x_type, [&](auto x) {
    WithType(call.y_type, [&](auto y) { SomeLines<decltype(x), decltype(y)>(call, begin, end); });
  });
}

}  // namespace
}  // namespace jaxlstm::simd
