// A block's product, with the weights in registers, and the layouts of what goes in and comes out.
#pragma once

#include <type_traits>

#include "cuda/kernels/numbers.h"
#include "cuda/recurrent/fast/shape.h"

namespace jaxlstm::cuda::fast {

using Words = Vector<uint32_t>;

// Where an element is in an operand, which is [chunks, 8 rows, 64 bytes]. A sum does not care in
// which order the depth comes, so lane i takes the i-th 16 bytes of each chunk, and packing.cu
// gives the weights the same order.
template <class Element>
__device__ uint32_t OperandOffset(uint32_t row, uint32_t depth) {
  const uint32_t byte = depth * sizeof(Element);
  return byte / kChunkBytes * kOperandChunkBytes + row * kChunkBytes + byte % kChunkBytes;
}

// Sums for 16 outputs of 8 rows. An mma leaves outputs g and g + 8 of rows 2q and 2q + 1 in lane
// 4g + q. Their order here lets a warp store those, or load two whole rows, without a bank
// conflict.
struct SumsTile {
  Vector<float> fragments[32];

  static __device__ uint32_t FragmentOf(uint32_t g, uint32_t q) { return 8 * q + (g ^ 2 * q); }
  static __device__ uint32_t OwnFragment() {
    return FragmentOf(threadIdx.x % 32 / 4, threadIdx.x % 4);
  }
};
static_assert(sizeof(SumsTile) == kSumsTileBytes);

constexpr int kTileSums = kMmaOutputs * kMmaRows;

// Where the sum for this thread's first unit is, in some tiles that start with its block's first.
template <class Shape>
__device__ const float* OwnSum(const SumsTile* tiles) {
  const uint32_t output = Shape::Lane() % 16, row = Shape::Row();
  const auto& fragment =
      tiles[Shape::UnitTile(0)].fragments[SumsTile::FragmentOf(output % 8, row / 2)];
  return PinnedShared(&fragment.at[output / 8 * 2 + row % 2]);
}

// Adds parts that are kTiles apart. Their order is fixed, and so are the bits.
template <int kParts, int kTiles>
__device__ float Total(const float* first) {
  float terms[kParts];
#pragma unroll
  for (int i = 0; i < kParts; ++i) terms[i] = first[i * kTiles * kTileSums];
#pragma unroll
  for (int distance = 1; distance < kParts; distance *= 2) {
#pragma unroll
    for (int i = 0; i + distance < kParts; i += 2 * distance) terms[i] += terms[i + distance];
  }
  return terms[0];
}

template <class T>
__device__ T* PlusBytes(T* pointer, uint32_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(pointer) + bytes);
}

// One warp's part of the block's weights, as the A operands of its mma instructions.
template <class Shape>
class WarpWeights {
 public:
  using Operand = Words[Shape::kWarpChunks];
  using Sums = Vector<float>[Shape::kWarpTiles];

  __device__ __forceinline__ explicit WarpWeights(const char* slice) {
    const Words* const lane_words = reinterpret_cast<const Words*>(slice) + Shape::Lane();
#pragma unroll
    for (int tile = 0; tile < Shape::kWarpTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 2 * Shape::kWarpChunks; ++i) {
        fragments_[tile][i] =
            lane_words[((Shape::Tile(tile) * Shape::kChunks + Shape::Chunk(0)) * 2 + i) * 32];
      }
    }
  }

  // Where this lane's first 16 bytes are in an operand.
  static __device__ uint32_t OwnOffset() {
    return Shape::Chunk(0) * kOperandChunkBytes + Shape::Lane() * 16;
  }

  static __device__ void Load(Operand& operand, const char* lane_start) {
#pragma unroll
    for (int i = 0; i < Shape::kWarpChunks; ++i) {
      operand[i] = LoadVector<uint32_t>(lane_start + i * kOperandChunkBytes);
    }
  }

  // Neighbouring instructions add to different tiles, so none waits for the one before it.
  __device__ __forceinline__ void Multiply(Sums& sums, const Operand& operand) const {
#pragma unroll
    for (int tile = 0; tile < Shape::kWarpTiles; ++tile) sums[tile] = {};
#pragma unroll
    for (int i = 0; i < 2 * Shape::kWarpChunks; ++i) {
      const uint32_t* const half = operand[i / 2].at + i % 2 * 2;
#pragma unroll
      for (int tile = 0; tile < Shape::kWarpTiles; ++tile) {
        Shape::Math::Mma(sums[tile].at, fragments_[tile][i].at, {half[0], half[1]});
      }
    }
  }

 private:
  Words fragments_[Shape::kWarpTiles][2 * Shape::kWarpChunks];
};

}  // namespace jaxlstm::cuda::fast
