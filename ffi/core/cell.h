// The general cell, with peepholes, clipping and any activations, for the CPU and for CUDA.
// jaxlstm/_lstm/cell.py is its definition.
//
// `Math` has a type V, a float or a vector of them, and a function Activate(activation, x) that
// returns Evaluate<Math>(activation, x) without being inlined. It also has All, Abs, Exp, Sigmoid,
// Tanh, Log1p and Expm1OfNegative.
#pragma once

#ifdef __CUDACC__
#define JAXLSTM_CELL __device__ __forceinline__
#else
#define JAXLSTM_CELL inline __attribute__((always_inline))
#endif

namespace jaxlstm {

constexpr int kGates = 4;      // i, f, g, o
constexpr int kPeepholes = 3;  // i, f, o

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

struct CellOptions {
  bool general;  // false for the standard cell, which has code of its own and ignores the rest
  bool peepholes;
  float clip;  // infinite if there is none
  Activation gate, candidate, output;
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

// One step of one cell, from pre-activations that lack the peepholes' part.
template <class Math, class V = typename Math::V>
class GeneralCell {
 public:
  JAXLSTM_CELL GeneralCell(const CellOptions& options, const V (&z)[kGates], V old_c,
                           const V (&peephole)[kPeepholes])
      : peephole_(peephole), has_peepholes_(options.peepholes), old_c_(old_c) {
    i_ = Math::Activate(options.gate, Peep(z[0], 0, old_c));
    f_ = Math::Activate(options.gate, Peep(z[1], 1, old_c));
    g_ = Math::Activate(options.candidate, z[2]);
    const V raw = f_.value * old_c + i_.value * g_.value, clip = Math::All(options.clip);
    excess_ = Math::Abs(raw) - clip;
    c_ = raw > clip ? clip : raw < -clip ? -clip : raw;
    o_ = Math::Activate(options.gate, Peep(z[3], 2, c_));
    squashed_ = Math::Activate(options.output, c_);
  }

  JAXLSTM_CELL V c() const { return c_; }
  JAXLSTM_CELL V h() const { return o_.value * squashed_.value; }

  // From the cotangents of c and h, writes that of z and returns that of the old c.
  JAXLSTM_CELL V Retreat(V dc, V dh, V (&dz)[kGates]) const {
    dz[3] = dh * squashed_.value * o_.slope;
    dc = excess_ > 0 ? V{} : Peep(dc + dh * o_.value * squashed_.slope, 2, dz[3]);
    dz[0] = dc * g_.value * i_.slope;
    dz[1] = dc * old_c_ * f_.slope;
    dz[2] = dc * i_.value * g_.slope;
    return Peep(Peep(dc * f_.value, 0, dz[0]), 1, dz[1]);
  }

 private:
  JAXLSTM_CELL V Peep(V sum, int which, V factor) const {
    return has_peepholes_ ? sum + peephole_[which] * factor : sum;
  }

  const V (&peephole_)[kPeepholes];
  const bool has_peepholes_;
  V old_c_, c_, excess_;
  Activated<Math> i_, f_, g_, o_, squashed_;
};

}  // namespace jaxlstm
