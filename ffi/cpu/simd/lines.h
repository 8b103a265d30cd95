// Walks and reduces the axis that a softmax normalises.
#pragma once

#include "cpu/simd/functions.h"

namespace jaxlstm::simd {
namespace {

template <int... kLane>
JAXLSTM_INLINE Ints LaneIndices() {
  if constexpr (sizeof...(kLane) < kLanes) {
    return LaneIndices<kLane..., sizeof...(kLane)>();
  } else {
    return Ints{kLane...};
  }
}

// Combines all the lanes, and leaves the result in each.
template <int kDistance = kLanes / 2, int... kLane, class Combine>
JAXLSTM_INLINE Vec AcrossLanes(Vec v, Combine combine) {
  if constexpr (kDistance == 0) {
    return v;
  } else if constexpr (sizeof...(kLane) < kLanes) {
    return AcrossLanes<kDistance, kLane..., sizeof...(kLane)>(v, combine);
  } else {
    return AcrossLanes<kDistance / 2>(combine(v, JAXLSTM_SHUFFLE(v, v, (kLane ^ kDistance)...)),
                                      combine);
  }
}

// If kStrided, a vector's width of neighbouring columns, each lane with its own. If not, one row
// that runs through all the lanes.
template <bool kStrided>
struct Line {
  int64_t start, width, stride;
  int columns;
  const uint8_t* mask;  // or null

  // Calls visit(at, lanes) for each vector of [begin, end) along the axis.
  template <class Visit>
  JAXLSTM_INLINE void Walk(int64_t begin, int64_t end, Visit visit) const {
    if constexpr (kStrided) {
      for (int64_t n = begin; n < end; ++n) visit(start + n * stride, columns);
    } else {
      int64_t n = begin;
      for (; n + kLanes <= end; n += kLanes) visit(start + n, kLanes);
      if (n < end) visit(start + n, end - n);
    }
  }

  template <class Visit>
  JAXLSTM_INLINE void Walk(Visit visit) const {
    Walk(0, width, visit);
  }

  // `value` in the lanes that exist and are not masked, and `otherwise` in the rest.
  JAXLSTM_INLINE Vec Keep(Vec value, int64_t at, int lanes, float otherwise) const {
    if (mask) return LoadBytes(mask + at, lanes) != 0 ? value : Splat(otherwise);
    return lanes == kLanes ? value : LaneIndices() < lanes ? value : Splat(otherwise);
  }

  template <class Combine>
  static JAXLSTM_INLINE Vec Finish(Vec v, Combine combine) {
    return kStrided ? v : AcrossLanes(v, combine);
  }

  static JAXLSTM_INLINE Vec Total(Vec v) {
    return Finish(v, [](Vec a, Vec b) { return a + b; });
  }

  // The sum of term(at, lanes). Short runs are summed first, which keeps long rows accurate.
  template <class Term>
  JAXLSTM_INLINE Vec Sum(Term term) const {
    constexpr int64_t kRun = kStrided ? 128 : 128 * kLanes;
    Vec total{};
    for (int64_t begin = 0; begin < width; begin += kRun) {
      Vec run{};
      Walk(begin, Least(begin + kRun, width),
           [&](int64_t at, int lanes) JAXLSTM_LAMBDA { run += term(at, lanes); });
      total += run;
    }
    return Total(total);
  }

  // The largest term(at, lanes). NaN may be passed over.
  template <class Term>
  JAXLSTM_INLINE Vec Largest(Term term) const {
    const auto larger = [](Vec a, Vec b) { return a > b ? a : b; };
    Vec largest = Splat(-kInfinity);
    Walk([&](int64_t at, int lanes) JAXLSTM_LAMBDA { largest = larger(term(at, lanes), largest); });
    return Finish(largest, larger);
  }

  // The sum of exp(term), less 1, where the largest term is 0. Terms of 0 are counted apart, so a
  // sum that is close to 1 keeps all the digits of the rest.
  template <class Term>
  JAXLSTM_INLINE Vec SumOfOthers(Term term) const {
    Ints zeros{};
    const Vec others = Sum([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      const Vec x = term(at, lanes);
      zeros = x == 0 ? zeros + 1 : zeros;
      return x == 0 ? x : ExpOfNegative(x);
    });
    return others + (Total(__builtin_convertvector(zeros, Vec)) - 1);
  }
};

}  // namespace
}  // namespace jaxlstm::simd
