// Softmax and log-softmax. A line is read once from memory and then again from the cache, so a
// 16-bit array needs no float copy of the whole.
#pragma once

#include <type_traits>

#include "cpu/simd/rows/columns.h"
#include "cpu/simd/rows/kernels.h"
#include "cpu/simd/rows/lines.h"

namespace jaxlstm::simd {
namespace {

// If one probability is over this, the sum of y * dy is close to that entry's dy, and their
// difference is mostly the rounding of y and of the sum. Such a row takes a second sum, of
// y * (dy - total), which is what the first one missed.
constexpr float kDominant = 0.5f;

template <class X, class Y>
constexpr bool kAreFloats = kPerWord<X> == 1 && kPerWord<Y> == 1;

JAXLSTM_INLINE bool Any(Ints conditions) {
  int found = 0;
  for (int lane = 0; lane < kLanes; ++lane) found |= conditions[lane];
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

// The largest entry is subtracted before scaling, where the subtraction is exact. So a scale is
// applied in two parts: its sign before the largest is found, and its size after.
JAXLSTM_INLINE Vec SignOf(Vec scale) { return scale < 0 ? Splat(-1) : Splat(1); }

// It is never 0, which would turn the -inf of a masked entry into NaN.
JAXLSTM_INLINE Vec MagnitudeOf(Vec scale) { return AtLeast(Abs(scale), __FLT_MIN__); }

// What takes a row's shifted entries, or their exponentials, to the result.
JAXLSTM_INLINE Vec Normaliser(bool log, Vec others) {
  return log ? Log1p(others) : 1 / (1 + others);
}

// A row that is too long to copy is read in each pass, and its exponentials are formed twice.
template <class X, class Y, class Line>
__attribute__((noinline)) void LongLine(const SoftmaxForward& call, const Line line, Vec scale) {
  const void* const x = call.x;
  const float sign = SignOf(scale)[0], size = MagnitudeOf(scale)[0];
  Vec by_lane = line.Largest([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
    return line.Keep(Load<X>(x, at, lanes) * sign, at, lanes, -kInfinity);
  });
  const auto shifted = [&, top = LargestOfEach(&by_lane, 1)[0]](int64_t at, int lanes)
                           JAXLSTM_LAMBDA { return (Load<X>(x, at, lanes) * sign - top) * size; };
  SumsOfOthers others;
  others.AddRow(
      line,
      [&](int64_t at, int lanes)
          JAXLSTM_LAMBDA { return line.Keep(shifted(at, lanes), at, lanes, -kInfinity); },
      [&](int64_t at, Vec) JAXLSTM_LAMBDA { Prefetch<X>(x, at + line.width); });
  const float normaliser = Normaliser(call.log, others.Result())[0];
  if (call.log) {
    line.template Write<Y>(call.y, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return line.Masked(shifted(at, lanes) - normaliser, at, lanes, -kInfinity);
    });
  } else {
    line.template Write<Y>(call.y, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return line.Masked(ExpOfNegative(shifted(at, lanes)) * normaliser, at, lanes, 0);
    });
  }
}

// Takes `count` rows from `first` down, which together fit the nearest cache. The first pass copies
// them as floats, padded with -inf to whole vectors. So the second, which has nearly all the
// arithmetic, sees no mask, no narrow type and no load that straddles two cache lines.
template <class X, class Y, class Line>
__attribute__((noinline)) void Lines(const SoftmaxForward& call, const Line first, int count,
                                     const PerColumn& scales) {
  if constexpr (!Line::kIsUnrolled) {
    if (first.width > kMostTogether) return LongLine<X, Y>(call, first, scales[0]);
  }
  const void* const x = call.x;
  constexpr int64_t kMostPadded = kMostTogether + kMostRowsTogether * kLanes;
  alignas(Vec) float copy[kMostPadded], spare[kMostPadded];
  Vec by_lane[kMostRowsTogether];
  // A lane for each row.
  alignas(Vec) float signs[kMostRowsTogether], sizes[kMostRowsTogether];
  alignas(Vec) float largest[kMostRowsTogether], normalisers[kMostRowsTogether];
  for (int at = 0; at < count; at += kLanes) {
    Store(SignOf(scales[at / kLanes]), signs, at);
    Store(MagnitudeOf(scales[at / kLanes]), sizes, at);
  }

  for (int i = 0; i < count; ++i) {
    const Line line = first.Below(i);
    float* const row = copy + first.Padded(i).start;
    by_lane[i] = line.Largest([&, sign = signs[i]](int64_t at, int lanes) JAXLSTM_LAMBDA {
      const Vec value = line.Keep(Load<X>(x, at, lanes) * sign, at, lanes, -kInfinity);
      Store(value, row, at - line.start);
      return value;
    });
  }
  for (int at = 0; at < count; at += kLanes) {
    Store(LargestOfEach(by_lane + at, LanesUpTo(at, count)), largest, at);
  }

  float* const powers = call.log ? spare : copy;  // a logarithm needs the copy again
  for (int i = 0; i < count; ++i) {
    const auto row = first.Padded(i);
    const int64_t ahead = first.Below(i + count).start - row.start;
    const float top = largest[i], size = sizes[i];
    by_lane[i] =
        row.Sum([&](int64_t at, int)
                    JAXLSTM_LAMBDA { return ExpOfNegative((Load(copy, at) - top) * size); },
                [&](int64_t at, Vec power) JAXLSTM_LAMBDA {
                  Store(power, powers, at);
                  Prefetch<X>(x, at + ahead);  // The exponentials leave memory idle.
                });
  }
  for (int at = 0; at < count; at += kLanes) {
    const int rows = LanesUpTo(at, count);
    Vec others = SumOfEach(by_lane + at, rows) - 1;
    // Beside a dominant entry's 1, the other powers lose their digits, so they are summed again
    // without it. In a short row, too few are lost to matter to anything but the logarithm.
    const Ints are_dominated = (others < 0.5f) & (LaneIndices() < rows);
    if ((call.log || first.width > kMostUnrolled * kLanes) && Any(are_dominated)) {
      for (int i = at; i < at + rows; ++i) {
        by_lane[i] = first.Padded(i).Sum([&](int64_t place, int) JAXLSTM_LAMBDA {
          const Vec power = Load(powers, place);
          return power < 1 ? power : Vec{};
        });
      }
      others = are_dominated ? SumOfEach(by_lane + at, rows) : others;
    }
    Store(Normaliser(call.log, others), normalisers, at);
  }

  const auto write = [&, y = call.y](bool log) JAXLSTM_LAMBDA {
    for (int i = 0; i < count; ++i) {
      const Line line = first.Below(i);
      const float* const row = copy + first.Padded(i).start;
      const float top = largest[i], size = sizes[i], normaliser = normalisers[i];
      line.template Write<Y>(y, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
        const Vec value = Load(row, at - line.start);
        return log ? line.Masked((value - top) * size - normaliser, at, lanes, -kInfinity)
                   : line.Masked(value * normaliser, at, lanes, 0);
      });
    }
  };
  call.log ? write(true) : write(false);
}

