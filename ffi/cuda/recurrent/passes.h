// What one unit of one row does in each pass. An engine moves the data between units, and the cell,
// from core/cells, does the arithmetic.
//
// At each step a unit takes the recurrent product of what all the units published at the step
// before. Going forward they publish h, and going backward the cotangents of their gates. A pass's
// class has these members:
//
//   kProducts, kPublished  How many products a unit takes, and how many values it publishes.
//   LoadWeights            Reads the unit's bias and peepholes.
//   Start, Finish          Read the first state, and write the last.
//   Fetch                  Loads a step's inputs. It does not widen them, which would wait.
//   Prepare                Does all that it can of the step before the products are known.
//   Advance                Does the rest. It writes no memory, so that an engine can publish first.
//   Store                  Writes what the step made.
//   Idle                   Stands for a step before the forward pass, or after the backward one.
//   StreamOf               Describes the kLoads arrays that Fetch reads, and then the kStores that
//                          Store writes. Both are given `at`, from such an index to an address.
#pragma once

#include <type_traits>
#include <utility>

#include "cuda/kernels/numbers.h"
#include "cuda/recurrent/call.h"

namespace jaxlstm::cuda {

// One unit at one position in an array whose last axis has some blocks of H. The position is in
// [M, S] for a sequence, in [M, B] for a state, and in [M] for weights.
struct Place {
  uint64_t position;
  uint32_t unit, units;

  __device__ uint64_t Index(uint32_t block = 0, uint32_t blocks = 1) const {
    return position * (blocks * units) + (block * units + unit);
  }
};

// One block of H in an array that is read or written at every step.
struct Stream {
  const void* array;
  uint32_t element_bytes, block, blocks;

  __device__ char* At(Place place) const {
    return const_cast<char*>(static_cast<const char*>(array)) +
           place.Index(block, blocks) * element_bytes;
  }
};

template <class Math>
__device__ Stream StreamIn(const void* array, uint32_t block = 0, uint32_t blocks = 1) {
  return {array, sizeof(typename Math::Element), block, blocks};
}

// An element that has been loaded, in the low bits of a register.
template <class Math>
__device__ uint32_t LoadBits(const void* array, uint64_t at = 0) {
  using Bits = std::conditional_t<sizeof(typename Math::Element) == 4, uint32_t, uint16_t>;
  return static_cast<const Bits*>(array)[at];
}

template <class Math>
__device__ float WidenBits(uint32_t bits) {
  if constexpr (sizeof(typename Math::Element) == 4) {
    return __uint_as_float(bits);
  } else {
    return Math::Widen(bits);
  }
}

template <class Math>
__device__ float Read(const void* array, uint64_t at) {
  return WidenBits<Math>(LoadBits<Math>(array, at));
}

template <class Math>
__device__ void Write(void* array, uint64_t at, float value) {
  static_cast<typename Math::Element*>(array)[at] = Math::Narrow(value);
}

// c and h going forward, and their cotangents going backward.
struct alignas(8) State {
  float c, h;
};

// What the two passes share.
template <class Arithmetic, class Cell>
struct PassBase {
  using Math = Arithmetic;
  static constexpr int kGates = Cell::kGates, kBlocks = kSums<Cell>;
  static_assert(kBlocks <= kMostSums);

  // A unit's own weights. The backward pass does not read the bias.
  struct Weights {
    float bias[kBlocks], peepholes[Cell::kPeepholes ? Cell::kPeepholes : 1];
  };

 protected:
  static constexpr StoredTypes kStored{Math::kType, Cell::kMemoryGate};
  using StoredSum = std::conditional_t<kStored.from_x == Type::kF32, F32, Math>;
  using StoredC = std::conditional_t<kStored.old_c == Type::kF32, F32, Math>;

  // The saved gates, and then the old c.
  static __device__ Stream SavedStream(const Saved& saved, int index) {
    if (index == kBlocks) return StreamIn<StoredC>(saved.old_c);
    const void* const gate = saved.gates[index];
    return index == Cell::kMemoryGate ? StreamIn<F32>(gate) : StreamIn<StoredSum>(gate);
  }

