// Cross-entropy with integer labels.
#pragma once

#include "cpu/simd/rows/columns.h"
#include "cpu/simd/rows/kernels.h"
#include "cpu/simd/rows/lines.h"

namespace jaxlstm::simd {
namespace {

// The labels of `count` rows, one to a lane.
class Labels {
 public:
  Labels(const CrossEntropySetup& call, int64_t first, int64_t count) : width_(call.width) {
    for (int64_t row = 0; row < count; row += kLanes) {
      labels_[row / kLanes] = (Ints)Load(call.labels, first + row, LanesUpTo(row, count));
    }
  }

  JAXLSTM_INLINE Ints AreAt(Place place) const {
    return labels_[place.vector] == static_cast<int32_t>(place.entry);
  }

  JAXLSTM_INLINE Ints AreClasses(int vector) const { return (Bits)labels_[vector] < width_; }

  // `value` where the label is a class, 0 where it is ignored, and otherwise NaN.
  JAXLSTM_INLINE Vec Apply(int vector, Vec value) const {
    const Vec otherwise = labels_[vector] == kIgnoredLabel ? Vec{} : Splat(__builtin_nanf(""));
    return AreClasses(vector) ? value : otherwise;
  }

 private:
  const uint32_t width_;
  Ints labels_[kNarrowRows / kLanes];
};

JAXLSTM_INLINE bool IsClass(const CrossEntropySetup& call, int32_t label) {
  return label >= 0 && label < call.width;
}

// Writes the results of up to a vector of rows. `expected` is the mean, under the smoothed target,
// of the logits less the largest.
void Finish(const CrossEntropyForward& call, int64_t first, int count, Vec largest, Vec others,
            Vec expected) {
  const Labels labels(call, first, count);
  const Vec top = labels.AreClasses(0) ? largest : Vec{};
  const Vec log_sum = labels.AreClasses(0) ? Log1p(others) : Vec{};
  Store(labels.Apply(0, log_sum - expected), call.loss, first, count);
  for (int i = 0; i < count; ++i) call.saved[first + i] = {top[i], log_sum[i]};
}

template <class T>
void WideRows(const CrossEntropyForward& call, int64_t first, int count) {
  const void* const logits = call.logits;
  const int32_t* const labels = call.labels + first;
  const auto line_of = [&](int i) {  // a row with no class is not read
    return Line<false>{(first + i) * call.width, IsClass(call, labels[i]) ? call.width : 0,
                       nullptr};
  };
  Vec by_lane[kLanes];
  for (int i = 0; i < count; ++i) {
    const Line<false> line = line_of(i);
    by_lane[i] = line.Largest([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return line.Keep(Load<T>(logits, at, lanes), at, lanes, -kInfinity);
    });
  }
  const Vec largest = LargestOfEach(by_lane, count);
  const float spread = call.smoothing / call.width;
  SumsOfOthers others;
  for (int i = 0; i < count; ++i) {
    const Line<false> line = line_of(i);
    const auto shifted = [&](float beyond) {
      return [=, top = largest[i]](int64_t at, int lanes) JAXLSTM_LAMBDA {
        return line.Keep(Load<T>(logits, at, lanes) - top, at, lanes, beyond);
      };
    };
    others.AddRow(line, shifted(-kInfinity), [&](int64_t at, Vec) JAXLSTM_LAMBDA {
      Prefetch<T>(logits, at + count * line.width);
    });
    // A term whose weight is 0 is left out, since it may be infinite.
    by_lane[i] = Vec{};
    if (call.smoothing < 1 && line.width > 0) {
      by_lane[i] = (1 - call.smoothing) * shifted(0)(line.start + labels[i], 1);
    }
    if (call.smoothing > 0) {  // each term is weighted first, or their sum could overflow
      by_lane[i] += line.Sum([&](int64_t at, int lanes)
                                 JAXLSTM_LAMBDA { return shifted(0)(at, lanes) * spread; });
    }
  }
  Finish(call, first, count, largest, others.Result(), SumOfEach(by_lane, count));
}

template <class T>
void WideRows(const CrossEntropyBackward& call, int64_t first, int count) {
  const void* const logits = call.logits;
  void* const dlogits = call.dlogits;
  const float spread = call.smoothing / call.width;
  // At the label, p - 1 would cancel in a confident row.
  Vec at_labels{};
  for (int i = 0; i < count; ++i) {
    const int64_t row = first + i;
    if (!IsClass(call, call.labels[row])) continue;
    const float logit = Load<T>(logits, row * call.width + call.labels[row], 1)[0];
    at_labels[i] = logit - call.saved[row].largest - call.saved[row].log_sum;
  }
  at_labels = Expm1OfNegative(at_labels) + (call.smoothing - spread);
  for (int i = 0; i < count; ++i) {
    const int64_t row = first + i;
    const Line<false> line{row * call.width, call.width, nullptr};
    const int32_t label = call.labels[row];
    if (!IsClass(call, label)) {
      const Vec fill = Splat(label == kIgnoredLabel ? 0 : __builtin_nanf(""));
      line.Write<T>(dlogits, [&](int64_t, int) { return fill; });
      continue;
    }
    const LogSumExp saved = call.saved[row];
    const float dloss = call.dloss[row];
    line.Write<T>(dlogits, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      const Vec log_p = Load<T>(logits, at, lanes) - saved.largest - saved.log_sum;
      return (ExpOfNegative(log_p) - spread) * dloss;
    });
    Store<T>(Splat(at_labels[i] * dloss), dlogits, line.start + label, 1);
  }
}

void NarrowRows(const CrossEntropyForward& call, int64_t first, int64_t count) {
  TransposedRows logits(first, count, call.width);
  logits.Read(call.type, call.logits);
  const Columns block = logits.AsColumns();
  const Labels labels(call, first, count);
  const float spread = call.smoothing / call.width, on_label = 1 - call.smoothing + spread;
  PerColumn largest, others, expected;
  const auto shifted = [&](Place p)
                           JAXLSTM_LAMBDA { return Load(logits.data(), p.at) - largest[p.vector]; };
  block.Largest(largest, [&](Place p) JAXLSTM_LAMBDA { return Load(logits.data(), p.at); });
  block.SumOfOthers(others, shifted, [](Place, Vec) JAXLSTM_LAMBDA {});
  block.Sum(expected, [&](Place p) JAXLSTM_LAMBDA {
    // A term whose weight is 0 is left out, since it may be infinite.
    return labels.AreAt(p) ? shifted(p) * on_label : spread > 0 ? shifted(p) * spread : Vec{};
  });
  for (int v = 0; v < block.vectors(); ++v) {
    const int64_t row = first + v * kLanes;
    Finish(call, row, LanesUpTo(row, first + count), largest[v], others[v], expected[v]);
  }
}

void NarrowRows(const CrossEntropyBackward& call, int64_t first, int64_t count) {
  TransposedRows values(first, count, call.width);
  values.Read(call.type, call.logits);
  const Labels labels(call, first, count);
  float largest[kNarrowRows] = {}, log_sum[kNarrowRows] = {}, dloss[kNarrowRows] = {};
  for (int64_t row = 0; row < count; ++row) {
    largest[row] = call.saved[first + row].largest;
    log_sum[row] = call.saved[first + row].log_sum;
    dloss[row] = call.dloss[first + row];
  }
  const float smoothing = call.smoothing, spread = smoothing / call.width;
  values.AsColumns().Write<F32>(values.data(), [&](Place p) JAXLSTM_LAMBDA {
    const int row = p.vector * kLanes;
    const Vec log_p = Load(values.data(), p.at) - Load(largest, row) - Load(log_sum, row);
    // At the label, p - 1 would cancel in a confident row.
    const Vec slope = labels.AreAt(p) ? Expm1OfNegative(log_p) + (smoothing - spread)
                                      : ExpOfNegative(log_p) - spread;
    return labels.Apply(p.vector, slope * Load(dloss, row));
  });
  values.Write(call.type, call.dlogits);
}

template <class Call>
void CrossEntropyRows(const Call& call, int64_t begin, int64_t end) {
  if (call.width <= kWidestNarrowRow) {
    for (int64_t row = begin; row < end; row += kNarrowRows) {
      NarrowRows(call, row, Least(kNarrowRows, end - row));
    }
    return;
  }
  WithType(call.type, [&](auto type) {
    const int64_t together = RowsTogether(call.width);
    for (int64_t row = begin; row < end; row += together) {
      WideRows<decltype(type)>(call, row, Least(together, end - row));
    }
  });
}

}  // namespace
}  // namespace jaxlstm::simd
