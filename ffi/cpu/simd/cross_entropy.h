// Cross-entropy with integer labels.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/lines.h"

namespace jaxlstm::simd {
namespace {

template <class T>
void OneRow(const CrossEntropyForward& call, int64_t row) {
  const Line<false> line{row * call.width, call.width, 1, kLanes, nullptr};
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
  if (call.smoothing > 0) loss -= call.smoothing / call.width * line.Sum(shifted(0))[0];
  call.loss[row] = loss;
  call.saved[row] = {largest[0], log_sum};
}

template <class T>
void OneRow(const CrossEntropyBackward& call, int64_t row) {
  const Line<false> line{row * call.width, call.width, 1, kLanes, nullptr};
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

template <class Call>
void CrossEntropyRows(const Call& call, int64_t begin, int64_t end) {
  WithType(call.type, [&](auto type) {
    for (int64_t row = begin; row < end; ++row) OneRow<decltype(type)>(call, row);
  });
}

}  // namespace
}  // namespace jaxlstm::simd
