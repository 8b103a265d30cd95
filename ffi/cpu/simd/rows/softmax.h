// Softmax and log-softmax. A line is read once from memory and then again from the cache, so 16-bit
// input needs no float copy.
#pragma once

#include "cpu/simd/rows/columns.h"
#include "cpu/simd/rows/kernels.h"
#include "cpu/simd/rows/lines.h"

namespace jaxlstm::simd {
namespace {

// If one probability is over this, the sum of y * dy is close to that entry's dy, and their
// difference is mostly the rounding of y and of the sum. Such a row takes a second sum, of
// y * (dy - total), which is what the first one missed.
constexpr float kDominant = 0.5f;

JAXLSTM_INLINE bool AnyIsDominant(Vec probabilities) {
  bool found = false;
  for (int lane = 0; lane < kLanes; ++lane) found |= probabilities[lane] > kDominant;
  return found;
}

// The gradient of the scaled x. `total` is the sum of dy, or of y * dy if y is not a logarithm.
// `missed` is the second sum, or 0.
JAXLSTM_INLINE Vec SoftmaxGradient(bool log, Vec y, Vec dy, Vec total, Vec missed) {
  if (!log) return y * ((dy - total) - missed);
  // For the likeliest entry, exp(y) - 1 keeps the digits that dy - total would cancel.
  const Reduced<Vec> e = Reduce(y);
  const Vec power = PowerOfTwo(e.shifted) * total;
  return y < Format<Vec>::kExpIsNormal ? dy : (dy - power) - power * e.fraction;
}

// A lane for each of up to a vector of rows. They may be of different models, since under `vmap`
// every row may have a temperature of its own.
JAXLSTM_INLINE Vec ScalesOfRows(const SoftmaxSetup& call, int64_t first, int count) {
  if (call.models == 1) return Splat(call.scale[0]);
  if (call.outer == 1) return Load(call.scale, first, count);
  float scales[kLanes] = {};
  for (int64_t i = 0, model = first / call.outer; i < count; ++i) {
    model += first + i == (model + 1) * call.outer;
    scales[i] = call.scale[model];
  }
  return Load(scales, 0);
}

JAXLSTM_INLINE Vec SignOf(Vec scale) { return scale < 0 ? Splat(-1) : Splat(1); }

// These take `count` rows from `first` down.
template <class X, class Y, class Line>
__attribute__((noinline)) void Lines(const SoftmaxForward& call, const Line first, int count,
                                     Vec scales) {
  const void* const x = call.x;
  // The largest is subtracted before scaling, where the subtraction is exact.
  const Vec signs = SignOf(scales), sizes = scales * signs;
  // Short rows keep their exponentials. Long ones go round and round this, which saves a branch.
  float powers[kMostTogether + kLanes];
  const auto place = [&](int64_t at)
                         JAXLSTM_LAMBDA { return (at - first.start) & (kMostTogether - 1); };
  Vec by_lane[kLanes];
  for (int i = 0; i < count; ++i) {
    const Line line = first.Below(i);
    by_lane[i] = line.Largest([&, sign = signs[i]](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return line.Keep(Load<X>(x, at, lanes) * sign, at, lanes, -kInfinity);
    });
  }
  const Vec largest = LargestOfEach(by_lane, count);
  const auto shifted_row = [&](int i) JAXLSTM_LAMBDA {
    return [x, sign = signs[i], size = sizes[i], top = largest[i]](int64_t at, int lanes)
               JAXLSTM_LAMBDA { return (Load<X>(x, at, lanes) * sign - top) * size; };
  };
  SumsOfOthers others;
  for (int i = 0; i < count; ++i) {
    const Line line = first.Below(i);
    const auto shifted = shifted_row(i);
    others.AddRow(
        line,
        [&](int64_t at, int lanes)
            JAXLSTM_LAMBDA { return line.Keep(shifted(at, lanes), at, lanes, -kInfinity); },
        [&](int64_t at, Vec power) JAXLSTM_LAMBDA {
          Store(power, powers, place(at));
          Prefetch<X>(x, at + count * line.width);
        });
  }
  const Vec total = call.log ? Log1p(others.Result()) : 1 / (1 + others.Result());
  for (int i = 0; i < count; ++i) {
    const Line line = first.Below(i);
    const auto shifted = shifted_row(i);
    const Vec log_sum = Splat(total[i]), share = log_sum;
    if (call.log) {
      line.template Write<Y>(call.y, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
        return line.Keep(shifted(at, lanes) - log_sum, at, lanes, -kInfinity);
      });
    } else if (count * line.width <= kMostTogether) {
      line.template Write<Y>(call.y, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
        return line.Keep(Load(powers, place(at)) * share, at, lanes, 0);
      });
    } else {
      line.template Write<Y>(call.y, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
        return line.Keep(ExpOfNegative(shifted(at, lanes)) * share, at, lanes, 0);
      });
    }
  }
}

