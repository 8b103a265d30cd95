// The GRU's arithmetic. jaxlstm/_cells/gru.py is the definition.
//
// Its gates are r, z and n. The reset gate scales only h's part of n, so n is a separate gate, and
// the sums are r, z, n from x and n from h. Its memory, c, is its output before that is rounded.
#pragma once

#include "core/cells/cell.h"

namespace jaxlstm {

// What the two GRUs share: everything after the activations.
template <class Math>
struct GruGates {
  using V = typename Math::V;
  using Step = CellStep<Math, 4>;

  JAXLSTM_CELL CellState<Math> Forward(const Step& step) const {
    const V h = (1 - z.value) * n.value + z.value * step.old_c;
    return {h, h};
  }

  JAXLSTM_CELL Step Backward(const Step& step, CellState<Math> d) const {
    const V n_from_h = step.gates[3], dh = d.c + d.h;
    const V dn = dh * ((1 - z.value) * n.slope);
    const V dr = dn * (n_from_h * r.slope);
    const V dz = dh * ((step.old_c - n.value) * z.slope);
    return {{dr, dz, dn, dn * r.value}, dh * z.value};
  }

  Activated<Math> r, z, n;
};

// The standard cell. It saves r and z activated, since their slopes follow from them.
template <class Math>
struct Gru : CellBase {
  static constexpr const char* kName = "gru";
  static constexpr int kGates = 3, kSeparateGates = 1, kMemoryGate = 1;
  using V = typename Math::V;
  using Step = CellStep<Math, 4>;

  JAXLSTM_CELL void Activate(Step& step) const {
    auto& [r, z, n_from_x, n_from_h] = step.gates;
    r = Math::Sigmoid(r);
    z = Math::Sigmoid(z);
  }

  JAXLSTM_CELL V Squash(const Step& step) const {
    const auto& [r, z, n_from_x, n_from_h] = step.gates;
    return Math::Tanh(n_from_x + r * n_from_h);
  }

  JAXLSTM_CELL CellState<Math> Forward(const Step& step, V n) const {
    return GatesOf(step, n).Forward(step);
  }

  JAXLSTM_CELL Step Backward(const Step& step, V n, CellState<Math> d) const {
    return GatesOf(step, n).Backward(step, d);
  }

 private:
  JAXLSTM_CELL GruGates<Math> GatesOf(const Step& step, V n) const {
    const auto& [r, z, n_from_x, n_from_h] = step.gates;
    return {{r, r * (1 - r)}, {z, z * (1 - z)}, {n, 1 - n * n}};
  }
};

// The cell with any activations. It saves its sums.
template <class Math>
struct GeneralGru : CellBase {
  static constexpr const char* kName = "gru_general";
  static constexpr int kGates = 3, kSeparateGates = 1;
  using V = typename Math::V;
  using Step = CellStep<Math, 4>;

  JAXLSTM_CELL CellState<Math> Forward(const Step& step, Nothing) const {
    return GatesOf(step).Forward(step);
  }

  JAXLSTM_CELL Step Backward(const Step& step, Nothing, CellState<Math> d) const {
    return GatesOf(step).Backward(step, d);
  }

 private:
  JAXLSTM_CELL GruGates<Math> GatesOf(const Step& step) const {
    const auto& [r, z, n_from_x, n_from_h] = step.gates;
    const Activated<Math> reset = Math::Apply(options.gate, r);
    return {reset, Math::Apply(options.gate, z),
            Math::Apply(options.candidate, n_from_x + reset.value * n_from_h)};
  }
};

}  // namespace jaxlstm