  static __device__ Weights WithPeepholes(const Recurrence& call, Place model) {
    Weights weights{};
    if constexpr (Cell::kPeepholes > 0) {
      if (!call.options.peepholes) return weights;
#pragma unroll
      for (int i = 0; i < Cell::kPeepholes; ++i) {
        weights.peepholes[i] = call.peephole[model.Index(i, Cell::kPeepholes)];
      }
    }
    return weights;
  }

  static __device__ typename Cell::Step NewStep(const Weights& weights, float old_c) {
    typename Cell::Step step{{}, old_c};
#pragma unroll
    for (int i = 0; i < (Cell::kPeepholes ? Cell::kPeepholes : 1); ++i) {
      step.peepholes[i] = weights.peepholes[i];
    }
    return step;
  }
};

template <class Math, class Cell>
struct Forward : PassBase<Math, Cell> {
  using Base = PassBase<Math, Cell>;
  using Base::kBlocks, Base::kGates;
  using typename Base::StoredC, typename Base::StoredSum, typename Base::Weights;
  using Arrays = ForwardArrays;
  static constexpr Pass kPass = Pass::kForward;
  static constexpr int kProducts = kGates, kPublished = 1;
  static constexpr int kLoads = kGates, kStores = kBlocks + 2;

  struct Inputs {
    uint32_t from_x[kGates];
  };

  using Prepared = typename Cell::Step;  // with all but h's part of the sums

  struct Outputs {
    float published[kPublished], y, gates[kBlocks], old_c;
  };

  static __device__ Weights LoadWeights(const Recurrence& call, const Arrays& a, Place model) {
    Weights weights = Base::WithPeepholes(call, model);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) weights.bias[i] = a.bias[model.Index(i, kBlocks)];
    return weights;
  }

  static __device__ State Start(const Arrays& a, Place row) {
    return {a.c[row.Index()], Read<Math>(a.h, row.Index())};
  }

  static __device__ Stream StreamOf(const Arrays& a, int index) {
    if (index < kLoads) return StreamIn<StoredSum>(a.from_x, index, kGates);
    return index == kLoads ? StreamIn<Math>(a.y) : Base::SavedStream(a.saved, index - kLoads - 1);
  }

  template <class Addresses>
  static __device__ Inputs Fetch(Addresses at) {
    Inputs in;
#pragma unroll
    for (int i = 0; i < kGates; ++i) in.from_x[i] = LoadBits<StoredSum>(at(i));
    return in;
  }

  static __device__ Outputs Idle(const float (&)[kProducts], State& state) {
    return {{state.h}, 0, {}, 0};
  }

  static __device__ Prepared Prepare(const CellOptions&, const Weights& weights, const Inputs& in) {
    auto step = Base::NewStep(weights, 0);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) step.gates[i] = weights.bias[i];
#pragma unroll
    for (int i = 0; i < kGates; ++i) step.gates[i] += WidenBits<StoredSum>(in.from_x[i]);
    return step;
  }

  // A skipped step is computed too, and then dropped, so that there is no branch.
  static __device__ Outputs Advance(const CellOptions& options, bool is_live, bool is_reset,
                                    Prepared step, const float (&products)[kProducts],
                                    State& state) {
    if (is_reset) state = {};
    step.old_c = state.c;
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      // The product used the h from before any reset.
      if (!is_reset) step.gates[RecurrentSum<Cell>(gate)] += products[gate];
    }
    const Cell cell{{options}};
    cell.Activate(step);
    const auto next = cell.Forward(step, cell.Squash(step));
    state = {is_live ? next.c : state.c, is_live ? next.h : state.h};
    Outputs out{{state.h}, is_live ? next.h : 0, {}, is_live ? step.old_c : 0};
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) out.gates[i] = is_live ? step.gates[i] : 0;
    return out;
  }

  template <class Addresses>
  static __device__ void Store(Addresses at, const Outputs& out, bool saves) {
    Write<Math>(at(kLoads), 0, out.y);
    if (!saves) return;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (i == Cell::kMemoryGate) {
        Write<F32>(at(kLoads + 1 + i), 0, out.gates[i]);
      } else {
        Write<StoredSum>(at(kLoads + 1 + i), 0, out.gates[i]);
      }
    }
    Write<StoredC>(at(kLoads + 1 + kBlocks), 0, out.old_c);
  }

  static __device__ void Finish(const Arrays& a, Place row, State state) {
    a.final_c[row.Index()] = state.c;
    Write<Math>(a.final_h, row.Index(), state.h);
  }
};

