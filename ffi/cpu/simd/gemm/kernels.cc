// Compiled once for each instruction set: see ../kernels.h.
#include "cpu/simd/kernels.h"

#include "cpu/simd/gemm/pack.h"
#include "cpu/simd/gemm/tile.h"

namespace jaxlstm::simd {
namespace {

// The products of bfloat16 arrays read `Operand`.
template <class Operand>
constexpr GemmKernels GemmTable() {
  GemmKernels table{};
  table.lanes = kLanes;
  table.tile_rows = kTileRows;
  table.tile_vectors = kTileVectors;
  table.bf16_operand = kPerWord<Operand> == 2 ? Type::kBF16 : Type::kF32;
  table.multiply = ByType<Multiply<F32>, Multiply<Operand>, Multiply<F32>>;
  table.pack_row = ByType<PackRow<F32>, PackRow<BF16, Operand>, PackRow<F16>>;
  table.pack_panel = ByType<PackPanel<F32, F32>, PackPanel<BF16, Operand>, PackPanel<F16, F32>>;
  table.pack_transposed =
      ByType<PackTransposed<F32, F32>, PackTransposed<BF16, Operand>, PackTransposed<F16, F32>>;
  table.unpack_row = ByType<UnpackRow<F32>, UnpackRow<BF16, Operand>, UnpackRow<F16>>;
  table.widen = ByType<PackRow<F32>, PackRow<BF16>, PackRow<F16>>;
  table.narrow = ByType<UnpackRow<F32>, UnpackRow<BF16>, UnpackRow<F16>>;
  return table;
}

}  // namespace

// Constants, so that no code of this instruction set runs when the module is loaded.
constexpr GemmKernels JAXLSTM_INSTRUCTION_SET::kGemm = GemmTable<F32>();
#if defined(__AVX512BF16__)
constexpr GemmKernels JAXLSTM_INSTRUCTION_SET::kBf16Gemm = GemmTable<BF16>();
#endif

}  // namespace jaxlstm::simd
