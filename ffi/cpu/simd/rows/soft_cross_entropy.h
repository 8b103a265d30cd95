// Cross-entropy with a target for every class. T is the logits' type, and Q the targets'.
#pragma once

#include "cpu/simd/rows/labels.h"

namespace jaxlstm::simd {
namespace {

template <class T, class Q>
void SoftRows(const CrossEntropyForward& call, int64_t first, int count) {
  const void *const logits = call.logits, *const targets = call.targets;
  const Vec largest = LargestOfRows<T>(call, first, count);
  SumsOfOthers others;
  Vec masses[kLanes], expected[kLanes];
  for (int i = 0; i < count; ++i) {
    const Line<false> line = LineOf(call, first + i);
    const auto shifted = [&, top = largest[i]](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return line.Keep(Load<T>(logits, at, lanes) - top, at, lanes, -kInfinity);
    };
    others.AddRow(line, shifted, [&](int64_t at, Vec) JAXLSTM_LAMBDA {
      Prefetch<Q>(targets, at);
      Prefetch<T>(logits, at + count * line.width);
    });
    const auto target = [&](int64_t at, int lanes)
                            JAXLSTM_LAMBDA { return Load<Q>(targets, at, lanes); };
    masses[i] = line.Sum(target);
    expected[i] = line.Sum([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return Weighted(target(at, lanes), shifted(at, lanes));
    });
  }
  Finish(call, first, count,
         {largest, others.Result(), SumOfEach(expected, count), SumOfEach(masses, count)});
}

template <class T, class Q>
void SoftRows(const CrossEntropyBackward& call, int64_t first, int count) {
  const void *const logits = call.logits, *const targets = call.targets;
  const auto target = [&](int64_t at, int lanes)
                          JAXLSTM_LAMBDA { return Load<Q>(targets, at, lanes); };
  Vec by_lane[kLanes];
  for (int i = 0; i < count; ++i) by_lane[i] = LineOf(call, first + i).Sum(target);
  const Vec masses = SumOfEach(by_lane, count);
  for (int i = 0; i < count; ++i) {
    const int64_t row = first + i;
    if (FillUnlessClass<T>(call, row)) continue;
    const LogSumExp saved = call.saved[row];
    const float dloss = call.dloss[row],
                on_p = masses[i] * dloss + (call.dlse ? call.dlse[row] : 0);
    LineOf(call, row).Write<T>(call.dlogits, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      const Vec log_p = Load<T>(logits, at, lanes) - saved.largest - saved.log_sum;
      return ExpOfNegative(log_p) * on_p - target(at, lanes) * dloss;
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
  const auto target = [&](Place p) JAXLSTM_LAMBDA { return Load<Q>(targets, p.at, p.lanes); };
  block.Sum(masses, target);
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
  const auto target = [&](Place p) JAXLSTM_LAMBDA { return Load<Q>(targets, p.at, p.lanes); };
  PerColumn masses;
  block.Sum(masses, target);
  block.Write<T>(call.dlogits, [&](Place p) JAXLSTM_LAMBDA {
    const int v = p.vector;
    const Vec probability = ExpOfNegative(rows.LogP(Load<T>(logits, p.at, p.lanes), v));
    const Vec slope = probability * masses[v] - target(p);
    return rows.labels.Apply(v, slope * rows.dloss[v] + probability * rows.dlse[v]);
  });
}

}  // namespace
}  // namespace jaxlstm::simd