template <class X, class Y, class Line>
__attribute__((noinline)) void Lines(const SoftmaxBackward& call, const Line first, int count,
                                     Vec scales) {
  const void *const ys = call.y, *const dys = call.dy;
  const bool log = call.log;
  Vec by_lane[kLanes], largest_by_lane[kLanes];
  for (int i = 0; i < count; ++i) {
    const Line line = first.Below(i);
    Vec largest{};
    by_lane[i] = line.Sum([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      const Vec dy = Load<Y>(dys, at, lanes);
      if (log) return line.Keep(dy, at, lanes, 0);
      const Vec y = Load<Y>(ys, at, lanes);
      largest = Larger(y, largest);
      return line.Keep(dy * y, at, lanes, 0);
    });
    largest_by_lane[i] = largest;
  }
  const Vec totals = SumOfEach(by_lane, count);
  const Vec largest = log ? Vec{} : LargestOfEach(largest_by_lane, count);
  Vec missed_by_row{};
  if (AnyIsDominant(largest)) {
    for (int i = 0; i < count; ++i) {
      const Line line = first.Below(i);
      const auto term = [&, total = Splat(totals[i])](int64_t at, int lanes) JAXLSTM_LAMBDA {
        const Vec y = Load<Y>(ys, at, lanes), dy = Load<Y>(dys, at, lanes);
        return line.Keep(y * (dy - total), at, lanes, 0);
      };
      by_lane[i] = largest[i] > kDominant ? line.Sum(term) : Vec{};
    }
    missed_by_row = SumOfEach(by_lane, count);
  }
  for (int i = 0; i < count; ++i) {
    const Line line = first.Below(i);
    const Vec total = Splat(totals[i]), missed = Splat(missed_by_row[i]), scale = Splat(scales[i]);
    line.template Write<X>(call.dx, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      const Vec y = Load<Y>(ys, at, lanes), dy = Load<Y>(dys, at, lanes);
      return line.Keep(SoftmaxGradient(log, y, dy, total, missed) * scale, at, lanes, 0);
    });
  }
}

template <class X, class Y>
__attribute__((noinline)) void Block(const SoftmaxForward& call, const Columns block,
                                     const PerColumn& scale) {
  const void* const x = call.x;
  PerColumn sign, size, largest, total;
  for (int v = 0; v < block.vectors(); ++v)
    sign[v] = SignOf(scale[v]), size[v] = scale[v] * sign[v];
  const auto shifted = [&](Place p) JAXLSTM_LAMBDA {
    block.FetchAhead<X>(x, p);
    return (Load<X>(x, p.at, p.lanes) * sign[p.vector] - largest[p.vector]) * size[p.vector];
  };
  block.Largest(largest, [&](Place p) JAXLSTM_LAMBDA {
    block.FetchAhead<X>(x, p);
    return block.Keep(Load<X>(x, p.at, p.lanes) * sign[p.vector], p, -kInfinity);
  });
  // A float32 y can hold the exponentials until their sum is known, which pays while it is cached.
  const bool keeps_powers =
      kPerWord<Y> == 1 && !call.log && block.length * block.columns <= 1 << 16;
  void* const y = call.y;
  block.SumOfOthers(
      total, [&](Place p) JAXLSTM_LAMBDA { return block.Keep(shifted(p), p, -kInfinity); },
      [&](Place p, Vec power) JAXLSTM_LAMBDA {
        if (keeps_powers) Store(power, y, p.at, p.lanes);
      });
  for (int v = 0; v < block.vectors(); ++v) {
    total[v] = call.log ? Log1p(total[v]) : 1 / (1 + total[v]);
  }
  if (call.log) {
    block.Write<Y>(call.y, [&](Place p) JAXLSTM_LAMBDA {
      return block.Keep(shifted(p) - total[p.vector], p, -kInfinity);
    });
  } else if (keeps_powers) {
    block.Write<Y>(y, [&](Place p) JAXLSTM_LAMBDA {
      return block.Keep(Load(y, p.at, p.lanes) * total[p.vector], p, 0);
    });
  } else {
    block.Write<Y>(call.y, [&](Place p) JAXLSTM_LAMBDA {
      return block.Keep(ExpOfNegative(shifted(p)) * total[p.vector], p, 0);
    });
  }
}

