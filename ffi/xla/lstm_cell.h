// The `cell` attribute of every LSTM target. `Cell.attribute` in jaxlstm/_lstm/cell.py writes it.
#pragma once

#include "core/cell.h"
#include "xla/buffers.h"

namespace jaxlstm {

// general, peepholes, clip, and then each activation's kind, alpha and beta
using CellAttribute = ffi::Span<const float>;

inline CellOptions ReadCell(CellAttribute values) {
  if (values.size() != 12) throw std::invalid_argument("cell must have 12 numbers");
  const auto activation = [&](size_t at) -> Activation {
    if (!(values[at] >= 0 && values[at] <= Activation::kSoftplus)) {
      throw std::invalid_argument("cell names an unknown activation");
    }
    return {static_cast<Activation::Kind>(values[at]), values[at + 1], values[at + 2]};
  };
  const bool peepholes = values[1] != 0, general = values[0] != 0 || peepholes;
  return {general, peepholes, values[2], activation(3), activation(6), activation(9)};
}

}  // namespace jaxlstm
