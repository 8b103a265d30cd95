// Elementary functions of vectors of floats or doubles. All keep their relative accuracy near 0,
// reach their limits exactly and pass NaN on. docs/vecmath.md gives their measured errors.
#pragma once

#include "cpu/simd/isa/vector.h"

namespace jaxlstm::simd {
namespace {

typedef double Doubles __attribute__((vector_size(sizeof(Vec))));
typedef uint64_t DoubleBits __attribute__((vector_size(sizeof(Vec))));

// A format's constants. The polynomials are Chebyshev fits, listed from the highest power down:
//   kExp   (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
//   kLog   (2 atanh(s) - 2s) / s^3 in s^2
//   kErf   erf(x) / x - 1 in x^2, for |x| <= 1
//   kErfc  erfc(x) exp(x^2) in 4 / (x + 2) - 1, from 1 to kErfIsOne
template <class V>
struct Format;

template <>
struct Format<Vec> {
  using Real = float;
  using Raw = Bits;
  static constexpr int kDigits = 23, kBias = 127;
  // ln 2 in two parts, the first short enough for any exponent times it to be exact.
  static constexpr Real kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  static constexpr Real kExpIsNormal = -87, kExpIsZero = -105, kExpIsInfinite = 89, kErfIsOne = 4;
  static constexpr Real kExp[] = {0.00139261759f, 0.00836317334f, 0.0416665561f, 0.166665778f,
                                  0.5f};
  static constexpr Real kLog[] = {0.295799494f, 0.399887806f, 0.66666685f};
  static constexpr Real kErf[] = {7.875875063e-5, -0.0008016864287, 0.005189087423, -0.02685421201,
                                  0.1128359472,   -0.3761262667,    0.1283791658};
  static constexpr Real kErfc[] = {-0.0008379754387, -0.006811140131, 0.003732371759, 0.07896830613,
                                   0.2416582015,     0.4271859898,    0.2553956763};
};

template <>
struct Format<Doubles> {
  using Real = double;
  using Raw = DoubleBits;
  static constexpr int kDigits = 52, kBias = 1023;
  static constexpr Real kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;
  static constexpr Real kExpIsNormal = -708, kExpIsZero = -746, kExpIsInfinite = 710, kErfIsOne = 6;
  static constexpr Real kExp[] = {2.5100472505694996e-8,  2.76202015910315488e-7,
                                  2.75572682769056962e-6, 0.0000248015210578682052,
                                  0.00019841269863171556, 0.00138888889173670806,
                                  0.0083333333333300382,  0.0416666666666238205,
                                  0.166666666666666675,   0.500000000000000103};
  static constexpr Real kLog[] = {0.146164496850434059, 0.153317216005560413, 0.181828891252617221,
                                  0.222222111347950799, 0.285714286259754849, 0.399999999998995045,
                                  0.666666666666666969};
  static constexpr Real kErf[] = {
      5.9571761477489114e-11,  -1.13728488567916737e-9,  1.46597752740474358e-8,
      -1.6350312701054695e-7,  1.6461000484121368e-6,    -0.0000149255952668311816,
      0.000120553311116427109, -0.000854832698083378991, 0.00522397762481801447,
      -0.0268661706450767932,  0.112837916709548787,     -0.376126389031837481,
      0.128379167095512574};
  static constexpr Real kErfc[] = {
      -1.13525714772736264e-6,  -1.27256766184022802e-6,   4.01174964732506693e-6,
      -1.30585771222780165e-6,  -0.0000139982837727849769, 0.000027562209161129353,
      0.0000275271755572272473, -0.000174359474002051576,  0.000043555586865754816,
      0.000981976941103864265,  -0.000847143252991950048,  -0.00699746173697157874,
      0.00373289240439783377,   0.078978581015706104,      0.241658194242465846,
      0.427185847413958486,     0.255395676310505745};
};

template <class V>
using Real = typename Format<V>::Real;
template <class V>
using Raw = typename Format<V>::Raw;

constexpr float kInfinity = __builtin_inff();

// Each function here is one long chain of dependent steps, and a core looks too little ahead to
// overlap many. So this computes a few before it uses any, which lets the compiler interleave them.
constexpr int kOverlap = 4;

template <class Compute, class Use>
JAXLSTM_INLINE void Overlap(Compute compute, Use use) {
  decltype(compute(0)) values[kOverlap];
#pragma GCC unroll 4
  for (int i = 0; i < kOverlap; ++i) values[i] = compute(i);
#pragma GCC unroll 4
  for (int i = 0; i < kOverlap; ++i) use(i, values[i]);
}

template <class V>
JAXLSTM_INLINE V All(Real<V> value) {
  return value - V{};
}

// Both give b if either is NaN. GCC would compare and blend where one instruction does it.
template <class V>
JAXLSTM_INLINE V Larger(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (sizeof a[0] == 4) return (V)_mm512_maskz_max_ps(-1, (Vec)a, (Vec)b);
  return (V)_mm512_maskz_max_pd(-1, (Doubles)a, (Doubles)b);
#elif defined(__AVX2__)
  if constexpr (sizeof a[0] == 4) return (V)_mm256_max_ps((Vec)a, (Vec)b);
  return (V)_mm256_max_pd((Doubles)a, (Doubles)b);
#else
  return a > b ? a : b;
#endif
}

template <class V>
JAXLSTM_INLINE V Smaller(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (sizeof a[0] == 4) return (V)_mm512_maskz_min_ps(-1, (Vec)a, (Vec)b);
  return (V)_mm512_maskz_min_pd(-1, (Doubles)a, (Doubles)b);
#elif defined(__AVX2__)
  if constexpr (sizeof a[0] == 4) return (V)_mm256_min_ps((Vec)a, (Vec)b);
  return (V)_mm256_min_pd((Doubles)a, (Doubles)b);
#else
  return a < b ? a : b;
#endif
}

template <class V>
JAXLSTM_INLINE V AtLeast(V x, Real<V> bound) {
  return Larger(All<V>(bound), x);
}

template <class V>
JAXLSTM_INLINE V AtMost(V x, Real<V> bound) {
  return Smaller(All<V>(bound), x);
}

template <class V>
JAXLSTM_INLINE V Abs(V x) {
  return (V)((Raw<V>)x & ~(Raw<V>)All<V>(-0.0));
}

template <class V>
JAXLSTM_INLINE V WithSignOf(V size, V x) {
  return (V)((Raw<V>)Abs(size) | ((Raw<V>)x & (Raw<V>)All<V>(-0.0)));
}

template <class V, int kTerms>
JAXLSTM_INLINE V Polynomial(V x, const Real<V> (&coefficients)[kTerms]) {
  V sum = All<V>(coefficients[0]);
#pragma GCC unroll 20
  for (int i = 1; i < kTerms; ++i) sum = sum * x + coefficients[i];
  return sum;
}

// Adding this rounds to an integer n, and leaves n plus the exponent's bias in the low bits.
template <class V>
constexpr Real<V> kRound = 3 * (1ull << (Format<V>::kDigits - 1)) + Format<V>::kBias;

// 2^n, from n + kRound. It is infinite if n is one more than the largest exponent.
template <class V>
JAXLSTM_INLINE V PowerOfTwo(V shifted) {
  return (V)((Raw<V>)shifted << Format<V>::kDigits);
}

// exp(x) = 2^n (1 + fraction)
template <class V>
struct Reduced {
  V shifted;  // n + kRound
  V fraction;
};

template <class V>
JAXLSTM_INLINE Reduced<V> Reduce(V x) {
  const V shifted = x * Real<V>(1.4426950408889634) + kRound<V>, n = shifted - kRound<V>;
  const V r = x - n * Format<V>::kLn2High - n * Format<V>::kLn2Low;
  return {shifted, r * r * Polynomial(r, Format<V>::kExp) + r};
}

template <class V>
JAXLSTM_INLINE V Exp(V x) {
  const Reduced<V> e = Reduce(AtMost(AtLeast(x, Format<V>::kExpIsZero), Format<V>::kExpIsInfinite));
  // In two halves, so that each is a normal number even when the result is not.
  const V n = e.shifted - kRound<V>, half = n * Real<V>(0.5) + kRound<V>;
  return (1 + e.fraction) * PowerOfTwo(half) * PowerOfTwo(n - (half - kRound<V>)+kRound<V>);
}

// exp(x) for x <= 0, with 0 in place of the smallest results.
template <class V>
JAXLSTM_INLINE V ExpOfNegative(V x) {
  // At the bound, the bits of the exponent are all 0, and so is the scale.
  const Reduced<V> e = Reduce(AtLeast(x, -Format<V>::kBias * Format<V>::kLn2High));
  const V scale = PowerOfTwo(e.shifted);
  return scale * e.fraction + scale;
}

// exp(x) - 1 for x <= 0.
template <class V>
JAXLSTM_INLINE V Expm1OfNegative(V x) {
  const Reduced<V> e = Reduce(AtLeast(x, Format<V>::kExpIsNormal));
  const V scale = PowerOfTwo(e.shifted);
  return scale * e.fraction + (scale - 1);
}

// exp(x) - 1. Past the bound, the 1 makes no difference, and the scale alone might overflow.
JAXLSTM_INLINE Vec Expm1(Vec x) { return x > 40 ? Exp(x) : Expm1OfNegative(AtMost(x, 40.f)); }

// Shorter than Sigmoid, but 0 where the result would be subnormal.
JAXLSTM_INLINE Vec GateSigmoid(Vec x) {
  using F = Format<Vec>;
  const Reduced<Vec> e = Reduce(AtMost(AtLeast(-x, F::kExpIsNormal), F::kExpIsInfinite));
  return 1 / (PowerOfTwo(e.shifted) * (1 + e.fraction) + 1);
}

template <class V>
JAXLSTM_INLINE V Sigmoid(V x) {
  const V e = Exp(-Abs(x));
  return (x < 0 ? e : All<V>(1)) / (1 + e);
}

// With m = exp(-2|x|) - 1, tanh |x| = -m / (2 + m), and nothing cancels.
template <class V>
JAXLSTM_INLINE V Tanh(V x) {
  const V m = Expm1OfNegative(-Abs(x + x));
  return WithSignOf(m / (2 + m), x);
}

// With x = 2^n (1 + f) and s = f / (2 + f), log x = n ln 2 + 2 atanh s, and 2s = f - s f.
template <class V>
JAXLSTM_INLINE V Log(V x) {
  using F = Format<V>;
  constexpr Real<V> kUnit = 1ull << F::kDigits;
  const auto subnormal = x < PowerOfTwo(All<V>(kRound<V> + 1 - F::kBias));
  // The offset moves the boundary between exponents from 1 to the square root of a half.
  const Raw<V> root = (Raw<V>)All<V>(0.7071067811865476);
  const Raw<V> moved = (Raw<V>)(subnormal ? x * kUnit : x) + ((Raw<V>)All<V>(1) - root);
  const Raw<V> exponent = moved >> F::kDigits;
  const V f = (V)(moved - (exponent << F::kDigits) + root) - 1;
  const V n = (V)(exponent | (Raw<V>)All<V>(kUnit)) -
              (subnormal ? All<V>(kUnit + F::kBias + F::kDigits) : All<V>(kUnit + F::kBias));
  const V s = f / (2 + f), square = s * s;
  const V small = n * F::kLn2Low - s * (f - square * Polynomial(square, F::kLog));
  const V log = n * F::kLn2High + (f + small);
  const V otherwise = x == 0 ? All<V>(-kInfinity) : All<V>(__builtin_nanf(""));
  return x > 0 ? (x < Real<V>(kInfinity) ? log : x) : otherwise;
}

// log(1 + x) for finite x > -1. The second term puts back what rounding took from 1 + x.
JAXLSTM_INLINE Vec Log1p(Vec x) {
  const Vec sum = 1 + x;
  return Log(sum) + (x - (sum - 1)) / sum;
}

template <class V>
JAXLSTM_INLINE V Erf(V x) {
  const V size = AtMost(Abs(x), Format<V>::kErfIsOne), square = size * size;
  const V near = size * Polynomial(square, Format<V>::kErf) + size;
  const V far = 1 - ExpOfNegative(-square) * Polynomial(4 / (size + 2) - 1, Format<V>::kErfc);
  return WithSignOf(size < 1 ? near : far, x);
}

// 1 - erf(x), with its digits kept where it is tiny.
JAXLSTM_INLINE Vec Erfc(Vec x) {
  // (x + 2) exp(x^2) erfc(x) in 4 / (x + 2) - 1, from 0 to where erfc is 0.
  constexpr float kScaled[] = {-0.000467033782f, 0.0007649258f,  0.00297903018f,
                               -0.00644522242f,  -0.0214815721f, 0.0364369838f,
                               0.279469184f,     0.687160865f,   1.02158275f};
  // Rounding x^2 would cost the exponential its digits, and the square of `high` is exact.
  const Vec size = AtMost(Abs(x), 11.f), high = (Vec)((Bits)size & 0xfffff000);
  const Vec scale = ExpOfNegative(-high * high) * ExpOfNegative((high - size) * (high + size));
  const Vec inverse = 1 / (size + 2), tail = Polynomial(4 * inverse - 1, kScaled) * inverse * scale;
  return x < 0 ? 2 - tail : tail;
}

JAXLSTM_INLINE Vec SquareRoot(Vec x) {
#if defined(__AVX512F__) && !defined(JAXLSTM_PORTABLE)
  return _mm512_maskz_sqrt_ps(-1, x);
#elif defined(__AVX2__) && !defined(JAXLSTM_PORTABLE)
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// The inverse of erf. Divided by x, it is smooth in w = -log(1 - x^2), and far out in its root.
JAXLSTM_INLINE Vec InverseErf(Vec x) {
  constexpr float kNear[] = {1.9072688e-07f,  -4.33969444e-06f, 8.0464597e-06f, 0.000214623156f,
                             -0.00169281417f, -0.00196710741f,  0.249768332f,   1.37721503f};
  constexpr float kFar[] = {0.000124645929f, -0.000321543921f, -6.23034794e-05f, 0.00149682653f,
                            -0.00359849399f, 0.00568390545f,   -0.00763636502f,  0.00944544468f,
                            1.00167489f,     2.83297682f};
  const Vec w = -Log((1 - x) * (1 + x));
  return x * (w < 4 ? Polynomial(w - 2, kNear) : Polynomial(SquareRoot(w) - 3, kFar));
}

}  // namespace
}  // namespace jaxlstm::simd