template <class X, class Y>
__attribute__((noinline)) void Block(const SoftmaxBackward& call, const Columns block,
                                     const PerColumn& scale) {
  const void *const ys = call.y, *const dys = call.dy;
  const bool log = call.log;
  PerColumn total, largest, missed;
  for (int v = 0; v < block.vectors(); ++v) largest[v] = missed[v] = Vec{};
  block.Sum(total, [&](Place p) JAXLSTM_LAMBDA {
    const Vec dy = Load<Y>(dys, p.at, p.lanes);
    if (log) return block.Keep(dy, p, 0);
    const Vec y = Load<Y>(ys, p.at, p.lanes);
    largest[p.vector] = Larger(y, largest[p.vector]);
    return block.Keep(dy * y, p, 0);
  });
  Vec largest_of_all{};
  for (int v = 0; v < block.vectors(); ++v) largest_of_all = Larger(largest[v], largest_of_all);
  if (AnyIsDominant(largest_of_all)) {
    block.Sum(missed, [&](Place p) JAXLSTM_LAMBDA {
      const Vec y = Load<Y>(ys, p.at, p.lanes), dy = Load<Y>(dys, p.at, p.lanes);
      return block.Keep(y * (dy - total[p.vector]), p, 0);
    });
    // A column's bits must not depend on which others share its block.
    for (int v = 0; v < block.vectors(); ++v) missed[v] = largest[v] > kDominant ? missed[v] : 0;
  }
  block.Write<X>(call.dx, [&](Place p) JAXLSTM_LAMBDA {
    const Vec y = Load<Y>(ys, p.at, p.lanes), dy = Load<Y>(dys, p.at, p.lanes);
    const Vec slope = SoftmaxGradient(log, y, dy, total[p.vector], missed[p.vector]);
    return block.Keep(slope * scale[p.vector], p, 0);
  });
}

// Both work in place on transposed copies of `count` rows.
void NarrowRows(const SoftmaxForward& call, int64_t first, int64_t count, const PerColumn& scale) {
  TransposedRows values(first, count, call.width), mask(first, count, call.width);
  values.Read(call.x_type, call.x);
  const Columns block = values.AsColumns(call.mask ? mask.ReadMask(call.mask) : nullptr);
  Block<F32, F32>(SoftmaxForward{call, values.data(), values.data()}, block, scale);
  values.Write(call.y_type, call.y);
}

void NarrowRows(const SoftmaxBackward& call, int64_t first, int64_t count, const PerColumn& scale) {
  TransposedRows y(first, count, call.width), gradient(first, count, call.width);
  TransposedRows mask(first, count, call.width);
  y.Read(call.y_type, call.y);
  gradient.Read(call.y_type, call.dy);
  const Columns block = y.AsColumns(call.mask ? mask.ReadMask(call.mask) : nullptr);
  Block<F32, F32>(SoftmaxBackward{call, y.data(), gradient.data(), gradient.data()}, block, scale);
  gradient.Write(call.x_type, call.dx);
}

// Unrolls the loops of short float32 rows. XLA is quick at those, and slow at 16-bit ones.
template <class X, class Y, int kVectors = 2, class Call>
JAXLSTM_INLINE void UnmaskedLines(const Call& call, int64_t start, int count, Vec scales) {
  if constexpr (kVectors > 8 || kPerWord<X> != 1 || kPerWord<Y> != 1) {
    Lines<X, Y>(call, Line<false>{start, call.width, nullptr}, count, scales);
  } else if (call.width <= kVectors * kLanes) {
    Lines<X, Y>(call, Line<false, kVectors>{start, call.width, nullptr}, count, scales);
  } else {
    UnmaskedLines<X, Y, kVectors + 1>(call, start, count, scales);
  }
}

template <class X, class Y, class Call>
void SomeRows(const Call& call, int64_t begin, int64_t end) {
  const int64_t width = call.width;
  const bool is_narrow = width <= kWidestNarrowRow;
  const int64_t together = is_narrow ? kNarrowRows : RowsTogether(width);
  for (int64_t row = begin, count; row < end; row += count) {
    count = Least(together, end - row);
    PerColumn scale;
    for (int64_t i = 0; i < count; i += kLanes) {
      scale[i / kLanes] = ScalesOfRows(call, row + i, LanesUpTo(i, count));
    }
    if (is_narrow) {
      NarrowRows(call, row, count, scale);
    } else if (call.mask) {
      Lines<X, Y>(call, Line<true>{row * width, width, call.mask}, count, scale[0]);
    } else {
      UnmaskedLines<X, Y>(call, row * width, count, scale[0]);
    }
  }
}

template <class X, class Y, class Call>
void SomeColumns(const Call& call, int64_t begin, int64_t end) {
  const int64_t inner = call.inner, across = (inner + kLanes - 1) / kLanes;
  for (int64_t index = begin, count; index < end; index += count) {
    const int64_t outer = index / across, vector = index % across, column = vector * kLanes;
    count = Least<int64_t>(kMostColumnVectors, Least(end - index, across - vector));
    const Columns block{outer * call.width * inner + column, call.width, inner,
                        Least(count * kLanes, inner - column), call.mask};
    PerColumn scale;
    for (int v = 0; v < count; ++v) scale[v] = Splat(call.scale[outer / call.outer]);
    Block<X, Y>(call, block, scale);
  }
}

template <class Call>
void SoftmaxLines(const Call& call, int64_t begin, int64_t end) {
  WithType(call.x_type, [&](auto x) {
    WithType(call.y_type, [&](auto y) {
      using X = decltype(x);
      using Y = decltype(y);
      call.inner == 1 ? SomeRows<X, Y>(call, begin, end) : SomeColumns<X, Y>(call, begin, end);
    });
  });
}

}  // namespace
}  // namespace jaxlstm::simd
