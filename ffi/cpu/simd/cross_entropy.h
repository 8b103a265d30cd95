// Cross-entropy with integer labels.
#pragma once

#include "cpu/simd/columns.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/lines.h"

namespace jaxlstm::simd {
namespace {

template <class T>
void OneRow(const CrossEntropyForward& call, int64_t row) {
  const Line<false> line{row * call.width, call.width, nullptr};
  const int32_t label = call.labels[row];
  if (label < 0 || label >= call.width) {
    call.loss[row] = label == kIgnoredLabel ? 0 : __builtin_nanf("");
    call.saved[row] = {0, 0};
    return;
  }
  const void* const logits = call.logits;
  const Vec largest = line.Largest([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
    return line.Keep(Load<T>(logits, at, lanes), at, lanes, -kInfinity);
  });
  const auto shifted = [&](float beyond) {
    return [=](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return line.Keep(Load<T>(logits, at, lanes) - largest, at, lanes, beyond);
    };
  };
  const float log_sum =
      Log1p(line.SumOfOthers(shifted(-kInfinity), [&](int64_t at, Vec) JAXLSTM_LAMBDA {
        Prefetch<T>(logits, at + line.width);
      }))[0];
  // A term whose weight is 0 is left out, since it may be infinite.
  float loss = log_sum;
  if (call.smoothing < 1) loss -= (1 - call.smoothing) * shifted(0)(line.start + label, 1)[0];
  if (call.smoothing > 0) {  // each term is weighted first, or their sum could overflow
    const float spread = call.smoothing / call.width;
    loss -= line.Sum([&](int64_t at, int lanes)
                         JAXLSTM_LAMBDA { return shifted(0)(at, lanes) * spread; })[0];
  }
  call.loss[row] = loss;
  call.saved[row] = {largest[0], log_sum};
}

template <class T>
void OneRow(const CrossEntropyBackward& call, int64_t row) {
  const Line<false> line{row * call.width, call.width, nullptr};
  const int32_t label = call.labels[row];
  void* const dlogits = call.dlogits;
  if (label < 0 || label >= call.width) {
    const Vec fill = Splat(label == kIgnoredLabel ? 0 : __builtin_nanf(""));
    return line.Write<T>(dlogits, [&](int64_t, int) { return fill; });
  }
  const void* const logits = call.logits;
  const LogSumExp saved = call.saved[row];
  const float dloss = call.dloss[row], spread = call.smoothing / call.width;
  const auto log_p = [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
    return Load<T>(logits, at, lanes) - saved.largest - saved.log_sum;
  };
  line.Write<T>(dlogits, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
    return (ExpOfNegative(log_p(at, lanes)) - spread) * dloss;
  });
  // p - 1 would cancel in a confident row.
  const Vec at_label = Expm1OfNegative(log_p(line.start + label, 1)) + (call.smoothing - spread);
  Store<T>(at_label * dloss, dlogits, line.start + label, 1);
}

// The labels of `count` narrow rows, one to a lane.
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
  block.SumOfOthers(others, shifted);
  block.Sum(expected, [&](Place p) JAXLSTM_LAMBDA {
    // A term whose weight is 0 is left out, since it may be infinite.
    return labels.AreAt(p) ? shifted(p) * on_label : spread > 0 ? shifted(p) * spread : Vec{};
  });
  for (int v = 0; v < block.vectors(); ++v) {
    const int64_t row = first + v * kLanes;
    const int lanes = LanesUpTo(row, first + count);
    const Vec top = labels.AreClasses(v) ? largest[v] : Vec{};
    const Vec log_sum = labels.AreClasses(v) ? Log1p(others[v]) : Vec{};
    Store(labels.Apply(v, log_sum - expected[v]), call.loss, row, lanes);
    for (int l = 0; l < lanes; ++l) call.saved[row + l] = {top[l], log_sum[l]};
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
  if (call.width > 0 && call.width <= kWidestNarrowRow) {
    for (int64_t row = begin; row < end; row += kNarrowRows) {
      NarrowRows(call, row, Least(kNarrowRows, end - row));
    }
    return;
  }
  WithType(call.type, [&](auto type) {
    for (int64_t row = begin; row < end; ++row) OneRow<decltype(type)>(call, row);
  });
}

}  // namespace
}  // namespace jaxlstm::simd
