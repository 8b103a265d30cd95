// Runs any cell of core/cells on vectors of units: it loads what the cell reads, and stores what
// the cell returns. T is the call's type, and Operand is what its products read.
#pragma once

#include "cpu/simd/isa/functions.h"
#include "cpu/simd/rnn/kernels.h"

namespace jaxlstm::simd {
namespace {

struct CellMath {
  using V = Vec;
  static JAXLSTM_INLINE V All(float x) { return Splat(x); }
  static JAXLSTM_INLINE V Abs(V x) { return simd::Abs(x); }
  static JAXLSTM_INLINE V Exp(V x) { return ExpOfNegative(x); }
  static JAXLSTM_INLINE V Sigmoid(V x) { return GateSigmoid(x); }
  static JAXLSTM_INLINE V Tanh(V x) { return simd::Tanh(x); }
  static JAXLSTM_INLINE V Log1p(V x) { return simd::Log1p(x); }
  static JAXLSTM_INLINE V Expm1OfNegative(V x) { return simd::Expm1OfNegative(x); }
  static __attribute__((noinline)) Activated<CellMath> Apply(Activation activation, V x) {
    return Evaluate<CellMath>(activation, x);
  }
};

// One vector of units, and where it lies in arrays of one or more blocks of H.
struct Lanes {
  int64_t unit, units;
  int count;

