// The PTX conversions, approximations, shuffle and mma instructions that the kernels use, from
// their descriptions in the PTX manual. Nothing here is shared with the kernels.
#include <algorithm>
#include <cmath>

#include "cuda/kernels/device.h"
#include "emulator.h"

namespace jaxlstm::cuda {
namespace {

// The float that is farthest from `exact` within `bound`, on a side that the argument picks. A
// power of two, which a card looks up exactly, is left as it is.
float WithWorstError(float argument, double exact, double bound) {
  int exponent;
  if (!std::isfinite(static_cast<float>(exact)) || exact == 0 ||
      std::fabs(std::frexp(exact, &exponent)) == 0.5) {
    return exact;
  }
  const bool upward = __float_as_uint(argument) * 0x9e3779b1u >> 31;
  const float result = upward ? exact + bound : exact - bound;
  return std::fabs(result - exact) > bound ? std::nextafterf(result, exact) : result;
}

double Ulp(double value) { return std::ldexp(1.0, std::max(std::ilogb(value), -126) - 23); }
float Flushed(float value) { return std::fabs(value) < 0x1p-126f ? 0 * value : value; }

struct Fragments {
  float* c;
  const uint32_t *a, *b;
};

// Element i of a fragment. Two 16-bit elements share a register, the first in its low half.
float F16At(const uint32_t* registers, int i) { return FromF16(registers[i / 2] >> i % 2 * 16); }
float BF16At(const uint32_t* registers, int i) {
  return __uint_as_float(registers[i / 2] >> i % 2 * 16 << 16);
}
float TF32At(const uint32_t* registers, int i) { return __uint_as_float(registers[i] & ~0x1fffu); }

// "Matrix Fragments for mma.m16n8k16 with floating point type" and "for mma.m16n8k8".
template <int kDepth, float (*kAt)(const uint32_t*, int)>
void Mma(void* const (&lanes)[32]) {
  float a[16][kDepth], b[kDepth][8];
  for (int lane = 0; lane < 32; ++lane) {
    const Fragments& of_lane = *static_cast<Fragments*>(lanes[lane]);
    const int group = lane >> 2, in_group = lane % 4;
    if constexpr (kDepth == 16) {
      for (int i = 0; i < 8; ++i) {
        const int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8;
        a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = kAt(of_lane.a, i);
      }
      for (int i = 0; i < 4; ++i)
        b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = kAt(of_lane.b, i);
    } else {
      for (int i = 0; i < 4; ++i) {
        a[i == 0 || i == 2 ? group : group + 8][i < 2 ? in_group : in_group + 4] =
            kAt(of_lane.a, i);
      }
      for (int i = 0; i < 2; ++i) b[i == 0 ? in_group : in_group + 4][group] = kAt(of_lane.b, i);
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
      float sum = 0;
      for (int k = 0; k < kDepth; ++k) sum += a[row][k] * b[k][column];
      static_cast<Fragments*>(lanes[lane])->c[i] += sum;
    }
  }
}

}  // namespace

float ShuffleXor(float value, int distance) {
  struct Exchange {
    float given, received;
    int distance;
  } offer{value, 0, distance};
  MeetWarp(&offer, [](void* const(&lanes)[32]) {
    for (int lane = 0; lane < 32; ++lane) {
      Exchange& exchange = *static_cast<Exchange*>(lanes[lane]);
      exchange.received = static_cast<Exchange*>(lanes[lane ^ exchange.distance])->given;
    }
  });
  return offer.received;
}

float FromF16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? fraction * 0x1p-24f
                                     : (1024 + fraction) * 0x1p-25f * (1 << exponent);
  return bits >> 15 ? -size : size;
}

uint16_t ToF16(float value) {
  if (std::isnan(value)) return 0x7fff;
  const float size = std::min(std::fabs(value), 0x1p16f);
  const int exponent = std::ilogb(std::max(size, 0x1p-14f));
  // A fraction that rounds up to 2048 carries into the exponent, as far as infinity.
  const int fraction = std::lrint(std::ldexp(size, 10 - exponent));
  return (std::signbit(value) << 15) + ((exponent + 14) << 10) + fraction;
}

uint16_t ToBF16(float value) {
  const uint32_t bits = __float_as_uint(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

uint32_t LargerF16(uint32_t a, uint32_t b) {
  const auto half = [&](int i) { return std::fmax(F16At(&a, i), F16At(&b, i)); };
  return PackF16(half(0), half(1));
}

uint32_t LargerBF16(uint32_t a, uint32_t b) {
  const auto half = [&](int i) { return std::fmax(BF16At(&a, i), BF16At(&b, i)); };
  return PackBF16(half(0), half(1));
}

float RoundToTF32(float value) {
  return std::isfinite(value) ? __uint_as_float((__float_as_uint(value) + 0x1000) & ~0x1fffu)
                              : value;
}

float Exp2(float x) {
  // An argument so small that the result rounds to 1 gives 1.
  const double exact = std::fabs(x) < 0x1p-25f ? 1 : std::exp2(double{x});
  return Flushed(WithWorstError(x, exact, 2 * Ulp(exact)));
}

float Reciprocal(float x) {
  const double exact = 1 / double{Flushed(x)};
  return Flushed(WithWorstError(x, exact, Ulp(exact)));
}

float RoughTanh(float x) {
  const double exact = std::tanh(double{x});
  return std::clamp(WithWorstError(x, exact, std::fabs(exact) * 0x1p-11), -1.f, 1.f);
}

void MmaF16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  Fragments fragments{c, a, b};
  MeetWarp(&fragments, Mma<16, F16At>);
}

void MmaBF16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  Fragments fragments{c, a, b};
  MeetWarp(&fragments, Mma<16, BF16At>);
}

void MmaTF32(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  Fragments fragments{c, a, b};
  MeetWarp(&fragments, Mma<8, TF32At>);
}

}  // namespace jaxlstm::cuda
