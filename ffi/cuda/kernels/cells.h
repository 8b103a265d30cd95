// What one unit of one row does in each pass. lstm.cu moves the data between them.
//
// A pass has T + 1 phases. Each but the first starts with the recurrent product of what the one
// before published. A pass's class says:
//
//   kOutputs               how many sums a cell takes
//   Weight                 which recurrent weight an output and a depth stand for
//   StepOf                 which step's inputs a phase needs, counted in the forward order
//   Fetch                  loads those inputs; it is called a phase early, to hide the latency
//   Start, Advance, Finish the first state, one phase, and the last state
#pragma once

#include <cmath>

#include "cuda/kernels/lstm.h"
#include "cuda/kernels/product.h"

namespace jaxlstm::cuda {

// c and h going forward, and their gradients going backward.
struct State {
  float c, h;
};

// One cell at one step.
struct Place {
  int64_t position;  // in [M, S]
  int model, unit, units;

  __device__ int64_t Index() const { return position * units + unit; }
  __device__ int64_t Gate(int gate) const { return (position * kGates + gate) * units + unit; }
};

template <class Math>
__device__ float Read(const void* array, int64_t at) {
  return Math::Widen(static_cast<const typename Math::Element*>(array)[at]);
}

template <class Math>
__device__ void Write(void* array, int64_t at, float value) {
  static_cast<typename Math::Element*>(array)[at] = Math::Narrow(value);
}

__device__ inline float Sigmoid(float x) { return 1 / (1 + expf(-x)); }

struct CellMath {
  using V = float;
  static __device__ V All(float x) { return x; }
  static __device__ V Abs(V x) { return fabsf(x); }
  static __device__ V Exp(V x) { return expf(x); }
  static __device__ V Sigmoid(V x) { return cuda::Sigmoid(x); }
  static __device__ V Tanh(V x) { return tanhf(x); }
  static __device__ V Log1p(V x) { return log1pf(x); }
  static __device__ V Expm1OfNegative(V x) { return expm1f(x); }
  // A call, or each kernel would hold every activation many times over.
  static __device__ __attribute__((noinline)) Activated<CellMath> Activate(Activation which, V x) {
    return Evaluate<CellMath>(which, x);
  }
};

template <class Math>
__device__ void ReadPeepholes(const Recurrence& call, Place place, float (&to)[kPeepholes]) {
#pragma unroll
  for (int i = 0; i < kPeepholes; ++i) {
    const int64_t at = (int64_t{place.model} * kPeepholes + i) * place.units + place.unit;
    to[i] = call.cell.peepholes ? Read<Math>(call.peephole, at) : 0;
  }
}

template <class Arithmetic, bool kGeneral>
struct Forward {
  using Math = Arithmetic;
  using Arrays = ForwardArrays;
  static constexpr Pass kPass = Pass::kForward;
  static constexpr int kOutputs = kGates;

  struct Inputs {
    float projected[kGates];
  };

  static __device__ int64_t Weight(int gate, int unit, int k, int units) {
    return (int64_t{k} * kGates + gate) * units + unit;
  }

  static __device__ int64_t StepOf(int64_t phase, int64_t) { return phase - 1; }

  static __device__ Inputs Fetch(const Arrays& a, Place place) {
    return {{a.projected[place.Gate(0)], a.projected[place.Gate(1)], a.projected[place.Gate(2)],
             a.projected[place.Gate(3)]}};
  }

  static __device__ State Start(const Arrays& a, int64_t at) {
    return {a.c[at], Read<Math>(a.h, at)};
  }

