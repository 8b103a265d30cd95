// How one variant of the fast engine divides a block's work among its threads.
#pragma once

#include "cuda/kernels/device.h"
#include "cuda/recurrent/fast/layout.h"

namespace jaxlstm::cuda::fast {

template <class PassOfCell, Kernel kOwnKernel, int kOwnWidth>
struct Shape {
  using CellPass = PassOfCell;
  using Math = typename CellPass::Math;
  using Element = typename Math::Element;
  static constexpr Kernel kKernel = kOwnKernel;
  static constexpr bool kIsForward = CellPass::kPass == Pass::kForward;
  static constexpr int kWidth = kOwnWidth, kUnits = UnitsOfBlock(kKernel, kWidth);
  static constexpr int kUnitTiles = kUnits / kMmaOutputs;

  // The block's product has so many tiles of 16 outputs, and so many chunks of depth.
  static constexpr Packing kPacking =
      PackingOf({kKernel, sizeof(Element), kWidth}, CellPass::kGates, CellPass::kPass);
  static constexpr int kTiles = kPacking.outputs / kMmaOutputs, kChunks = kPacking.chunks;
  static constexpr int kSliceBytes = kPacking.SliceBytes();

  // Each warp takes one split of the depth, for every kAcross-th tile.
  static constexpr int kSplits = kIsForward                       ? kBlockWarps / kUnitTiles
                                 : kKernel == Kernel::kFastBlock ? 4
                                                                 : 1;
  static constexpr int kAcross = kBlockWarps / kSplits;
  static constexpr int kWarpTiles = kTiles / kAcross, kWarpChunks = kChunks / kSplits;
  static_assert(kWarpTiles * kAcross == kTiles && kWarpChunks * kSplits == kChunks);

  static __device__ uint32_t Warp() { return threadIdx.x / 32; }
  static __device__ uint32_t Lane() { return threadIdx.x % 32; }
  static __device__ uint32_t Split() { return Warp() / kAcross; }
  static __device__ uint32_t Tile(int i) { return i * kAcross + Warp() % kAcross; }
  static __device__ uint32_t Chunk(int i) { return Split() * kWarpChunks + i; }

  // A warp updates 16 neighbouring units of two rows, and in a wide block does so several times. So
  // its loads and stores are whole sectors. A block of 16 units leaves half its warps out of this.
  static constexpr int kThreadUnits = CeilDiv(kUnits, 32);
  static __device__ bool HasUnits() { return kUnits >= 32 || Warp() < 4; }
  static __device__ uint32_t Row() { return Warp() % 4 * 2 + Lane() / 16; }
  static __device__ uint32_t UnitTile(int i) { return Warp() / 4 + 2 * i; }
  static __device__ uint32_t Unit(int i) { return UnitTile(i) * kMmaOutputs + Lane() % 16; }
};

}  // namespace jaxlstm::cuda::fast
