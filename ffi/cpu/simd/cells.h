// The LSTM's elementwise arithmetic. It is apart from the products, so that another kind of cell
// adds one function here and leaves the tiles alone.
#pragma once

#include "cpu/simd/functions.h"
#include "cpu/simd/kernels.h"

namespace jaxlstm::simd {
namespace {

template <class T>
void ForwardCells(const ForwardCell* cells, int64_t count, Units units, const float* bias) {
  for (int64_t n = 0; n < count; ++n) {
    const ForwardCell cell = cells[n];
    for (int64_t u = units.begin; u < units.end; u += kLanes) {
      const int lanes = LanesUpTo(u, units.end);
      const auto z = [&](int gate) {
        const int64_t at = u * kGates + gate * kLanes;
        return Load(cell.z, at) + Load(bias, at);
      };
      const Vec i = GateSigmoid(z(0)), f = GateSigmoid(z(1)), g = Tanh(z(2)), o = GateSigmoid(z(3));
      const Vec old_c = Load(cell.old_c, u);
      const Vec c = f * old_c + i * g;
      const Vec h = o * Tanh(c);
      Store(c, cell.c, u);
      Store(T::Widen(T::Narrow(h)), cell.h, u);
      Store<T>(h, cell.y, u, lanes);
      if (cell.saved.gates) {
        Store(i, cell.saved.gates, u, lanes);
        Store(f, cell.saved.gates, u + units.total, lanes);
        Store(g, cell.saved.gates, u + 2 * units.total, lanes);
        Store(o, cell.saved.gates, u + 3 * units.total, lanes);
        Store(old_c, cell.saved.c, u, lanes);
        Store<T>(Load(cell.old_h, u), cell.saved.h, u, lanes);
      }
    }
  }
}

template <class T>
void BackwardCells(const BackwardCell* cells, int64_t count, Units units) {
  for (int64_t n = 0; n < count; ++n) {
    const BackwardCell cell = cells[n];
    for (int64_t u = units.begin; u < units.end; u += kLanes) {
      const int lanes = LanesUpTo(u, units.end);
      const auto saved = [&](int gate) {
        return Load(cell.saved.gates, u + gate * units.total, lanes);
      };
      const Vec i = saved(0), f = saved(1), g = saved(2), o = saved(3);
      const Vec old_c = Load(cell.saved.c, u, lanes);
      const Vec squashed = Tanh(f * old_c + i * g);
      const Vec dh = Load(cell.dh, u, lanes) + Load<T>(cell.dy, u, lanes);
      const Vec dc = Load(cell.dc, u) + dh * o * (1 - squashed * squashed);
      Store(dc * (g * i * (1 - i)), cell.dz, u, lanes);
      Store(dc * (old_c * f * (1 - f)), cell.dz, u + units.total, lanes);
      Store(dc * (i * (1 - g * g)), cell.dz, u + 2 * units.total, lanes);
      Store(dh * (squashed * o * (1 - o)), cell.dz, u + 3 * units.total, lanes);
      Store(dc * f, cell.old_dc, u);
    }
  }
}

}  // namespace
}  // namespace jaxlstm::simd
