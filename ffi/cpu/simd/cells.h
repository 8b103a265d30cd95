// The LSTM's elementwise arithmetic: the standard cell, and the general one of core/cell.h.
#pragma once

#include "cpu/simd/functions.h"
#include "cpu/simd/kernels.h"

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
  static __attribute__((noinline)) Activated<CellMath> Activate(Activation activation, V x) {
    return Evaluate<CellMath>(activation, x);
  }
};

// One vector of units.
struct Lanes {
  int64_t unit, units;
  int count;

  template <class T = F32>
  JAXLSTM_INLINE Vec Load(const void* array, int row = 0) const {
    return simd::Load<T>(array, row * units + unit, count);
  }
  template <class T = F32>
  JAXLSTM_INLINE void Store(Vec v, void* array, int row = 0) const {
    simd::Store<T>(v, array, row * units + unit, count);
  }
};

// Calls visit(cell, lanes) for each vector of each cell.
template <class Cell, class Visit>
JAXLSTM_INLINE void EachVector(const Cell* cells, int64_t count, Units units, Visit visit) {
  for (int64_t n = 0; n < count; ++n) {
    const Cell cell = cells[n];
    int64_t u = units.begin;
    for (; u + kLanes <= units.end; u += kLanes) visit(cell, Lanes{u, units.total, kLanes});
    if (u < units.end) visit(cell, Lanes{u, units.total, LanesUpTo(u, units.end)});
  }
}

// The same with use(cell, lanes, tanh(c(cell, lanes))), a few vectors abreast.
template <class Cell, class State, class Use>
JAXLSTM_INLINE void EachSquashed(const Cell* cells, int64_t count, Units units, State c, Use use) {
  constexpr int kStride = kAbreast * kLanes;
  const int64_t rest = units.end - (units.end - units.begin) % kStride;
  for (int64_t n = 0; n < count; ++n) {
    const Cell cell = cells[n];
    for (int64_t u = units.begin; u < rest; u += kStride) {
      const auto at = [&](int i) { return Lanes{u + i * kLanes, units.total, kLanes}; };
      Abreast([&](int i) JAXLSTM_LAMBDA { return Tanh(c(cell, at(i))); },
              [&](int i, Vec squashed) JAXLSTM_LAMBDA { use(cell, at(i), squashed); });
    }
  }
  EachVector(cells, count, {rest, units.end, units.total},
             [&](const Cell& cell, Lanes at) JAXLSTM_LAMBDA { use(cell, at, Tanh(c(cell, at))); });
}

template <class T>
JAXLSTM_INLINE void LoadPeepholes(const CellOptions& options, const void* from, Lanes lanes,
                                  Vec (&to)[kPeepholes]) {
  for (int i = 0; i < kPeepholes; ++i) to[i] = options.peepholes ? lanes.Load<T>(from, i) : Vec{};
}

