// The LSTM's arithmetic. Its gates are i, f, g and o. jaxlstm/_cells/lstm.py is the definition.
#pragma once

#include "core/cells/cell.h"

namespace jaxlstm {

// The standard cell. It saves its activated gates, since their slopes follow from them.
template <class Math>
struct Lstm : CellBase {
  static constexpr const char* kName = "lstm";
  static constexpr int kGates = 4, kMemoryGate = 1;
  using V = typename Math::V;
  using Step = CellStep<Math, 4>;

  JAXLSTM_CELL void Activate(Step& step) const {
    auto& [i, f, g, o] = step.gates;
    i = Math::Sigmoid(i);
    f = Math::Sigmoid(f);
    g = Math::Tanh(g);
    o = Math::Sigmoid(o);
  }

  JAXLSTM_CELL V Squash(const Step& step) const {
    const auto& [i, f, g, o] = step.gates;
    return Math::Tanh(f * step.old_c + i * g);
  }

  JAXLSTM_CELL CellState<Math> Forward(const Step& step, V tanh_c) const {
    const auto& [i, f, g, o] = step.gates;
    return {f * step.old_c + i * g, o * tanh_c};
  }

  JAXLSTM_CELL Step Backward(const Step& step, V tanh_c, CellState<Math> d) const {
    const auto& [i, f, g, o] = step.gates;
    const V dc = d.c + d.h * o * (1 - tanh_c * tanh_c);
    const V di = dc * (g * i * (1 - i));
    const V df = dc * (step.old_c * f * (1 - f));
    const V dg = dc * (i * (1 - g * g));
    const V d_o = d.h * (tanh_c * o * (1 - o));
    return {{di, df, dg, d_o}, dc * f};
  }
};

// The cell with peepholes, clipping and any activations. It saves its sums.
template <class Math>
struct GeneralLstm : CellBase {
  static constexpr const char* kName = "lstm_general";
  static constexpr int kGates = 4;
  static constexpr int kPeepholes = 3;  // i and f read the old c, and o the new
  using V = typename Math::V;
  using Step = CellStep<Math, 4, kPeepholes>;

  JAXLSTM_CELL CellState<Math> Forward(const Step& step, Nothing) const {
    const Values v = ValuesOf(step);
    return {v.c, v.o.value * v.squashed.value};
  }

  JAXLSTM_CELL Step Backward(const Step& step, Nothing, CellState<Math> d) const {
    const Values v = ValuesOf(step);
    const auto& [peep_i, peep_f, peep_o] = step.peepholes;
    const V d_o = d.h * v.squashed.value * v.o.slope;
    const V dc = v.excess > 0 ? V{} : Peep(d.c + d.h * v.o.value * v.squashed.slope, peep_o, d_o);
    const V di = dc * v.by_i, df = dc * v.by_f, dg = dc * v.by_g;
    const V old_dc = Peep(Peep(dc * v.by_old_c, peep_i, di), peep_f, df);
    return {{di, df, dg, d_o}, old_dc, {di * step.old_c, df * step.old_c, d_o * v.c}};
  }

 private:
  struct Values {
    // The slopes of c. These need fewer of a GPU's registers than their factors would.
    V by_i, by_f, by_g, by_old_c;
    Activated<Math> o, squashed;
    V c;
    V excess;  // positive where c was clipped
  };

  JAXLSTM_CELL Values ValuesOf(const Step& step) const {
    const auto& [i, f, g, o] = step.gates;
    const auto& [peep_i, peep_f, peep_o] = step.peepholes;
    const auto input = Math::Apply(options.gate, Peep(i, peep_i, step.old_c));
    const auto candidate = Math::Apply(options.candidate, g);
    Values v;
    v.by_i = candidate.value * input.slope;
    v.by_g = input.value * candidate.slope;
    const V added = input.value * candidate.value;
    const auto forget = Math::Apply(options.gate, Peep(f, peep_f, step.old_c));
    v.by_f = step.old_c * forget.slope;
    v.by_old_c = forget.value;
    const V raw = forget.value * step.old_c + added, clip = Math::All(options.clip);
    v.excess = Math::Abs(raw) - clip;
    v.c = raw > clip ? clip : raw < -clip ? -clip : raw;
    v.o = Math::Apply(options.gate, Peep(o, peep_o, v.c));
    v.squashed = Math::Apply(options.output, v.c);
    return v;
  }

  // An absent peephole is not multiplied as a zero, because c may be infinite.
  JAXLSTM_CELL V Peep(V sum, V peephole, V factor) const {
    return options.peepholes ? sum + peephole * factor : sum;
  }
};

}  // namespace jaxlstm
