// The attributes that say which cell an LSTM target runs. `Cell.attributes` in
// jaxlstm/_lstm/cell.py writes them.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "core/cell.h"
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

inline CellOptions ReadCell(ffi::Dictionary attributes) {
  CellOptions cell{};
  cell.peepholes = Attribute<bool>(attributes, "peepholes");
  cell.clip = Attribute<float>(attributes, "clip");
  cell.gate = ReadActivation(attributes, "gate");
  cell.candidate = ReadActivation(attributes, "candidate");
  cell.output = ReadActivation(attributes, "output");
  cell.general = Attribute<bool>(attributes, "general") || cell.peepholes;
  return cell;
}

}  // namespace jaxlstm
