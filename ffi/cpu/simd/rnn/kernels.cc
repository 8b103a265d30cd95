// Compiled once for each instruction set: see ../kernels.h.
#include "cpu/simd/kernels.h"

#include "cpu/simd/rnn/elementwise.h"

namespace jaxlstm::simd {
namespace {

template <class Cell, class Operand>
constexpr RnnKernels::Passes PassesOf() {
  RnnKernels::Passes passes{};
  passes.forward = ByType<CellForward<Cell, F32, F32>, CellForward<Cell, BF16, Operand>,
                          CellForward<Cell, F16, F32>>;
  passes.tangents = ByType<CellTangents<Cell, F32, F32>, CellTangents<Cell, BF16, Operand>,
                           CellTangents<Cell, F16, F32>>;
  passes.backward = ByType<CellBackward<Cell, F32, F32>, CellBackward<Cell, BF16, Operand>,
                           CellBackward<Cell, F16, F32>>;
  return passes;
}

// The products of a bfloat16 call read `Operand`.
template <class Operand, template <class> class... Cells>
constexpr RnnKernels RnnTable(CellList<Cells...>) {
  RnnKernels table{{PassesOf<Cells<CellMath>, Operand>()...}, nullptr, nullptr};
  table.write_output =
      ByType<WriteProjected<F32, F32>, WriteProjected<BF16, Operand>, WriteProjected<F16, F32>>;
  table.add_cotangents =
      ByType<AddCotangents<F32, F32>, AddCotangents<BF16, Operand>, AddCotangents<F16, F32>>;
  return table;
}

}  // namespace

// Constants, so that no code of this instruction set runs when the module is loaded.
constexpr RnnKernels JAXLSTM_INSTRUCTION_SET::kRnn = RnnTable<F32>(AllCells{});
#if defined(__AVX512BF16__)
constexpr RnnKernels JAXLSTM_INSTRUCTION_SET::kBf16Rnn = RnnTable<BF16>(AllCells{});
#endif

}  // namespace jaxlstm::simd
