// Which elements of its line a thread takes, and how they reach its registers and leave them.
//
// A row is cut into vectors at multiples of the vector's length in the whole array, not in the row,
// so vectors are aligned whatever the width. The members of a team take them in turn. That leaves
// fewer elements than a vector holds at each end of the row, the *edges*, and the first members
// take one from each. A column has vectors of one element, and no edges.
//
// A share has a fixed number of *slots*. Those that the line is too short to fill are given a value
// that changes no sum, so the arithmetic treats all slots alike.
#pragma once

#include "cuda/rows/packed.h"
#include "cuda/rows/tiling.h"

namespace jaxlstm::cuda::rows {

// Where a thread stands in the array and in its team.
struct Place {
  int model;
  int64_t row;    // the position in [models, outer]
  int64_t start;  // the index of the line's first element
  int block;      // among those of the team
  int member;
  bool has_line;  // A block may have spare threads, which still take part in the shuffles.
};

__device__ __forceinline__ uint32_t Quotient(uint32_t n, const Divisor& divisor) {
  return uint64_t{n} * divisor.multiplier >> divisor.shift;
}

template <Layout kLayout>
__device__ __forceinline__ Place FindPlace(const Tiling& t) {
  const uint32_t block = blockIdx.x;
  const uint32_t group = kLayout == Layout::kShort ? block : Quotient(block, t.team_blocks);
  const uint32_t model = Quotient(group, t.model_groups);
  const uint32_t in_model = group - model * t.model_groups.value;
  const uint32_t in_group = threadIdx.x >> t.tile_bits;
  const uint32_t in_tile = threadIdx.x - (in_group << t.tile_bits);
  const int64_t tile = uint64_t{in_model} * static_cast<uint32_t>(t.group_tiles) + in_group;

  int64_t outer = tile, column = 0, inner = 1;
  uint32_t member = in_tile;
  if constexpr (kLayout == Layout::kStrided) {
    inner = t.extents.inner;
    if (t.column_tiles.value > 1) outer = Quotient(tile, t.column_tiles);
    column = ((tile - outer * t.column_tiles.value) << t.column_bits) + (in_tile & (t.columns - 1));
    member >>= t.column_bits;
  }

  Place place;
  place.model = model;
  place.row = model * t.extents.outer + outer;
  place.start = place.row * t.extents.width * inner + column;
  place.block = kLayout == Layout::kShort ? 0 : block - group * t.team_blocks.value;
  place.member = place.block * t.block_members + member;
  place.has_line = outer < t.extents.outer && column < inner;
  return place;
}

// One thread's share of one round. `Needs` describes kVector and kLarge.
template <Layout kLayout, int kVector, int kLarge>
class Share {
  static constexpr bool kStrided = kLayout == Layout::kStrided;
  static constexpr int kLength = kStrided ? 1 : kVector;
  static constexpr int kInVectors = kShareOf<kLayout, kLarge>;
  static constexpr int kVectors = kInVectors / kLength, kEdges = kStrided ? 0 : 2;

 public:
  static constexpr bool kHasRounds = kStrided || kLayout == Layout::kStreamed;
  static constexpr int kSlots = kInVectors + kEdges;

  // From the start of the line, in elements.
  using Offset = std::conditional_t<kHasRounds, int64_t, int>;

  // The slots of one array.
  template <class Math>
  struct Slots {
    Packed<Math, kLength> vectors[kVectors];
    Packed<Math, 1> edges[2];

    __device__ __forceinline__ auto operator[](int slot) const {
      return slot < kInVectors ? vectors[slot / kLength][slot % kLength]
                               : edges[slot - kInVectors][0];
    }

    // The largest of `floor` and the values. One instruction compares two pairs of 16-bit ones.
    __device__ __forceinline__ float Largest(float floor) const {
      Packed<Math, kLength> largest = vectors[0];
#pragma unroll
      for (int i = 1; i < kVectors; ++i) largest.RaiseTo(vectors[i]);
#pragma unroll
      for (int i = 0; i < kLength; ++i) floor = fmaxf(floor, largest[i]);
#pragma unroll
      for (int i = 0; i < kEdges; ++i) floor = fmaxf(floor, edges[i][0]);
      return floor;
    }
  };

