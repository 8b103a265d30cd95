// Applies one of functions.h to part of an array.
#pragma once

#include "cpu/simd/functions.h"
#include "cpu/simd/kernels.h"

namespace jaxlstm::simd {
namespace {

template <class T, class Apply>
void MapFloats(const void* x, void* y, int64_t begin, int64_t end, Apply apply) {
  for (int64_t at = begin; at < end; at += kLanes) {
    const int lanes = LanesUpTo(at, end);
    Store<T>(apply(Load<T>(x, at, lanes)), y, at, lanes);
  }
}

template <class Apply>
void Map(const Elementwise& call, int64_t begin, int64_t end, Apply apply) {
  if (call.f64) {  // each double moves as two floats
    const auto on_bits = [apply](Vec bits) { return (Vec)apply((Doubles)bits); };
    return MapFloats<F32>(call.x, call.y, 2 * begin, 2 * end, on_bits);
  }
  WithType(call.type,
           [&](auto type) { MapFloats<decltype(type)>(call.x, call.y, begin, end, apply); });
}

void ApplyElementwise(const Elementwise& call, int64_t begin, int64_t end) {
  switch (call.function) {
    case Function::kExp:
      return Map(call, begin, end, [](auto x) { return Exp(x); });
    case Function::kLog:
      return Map(call, begin, end, [](auto x) { return Log(x); });
    case Function::kErf:
      return Map(call, begin, end, [](auto x) { return Erf(x); });
    case Function::kTanh:
      return Map(call, begin, end, [](auto x) { return Tanh(x); });
    case Function::kSigmoid:
      return Map(call, begin, end, [](auto x) { return Sigmoid(x); });
  }
}

}  // namespace
}  // namespace jaxlstm::simd
