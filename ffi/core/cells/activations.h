// The activation functions that a call may name, each with its slope, for the CPU and for CUDA.
// jaxlstm/_recurrence/activations.py defines them, and cell.h says what `Math` is.
#pragma once

#ifdef __CUDACC__
#define JAXLSTM_CELL __device__ __forceinline__
#else
#define JAXLSTM_CELL inline __attribute__((always_inline))
#endif

namespace jaxlstm {

struct Activation {
  enum Kind {
    kSigmoid,
    kTanh,
    kRelu,
    kAffine,
    kLeakyRelu,
    kThresholdedRelu,
    kScaledTanh,
    kHardSigmoid,
    kElu,
    kSoftsign,
    kSoftplus,
  } kind;
  float alpha, beta;
};

template <class Math>
struct Activated {
  typename Math::V value, slope;
};

// Every comparison is written so that NaN stays NaN.
template <class Math, class V = typename Math::V>
JAXLSTM_CELL Activated<Math> Evaluate(Activation activation, V x) {
  const V zero{}, one = Math::All(1);
  const V a = Math::All(activation.alpha), b = Math::All(activation.beta);
  switch (activation.kind) {
    case Activation::kSigmoid: {
      const V y = Math::Sigmoid(x);
      return {y, y * (1 - y)};
    }
    case Activation::kTanh: {
      const V y = Math::Tanh(x);
      return {y, 1 - y * y};
    }
    case Activation::kRelu:
      return {x <= 0 ? zero : x, x <= 0 ? zero : one};
    case Activation::kAffine:
      return {a * x + b, a};
    case Activation::kLeakyRelu:
      return {x < 0 ? a * x : x, x < 0 ? a : one};
    case Activation::kThresholdedRelu:
      return {x <= a ? zero : x, x <= a ? zero : one};
    case Activation::kScaledTanh: {
      const V y = Math::Tanh(b * x);
      return {a * y, a * b * (1 - y * y)};
    }
    case Activation::kHardSigmoid: {
      const V y = a * x + b;
      return {y <= 0 ? zero : y >= 1 ? one : y, y <= 0 ? zero : y >= 1 ? zero : a};
    }
    case Activation::kElu: {
      const V below = a * Math::Expm1OfNegative(-Math::Abs(x));
      return {x > 0 ? x : below, x > 0 ? one : below + a};
    }
    case Activation::kSoftsign: {
      const V scale = 1 / (1 + Math::Abs(x));
      return {x * scale, scale * scale};
    }
    case Activation::kSoftplus:
      break;
  }
  return {(x <= 0 ? zero : x) + Math::Log1p(Math::Exp(-Math::Abs(x))), Math::Sigmoid(x)};
}

}  // namespace jaxlstm
