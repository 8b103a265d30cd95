// The two kinds of `Math` that the CUDA engines give a cell. core/cells/cell.h says what that is.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/cells/activations.h"
#include "cuda/kernels/numbers.h"

namespace jaxlstm::cuda {

// The general engine's, which is good to a few ulps of float32.
struct ExactMath {
  using V = float;
  static __device__ V All(float x) { return x; }
  static __device__ V Abs(V x) { return fabsf(x); }
  static __device__ V Exp(V x) { return expf(x); }
  static __device__ V Sigmoid(V x) { return 1 / (1 + expf(-x)); }
  static __device__ V Tanh(V x) { return tanhf(x); }
  static __device__ V Log1p(V x) { return log1pf(x); }
  static __device__ V Expm1OfNegative(V x) { return expm1f(x); }
  // A call, or each kernel would hold every activation many times over.
  static __device__ __attribute__((noinline)) Activated<ExactMath> Apply(Activation which, V x) {
    return Evaluate<ExactMath>(which, x);
  }
};

// The fast engine's, whose errors are well below the rounding of `Arithmetic`.
template <class Arithmetic>
struct FastMath {
  using V = float;

  // It is never made from RoughTanh, whose error would swamp 1 - f for a forget gate near 1.
  static __device__ V Sigmoid(V x) { return Reciprocal(1 + Exp2(-kLog2OfE * x)); }

  static __device__ V Tanh(V x) {
    if constexpr (std::is_same_v<Arithmetic, BF16>) return RoughTanh(x);
    // The difference cancels near 0, where two terms of the series are enough.
    const V away_from_zero = 1 - 2 * Reciprocal(1 + Exp2(2 * kLog2OfE * x));
    const V near_zero = x * (1 - x * x * (1.f / 3));
    return fabsf(x) < 0.0625f ? near_zero : away_from_zero;
  }

 private:
  static constexpr float kLog2OfE = 1.44269504f;
};

}  // namespace jaxlstm::cuda
