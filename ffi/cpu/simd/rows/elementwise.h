// Applies one of functions.h to part of an array.
#pragma once

#include "cpu/simd/isa/functions.h"
#include "cpu/simd/rows/kernels.h"
#include "cpu/simd/rows/lines.h"

namespace jaxlstm::simd {
namespace {

template <class T, class Apply>
void MapFloats(const void* x, void* y, int64_t begin, int64_t end, Apply apply) {
  const Line<false> line{begin, end - begin, nullptr};
  line.Write<T>(y,
                [=](int64_t at, int lanes) JAXLSTM_LAMBDA { return apply(Load<T>(x, at, lanes)); });
}

template <class Apply>
void Map(const Elementwise& call, int64_t begin, int64_t end, Apply apply) {
  if (call.f64) {  // each double moves as two floats
    const auto on_bits = [apply](Vec bits) JAXLSTM_LAMBDA { return (Vec)apply((Doubles)bits); };
    return MapFloats<F32>(call.x, call.y, 2 * begin, 2 * end, on_bits);
  }
  WithType(call.type,
           [&](auto type) { MapFloats<decltype(type)>(call.x, call.y, begin, end, apply); });
}

void ApplyElementwise(const Elementwise& call, int64_t begin, int64_t end) {
  switch (call.function) {
    case Function::kExp:
      return Map(call, begin, end, [](auto x) JAXLSTM_LAMBDA { return Exp(x); });
    case Function::kLog:
      return Map(call, begin, end, [](auto x) JAXLSTM_LAMBDA { return Log(x); });
    case Function::kErf:
      return Map(call, begin, end, [](auto x) JAXLSTM_LAMBDA { return Erf(x); });
    case Function::kTanh:
      return Map(call, begin, end, [](auto x) JAXLSTM_LAMBDA { return Tanh(x); });
    case Function::kSigmoid:
      return Map(call, begin, end, [](auto x) JAXLSTM_LAMBDA { return Sigmoid(x); });
  }
}

}  // namespace
}  // namespace jaxlstm::simd
