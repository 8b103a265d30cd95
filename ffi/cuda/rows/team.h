// Merges the sums of a team's members: by shuffles within a warp, through shared memory within a
// block, and through each other's shared memory within a cluster. The order is fixed, so every run
// gives the same bits.
//
// Shared memory holds a sum for each of the block's warps and then for each of the cluster's
// blocks, times the tile's columns.
#pragma once

#include "cuda/rows/share.h"

namespace jaxlstm::cuda::rows {

// Every thread of the grid makes one, and calls Merge once.
template <Layout kLayout>
class Team {
  static constexpr bool kHasColumns = kLayout == Layout::kStrided;
  static constexpr int kMostSums = kMostThreads / 32;  // of warps or of blocks, for one line
  static_assert(kMostClusterBlocks <= kMostSums);

 public:
  __device__ __forceinline__ Team(const Tiling& tiling, const Place& place)
      : tiling_(tiling), block_(place.block), columns_(kHasColumns ? tiling.columns : 1) {
    // A block's shared memory may be written only once it runs. The wait for this comes in Merge.
    if (InCluster()) AnnounceToCluster();
  }

  // Gives every member the sum of the whole line. `context` is passed on to the sum's methods.
  template <class Sum, class... Context>
  __device__ __forceinline__ void Merge(Sum& sum, Context... context) const {
    constexpr bool kHasWarps = kLayout == Layout::kCluster || kLayout == Layout::kStreamed;
    AcrossLanes(sum, kHasWarps ? 32 : tiling_.lanes, context...);
    if (kLayout == Layout::kShort || (!kHasWarps && tiling_.warps == 1)) return;

    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Sum* const of_warps = reinterpret_cast<Sum*>(SharedMemory());
    if (lane < columns_) of_warps[warp * columns_ + lane] = sum;
    __syncthreads();
    Gather(sum, of_warps, tiling_.warps, context...);
    if (!InCluster()) return;

    // Each block sends its sums to all. None is written to after the barrier, so any may then exit.
    Sum* const of_blocks = of_warps + tiling_.warps * columns_;
    const int peer = kHasColumns ? threadIdx.x >> tiling_.column_bits : threadIdx.x;
    WaitForCluster();
    if (peer < Blocks()) {
      Sum* const slot = of_blocks + block_ * columns_ + (lane & (columns_ - 1));
      *reinterpret_cast<Sum*>(InBlock(reinterpret_cast<char*>(slot), peer)) = sum;
    }
    SyncCluster();
    Gather(sum, of_blocks, Blocks(), context...);
  }

 private:
  __device__ __forceinline__ int Blocks() const { return tiling_.team_blocks.value; }

  __device__ __forceinline__ bool InCluster() const {
    if (kLayout == Layout::kShort || kLayout == Layout::kBlock) return false;
    return kLayout == Layout::kCluster || Blocks() > 1;
  }

  // Within each group of so many lanes, merges those that have the same column.
  template <class Sum, class... Context>
  __device__ __forceinline__ void AcrossLanes(Sum& sum, int lanes, Context... context) const {
    const auto distances = [&](auto shuffle) {
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        if (distance >= lanes) break;
        if (distance >= columns_) shuffle(distance);
      }
    };
    sum.AddAcross(distances, context...);
  }

  // Replaces `sum` with the total of the `count` sums for its column.
  template <class Sum, class... Context>
  __device__ __forceinline__ void Gather(Sum& sum, const Sum* sums, int count,
                                         Context... context) const {
    sum = Sum{};
    if constexpr (kHasColumns) {
#pragma unroll 1
      for (int i = threadIdx.x % 32; i < count * columns_; i += 32) sum.Add(sums[i], context...);
      AcrossLanes(sum, 32, context...);
    } else {
      const int i = threadIdx.x % kMostSums;
      if (i < count) sum = sums[i];
      AcrossLanes(sum, kMostSums, context...);
    }
  }

  const Tiling& tiling_;
  int block_, columns_;
};

}  // namespace jaxlstm::cuda::rows
