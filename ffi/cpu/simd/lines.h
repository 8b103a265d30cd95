// Walks and reduces a row that runs through all the lanes. columns.h has the other layout.
#pragma once

#include "cpu/simd/functions.h"

namespace jaxlstm::simd {
namespace {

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

// A pass over a short row is one chain of dependent steps. So each pass goes over a few rows before
// the next starts, which lets the core overlap them. Together they fit the nearest cache.
constexpr int kMostRowsTogether = 16;
constexpr int64_t kMostTogether = 4096;  // elements

JAXLSTM_INLINE int RowsTogether(int64_t width) {
  return Least<int64_t>(kMostRowsTogether, 1 + kMostTogether / 2 / width);
}

// The exponentials leave memory idle, so the rows that come next are fetched meanwhile. Those may
// lie past the array's end, where a pointer must not point.
template <class T>
JAXLSTM_INLINE void Prefetch(const void* array, int64_t at) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(array) + at * sizeof(typename T::Element);
  __builtin_prefetch(reinterpret_cast<const void*>(address), /*write=*/0, /*locality=*/2);
}

template <bool kMayMask = false>
struct Line {
  int64_t start, width;
  const uint8_t* mask;  // or null

  // The row that lies `rows` further on.
  JAXLSTM_INLINE Line Below(int rows) const { return {start + rows * width, width, mask}; }

  // Calls use(at, lanes, term(at, lanes)) for each vector of the entries [begin, end).
  template <class Term, class Use>
  JAXLSTM_INLINE void Walk(int64_t begin, int64_t end, Term term, Use use) const {
    int64_t at = start + begin;
    const int64_t stop = start + end;
    if constexpr (!kMayMask) {
      for (; at + kAbreast * kLanes <= stop; at += kAbreast * kLanes) {
        Abreast([&](int i) JAXLSTM_LAMBDA { return term(at + i * kLanes, kLanes); },
                [&](int i, Vec value) JAXLSTM_LAMBDA { use(at + i * kLanes, kLanes, value); });
      }
    }
    for (; at + kLanes <= stop; at += kLanes) use(at, kLanes, term(at, kLanes));
    if (at < stop) use(at, stop - at, term(at, stop - at));
  }

  template <class T, class Term>
  JAXLSTM_INLINE void Write(void* array, Term term) const {
    Walk(0, width, term,
         [array](int64_t at, int lanes, Vec v) JAXLSTM_LAMBDA { Store<T>(v, array, at, lanes); });
  }

  // `value` in the lanes that exist and are not masked, and `otherwise` in the rest.
  JAXLSTM_INLINE Vec Keep(Vec value, int64_t at, int lanes, float otherwise) const {
    if (kMayMask && mask) return LoadBytes(mask + at, lanes) != 0 ? value : Splat(otherwise);
    return lanes == kLanes ? value : LaneIndices() < lanes ? value : Splat(otherwise);
  }

  static JAXLSTM_INLINE Vec Total(Vec v) {
    return AcrossLanes(v, [](Vec a, Vec b) { return a + b; });
  }

  // The sum of term(at, lanes). Short runs are summed first, which keeps long rows accurate.
  template <class Term>
  JAXLSTM_INLINE Vec Sum(Term term) const {
    constexpr int64_t kRun = 128 * kLanes;
    Vec total{};
    for (int64_t begin = 0; begin < width; begin += kRun) {
      Vec run{};
      Walk(begin, Least(begin + kRun, width), term,
           [&](int64_t, int, Vec v) JAXLSTM_LAMBDA { run += v; });
      total += run;
    }
    return Total(total);
  }

  // The largest term(at, lanes). NaN may be passed over.
  template <class Term>
  JAXLSTM_INLINE Vec Largest(Term term) const {
    Vec largest = Splat(-kInfinity);
    Walk(0, width, term, [&](int64_t, int, Vec v) JAXLSTM_LAMBDA { largest = Larger(v, largest); });
    return AcrossLanes(largest, [](Vec a, Vec b) { return Larger(a, b); });
  }

  // The sum of exp(term), less 1, where the largest term is 0. Terms of 0 are counted apart, so a
  // sum that is close to 1 keeps all the digits of the rest. Calls see(at, exp(term)).
  template <class Term, class See>
  JAXLSTM_INLINE Vec SumOfOthers(Term term, See see) const {
    Ints zeros{};
    const Vec others = Sum([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      const Vec x = term(at, lanes);
      const Ints is_zero = x == 0;  // -1 where it holds
      zeros -= is_zero;
      const Vec power = ExpOfNegative(x);
      see(at, power);
      return (Vec)((Ints)power & ~is_zero);
    });
    return others + (Total(__builtin_convertvector(zeros, Vec)) - 1);
  }
};

}  // namespace
}  // namespace jaxlstm::simd
