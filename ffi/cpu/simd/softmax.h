// Softmax and log-softmax. A line is read once from memory and then again from the cache, so 16-bit
// input needs no float copy.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/lines.h"

namespace jaxlstm::simd {
namespace {

// These take `count` rows from `first` down, or one strided line.
template <class X, class Y, class Line>
__attribute__((noinline)) void Lines(const SoftmaxForward& call, const Line first, int count,
                                     float scale) {
  const void* const x = call.x;
  // The largest is subtracted before scaling, where the subtraction is exact.
  const float sign = scale < 0 ? -1 : 1, size = scale * sign;
  const auto shifted = [&](Vec largest, int64_t at, int lanes) JAXLSTM_LAMBDA {
    return (Load<X>(x, at, lanes) * sign - largest) * size;
  };
  // Short rows keep their exponentials. Long ones go round and round this, which saves a branch.
  float powers[kMostTogether + kLanes];
  const auto place = [&](int64_t at)
                         JAXLSTM_LAMBDA { return (at - first.start) & (kMostTogether - 1); };
  constexpr bool kIsRow = Line::kStep > 1;
  Vec largest[kMostRowsTogether], total[kMostRowsTogether];
  for (int i = 0; i < count; ++i) {
    const Line line = first.Below(i);
    largest[i] = line.Largest([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return line.Keep(Load<X>(x, at, lanes) * sign, at, lanes, -kInfinity);
    });
  }
  for (int i = 0; i < count; ++i) {
    const Line line = first.Below(i);
    total[i] = line.SumOfOthers(
        [&, top = largest[i]](int64_t at, int lanes)
            JAXLSTM_LAMBDA { return line.Keep(shifted(top, at, lanes), at, lanes, -kInfinity); },
        [&](int64_t at, Vec power) JAXLSTM_LAMBDA {
          if (!kIsRow) return;
          Store(power, powers, place(at));
          Prefetch<X>(x, at + count * line.width);
        });
  }
  for (int i = 0; i < count; ++i) total[i] = call.log ? Log1p(total[i]) : 1 / (1 + total[i]);
  for (int i = 0; i < count; ++i) {
    const Line line = first.Below(i);
    const Vec top = largest[i], log_sum = total[i], share = total[i];
    if (call.log) {
      line.template Write<Y>(call.y, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
        return line.Keep(shifted(top, at, lanes) - log_sum, at, lanes, -kInfinity);
      });
    } else if (kIsRow && count * line.width <= kMostTogether) {
      line.template Write<Y>(call.y, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
        return line.Keep(Load(powers, place(at)) * share, at, lanes, 0);
      });
    } else {
      line.template Write<Y>(call.y, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
        return line.Keep(ExpOfNegative(shifted(top, at, lanes)) * share, at, lanes, 0);
      });
    }
  }
}

template <class X, class Y, class Line>
__attribute__((noinline)) void Lines(const SoftmaxBackward& call, const Line first, int count,
                                     float scale) {
  const void *const ys = call.y, *const dys = call.dy;
  const bool log = call.log;
  Vec totals[kMostRowsTogether];
  for (int i = 0; i < count; ++i) {
    const Line line = first.Below(i);
    totals[i] = line.Sum([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      const Vec dy = Load<Y>(dys, at, lanes);
      return line.Keep(log ? dy : dy * Load<Y>(ys, at, lanes), at, lanes, 0);
    });
  }
  for (int i = 0; i < count; ++i) {
    const Line line = first.Below(i);
    const Vec total = totals[i];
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
}

template <class X, class Y, class Call>
void SomeLines(const Call& call, int64_t begin, int64_t end) {
  const int64_t width = call.width, inner = call.inner, across = (inner + kLanes - 1) / kLanes;
  for (int64_t index = begin, count = 1; index < end; index += count) {
    if (inner == 1) {
      const int64_t model = index / call.outer;
      count = Least<int64_t>(RowsTogether(width), Least(end, (model + 1) * call.outer) - index);
      const float scale = call.scale[model];
      if (call.mask) {
        Lines<X, Y>(call, Line<false, true>{index * width, width, 1, kLanes, call.mask}, count,
                    scale);
      } else {
        Lines<X, Y>(call, Line<false>{index * width, width, 1, kLanes, nullptr}, count, scale);
      }
    } else {
      const int64_t row = index / across, column = index % across * kLanes;
      const Line<true, true> line{row * width * inner + column, width, inner,
                                  LanesUpTo(column, inner), call.mask};
      Lines<X, Y>(call, line, count, call.scale[row / call.outer]);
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