  template <class T = F32>
  JAXLSTM_INLINE Vec Load(const void* array, int block = 0) const {
    return simd::Load<T>(array, block * units + unit, count);
  }
  template <class T = F32>
  JAXLSTM_INLINE void Store(Vec v, void* array, int block = 0) const {
    simd::Store<T>(v, array, block * units + unit, count);
  }
};

template <class Visit>
JAXLSTM_INLINE void EachVector(Span span, Visit visit) {
  int64_t u = span.begin;
  for (; u + kLanes <= span.end; u += kLanes) visit(Lanes{u, span.total, kLanes});
  if (u < span.end) visit(Lanes{u, span.total, LanesUpTo(u, span.end)});
}

// Calls use(lanes, step, cell.Squash(step)) for each vector, where step is load(lanes).
template <class Cell, class LoadStep, class Use>
JAXLSTM_INLINE void EachSquashed(const Cell& cell, Span span, LoadStep load, Use use) {
  int64_t u = span.begin;
  // A cell with no Squash of its own has nothing to overlap.
  if constexpr (sizeof(cell.Squash(load(Lanes{}))) != sizeof(Nothing)) {
    for (; u + kOverlap * kLanes <= span.end; u += kOverlap * kLanes) {
      const auto at = [&](int i) { return Lanes{u + i * kLanes, span.total, kLanes}; };
      Overlap([&](int i) JAXLSTM_LAMBDA { return cell.Squash(load(at(i))); },
              [&](int i, Vec squashed) JAXLSTM_LAMBDA { use(at(i), load(at(i)), squashed); });
    }
  }
  EachVector({u, span.end, span.total}, [&](Lanes at) JAXLSTM_LAMBDA {
    const auto step = load(at);
    use(at, step, cell.Squash(step));
  });
}

template <class Cell>
JAXLSTM_INLINE void LoadPeepholes(const float* peephole, Lanes at, typename Cell::Step& step) {
  if (!peephole) return;
  for (int i = 0; i < Cell::kPeepholes; ++i) step.peepholes[i] = at.Load(peephole, i);
}

// Where a token's scratch holds one vector of a sum.
template <class Cell>
JAXLSTM_INLINE float* SumIn(const ForwardToken& token, Lanes at, int sum) {
  const bool is_of_h = sum >= Cell::kGates;
  const int gate = is_of_h ? sum - Cell::kSeparateGates : sum;
  return (is_of_h ? token.from_h : token.from_x) + at.unit * Cell::kGates + gate * kLanes;
}

template <class Cell>
JAXLSTM_INLINE typename Cell::Step LoadScratch(const ForwardToken& token, Lanes at) {
  typename Cell::Step step;
#pragma GCC unroll 8
  for (int sum = 0; sum < kSums<Cell>; ++sum)
    step.gates[sum] = Load(SumIn<Cell>(token, at, sum), 0);
  step.old_c = Load(token.old_c, at.unit);
  LoadPeepholes<Cell>(token.peephole, at, step);
  return step;
}

// The same, with the rest of each sum added.
template <class Cell>
JAXLSTM_INLINE typename Cell::Step LoadSums(const ForwardToken& token, Lanes at) {
  typename Cell::Step step = LoadScratch<Cell>(token, at);
#pragma GCC unroll 8
  for (int sum = 0; sum < kSums<Cell>; ++sum) {
    if (Cell::kSeparateGates > 0 && sum < Cell::kGates - Cell::kSeparateGates) {
      step.gates[sum] += Load(token.from_h, at.unit * Cell::kGates + sum * kLanes);
    }
    step.gates[sum] += at.Load(token.bias, sum);
  }
  return step;
}

// The gates take the place of their sums in the scratch.
template <class Cell>
JAXLSTM_INLINE void ActivateGates(const Cell& cell, const ForwardToken& token, Lanes at) {
  typename Cell::Step step = LoadSums<Cell>(token, at);
  cell.Activate(step);
#pragma GCC unroll 8
  for (int sum = 0; sum < kSums<Cell>; ++sum)
    Store(step.gates[sum], SumIn<Cell>(token, at, sum), 0);
  if (!token.saved.gates) return;
#pragma GCC unroll 8
  for (int sum = 0; sum < kSums<Cell>; ++sum) at.Store(step.gates[sum], token.saved.gates, sum);
  at.Store(step.old_c, token.saved.c);
}

// Only the lanes that exist are stored, because the padding of an operand has to stay 0.
template <class T, class Operand>
JAXLSTM_INLINE void WriteOutput(Lanes at, Vec output, void* y, float* h) {
  at.Store<Operand>(T::Widen(T::Narrow(output)), h);
  if (y) at.Store<T>(output, y);
}

// A token's residuals are several short runs, each of which ends before the CPU's prefetcher has
// found it. So those of the next token are fetched by hand.
template <class Cell>
JAXLSTM_INLINE void PrefetchResiduals(const Residuals& saved, Lanes at) {
#pragma GCC unroll 8
  for (int sum = 0; sum < kSums<Cell>; ++sum) Prefetch<F32>(saved.gates, sum * at.units + at.unit);
  Prefetch<F32>(saved.c, at.unit);
}

template <class Cell, class T, class Operand>
void CellForward(const CellOptions& options, const ForwardToken* tokens, int64_t count,
                 Span units) {
  // Copies of the options and the token stay in registers, where the stores cannot alias them.
  const Cell cell{{options}};
  for (int64_t n = 0; n < count; ++n) {
    const ForwardToken token = tokens[n];
    const Residuals next = tokens[Least(n + 1, count - 1)].saved;
    EachVector(units, [&](Lanes at) JAXLSTM_LAMBDA {
      if (next.gates) PrefetchResiduals<Cell>(next, at);
      ActivateGates(cell, token, at);
    });
  }
  // A loop of its own, since Squash has to wait for the gates.
  for (int64_t n = 0; n < count; ++n) {
    const ForwardToken token = tokens[n];
    const auto load = [&](Lanes at) JAXLSTM_LAMBDA { return LoadScratch<Cell>(token, at); };
    EachSquashed(cell, units, load, [&](Lanes at, const auto& step, auto squashed) JAXLSTM_LAMBDA {
      const CellState<CellMath> state = cell.Forward(step, squashed);
      Store(state.c, token.c, at.unit);
      WriteOutput<T, Operand>(at, state.h, token.y, token.h);
    });
  }
}

template <class Cell, class Token>
JAXLSTM_INLINE typename Cell::Step LoadResiduals(const Token& token, Lanes at) {
  typename Cell::Step step;
#pragma GCC unroll 8
  for (int sum = 0; sum < kSums<Cell>; ++sum) step.gates[sum] = at.Load(token.saved.gates, sum);
  step.old_c = at.Load(token.saved.c);
  LoadPeepholes<Cell>(token.peephole, at, step);
  return step;
}

template <class Cell, class Operand>
JAXLSTM_INLINE void StoreCotangents(const BackwardToken& token, Lanes at,
                                    const typename Cell::Step& d) {
#pragma GCC unroll 8
  for (int gate = 0; gate < Cell::kGates; ++gate) {
    at.Store<Operand>(d.gates[gate], token.d_from_x, gate);
    if (Cell::kSeparateGates == 0) continue;
    at.Store<Operand>(d.gates[RecurrentSum<Cell>(gate)], token.d_from_h, gate);
  }
  Store(d.old_c, token.old_dc, at.unit);
  if (token.dbias) {
#pragma GCC unroll 8
    for (int sum = 0; sum < kSums<Cell>; ++sum)
      at.Store(at.Load(token.dbias, sum) + d.gates[sum], token.dbias, sum);
  }
  for (int i = 0; i < Cell::kPeepholes && token.dpeephole; ++i) {
    at.Store(at.Load(token.dpeephole, i) + d.peepholes[i], token.dpeephole, i);
  }
}

template <class Cell, class T, class Operand>
void CellBackward(const CellOptions& options, const BackwardToken* tokens, int64_t count,
                  Span units) {
  const Cell cell{{options}};
  for (int64_t n = 0; n < count; ++n) {
    const BackwardToken token = tokens[n];
    const BackwardToken next = tokens[Least(n + 1, count - 1)];
    const auto load = [&](Lanes at) JAXLSTM_LAMBDA { return LoadResiduals<Cell>(token, at); };
    EachSquashed(cell, units, load, [&](Lanes at, const auto& step, auto squashed) JAXLSTM_LAMBDA {
      PrefetchResiduals<Cell>(next.saved, at);
      Prefetch<T>(next.dy, at.unit);
      for (int gate = 0; gate < Cell::kGates; ++gate) {
        Prefetch<Operand>(next.d_from_x, gate * at.units + at.unit);
      }
      const Vec dc = Load(token.dc, at.unit), dh = at.Load(token.dh) + at.Load<T>(token.dy);
      StoreCotangents<Cell, Operand>(token, at, cell.Backward(step, squashed, {dc, dh}));
      if (token.h) at.Store<T>(cell.Forward(step, squashed).h, token.h);
    });
  }
}

// A unit has only two results. So the cotangents that Backward gives for a 1 in each are the two
// rows of its Jacobian, and no cell needs a rule for tangents.
template <class Cell, class T, class Operand>
void CellTangents(const CellOptions& options, const ForwardToken* tokens,
                  const PrimalToken* primals, int64_t count, Span units) {
  const Cell cell{{options}};
  for (int64_t n = 0; n < count; ++n) {
    const ForwardToken token = tokens[n];
    const PrimalToken primal = primals[n];
    EachVector(units, [&](Lanes at) JAXLSTM_LAMBDA {
      const auto step = LoadResiduals<Cell>(primal, at), moved = LoadSums<Cell>(token, at);
      const auto squashed = cell.Squash(step);
      const auto tangent_of = [&](CellState<CellMath> result) JAXLSTM_LAMBDA {
        const auto slopes = cell.Backward(step, squashed, result);
        Vec total = slopes.old_c * moved.old_c;
#pragma GCC unroll 8
        for (int sum = 0; sum < kSums<Cell>; ++sum) total += slopes.gates[sum] * moved.gates[sum];
        for (int i = 0; i < Cell::kPeepholes && token.peephole; ++i) {
          total += slopes.peepholes[i] * moved.peepholes[i];
        }
        return total;
      };
      Store(tangent_of({Splat(1), Vec{}}), token.c, at.unit);
      WriteOutput<T, Operand>(at, tangent_of({Vec{}, Splat(1)}), token.y, token.h);
      if (primal.h) WriteOutput<T, Operand>(at, cell.Forward(step, squashed).h, nullptr, primal.h);
    });
  }
}

template <class T, class Operand>
void WriteProjected(const float* projected, Span outputs, void* y, float* h) {
  EachVector(outputs, [&](Lanes at) { WriteOutput<T, Operand>(at, at.Load(projected), y, h); });
}

template <class T, class Operand>
void AddCotangents(const float* dh, const void* dy, Span outputs, float* total) {
  EachVector(outputs, [&](Lanes at) { at.Store<Operand>(at.Load(dh) + at.Load<T>(dy), total); });
}

}  // namespace
}  // namespace jaxlstm::simd
