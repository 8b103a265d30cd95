// The backward pass's exchange. Each block multiplies its own units' cotangents, which gives a part
// of every unit's dh, and sends those parts to the units' blocks. These add them in a fixed order.
#pragma once

#include "cuda/recurrent/fast/links.h"

namespace jaxlstm::cuda::fast {

template <class Shape>
class ReduceScatter {
  using Element = typename Shape::Element;
  using Weights = WarpWeights<Shape>;
  static constexpr bool kInCluster = Shape::kKernel == Kernel::kFastCluster;
  static constexpr bool kIsStaged = Shape::kKernel == Kernel::kFastStaged;
  static constexpr int kGates = Shape::CellPass::kGates;
  static constexpr int kMostBlocks = Shape::kWidth / Shape::kUnits;

  // A lone block's parts come from the splits of its depth. Those that a block sends to itself in
  // place of absent ones are zero, as the weights of absent units are.
  struct Message {
    SumsTile parts[kMostBlocks * Shape::kSplits][Shape::kUnitTiles];
  };
  using Link = LinkOf<Shape::kKernel, Message, sizeof(Message)>;

 public:
  struct Shared {
    typename Link::Shared link;
    // A cluster's blocks have only one barrier in each turn, so their warps may be a turn apart.
    alignas(16) char operands[kInCluster ? 2 : 1][Shape::kChunks * kOperandChunkBytes];
    SumsTile of_warps[kIsStaged ? kBlockWarps : 1];
  };

  __device__ __forceinline__ ReduceScatter(Shared& shared, const Membership& group,
                                           const char* slice)
      : link(shared.link, group),
        weights_(slice),
        blocks_(group.blocks),
        dgate_(PinnedShared(shared.operands[0] +
                            OperandOffset<Element>(Shape::Row(), Shape::Unit(0)))),
        operand_(PinnedShared(shared.operands[0] + Weights::OwnOffset())),
        sum_(OwnSum<Shape>(kIsStaged ? shared.of_warps
                                     : reinterpret_cast<SumsTile*>(link.FirstSlot()))) {
    const auto offset = [](uint32_t tile, uint32_t fragment) {
      return tile * kSumsTileBytes + fragment * sizeof(Words);
    };
    const uint32_t fragment = SumsTile::OwnFragment();
    if constexpr (kInCluster) {
#pragma unroll
      for (int i = 0; i < Shape::kWarpTiles; ++i) {
        const uint32_t rank = Shape::Tile(i) / Shape::kUnitTiles;
        const auto from = [&](uint32_t sender) {
          return offset(sender * Shape::kUnitTiles + Shape::Tile(i) % Shape::kUnitTiles, fragment);
        };
        destinations_[i] = link.DestinationIn(rank, from(group.rank), from(rank));
      }
    } else if constexpr (kIsStaged) {
      // A message is [receivers, senders] tiles.
      outgoing_ = PlaceInFirstSlot(link, offset(Shape::Tile(0) * blocks_ + group.rank, fragment));
      incoming_ = PlaceInFirstSlot(link, offset(group.rank * blocks_ + Shape::Warp(), Shape::Lane()));
      of_warp_ = PinnedShared(&shared.of_warps[Shape::Warp()].fragments[Shape::Lane()]);
    } else {
      const uint32_t tile = Shape::Split() * Shape::kUnitTiles + Shape::Tile(0);
      outgoing_ = PlaceInFirstSlot(link, offset(tile, fragment));
    }
  }

  __device__ __forceinline__ void Receive(uint32_t message,
                                          float (&dh)[Shape::kThreadUnits][1]) const {
    link.Wait(message);
    if constexpr (kIsStaged) {
      *of_warp_ = AddStagedParts(incoming_ + link.SlotOffset(message));
      __syncthreads();
      if (Shape::HasUnits()) dh[0][0] = Total<kBlockWarps, 1>(sum_);
    } else {
#pragma unroll
      for (int i = 0; i < Shape::kThreadUnits; ++i) {
        const float* const first = PlusBytes(sum_, link.SlotOffset(message)) + 2 * i * kTileSums;
        dh[i][0] = Total<kMostBlocks * Shape::kSplits, Shape::kUnitTiles>(first);
      }
    }
  }

  __device__ __forceinline__ void Send(uint32_t message,
                                       const float (&dgates)[Shape::kThreadUnits][kGates]) {
    if (kInCluster) buffer_ ^= sizeof(Shared::operands[0]);
    if (Shape::HasUnits()) {
#pragma unroll
      for (int i = 0; i < Shape::kThreadUnits; ++i) {
#pragma unroll
        for (int gate = 0; gate < kGates; ++gate) {
          char* const at = dgate_ + buffer_ + OperandOffset<Element>(0, gate * Shape::kUnits + 32 * i);
          *reinterpret_cast<Element*>(at) = Shape::Math::Factor(dgates[i][gate]);
        }
      }
    }
    __syncthreads();
    typename Weights::Operand operand;
    Weights::Load(operand, operand_ + buffer_);
    typename Weights::Sums parts;
    weights_.Multiply(parts, operand);
#pragma unroll
    for (int i = 0; i < Shape::kWarpTiles; ++i) SendPart(message, i, parts[i]);
    link.Sent(message);
  }

  const Link link;

 private:
  // The part for the warp's i-th tile of outputs.
  __device__ void SendPart(uint32_t message, int i, const Vector<float>& part) const {
    if constexpr (kInCluster) {
      const Words words{{__float_as_uint(part.at[0]), __float_as_uint(part.at[1]),
                         __float_as_uint(part.at[2]), __float_as_uint(part.at[3])}};
      link.Send(message, destinations_[i], words);
    } else if (!kIsStaged || Shape::Tile(i) < blocks_) {
      const uint32_t tiles = i * Shape::kAcross * (kIsStaged ? blocks_ : 1);
      char* const at = outgoing_ + link.SlotOffset(message) + tiles * kSumsTileBytes;
      *reinterpret_cast<Vector<float>*>(at) = part;
    }
  }

  // Each warp adds the parts from every eighth block.
  __device__ Vector<float> AddStagedParts(const char* first) const {
    Words parts[kMostBlocks / kBlockWarps] = {};
#pragma unroll
    for (int i = 0; i < kMostBlocks / kBlockWarps; ++i) {
      if (i * kBlockWarps + Shape::Warp() >= blocks_) continue;
      LoadFromL2(parts[i].at, first + i * kBlockWarps * kSumsTileBytes);
    }
    Vector<float> sum{};
#pragma unroll
    for (const Words& part : parts) {
#pragma unroll
      for (int j = 0; j < 4; ++j) sum.at[j] += __uint_as_float(part.at[j]);
    }
    return sum;
  }

  const Weights weights_;
  const uint32_t blocks_;
  uint32_t buffer_ = 0;  // of the operand, as an offset
  // This thread's first places, in the first slot or buffer.
  char* const dgate_;
  const char* const operand_;
  const float* const sum_;
  char *outgoing_, *incoming_;
  Vector<float>* of_warp_;
  typename Link::Destination destinations_[Shape::kWarpTiles];
};

}  // namespace jaxlstm::cuda::fast
