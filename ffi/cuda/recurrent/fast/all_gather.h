// The forward pass's exchange. Each block sends its units' h to the whole group, and multiplies the
// h that it receives.
#pragma once

#include "cuda/recurrent/fast/links.h"

namespace jaxlstm::cuda::fast {

template <class Shape>
class AllGather {
  using Element = typename Shape::Element;
  using Weights = WarpWeights<Shape>;
  static constexpr bool kInCluster = Shape::kKernel == Kernel::kFastCluster;
  static constexpr bool kIsStaged = Shape::kKernel == Kernel::kFastStaged;
  static constexpr int kGates = Shape::CellPass::kGates;
  static constexpr int kInVector = Vector<Element>::kSize;

  static constexpr int kOperandBytes = Shape::kChunks * kOperandChunkBytes;

  struct Message {
    alignas(16) char operand[kOperandBytes];
    // What is meant for a cluster's absent blocks goes here, and is never read.
    Element unwanted[kInCluster ? Shape::kUnits * kMmaRows : kInVector];
  };
  using Link = LinkOf<Shape::kKernel, Message, kOperandBytes>;

 public:
  struct Shared {
    typename Link::Shared link;
    // A cluster's blocks have only one barrier in each turn, so their warps may be a turn apart.
    SumsTile sums[kInCluster ? 2 : 1][Shape::kSplits][Shape::kTiles];
    alignas(16) Element outgoing[kInCluster ? kBlockWarps : 1][32];
  };

  __device__ __forceinline__ AllGather(Shared& shared, const Membership& group, const char* slice)
      : link(shared.link, group),
        weights_(slice),
        group_units_(group.blocks * Shape::kUnits),
        operand_(PlaceInFirstSlot<char>(link, Weights::OwnOffset())),
        fragment_(PinnedShared(
            &shared.sums[0][Shape::Split()][Shape::Tile(0)].fragments[SumsTile::OwnFragment()])),
        sum_(OwnSum<Shape>(shared.sums[0][0])) {
    if constexpr (kInCluster) {
      // The warp's 32 values make a few vectors, and each lane sends one of those to a block or
      // two.
      constexpr int kVectors = 32 / kInVector;
      const uint32_t first_lane = Shape::Lane() % kVectors * kInVector;
      own_h_ = PinnedShared(&shared.outgoing[Shape::Warp()][Shape::Lane()]);
      vector_ = PinnedShared(&shared.outgoing[Shape::Warp()][first_lane]);
      const uint32_t row = Shape::Warp() % 4 * 2 + first_lane / 16;
      const uint32_t unit = Shape::UnitTile(0) * kMmaOutputs + first_lane % 16;
#pragma unroll
      for (int i = 0; i < kSends; ++i) {
        const uint32_t rank = (32 * i + Shape::Lane()) / kVectors;
        const auto offset = [&](uint32_t sender) {
          return OperandOffset<Element>(row, sender * Shape::kUnits + unit);
        };
        destinations_[i] = link.DestinationIn(rank, offset(group.rank), kOperandBytes + offset(0));
      }
    } else {
      const uint32_t offset =
          OperandOffset<Element>(Shape::Row(), group.rank * Shape::kUnits + Shape::Unit(0));
      own_h_ = PlaceInFirstSlot<Element>(link, offset);
    }
  }

  __device__ __forceinline__ void Receive(uint32_t message,
                                          float (&products)[Shape::kThreadUnits][kGates]) {
    link.Wait(message);
    typename Weights::Operand operand;
    if constexpr (kIsStaged) {
      LoadStaged(operand, operand_ + link.SlotOffset(message));
    } else {
      Weights::Load(operand, operand_ + link.SlotOffset(message));
    }
    typename Weights::Sums warp_sums;
    weights_.Multiply(warp_sums, operand);

    if (kInCluster) buffer_ ^= sizeof(Shared::sums[0]);
#pragma unroll
    for (int i = 0; i < Shape::kWarpTiles; ++i) {
      *PlusBytes(fragment_, buffer_ + i * Shape::kAcross * kSumsTileBytes) = warp_sums[i];
    }
    __syncthreads();
    if (!Shape::HasUnits()) return;
#pragma unroll
    for (int i = 0; i < Shape::kThreadUnits; ++i) {
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        const float* const first =
            PlusBytes(sum_, buffer_) + (gate * Shape::kUnitTiles + 2 * i) * kTileSums;
        products[i][gate] = Total<Shape::kSplits, Shape::kTiles>(first);
      }
    }
  }

  __device__ __forceinline__ void Send(uint32_t message,
                                       const float (&h)[Shape::kThreadUnits][1]) const {
    if constexpr (kInCluster) {
      *own_h_ = Shape::Math::Factor(h[0][0]);
      SyncWarp();
      const Words words = *reinterpret_cast<const Words*>(vector_);
#pragma unroll
      for (int i = 0; i < kSends; ++i) link.Send(message, destinations_[i], words);
    } else if (Shape::HasUnits()) {
#pragma unroll
      for (int i = 0; i < Shape::kThreadUnits; ++i) {
        const uint32_t offset = link.SlotOffset(message) + OperandOffset<Element>(0, 32 * i);
        *PlusBytes(own_h_, offset) = Shape::Math::Factor(h[i][0]);
      }
    }
    link.Sent(message);
  }

  const Link link;

 private:
  static constexpr int kSends = kInCluster ? Shape::kWidth / Shape::kUnits / kInVector : 1;

  // Each warp has its own chunks, so the block reads the message once. No block writes the depth
  // that lies past the last one's units.
  __device__ void LoadStaged(typename Weights::Operand& operand, const char* lane_start) const {
#pragma unroll
    for (int i = 0; i < Shape::kWarpChunks; ++i) {
      const uint32_t depth = (Shape::Chunk(i) * 4 + Shape::Lane() % 4) * kInVector;
      operand[i] = {};
      if (depth < group_units_) LoadFromL2(operand[i].at, lane_start + i * kOperandChunkBytes);
    }
  }

  const Weights weights_;
  const uint32_t group_units_;
  uint32_t buffer_ = 0;  // of the sums, as an offset
  // This thread's first places, in the first slot or buffer.
  const char* const operand_;
  Vector<float>* const fragment_;
  const float* const sum_;
  Element* own_h_;
  const Element* vector_;
  typename Link::Destination destinations_[kSends];
};

}  // namespace jaxlstm::cuda::fast
