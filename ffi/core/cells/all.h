// The list of cells. Every engine is compiled for each one, and every module gets its targets.
#pragma once

#include <utility>

#include "core/cells/gru.h"
#include "core/cells/lstm.h"

namespace jaxlstm {

// A cell's description, for code that is not compiled for each cell.
struct CellKind {
  const char* name;
  int gates, separate_gates, peepholes, memory_gate;

  constexpr int sums() const { return gates + separate_gates; }
};

// Enough of a `Math` to read a cell's constants.
struct NoMath {
  using V = float;
};

template <template <class> class Cell>
constexpr CellKind kKindOf{Cell<NoMath>::kName, Cell<NoMath>::kGates, Cell<NoMath>::kSeparateGates,
                           Cell<NoMath>::kPeepholes, Cell<NoMath>::kMemoryGate};

template <template <class> class... Cells>
struct CellList {
  static constexpr int kCount = sizeof...(Cells);
  static constexpr CellKind kKinds[] = {kKindOf<Cells>...};
};

// cmake/common.cmake reads this list too. A cell's place in it is its index in every table.
using AllCells = CellList<Lstm, GeneralLstm, Gru, GeneralGru>;

using CellIndices = std::make_integer_sequence<int, AllCells::kCount>;

}  // namespace jaxlstm
