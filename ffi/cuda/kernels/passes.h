// What one unit of one row does in each pass. engine.h moves the data between them,
// and the cell, from core/cells, does the arithmetic.
//
// A pass has T + 1 phases. Each but the first starts with the recurrent product of what the one
// before published. A pass's class says:
//
//   kOutputs               how many products a unit takes
//   Weight                 which recurrent weight an output and a depth stand for
//   StepOf                 which step's inputs a phase needs, counted in the forward order
//   Fetch                  loads those inputs; it is called a phase early, to hide the latency
//   Start, Advance, Finish the first state, one phase, and the last state
#pragma once

#include <cmath>

#include "cuda/kernels/product.h"
#include "cuda/kernels/recurrence.h"

namespace jaxlstm::cuda {

// One unit of one row at one step.
struct Place {
  int64_t position;  // in [M, S]
  int model, unit, units;

  __device__ int64_t Index() const { return position * units + unit; }
  // In a sequence that has so many blocks of H. The part in 32 bits saves registers.
  __device__ int64_t InBlock(int block, int blocks) const {
    return position * blocks * units + (block * units + unit);
  }
  // In weights that have so many blocks of H.
  __device__ int64_t InModel(int block, int blocks) const {
    return (int64_t{model} * blocks + block) * units + unit;
  }
};

template <class Math>
__device__ float Read(const void* array, int64_t at) {
  return Math::Widen(static_cast<const typename Math::Element*>(array)[at]);
}

template <class Math>
__device__ void Write(void* array, int64_t at, float value) {
  static_cast<typename Math::Element*>(array)[at] = Math::Narrow(value);
}

struct CellMath {
  using V = float;
  static __device__ V All(float x) { return x; }
  static __device__ V Abs(V x) { return fabsf(x); }
  static __device__ V Exp(V x) { return expf(x); }
  static __device__ V Sigmoid(V x) { return 1 / (1 + expf(-x)); }
  static __device__ V Tanh(V x) { return tanhf(x); }
  static __device__ V Log1p(V x) { return log1pf(x); }
  static __device__ V Expm1OfNegative(V x) { return expm1f(x); }
  // A call, or each kernel would hold every activation many times over.
  static __device__ __attribute__((noinline)) Activated<CellMath> Apply(Activation which, V x) {
    return Evaluate<CellMath>(which, x);
  }
};

// c and h going forward, and their cotangents going backward.
using State = CellState<CellMath>;

template <class Cell>
__device__ void ReadPeepholes(const Recurrence& call, Place place, typename Cell::Step& step) {
  if constexpr (Cell::kPeepholes > 0) {
    if (!call.options.peepholes) return;
    const float* const own = call.peephole + place.InModel(0, Cell::kPeepholes);
#pragma unroll
    for (int i = 0; i < Cell::kPeepholes; ++i) step.peepholes[i] = own[i * place.units];
  }
}

template <class Arithmetic, class Cell>
struct Forward {
  using Math = Arithmetic;
  using Arrays = ForwardArrays;
  static constexpr Pass kPass = Pass::kForward;
  static constexpr int kGates = Cell::kGates, kBlocks = kSums<Cell>, kOutputs = kGates;

  struct Inputs {
    float sums[kBlocks];  // all but h's part of them
  };

  static __device__ int64_t Weight(int gate, int unit, int k, int units) {
    return (int64_t{k} * kGates + gate) * units + unit;
  }

  static __device__ int64_t StepOf(int64_t phase, int64_t) { return phase - 1; }

  static __device__ Inputs Fetch(const Arrays& a, Place place) {
    Inputs in;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      in.sums[i] = i < kGates ? a.from_x[place.InBlock(i, kGates)]
                              : a.separate_bias[place.InModel(i - kGates, Cell::kSeparateGates)];
    }
    return in;
  }

  static __device__ State Start(const Arrays& a, int64_t at) {
    return {a.c[at], Read<Math>(a.h, at)};
  }

