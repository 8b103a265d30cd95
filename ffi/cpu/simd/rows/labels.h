// What the kernels of cross-entropy share, whether its targets are labels or probabilities. Both
// have a label for each row, which says whether the row is ignored.
#pragma once

#include "cpu/simd/rows/columns.h"
#include "cpu/simd/rows/kernels.h"
#include "cpu/simd/rows/lines.h"

namespace jaxlstm::simd {
namespace {

JAXLSTM_INLINE bool IsClass(const CrossEntropySetup& call, int32_t label) {
  return label >= 0 && label < call.width;
}

// `value` where the label is a class, 0 where it is ignored, and otherwise NaN.
JAXLSTM_INLINE Vec ByLabel(Ints labels, uint32_t width, Vec value) {
  const Vec otherwise = labels == kIgnoredLabel ? Vec{} : Splat(__builtin_nanf(""));
  return (Bits)labels < width ? value : otherwise;
}

// A row whose label is not a class is empty, so that it is not read.
JAXLSTM_INLINE Line<false> LineOf(const CrossEntropySetup& call, int64_t row) {
  return {row * call.width, IsClass(call, call.labels[row]) ? call.width : 0, nullptr};
}

// Of up to a vector of rows.
struct RowSums {
  Vec largest, others;  // as in `SumsOfOthers`
  Vec expected;         // the sum of each target times its logit less the largest
  Vec mass;             // the sum of the targets
};

// Finds the first two of those.
template <class T>
__attribute__((noinline)) RowSums SumExponentials(const CrossEntropySetup& call, int64_t first,
                                                  int count) {
  const void* const logits = call.logits;
  Vec by_lane[kLanes];
  for (int i = 0; i < count; ++i) {
    const Line<false> line = LineOf(call, first + i);
    by_lane[i] = line.Largest([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return line.Keep(Load<T>(logits, at, lanes), at, lanes, -kInfinity);
    });
  }
  const Vec largest = LargestOfEach(by_lane, count);
  SumsOfOthers others;
  for (int i = 0; i < count; ++i) {
    const Line<false> line = LineOf(call, first + i);
    const auto shifted = [&, top = largest[i]](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return line.Keep(Load<T>(logits, at, lanes) - top, at, lanes, -kInfinity);
    };
    // The exponentials leave memory idle, so the rows that come next are fetched meanwhile.
    others.AddRow(line, shifted, [&](int64_t at, Vec) JAXLSTM_LAMBDA {
      Prefetch<T>(logits, at + count * line.width);
    });
  }
  return {largest, others.Result(), Vec{}, Vec{}};
}

// Writes the gradient of a row whose label is not a class. Returns whether it was such a row.
template <class T>
__attribute__((noinline)) bool FillUnlessClass(const CrossEntropyBackward& call, int64_t row) {
  if (IsClass(call, call.labels[row])) return false;
  const Vec fill = Splat(call.labels[row] == kIgnoredLabel ? 0 : __builtin_nanf(""));
  const Line<false> line{row * call.width, call.width, nullptr};
  line.Write<T>(call.dlogits, [&](int64_t, int) { return fill; });
  return true;
}

__attribute__((noinline)) void Finish(const CrossEntropyForward& call, int64_t first, int count,
                                      const RowSums& sums) {
  const Ints labels = (Ints)Load(call.labels, first, count);
  const Ints are_classes = (Bits)labels < static_cast<uint32_t>(call.width);
  const Vec top = are_classes ? sums.largest : Vec{};
  const Vec log_sum = are_classes ? Log1p(sums.others) : Vec{};
  Store(ByLabel(labels, call.width, sums.mass * log_sum - sums.expected), call.loss, first, count);
  for (int i = 0; call.saved && i < count; ++i) call.saved[first + i] = {top[i], log_sum[i]};
}

// How many rows one vector of a block holds. A block of transposed rows is padded to whole vectors,
// and comes with a call that ends at its last row.
JAXLSTM_INLINE int RowsIn(const CrossEntropySetup& call, const Columns& block, int64_t first,
                          int vector) {
  return LanesUpTo(vector * kLanes, Least(block.columns, call.rows - first));
}

// The labels of a block whose columns are the rows from `first` on.
class Labels {
 public:
  Labels(const CrossEntropySetup& call, const Columns& block, int64_t first) : width_(call.width) {
    for (int v = 0; v < block.vectors(); ++v) {
      labels_[v] = (Ints)Load(call.labels, first + v * kLanes, RowsIn(call, block, first, v));
    }
  }

  JAXLSTM_INLINE Ints AreAt(Place place) const {
    return labels_[place.vector] == static_cast<int32_t>(place.entry);
  }

  JAXLSTM_INLINE Vec Apply(int vector, Vec value) const {
    return ByLabel(labels_[vector], width_, value);
  }

 private:
  const uint32_t width_;
  Ints labels_[kMostColumnVectors];
};

template <class T>
__attribute__((noinline)) void SumExponentials(const Columns block, const void* logits,
                                               PerColumn& largest, PerColumn& others) {
  block.Largest(largest, [&](Place p) JAXLSTM_LAMBDA {
    Prefetch<T>(logits, p.at + block.ToNextSweep());
    return Load<T>(logits, p.at, p.lanes);
  });
  const auto shifted = [&](Place p) JAXLSTM_LAMBDA {
    return Load<T>(logits, p.at, p.lanes) - largest[p.vector];
  };
  block.SumOfOthers(others, shifted, [](Place, Vec) JAXLSTM_LAMBDA {});
}

// What the backward pass reads for each column of such a block.
struct SavedColumns {
  __attribute__((noinline)) SavedColumns(const CrossEntropyBackward& call, const Columns& block,
                                         int64_t first)
      : labels(call, block, first) {
    for (int v = 0; v < block.vectors(); ++v) {
      const int64_t row = first + v * kLanes;
      const int count = RowsIn(call, block, first, v);
      float tops[kLanes] = {}, logs[kLanes] = {};
      for (int i = 0; i < count; ++i) {
        tops[i] = call.saved[row + i].largest, logs[i] = call.saved[row + i].log_sum;
      }
      largest[v] = Load(tops, 0), log_sum[v] = Load(logs, 0);
      dloss[v] = Load(call.dloss, row, count);
      dlse[v] = call.dlse ? Load(call.dlse, row, count) : Vec{};
    }
  }

  JAXLSTM_INLINE Vec LogP(Vec logits, int vector) const {
    return logits - largest[vector] - log_sum[vector];
  }

  const Labels labels;
  PerColumn largest, log_sum, dloss, dlse;
};

}  // namespace
}  // namespace jaxlstm::simd
