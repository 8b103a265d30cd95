// The sums that the members of a team merge. Each starts empty. `Add` takes in one other sum, and
// `AddAcross` those of other lanes, given a function that calls its argument with the distance of
// each shuffle.
#pragma once

#include <cfloat>
#include <cmath>

#include "cuda/kernels/device.h"

namespace jaxlstm::cuda::rows {

constexpr float kLog2E = 1.4426950408889634f;

struct PlainSum {
  float total = 0;

  __device__ __forceinline__ void Add(const PlainSum& other) { total += other.total; }

  template <class Distances>
  __device__ __forceinline__ void AddAcross(Distances distances) {
    distances([&](int distance) { total += ShuffleXor(total, distance); });
  }
};

// The sum of 2^(rate * (x - largest)) over some values x. All the sums of a line have one rate,
// which is positive.
//
// With kForLog, the terms that are exactly 1 are counted apart from the rest. The logarithm of a
// sum that is close to 1 then keeps all the digits of the rest. With kWithPlain, a plain sum rides
// along.
template <bool kForLog, bool kWithPlain = false>
struct ExpSum {
  // `largest` starts finite, so that a share with nothing but -inf has terms of 0 and not of NaN.
  float largest = -FLT_MAX;
  float ones = 0, rest = 0, plain = 0;

  // Takes the terms about a value that is at least `largest`.
  __device__ __forceinline__ void Raise(float to, float rate) {
    if (kForLog && to > largest) rest += ones, ones = 0;
    rest *= Exp2((largest - to) * rate);
    largest = to;
  }

  // Adds the term for x - largest, and returns it. A NaN, which is also what an infinite largest
  // value gives, makes the whole line NaN, as it does in jax.nn.
  __device__ __forceinline__ float AddTerm(float difference, float rate) {
    const float term = Exp2(difference * rate);
    if (kForLog && difference == 0) {
      ones += 1;
    } else {
      rest += term;
    }
    return term;
  }

  __device__ __forceinline__ void Add(ExpSum other, float rate) {
    const float to = fmaxf(largest, other.largest);
    Raise(to, rate), other.Raise(to, rate);
    rest += other.rest;
    if (kForLog) ones += other.ones;
    if (kWithPlain) plain += other.plain;
  }

  template <class Distances>
  __device__ __forceinline__ void AddAcross(Distances distances, float rate) {
    float to = largest;
    distances([&](int distance) { to = fmaxf(to, ShuffleXor(to, distance)); });
    Raise(to, rate);
    distances([&](int distance) {
      rest += ShuffleXor(rest, distance);
      if (kForLog) ones += ShuffleXor(ones, distance);
      if (kWithPlain) plain += ShuffleXor(plain, distance);
    });
  }

  // NaN if every x is -inf.
  __device__ __forceinline__ float Log() const { return ones > 0 ? log1pf(ones - 1 + rest) : NAN; }
};

}  // namespace jaxlstm::cuda::rows
