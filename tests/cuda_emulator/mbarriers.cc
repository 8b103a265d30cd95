// Asynchronous stores, and the mbarriers that count them.
//
// PTX lets such a store land at any time, and in any order, until its phase ends. So its
// destination is poison from the moment when it is sent, and it lands as late as it can. That shows
// both a read that comes too early and a buffer that is reused too soon.
#include <cstring>

#include "cuda/kernels/mbarrier.h"
#include "emulator.h"

namespace jaxlstm::cuda {
namespace {

constexpr int kRankShift = 24;  // in a ClusterAddress
constexpr uint32_t kOffsetMask = (1 << kRankShift) - 1;
constexpr int kStoreBytes = sizeof(AsyncStore::words);
constexpr uint32_t kMostBytesInPhase = (1 << 20) - 1;

uint32_t OffsetOf(const void* shared) { return static_cast<const char*>(shared) - SharedMemory(); }

Mbarrier& Find(Block& block, uint32_t offset) {
  const auto found = block.mbarriers.find(offset);
  Require(found != block.mbarriers.end(), "an mbarrier was used before it was initialised");
  return found->second;
}

void EndPhaseIfComplete(Mbarrier& mbarrier) {
  if (mbarrier.expected < 0) return;
  Require(mbarrier.sent <= mbarrier.expected, "an mbarrier was sent more bytes than it expects");
  if (mbarrier.landed != mbarrier.expected) return;
  Wake(mbarrier.waiters);
  mbarrier = {!mbarrier.parity, -1, 0, 0, {}};
}

}  // namespace

void InitMbarrier(uint64_t* mbarrier) {
  const uint32_t offset = OffsetOf(mbarrier);
  Require(offset % 8 == 0 && offset + 8 <= residents->grid.shared_bytes, "a misplaced mbarrier");
  OwnBlock().mbarriers[offset] = {};
}

void ExpectBytes(uint64_t* address, uint32_t bytes) {
  Mbarrier& mbarrier = Find(OwnBlock(), OffsetOf(address));
  Require(mbarrier.expected < 0, "two arrivals in one phase of an mbarrier");
  Require(bytes <= kMostBytesInPhase, "more bytes than an mbarrier can count");
  mbarrier.expected = bytes - (residents->fault == Fault::kByteCount ? kStoreBytes : 0);
  EndPhaseIfComplete(mbarrier);
}

bool PhaseHasEnded(uint64_t* address, uint32_t parity) {
  Require(parity <= 1, "a parity that is neither 0 nor 1");
  if (residents->fault == Fault::kMbarrier) return true;
  if (residents->fault == Fault::kParity) parity = 0;
  Mbarrier& mbarrier = Find(OwnBlock(), OffsetOf(address));
  if (mbarrier.parity == parity) Poll(mbarrier.waiters);
  return mbarrier.parity != parity;
}

ClusterAddress AddressInBlock(const void* shared, int rank) {
  Require(residents->grid.cluster > 1 && rank >= 0 && rank < residents->grid.cluster,
          "no such block in the cluster");
  return (rank << kRankShift) + OffsetOf(shared);
}

void StoreAsync(ClusterAddress to, const uint32_t (&words)[4], ClusterAddress mbarrier) {
  if (residents->fault == Fault::kLostStore && threadIdx.x == 0) return;
  const int rank = to >> kRankShift;
  const uint32_t offset = to & kOffsetMask;
  Require(rank < residents->grid.cluster && to >> kRankShift == mbarrier >> kRankShift,
          "a store and its mbarrier are not in one block of the cluster");
  Require(offset % kStoreBytes == 0 && offset + kStoreBytes <= residents->grid.shared_bytes,
          "a misplaced asynchronous store");
  Block& block = residents->blocks[rank];
  Require(block.finished < residents->grid.threads, "a store to a block that has left");
  AsyncStore store{rank, offset, &Find(block, mbarrier & kOffsetMask), {}};
  std::memcpy(store.words, words, kStoreBytes);
  std::memset(block.Shared() + offset, kPoison, kStoreBytes);
  store.mbarrier->sent += kStoreBytes;
  EndPhaseIfComplete(*store.mbarrier);
  residents->in_flight.push_back(store);
}

void LandStore() {
  auto& stores = residents->in_flight;
  if (residents->order > 0) std::swap(stores.back(), stores[residents->random() % stores.size()]);
  const AsyncStore store = stores.back();
  stores.pop_back();
  std::memcpy(residents->blocks[store.block].Shared() + store.offset, store.words, kStoreBytes);
  store.mbarrier->landed += kStoreBytes;
  EndPhaseIfComplete(*store.mbarrier);
}

void CheckMbarriersAtExit(const Block& block) {
  for (const auto& [offset, mbarrier] : block.mbarriers) {
    Require(mbarrier.sent == 0 && mbarrier.expected < 0,
            "a block left in the middle of an mbarrier's phase");
  }
}

}  // namespace jaxlstm::cuda
