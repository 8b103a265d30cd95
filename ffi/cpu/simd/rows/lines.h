// Walks and reduces a row that runs through all the lanes. columns.h has the other layout.
#pragma once

#include "cpu/simd/isa/functions.h"
#include "cpu/simd/isa/transpose.h"

namespace jaxlstm::simd {
namespace {

// A pass over a short row is one chain of dependent steps. So each pass goes over a few rows before
// the next starts, which lets the core overlap them. Together they fit the nearest cache, and what
// is known of each, such as its sum, has a lane of a few vectors.
constexpr int64_t kMostTogether = 4096;  // elements
constexpr int kMostRowsTogether = 4 * kLanes;

// More than a vector of rows come in whole vectors.
JAXLSTM_INLINE int RowsTogether(int64_t width, int most = kLanes) {
  const int rows = Least<int64_t>(most, 1 + kMostTogether / 2 / width);
  return rows < kLanes ? rows : rows / kLanes * kLanes;
}

// Reduces a vector for each row to a lane for each row. Each round halves the number of vectors,
// which takes a quarter of the steps of reducing them one by one.
template <class Combine>
JAXLSTM_INLINE Vec AcrossLanes(const Vec* rows, int count, Combine combine) {
  Vec left[kLanes];
#pragma GCC unroll 16
  for (int r = 0; r < kLanes; ++r) left[r] = r < count ? rows[r] : Vec{};
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int r = 0; r < half; ++r) {
      const Vec a = left[r], b = left[r + half];
      left[r] = combine(Interleave<0>(a, b), Interleave<1>(a, b));
    }
  }
  return left[0];
}

// Were `rows` const, GCC would warn that those past `count` have no values.
__attribute__((noinline)) Vec SumOfEach(Vec* rows, int count) {
  return AcrossLanes(rows, count, [](Vec a, Vec b) JAXLSTM_LAMBDA { return a + b; });
}

__attribute__((noinline)) Vec LargestOfEach(Vec* rows, int count) {
  return AcrossLanes(rows, count, [](Vec a, Vec b) JAXLSTM_LAMBDA { return Larger(a, b); });
}

// weight * value, but 0 where the weight is, even if the value is infinite.
JAXLSTM_INLINE Vec Weighted(Vec weight, Vec value) { return weight == 0 ? Vec{} : weight * value; }

constexpr int kMostUnrolled = 8;  // vectors

// With `kVectors`, the row takes that many, the last perhaps in part. Its loops then unroll, which
// takes a fifth off the time of a short row.
template <bool kMayMask = false, int kVectors = 0>
struct Line {
  static constexpr bool kIsUnrolled = kVectors > 0;

  int64_t start, width;
  const uint8_t* mask;  // or null

  // The row that lies `rows` further on.
  JAXLSTM_INLINE Line Below(int rows) const { return {start + rows * width, width, mask}; }

  // Where that row lies in a copy whose rows are padded to whole vectors.
  JAXLSTM_INLINE Line<false, kVectors> Padded(int rows) const {
    const int64_t padded = (kIsUnrolled ? kVectors : (width + kLanes - 1) / kLanes) * kLanes;
    return {rows * padded, padded, nullptr};
  }

  // Calls use(at, lanes, term(at, lanes)) for each vector of the entries [begin, end).
  template <class Term, class Use>
  JAXLSTM_INLINE void Walk(int64_t begin, int64_t end, Term term, Use use) const {
    int64_t at = start + begin;
    const int64_t stop = start + end;
    if constexpr (kIsUnrolled) {
      const int last = stop - at - (kVectors - 1) * kLanes;
      Vec values[kVectors];
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        values[i] = term(at + i * kLanes, i + 1 < kVectors ? kLanes : last);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        use(at + i * kLanes, i + 1 < kVectors ? kLanes : last, values[i]);
      }
      return;
    }
    if constexpr (!kMayMask) {
      for (; at + kOverlap * kLanes <= stop; at += kOverlap * kLanes) {
        Overlap([&](int i) JAXLSTM_LAMBDA { return term(at + i * kLanes, kLanes); },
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

  // The same where only the lanes that exist matter.
  JAXLSTM_INLINE Vec Masked(Vec value, int64_t at, int lanes, float otherwise) const {
    return kMayMask ? Keep(value, at, lanes, otherwise) : value;
  }

  // The sum of term(at, lanes) in each lane. Calls see(at, term). Short runs are summed first,
  // which keeps long rows accurate.
  template <class Term, class See>
  JAXLSTM_INLINE Vec Sum(Term term, See see) const {
    constexpr int64_t kRun = 128 * kLanes;
    const auto sum_run = [&](int64_t begin, int64_t end) JAXLSTM_LAMBDA {
      Vec run{};
      Walk(begin, end, term, [&](int64_t at, int, Vec v) JAXLSTM_LAMBDA { see(at, v), run += v; });
      return run;
    };
    if constexpr (kIsUnrolled) return sum_run(0, width);
    Vec total{};
    for (int64_t at = 0; at < width; at += kRun) total += sum_run(at, Least(at + kRun, width));
    return total;
  }

  template <class Term>
  JAXLSTM_INLINE Vec Sum(Term term) const {
    return Sum(term, [](int64_t, Vec) JAXLSTM_LAMBDA {});
  }

  // The largest term(at, lanes) in each lane. NaN may be passed over.
  template <class Term>
  JAXLSTM_INLINE Vec Largest(Term term) const {
    Vec largest = Splat(-kInfinity);
    Walk(0, width, term, [&](int64_t, int, Vec v) JAXLSTM_LAMBDA { largest = Larger(v, largest); });
    return largest;
  }
};

// For each of some rows whose largest entry is 0, the sum of the exponentials, less 1. Entries of 0
// are counted apart, so a sum that is close to 1 keeps all the digits of the rest.
class SumsOfOthers {
 public:
  // The entries are term(at, lanes). Calls see(at, exp(term)).
  template <class Line, class Term, class See>
  JAXLSTM_INLINE void AddRow(const Line& line, Term term, See see) {
    Vec zeros{};
    others_[count_] = line.Sum([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      const Vec x = term(at, lanes), power = ExpOfNegative(x);
      see(at, power);
      zeros = x == 0 ? zeros + 1 : zeros;
      return x == 0 ? Vec{} : power;
    });
    zeros_[count_++] = zeros;
  }

  // A lane for each row.
  JAXLSTM_INLINE Vec Result() {
    return SumOfEach(others_, count_) + (SumOfEach(zeros_, count_) - 1);
  }

 private:
  Vec others_[kLanes], zeros_[kLanes];
  int count_ = 0;
};

}  // namespace
}  // namespace jaxlstm::simd