// Takes up to a vector of rows from `first` down.
template <class X, class Y, class Line>
__attribute__((noinline)) void Lines(const SoftmaxBackward& call, const Line first, int count,
                                     const PerColumn& scale_of_each) {
  const Vec scales = scale_of_each[0];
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
  if (Any(largest > kDominant)) {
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

template <class X, class Y, bool kIsWhole>
__attribute__((noinline)) void Block(const SoftmaxForward& call, const ColumnsOf<kIsWhole> block,
                                     const PerColumn& scale) {
  // XLA is quick only in float32, so only that type is worth a second copy of this code.
  if constexpr (!kIsWhole && kAreFloats<X, Y>) {
    if (block.IsWhole()) return Block<X, Y>(call, block.AsWhole(), scale);
  }
  const void* const x = call.x;
  void* const y = call.y;
  PerColumn sign, size, largest, normaliser;
  for (int v = 0; v < block.vectors(); ++v) {
    sign[v] = SignOf(scale[v]), size[v] = MagnitudeOf(scale[v]);
  }
  const auto shifted = [&](Place p) JAXLSTM_LAMBDA {
    return (Load<X>(x, p.at, p.lanes) * sign[p.vector] - largest[p.vector]) * size[p.vector];
  };
  block.Largest(largest, [&](Place p) JAXLSTM_LAMBDA {
    Prefetch<X>(x, p.at + block.ToNextSweep());
    return block.Keep(Load<X>(x, p.at, p.lanes) * sign[p.vector], p, -kInfinity);
  });
  // If this block is in the cache by now, the later passes fetch the next.
  const bool is_cached = block.length * block.columns <= 1 << 16;
  const int64_t ahead = is_cached ? block.ToNextBlock() : block.ToNextSweep();
  // A float32 y can hold the exponentials until their sum is known, which pays while it is cached.
  const bool keeps_powers = kPerWord<Y> == 1 && !call.log && is_cached;
  block.SumOfOthers(
      normaliser, [&](Place p) JAXLSTM_LAMBDA { return block.Keep(shifted(p), p, -kInfinity); },
      [&](Place p, Vec power) JAXLSTM_LAMBDA {
        Prefetch<X>(x, p.at + ahead);
        if (keeps_powers) Store(power, y, p.at, p.lanes);
      });
  for (int v = 0; v < block.vectors(); ++v) normaliser[v] = Normaliser(call.log, normaliser[v]);
  if (call.log) {
    block.template Write<Y>(y, [&](Place p) JAXLSTM_LAMBDA {
      Prefetch<X>(x, p.at + ahead);
      return block.Keep(shifted(p) - normaliser[p.vector], p, -kInfinity);
    });
  } else if (keeps_powers) {
    block.template Write<Y>(y, [&](Place p) JAXLSTM_LAMBDA {
      return block.Keep(Load(y, p.at, p.lanes) * normaliser[p.vector], p, 0);
    });
  } else {
    block.template Write<Y>(y, [&](Place p) JAXLSTM_LAMBDA {
      Prefetch<X>(x, p.at + ahead);
      return block.Keep(ExpOfNegative(shifted(p)) * normaliser[p.vector], p, 0);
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
  if (Any(largest_of_all > kDominant)) {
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
template <class X, class Y, int kVectors, class Call>
JAXLSTM_INLINE void UnmaskedLines(const Call& call, int64_t start, int count,
                                  const PerColumn& scales) {
  if constexpr (kVectors > kMostUnrolled || !kAreFloats<X, Y>) {
    Lines<X, Y>(call, Line<false>{start, call.width, nullptr}, count, scales);
  } else if (call.width <= kVectors * kLanes) {
    Lines<X, Y>(call, Line<false, kVectors>{start, call.width, nullptr}, count, scales);
  } else {
    UnmaskedLines<X, Y, kVectors + 1>(call, start, count, scales);
  }
}

template <class X, class Y, class Call>
void SomeRows(const Call& call, int64_t begin, int64_t end) {
  constexpr bool kIsForward = std::is_same_v<Call, SoftmaxForward>;
  const int64_t width = call.width;
  // An unrolled forward pass beats transposing as soon as a row fills most of a vector.
  const bool is_unrolled_forward = kIsForward && kAreFloats<X, Y> && !call.mask;
  const bool is_narrow = width <= (is_unrolled_forward ? kLanes * 3 / 4 : kWidestNarrowRow);
  const int64_t together =
      is_narrow ? kNarrowRows : RowsTogether(width, kIsForward ? kMostRowsTogether : kLanes);
  for (int64_t row = begin, count; row < end; row += count) {
    count = Least(together, end - row);
    PerColumn scale;
    for (int64_t i = 0; i < count; i += kLanes) {
      scale[i / kLanes] = ScalesOfRows(call, row + i, LanesUpTo(i, count));
    }
    if (is_narrow) {
      NarrowRows(call, row, count, scale);
    } else if (call.mask) {
      Lines<X, Y>(call, Line<true>{row * width, width, call.mask}, count, scale);
    } else {
      UnmaskedLines<X, Y, kIsForward ? 1 : 2>(call, row * width, count, scale);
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