  __device__ __forceinline__ Share(const Tiling& t, const Place& place, int64_t round)
      : start_(place.start), members_(t.members) {
    const Offset width = t.extents.width, stride = kStrided ? t.extents.inner : kLength;
    const int head = -static_cast<uint32_t>(place.start) % kLength;
    const std::make_unsigned_t<Offset> after_head = width - head;
    const Offset vector = round * kVectors * members_ + place.member;
    const Offset left = after_head / kLength - vector;
    const int most = kVectors * members_;
    left_ = !place.has_line ? 0 : kHasRounds && left > most ? most : left;
    if (kStrided) left_ = (left_ + members_ - 1) >> t.member_bits;
    first_ = head + vector * stride;
    step_ = members_ * stride;

    const bool takes_edges = place.has_line && round == 0;
    edges_[0] = place.member;
    edges_[1] = width - 1 - place.member;
    has_edge_[0] = takes_edges && place.member < head;
    has_edge_[1] = takes_edges && place.member < static_cast<int>(after_head % kLength);
  }

  __device__ __forceinline__ bool Has(int slot) const {
    if (kStrided) return slot < left_;
    return slot < kInVectors ? slot / kLength * members_ < left_ : has_edge_[slot - kInVectors];
  }

  __device__ __forceinline__ int FullSlots() const {
    int count = 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) count += Has(i * kLength) ? kLength : 0;
#pragma unroll
    for (int i = 0; i < kEdges; ++i) count += has_edge_[i];
    return count;
  }

  // Whether the element at this position in a row is among the slots.
  __device__ __forceinline__ bool Holds(Offset position) const {
    bool holds = false;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const std::make_unsigned_t<Offset> in_vector = position - first_ - i * step_;
      holds |= Has(i * kLength) & (in_vector < kLength);
    }
#pragma unroll
    for (int i = 0; i < kEdges; ++i) holds |= has_edge_[i] & (edges_[i] == position);
    return holds;
  }

  // `filling` is a word of the values for empty slots. Nothing here waits for a load, so all of a
  // thread's loads are in flight together.
  template <class Math>
  __device__ __forceinline__ Slots<Math> Load(const void* array, uint32_t filling) const {
    const auto* const line = static_cast<const typename Math::Element*>(array) + start_;
    const auto* from = line + first_;
    Slots<Math> slots;
#pragma unroll
    for (int i = 0; i < kVectors; ++i, from += step_) {
      slots.vectors[i].Fill(filling);
      if (Has(i * kLength)) slots.vectors[i].Load(from);
    }
#pragma unroll
    for (int i = 0; i < kEdges; ++i) {
      slots.edges[i].Fill(filling);
      if (has_edge_[i]) slots.edges[i].Load(line + edges_[i]);
    }
    return slots;
  }

  // Flips some bits in each word of the full slots, and others in the empty ones.
  template <class Math>
  __device__ __forceinline__ void Flip(Slots<Math>& slots, uint32_t full, uint32_t empty) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) slots.vectors[i].Flip(Has(i * kLength) ? full : empty);
#pragma unroll
    for (int i = 0; i < kEdges; ++i) slots.edges[i].Flip(has_edge_[i] ? full : empty);
  }

  // Stores value(slot) for each slot that is not empty.
  template <class Math, class Value>
  __device__ __forceinline__ void Store(void* array, Value value) const {
    auto* const line = static_cast<typename Math::Element*>(array) + start_;
    auto* to = line + first_;
#pragma unroll
    for (int i = 0; i < kVectors; ++i, to += step_) {
      float values[kLength];
#pragma unroll
      for (int j = 0; j < kLength; ++j) values[j] = value(i * kLength + j);
      Packed<Math, kLength>::StoreIf(Has(i * kLength), to, values);
    }
#pragma unroll
    for (int i = 0; i < kEdges; ++i) {
      const float edge = value(kInVectors + i);
      Packed<Math, 1>::StoreIf(has_edge_[i], line + edges_[i], &edge);
    }
  }

  // The slots of a mask, or without one something that keeps every slot and costs nothing.
  template <bool kMasked>
  __device__ __forceinline__ auto LoadMask(const uint8_t* mask) const {
    if constexpr (kMasked) {
      return Load<Flag>(mask, 0);
    } else {
      return KeepAll{};
    }
  }

 private:
  struct KeepAll {
    __device__ bool operator[](int) const { return true; }
  };

  int64_t start_;
  int members_;
  int left_;      // the vectors from the first slot on: the line's, or if strided the thread's own
  Offset first_;  // of the first slot
  Offset step_;   // from one of the thread's vectors to the next
  Offset edges_[2];
  bool has_edge_[2];
};

}  // namespace jaxlstm::cuda::rows