  // `has_step` is false in the one phase that has no step, and `products` is zero in the first.
  template <class Publish>
  static __device__ void Advance(const Recurrence& call, const Arrays& a, Place place,
                                 bool has_step, int flags, const Inputs& in,
                                 const float (&products)[kOutputs], State& state, Publish publish) {
    if (!has_step) return publish(0, state.h);
    if (flags & kReset) state = {};
    typename Cell::Step step{};
    float y = 0;
    if (flags & kLive) {
      step.old_c = state.c;
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) step.gates[i] = in.sums[i];
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        // The product used the h from before any reset.
        step.gates[RecurrentSum<Cell>(gate)] += flags & kReset ? 0 : products[gate];
      }
      ReadPeepholes<Cell>(call, place, step);
      const Cell cell{{call.options}};
      cell.Activate(step);
      state = cell.Forward(step, cell.Squash(step));
      y = state.h = Math::Widen(Math::Narrow(state.h));
    }
    publish(0, state.h);  // first, because the other blocks are waiting for it
    Write<Math>(a.y, place.Index(), y);
    if (a.saved.gates) {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) a.saved.gates[place.InBlock(i, kBlocks)] = step.gates[i];
      a.saved.c[place.Index()] = step.old_c;
    }
  }

  static __device__ void Finish(const Arrays& a, int64_t at, State state) {
    a.final_c[at] = state.c;
    Write<Math>(a.final_h, at, state.h);
  }
};

template <class Arithmetic, class Cell>
struct Backward {
  using Math = Arithmetic;
  using Arrays = BackwardArrays;
  static constexpr Pass kPass = Pass::kBackward;
  static constexpr int kGates = Cell::kGates, kBlocks = kSums<Cell>, kOutputs = 1;

  struct Inputs {
    float gates[kBlocks], old_c;
    typename Math::Element dy;  // not yet widened, which would wait for the load
  };

  static __device__ int64_t Weight(int, int unit, int k, int units) {
    return int64_t{unit} * kGates * units + k;
  }

  static __device__ int64_t StepOf(int64_t phase, int64_t steps) { return steps - 1 - phase; }

  static __device__ Inputs Fetch(const Arrays& a, Place place) {
    Inputs in;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) in.gates[i] = a.gates[place.InBlock(i, kBlocks)];
    in.old_c = a.old_c[place.Index()];
    in.dy = static_cast<const typename Math::Element*>(a.dy)[place.Index()];
    return in;
  }

  static __device__ State Start(const Arrays& a, int64_t at) {
    return {a.final_dc[at], Read<Math>(a.final_dh, at)};
  }

  template <class Publish>
  static __device__ void Advance(const Recurrence& call, const Arrays& a, Place place,
                                 bool has_step, int flags, const Inputs& in,
                                 const float (&products)[kOutputs], State& state, Publish publish) {
    state.h += products[0];
    if (!has_step) return;
    typename Cell::Step d{};
    if (flags & kLive) {
      typename Cell::Step step{};
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) step.gates[i] = in.gates[i];
      step.old_c = in.old_c;
      ReadPeepholes<Cell>(call, place, step);
      const Cell cell{{call.options}};
      d = cell.Backward(step, cell.Squash(step), {state.c, state.h + Math::Widen(in.dy)});
      state = {d.old_c, 0};  // the next product brings dh
    }
    if (flags & kReset) state = {};
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      publish(gate, flags & kReset ? 0 : d.gates[RecurrentSum<Cell>(gate)]);
    }
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) Write<Math>(a.dsums, place.InBlock(i, kBlocks), d.gates[i]);
  }

  static __device__ void Finish(const Arrays& a, int64_t at, State state) {
    a.dc[at] = state.c;
    Write<Math>(a.dh, at, state.h);
  }
};

}  // namespace jaxlstm::cuda
