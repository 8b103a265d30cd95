// The attributes that give a cell's options. `Cell.attributes` in jaxlstm/_recurrence/cell.py
// writes them.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "core/cells/all.h"
#include "xla/buffers.h"

namespace jaxlstm {

// `role` is "gate", "candidate" or "output".
inline Activation ReadActivation(ffi::Dictionary attributes, const std::string& role) {
  constexpr std::pair<std::string_view, Activation::Kind> kKinds[] = {
      {"sigmoid", Activation::kSigmoid},
      {"tanh", Activation::kTanh},
      {"relu", Activation::kRelu},
      {"affine", Activation::kAffine},
      {"leaky_relu", Activation::kLeakyRelu},
      {"thresholded_relu", Activation::kThresholdedRelu},
      {"scaled_tanh", Activation::kScaledTanh},
      {"hard_sigmoid", Activation::kHardSigmoid},
      {"elu", Activation::kElu},
      {"softsign", Activation::kSoftsign},
      {"softplus", Activation::kSoftplus}};
  const auto given = Attribute<std::string_view>(attributes, role + "_activation");
  for (const auto& [name, kind] : kKinds) {
    if (name != given) continue;
    return {kind, Attribute<float>(attributes, role + "_alpha"),
            Attribute<float>(attributes, role + "_beta")};
  }
  throw std::invalid_argument("there is no activation named " + std::string(given));
}

inline CellOptions ReadCellOptions(ffi::Dictionary attributes, const CellKind& kind) {
  CellOptions options{};
  options.peepholes = Attribute<bool>(attributes, "peepholes");
  if (options.peepholes && kind.peepholes == 0) {
    throw std::invalid_argument(std::string("the cell ") + kind.name + " has no peepholes");
  }
  options.clip = Attribute<float>(attributes, "clip");
  options.gate = ReadActivation(attributes, "gate");
  options.candidate = ReadActivation(attributes, "candidate");
  options.output = ReadActivation(attributes, "output");
  return options;
}

}  // namespace jaxlstm