template <class T, class Operand>
void ForwardCells(const CellOptions& options, const ForwardCell* cells, int64_t count, Units units,
                  const float* bias, const void* peephole) {
  const auto z = [bias](const ForwardCell& cell, Lanes lanes, int gate) JAXLSTM_LAMBDA {
    const int64_t at = lanes.unit * kGates + gate * kLanes;
    return Load(cell.z, at) + Load(bias, at);
  };
  const auto write_c = [](const ForwardCell& cell, Lanes lanes, const Vec(&kept)[kGates], Vec old_c,
                          Vec c) JAXLSTM_LAMBDA {
    Store(c, cell.c, lanes.unit);
    if (!cell.saved.gates) return;
#pragma GCC unroll 4
    for (int gate = 0; gate < kGates; ++gate) lanes.Store(kept[gate], cell.saved.gates, gate);
    lanes.Store(old_c, cell.saved.c);
  };
  const auto write_h = [](const ForwardCell& cell, Lanes lanes, Vec h) JAXLSTM_LAMBDA {
    lanes.Store<Operand>(T::Widen(T::Narrow(h)), cell.h);  // the padding has to stay 0
    lanes.Store<T>(h, cell.y);
  };
  if (options.general) {
    return EachVector(cells, count, units, [&](const ForwardCell& cell, Lanes at) {
      const Vec all[] = {z(cell, at, 0), z(cell, at, 1), z(cell, at, 2), z(cell, at, 3)};
      const Vec old_c = Load(cell.old_c, at.unit);
      Vec peepholes[kPeepholes];
      LoadPeepholes<T>(options, peephole, at, peepholes);
      const GeneralCell<CellMath> step(options, all, old_c, peepholes);
      write_c(cell, at, all, old_c, step.c());
      write_h(cell, at, step.h());
    });
  }
  EachVector(cells, count, units, [&](const ForwardCell& cell, Lanes at) JAXLSTM_LAMBDA {
    const Vec i = GateSigmoid(z(cell, at, 0)), f = GateSigmoid(z(cell, at, 1));
    const Vec g = Tanh(z(cell, at, 2)), o = GateSigmoid(z(cell, at, 3));
    const Vec old_c = Load(cell.old_c, at.unit);
    write_c(cell, at, {i, f, g, o}, old_c, f * old_c + i * g);
    Store(o, cell.z, at.unit * kGates);
  });
  // A loop of its own, since this tanh has to wait for the gates.
  EachSquashed(
      cells, count, units,
      [](const ForwardCell& cell, Lanes at) JAXLSTM_LAMBDA { return Load(cell.c, at.unit); },
      [&](const ForwardCell& cell, Lanes at, Vec squashed)
          JAXLSTM_LAMBDA { write_h(cell, at, Load(cell.z, at.unit * kGates) * squashed); });
}

template <class T, class Operand>
void BackwardCells(const CellOptions& options, const BackwardCell* cells, int64_t count,
                   Units units, const void* peephole) {
  if (options.general) {
    return EachVector(cells, count, units, [&](const BackwardCell& cell, Lanes at) {
      Vec z[kGates], dz[kGates], peepholes[kPeepholes];
      for (int gate = 0; gate < kGates; ++gate) z[gate] = at.Load(cell.saved.gates, gate);
      LoadPeepholes<T>(options, peephole, at, peepholes);
      const Vec old_c = at.Load(cell.saved.c), dh = at.Load(cell.dh) + at.Load<T>(cell.dy);
      const GeneralCell<CellMath> step(options, z, old_c, peepholes);
      Store(step.Retreat(Load(cell.dc, at.unit), dh, dz), cell.old_dc, at.unit);
      for (int gate = 0; gate < kGates; ++gate) at.Store<Operand>(dz[gate], cell.dz, gate);
      if (!options.peepholes) return;
      const Vec terms[] = {dz[0] * old_c, dz[1] * old_c, dz[3] * step.c()};
      for (int i = 0; i < kPeepholes; ++i) {
        at.Store(at.Load(cell.dpeephole, i) + terms[i], cell.dpeephole, i);
      }
    });
  }
  const auto new_c = [](const BackwardCell& cell, Lanes at) JAXLSTM_LAMBDA {
    const float* const gates = cell.saved.gates;
    return at.Load(gates, 1) * at.Load(cell.saved.c) + at.Load(gates, 0) * at.Load(gates, 2);
  };
  EachSquashed(cells, count, units, new_c,
               [](const BackwardCell& cell, Lanes at, Vec squashed) JAXLSTM_LAMBDA {
                 const float* const gates = cell.saved.gates;
                 const Vec i = at.Load(gates, 0), f = at.Load(gates, 1), g = at.Load(gates, 2);
                 const Vec o = at.Load(gates, 3), old_c = at.Load(cell.saved.c);
                 const Vec dh = at.Load(cell.dh) + at.Load<T>(cell.dy);
                 const Vec dc = Load(cell.dc, at.unit) + dh * o * (1 - squashed * squashed);
                 at.Store<Operand>(dc * (g * i * (1 - i)), cell.dz, 0);
                 at.Store<Operand>(dc * (old_c * f * (1 - f)), cell.dz, 1);
                 at.Store<Operand>(dc * (i * (1 - g * g)), cell.dz, 2);
                 at.Store<Operand>(dh * (squashed * o * (1 - o)), cell.dz, 3);
                 Store(dc * f, cell.old_dc, at.unit);
               });
}

}  // namespace
}  // namespace jaxlstm::simd
