// Cross-entropy with a target for every class. T is the logits' type, and Q the targets'.
#pragma once

#include "cpu/simd/rows/labels.h"

namespace jaxlstm::simd {
namespace {

// How many elements before a row's logits its targets lie, each in its own array.
JAXLSTM_INLINE int64_t LagOfTargets(const CrossEntropySetup& call, int64_t row) {
  if (call.sharers == 1) return 0;
  const int64_t run = row / call.shared_rows;
  return (run - run / call.sharers) * call.shared_rows * call.width;
}

// The sum of the targets, in a lane for each row.
template <class Q>
__attribute__((noinline)) Vec SumTargets(const CrossEntropySetup& call, int64_t first, int count) {
  const void* const targets = call.targets;
  Vec by_lane[kLanes];
  for (int i = 0; i < count; ++i) {
    const int64_t lag = LagOfTargets(call, first + i);
    by_lane[i] = LineOf(call, first + i).Sum([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return Load<Q>(targets, at - lag, lanes);
    });
  }
  return SumOfEach(by_lane, count);
}

template <class Q>
__attribute__((noinline)) void SumTargets(const Columns block, const void* targets, int64_t lag,
                                          PerColumn& masses) {
  block.Sum(masses, [&](Place p) JAXLSTM_LAMBDA { return Load<Q>(targets, p.at - lag, p.lanes); });
}

template <class T, class Q>
__attribute__((noinline)) void SoftRows(const CrossEntropyForward& call, int64_t first, int count) {
  const void *const logits = call.logits, *const targets = call.targets;
  RowSums sums = SumExponentials<T>(call, first, count);
  sums.mass = SumTargets<Q>(call, first, count);
  Vec by_lane[kLanes];
  for (int i = 0; i < count; ++i) {
    const float top = sums.largest[i];
    const int64_t lag = LagOfTargets(call, first + i);
    by_lane[i] = LineOf(call, first + i).Sum([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return Weighted(Load<Q>(targets, at - lag, lanes), Load<T>(logits, at, lanes) - top);
    });
  }
  sums.expected = SumOfEach(by_lane, count);
  Finish(call, first, count, sums);
}

template <class T, class Q>
__attribute__((noinline)) void SoftRows(const CrossEntropyBackward& call, int64_t first,
                                        int count) {
  const void *const logits = call.logits, *const targets = call.targets;
  const Vec masses = SumTargets<Q>(call, first, count);
  for (int i = 0; i < count; ++i) {
    const int64_t row = first + i;
    if (FillUnlessClass<T>(call, row)) continue;
    const LogSumExp saved = call.saved[row];
    const int64_t lag = LagOfTargets(call, row);
    const float dloss = call.dloss[row],
                on_p = masses[i] * dloss + (call.dlse ? call.dlse[row] : 0);
    LineOf(call, row).Write<T>(call.dlogits, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      const Vec log_p = Load<T>(logits, at, lanes) - saved.largest - saved.log_sum;
      return ExpOfNegative(log_p) * on_p - Load<Q>(targets, at - lag, lanes) * dloss;
    });
  }
}

// The columns of `block` are the rows from `first` on.
template <class T, class Q>
__attribute__((noinline)) void SoftBlock(const CrossEntropyForward& call, const Columns block,
                                         int64_t first) {
  const void *const logits = call.logits, *const targets = call.targets;
  PerColumn largest, others, masses, expected;
  SumExponentials<T>(block, logits, largest, others);
  const int64_t lag = LagOfTargets(call, first);
  const auto target = [&](Place p) JAXLSTM_LAMBDA { return Load<Q>(targets, p.at - lag, p.lanes); };
  SumTargets<Q>(block, targets, lag, masses);
  block.Sum(expected, [&](Place p) JAXLSTM_LAMBDA {
    return Weighted(target(p), Load<T>(logits, p.at, p.lanes) - largest[p.vector]);
  });
  for (int v = 0; v < block.vectors(); ++v) {
    Finish(call, first + v * kLanes, RowsIn(call, block, first, v),
           {largest[v], others[v], expected[v], masses[v]});
  }
}

template <class T, class Q>
__attribute__((noinline)) void SoftBlock(const CrossEntropyBackward& call, const Columns block,
                                         int64_t first) {
  const void *const logits = call.logits, *const targets = call.targets;
  const SavedColumns rows(call, block, first);
  const int64_t lag = LagOfTargets(call, first);
  const auto target = [&](Place p) JAXLSTM_LAMBDA { return Load<Q>(targets, p.at - lag, p.lanes); };
  PerColumn masses;
  SumTargets<Q>(block, targets, lag, masses);
  block.Write<T>(call.dlogits, [&](Place p) JAXLSTM_LAMBDA {
    const int v = p.vector;
    const Vec probability = ExpOfNegative(rows.LogP(Load<T>(logits, p.at, p.lanes), v));
    const Vec slope = probability * masses[v] - target(p);
    return rows.labels.Apply(v, slope * rows.dloss[v] + probability * rows.dlse[v]);
  });
}

}  // namespace
}  // namespace jaxlstm::simd