  // `has_step` is false in the one phase that has no step, and `sums` is zero in the first.
  template <class Publish>
  static __device__ void Advance(const Recurrence& call, const Arrays& a, Place place,
                                 bool has_step, int flags, const Inputs& in,
                                 const float (&sums)[kOutputs], State& state, Publish publish) {
    if (!has_step) return publish(0, state.h);
    if (flags & kReset) state = {};
    float gates[kGates] = {}, old_c = 0, y = 0;
    if (flags & kLive) {
      old_c = state.c;
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        // The product used the h from before any reset.
        gates[gate] = in.projected[gate] + (flags & kReset ? 0 : sums[gate]);
      }
      if constexpr (kGeneral) {
        float peepholes[kPeepholes];
        ReadPeepholes<Math>(call, place, peepholes);
        const GeneralCell<CellMath> step(call.cell, gates, old_c, peepholes);
        state = {step.c(), step.h()};
      } else {
#pragma unroll
        for (int gate = 0; gate < kGates; ++gate) {
          gates[gate] = gate == 2 ? tanhf(gates[gate]) : Sigmoid(gates[gate]);
        }
        state.c = gates[1] * old_c + gates[0] * gates[2];
        state.h = gates[3] * tanhf(state.c);
      }
      y = state.h = Math::Widen(Math::Narrow(state.h));
    }
    publish(0, state.h);  // first, because the other blocks are waiting for it
    Write<Math>(a.y, place.Index(), y);
    if (a.saved.gates) {
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) a.saved.gates[place.Gate(gate)] = gates[gate];
      a.saved.c[place.Index()] = old_c;
    }
  }

  static __device__ void Finish(const Arrays& a, int64_t at, State state) {
    a.final_c[at] = state.c;
    Write<Math>(a.final_h, at, state.h);
  }
};

template <class Arithmetic, bool kGeneral>
struct Backward {
  using Math = Arithmetic;
  using Arrays = BackwardArrays;
  static constexpr Pass kPass = Pass::kBackward;
  static constexpr int kOutputs = 1;

  struct Inputs {
    float i, f, g, o, old_c;
    typename Math::Element dy;  // not yet widened, which would wait for the load
  };

  static __device__ int64_t Weight(int, int unit, int k, int units) {
    return int64_t{unit} * kGates * units + k;
  }

  static __device__ int64_t StepOf(int64_t phase, int64_t steps) { return steps - 1 - phase; }

  static __device__ Inputs Fetch(const Arrays& a, Place place) {
    return {
        a.gates[place.Gate(0)], a.gates[place.Gate(1)],
        a.gates[place.Gate(2)], a.gates[place.Gate(3)],
        a.old_c[place.Index()], static_cast<const typename Math::Element*>(a.dy)[place.Index()]};
  }

  static __device__ State Start(const Arrays& a, int64_t at) {
    return {a.final_dc[at], Read<Math>(a.final_dh, at)};
  }

  template <class Publish>
  static __device__ void Advance(const Recurrence& call, const Arrays& a, Place place,
                                 bool has_step, int flags, const Inputs& in,
                                 const float (&sums)[kOutputs], State& state, Publish publish) {
    state.h += sums[0];
    if (!has_step) return;
    float dz[kGates] = {};
    const float dh = state.h + Math::Widen(in.dy);
    if (kGeneral && (flags & kLive)) {
      float peepholes[kPeepholes];
      ReadPeepholes<Math>(call, place, peepholes);
      const GeneralCell<CellMath> step(call.cell, {in.i, in.f, in.g, in.o}, in.old_c, peepholes);
      state = {step.Retreat(state.c, dh, dz), 0};
    } else if (flags & kLive) {
      const float squashed = tanhf(in.f * in.old_c + in.i * in.g);
      const float dc = state.c + dh * in.o * (1 - squashed * squashed);
      dz[0] = dc * (in.g * in.i * (1 - in.i));
      dz[1] = dc * (in.old_c * in.f * (1 - in.f));
      dz[2] = dc * (in.i * (1 - in.g * in.g));
      dz[3] = dh * (squashed * in.o * (1 - in.o));
      state = {dc * in.f, 0};  // the next product brings dh
    }
    if (flags & kReset) state = {};
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) publish(gate, flags & kReset ? 0 : dz[gate]);
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) Write<Math>(a.dz, place.Gate(gate), dz[gate]);
  }

  static __device__ void Finish(const Arrays& a, int64_t at, State state) {
    a.dc[at] = state.c;
    Write<Math>(a.dh, at, state.h);
  }
};

}  // namespace jaxlstm::cuda