template <class Math, class Cell>
struct Backward : PassBase<Math, Cell> {
  using Base = PassBase<Math, Cell>;
  using Base::kBlocks, Base::kGates;
  using typename Base::StoredC, typename Base::StoredSum, typename Base::Weights;
  using Arrays = BackwardArrays;
  static constexpr Pass kPass = Pass::kBackward;
  static constexpr int kProducts = 1, kPublished = kGates;
  static constexpr int kLoads = kBlocks + 2, kStores = Cell::kSeparateGates ? 2 * kGates : kGates;

  struct Inputs {
    uint32_t gates[kBlocks], old_c, dy;
  };

  struct Prepared {
    typename Cell::Step step;
    decltype(std::declval<Cell>().Squash(step)) squashed;
    float dy;
  };

  struct Outputs {
    float published[kPublished], dsums[kBlocks];  // an engine adds up dsums, for row_dbias
  };

  static __device__ Weights LoadWeights(const Recurrence& call, const Arrays&, Place model) {
    return Base::WithPeepholes(call, model);
  }

  static __device__ State Start(const Arrays& a, Place row) {
    return {a.final_dc[row.Index()], Read<Math>(a.final_dh, row.Index())};
  }

  static __device__ Stream StreamOf(const Arrays& a, int index) {
    if (index <= kBlocks) return Base::SavedStream(a.saved, index);
    if (index < kLoads) return StreamIn<Math>(a.dy);
    const int store = index - kLoads;
    return StreamIn<Math>(store < kGates ? a.d_from_x : a.d_from_h, store % kGates, kGates);
  }

  template <class Addresses>
  static __device__ Inputs Fetch(Addresses at) {
    Inputs in;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      in.gates[i] = i == Cell::kMemoryGate ? LoadBits<F32>(at(i)) : LoadBits<StoredSum>(at(i));
    }
    in.old_c = LoadBits<StoredC>(at(kBlocks));
    in.dy = LoadBits<Math>(at(kBlocks + 1));
    return in;
  }

  static __device__ Outputs Idle(const float (&products)[kProducts], State& state) {
    state.h += products[0];
    return {};
  }

  static __device__ Prepared Prepare(const CellOptions& options, const Weights& weights,
 const Inputs& in) {
    auto step = Base::NewStep(weights, WidenBits<StoredC>(in.old_c));
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const uint32_t bits = in.gates[i];
      step.gates[i] = i == Cell::kMemoryGate ? WidenBits<F32>(bits) : WidenBits<StoredSum>(bits);
    }
    return {step, Cell{{options}}.Squash(step), WidenBits<Math>(in.dy)};
  }

  static __device__ Outputs Advance(const CellOptions& options, bool is_live, bool is_reset,
                                    const Prepared& in, const float (&products)[kProducts],
                                    State& state) {
    const float dh = state.h + products[0];
    const auto d = Cell{{options}}.Backward(in.step, in.squashed, {state.c, dh + in.dy});
    state = {is_live ? d.old_c : state.c, is_live ? 0 : dh};  // the next product brings dh
    if (is_reset) state = {};
    Outputs out;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) out.dsums[i] = is_live ? d.gates[i] : 0;
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      out.published[gate] = is_reset ? 0 : out.dsums[RecurrentSum<Cell>(gate)];
    }
    return out;
  }

  template <class Addresses>
  static __device__ void Store(Addresses at, const Outputs& out, bool /*saves*/) {
#pragma unroll
    for (int i = 0; i < kStores; ++i) {
      Write<Math>(at(kLoads + i), 0, out.dsums[i < kGates ? i : RecurrentSum<Cell>(i - kGates)]);
    }
  }

  static __device__ void Finish(const Arrays& a, Place row, State state) {
    a.dc[row.Index()] = state.c;
    Write<Math>(a.dh, row.Index(), state.h);
  }
};

// The pass that takes these arrays.
template <class Arrays, class Math, class Cell>
using PassOf = std::conditional_t<std::is_same_v<Arrays, ForwardArrays>, Forward<Math, Cell>,
                                  Backward<Math, Cell>>;

}  // namespace jaxlstm::cuda
