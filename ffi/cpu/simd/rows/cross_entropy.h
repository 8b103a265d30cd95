// Cross-entropy with integer labels, and the choice of a kernel for any cross-entropy.
#pragma once

#include <type_traits>

#include "cpu/simd/rows/labels.h"
#include "cpu/simd/rows/soft_cross_entropy.h"

namespace jaxlstm::simd {
namespace {

template <class T>
__attribute__((noinline)) void LabelRows(const CrossEntropyForward& call, int64_t first,
                                         int count) {
  const void* const logits = call.logits;
  const float spread = call.smoothing / call.width;
  RowSums sums = SumExponentials<T>(call, first, count);
  Vec by_lane[kLanes];
  for (int i = 0; i < count; ++i) {
    const Line<false> line = LineOf(call, first + i);
    const auto shifted = [&, top = sums.largest[i]](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return line.Keep(Load<T>(logits, at, lanes) - top, at, lanes, 0);
    };
    // A term whose weight is 0 is left out, since it may be infinite.
    by_lane[i] = Vec{};
    if (call.smoothing < 1 && line.width > 0) {
      by_lane[i] = (1 - call.smoothing) * shifted(line.start + call.labels[first + i], 1);
    }
    if (call.smoothing > 0) {  // each term is weighted first, or their sum could overflow
      by_lane[i] += line.Sum([&](int64_t at, int lanes)
                                 JAXLSTM_LAMBDA { return shifted(at, lanes) * spread; });
    }
  }
  sums.expected = SumOfEach(by_lane, count), sums.mass = Splat(1);
  Finish(call, first, count, sums);
}

template <class T>
__attribute__((noinline)) void LabelRows(const CrossEntropyBackward& call, int64_t first,
                                         int count) {
  const void* const logits = call.logits;
  void* const dlogits = call.dlogits;
  const float spread = call.smoothing / call.width;
  // At the label, p - 1 would cancel if p is close to 1.
  Vec log_ps{};
  for (int i = 0; i < count; ++i) {
    const int64_t row = first + i;
    if (!IsClass(call, call.labels[row])) continue;
    const float logit = Load<T>(logits, row * call.width + call.labels[row], 1)[0];
    log_ps[i] = logit - call.saved[row].largest - call.saved[row].log_sum;
  }
  const Vec dloss = Load(call.dloss, first, count);
  const Vec dlse = call.dlse ? Load(call.dlse, first, count) : Vec{};
  const Vec at_labels =
      (Expm1OfNegative(log_ps) + (call.smoothing - spread)) * dloss + ExpOfNegative(log_ps) * dlse;
  for (int i = 0; i < count; ++i) {
    const int64_t row = first + i;
    if (FillUnlessClass<T>(call, row)) continue;
    const Line<false> line = LineOf(call, row);
    const LogSumExp saved = call.saved[row];
    const float on_p = dloss[i] + dlse[i], less = spread * dloss[i];
    line.Write<T>(dlogits, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      const Vec log_p = Load<T>(logits, at, lanes) - saved.largest - saved.log_sum;
      return ExpOfNegative(log_p) * on_p - less;
    });
    Store<T>(Splat(at_labels[i]), dlogits, line.start + call.labels[row], 1);
  }
}

// The columns of `block` are the rows from `first` on.
template <class T>
__attribute__((noinline)) void LabelBlock(const CrossEntropyForward& call, const Columns block,
                                          int64_t first) {
  const void* const logits = call.logits;
  const Labels labels(call, block, first);
  const float spread = call.smoothing / call.width, on_label = 1 - call.smoothing + spread;
  PerColumn largest, others, expected;
  SumExponentials<T>(block, logits, largest, others);
  block.Sum(expected, [&](Place p) JAXLSTM_LAMBDA {
    const Vec shifted = Load<T>(logits, p.at, p.lanes) - largest[p.vector];
    // A term whose weight is 0 is left out, since it may be infinite.
    return labels.AreAt(p) ? shifted * on_label : spread > 0 ? shifted * spread : Vec{};
  });
  for (int v = 0; v < block.vectors(); ++v) {
    Finish(call, first + v * kLanes, RowsIn(call, block, first, v),
           {largest[v], others[v], expected[v], Splat(1)});
  }
}

template <class T>
__attribute__((noinline)) void LabelBlock(const CrossEntropyBackward& call, const Columns block,
                                          int64_t first) {
  const void* const logits = call.logits;
  const SavedColumns rows(call, block, first);
  const float smoothing = call.smoothing, spread = smoothing / call.width;
  block.Write<T>(call.dlogits, [&](Place p) JAXLSTM_LAMBDA {
    const int v = p.vector;
    const Vec log_p = rows.LogP(Load<T>(logits, p.at, p.lanes), v);
    const Vec probability = ExpOfNegative(log_p);
    // At the label, p - 1 would cancel if p is close to 1.
    const Vec slope =
        rows.labels.AreAt(p) ? Expm1OfNegative(log_p) + (smoothing - spread) : probability - spread;
    return rows.labels.Apply(v, slope * rows.dloss[v] + probability * rows.dlse[v]);
  });
}

// Calls `body` with the storage types of the logits and of the targets.
template <class Body>
JAXLSTM_INLINE void WithTypes(const CrossEntropySetup& call, Body body) {
  WithType(call.type, [&](auto type) JAXLSTM_LAMBDA {
    call.target_type == Type::kF32 ? body(type, F32{}) : body(type, type);
  });
}

template <class T, class Q, class Call>
JAXLSTM_INLINE void AnyBlock(const Call& call, const Columns& block, int64_t first) {
  call.targets ? SoftBlock<T, Q>(call, block, first) : LabelBlock<T>(call, block, first);
}

// Works in place on transposed copies of `count` rows.
template <class Call>
void NarrowRows(const Call& call, int64_t first, int64_t count) {
  constexpr bool kIsBackward = std::is_same_v<Call, CrossEntropyBackward>;
  TransposedRows values(first, count, call.width), targets(first, count, call.width);
  Call copied = call;
  copied.rows = first + count;
  values.Read(call.type, call.logits);
  copied.logits = values.data();
  if (call.targets) {
    if (call.sharers == 1) {
      targets.Read(call.target_type, call.targets);
    } else {
      targets.ReadApart(call.target_type, call.targets, [&](int64_t i) {
        return (first + i) * call.width - LagOfTargets(call, first + i);
      });
    }
    copied.targets = targets.data(), copied.sharers = 1;
  }
  if constexpr (kIsBackward) copied.dlogits = values.data();
  AnyBlock<F32, F32>(copied, values.AsColumns(), first);
  if constexpr (kIsBackward) values.Write(call.type, call.dlogits);
}

template <class Call>
void CrossEntropyRows(const Call& call, int64_t begin, int64_t end) {
  if (call.inner == 1 && call.width <= kWidestNarrowRow) {
    for (int64_t row = begin; row < end; row += kNarrowRows) {
      NarrowRows(call, row, Least(kNarrowRows, end - row));
    }
    return;
  }
  WithTypes(call, [&](auto type, auto target_type) {
    using T = decltype(type);
    using Q = decltype(target_type);
    const int64_t inner = call.inner, together = RowsTogether(call.width);
    for (int64_t row = begin, count; row < end; row += count) {
      if (inner == 1) {
        count = Least(together, end - row);
        call.targets ? SoftRows<T, Q>(call, row, count) : LabelRows<T>(call, row, count);
      } else {
        const int64_t column = row % inner, start = (row - column) * call.width + column;
        count = Least<int64_t>(kMostColumnVectors * kLanes, Least(end - row, inner - column));
        AnyBlock<T, Q>(call, {start, call.width, inner, count, nullptr}, row);
      }
    }
  });
}

}  // namespace
}  // namespace jaxlstm::simd
