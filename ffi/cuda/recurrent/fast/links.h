// The three ways in which messages reach the blocks of a group.
//
// The message for step s of tile t has the number 2s + t, so a group with one tile uses only even
// numbers. A block receives message i, makes that step, and sends its part of message i + 2. That
// goes to the slot that message i - 2 had. The slot is free, because message i had a part from every
// block, and each block sent that part after a barrier that followed its last read of message i - 2.
//
// Every link has these members, which all the threads of a block call:
//
//   Open        Returns once the group's shared memory is ready for use.
//   FirstSlot   Where message 0 is.
//   SlotOffset  How many bytes after that a message is.
//   Sent        Says that this block has written its part of a message.
//   Wait        Returns once a message is whole.
//   Close       Returns once the block may leave.
#pragma once

#include "cuda/kernels/mbarrier.h"
#include "cuda/kernels/waits.h"
#include "cuda/recurrent/fast/product.h"

namespace jaxlstm::cuda::fast {

__device__ inline uint32_t TileOf(uint32_t message) { return message % kMostTiles; }
__device__ inline uint32_t StepOf(uint32_t message) { return message / kMostTiles; }
__device__ inline uint32_t SlotOf(uint32_t message) { return message % kSlots; }

// A block's place in its group.
struct Membership {
  uint32_t rank, blocks;
  // The staged kernel's, in the workspace.
  char *counters, *messages;
  uint32_t message_bytes;
};

// A lone block has one tile, and a barrier between reading a message and writing the next.
template <class Message>
class BlockLink {
 public:
  struct Shared {
    Message message;
  };
  struct Destination {};

  __device__ BlockLink(Shared& shared, const Membership&) : shared_(shared) {}

  __device__ void Open() const { __syncthreads(); }
  __device__ char* FirstSlot() const { return reinterpret_cast<char*>(&shared_.message); }
  __device__ uint32_t SlotOffset(uint32_t) const { return 0; }
  __device__ void Sent(uint32_t) const {}
  __device__ void Wait(uint32_t) const { __syncthreads(); }
  __device__ void Close() const {}

 private:
  Shared& shared_;
};

// Each block has its own copy of each slot, with an mbarrier that counts the bytes that land in it.
// A cluster may have fewer blocks than its kernel was compiled for. What a block has for an absent
// one, it sends to itself, since a condition on a store would cost a branch. So every message has
// the same number of bytes.
template <class Message, uint32_t kMessageBytes>
class ClusterLink {
 public:
  // One offset then leads to both.
  struct Mailbox {
    Message message;
    alignas(16) uint64_t mbarrier;
  };
  struct Shared {
    Mailbox slots[kSlots];
  };

  // A place in the first slot of some block.
  struct Destination {
    ClusterAddress place, mbarrier;
  };

  __device__ ClusterLink(Shared& shared, const Membership& group)
      : shared_(shared),
        group_(group),
        first_mbarrier_(PinnedShared(&shared.slots[0].mbarrier)),
        bytes_to_expect_(Pinned(threadIdx.x == 0 ? kMessageBytes : 0)) {}

  __device__ void Open() const {
    __syncthreads();  // the mbarriers' memory has just been zeroed
    if (threadIdx.x < kSlots) InitMbarrier(&shared_.slots[threadIdx.x].mbarrier);
    SyncCluster();
  }

  __device__ char* FirstSlot() const { return reinterpret_cast<char*>(shared_.slots); }
  __device__ uint32_t SlotOffset(uint32_t message) const {
    return SlotOf(message) * sizeof(Mailbox);
  }

  __device__ Destination DestinationIn(uint32_t rank, uint32_t offset,
                                       uint32_t own_offset_if_absent) const {
    const bool is_absent = rank >= group_.blocks;
    const ClusterAddress slot = AddressInBlock(shared_.slots, is_absent ? group_.rank : rank);
    return {Pinned(slot + (is_absent ? own_offset_if_absent : offset)),
            Pinned(slot + offsetof(Mailbox, mbarrier))};
  }

  __device__ void Send(uint32_t message, Destination to, const Words& words) const {
    const uint32_t offset = SlotOffset(message);
    StoreAsync(to.place + offset, words.at, to.mbarrier + offset);
  }

  __device__ void Sent(uint32_t) const {}

  __device__ void Wait(uint32_t message) const {
    uint64_t* const mbarrier = PlusBytes(first_mbarrier_, SlotOffset(message));
    if (bytes_to_expect_ != 0) ExpectBytes(mbarrier, bytes_to_expect_);
    const uint32_t parity = message / kSlots % 2;
    WaitUntil([&] { return PhaseHasEnded(mbarrier, parity); });
  }

  // This block has all its messages, but stays until its own stores have landed too.
  __device__ void Close() const { SyncCluster(); }

 private:
  Shared& shared_;
  const Membership group_;
  uint64_t* const first_mbarrier_;
  const uint32_t bytes_to_expect_;  // 0 in every thread but one
};

// The group has one copy of each slot in the workspace, and a counter for each tile.
class StagedLink {
 public:
  struct Shared {};
  struct Destination {};

  __device__ StagedLink(Shared&, const Membership& group) : group_(group) {}

  __device__ void Open() const { __syncthreads(); }
  __device__ char* FirstSlot() const { return group_.messages; }
  __device__ uint32_t SlotOffset(uint32_t message) const {
    return SlotOf(message) * group_.message_bytes;
  }
  __device__ void Sent(uint32_t message) const { ArriveAtCounter(Counter(message)); }
  __device__ void Wait(uint32_t message) const {
    WaitForCounter(Counter(message), (StepOf(message) + 1) * group_.blocks);
  }
  __device__ void Close() const {}

 private:
  __device__ uint32_t* Counter(uint32_t message) const {
    return reinterpret_cast<uint32_t*>(group_.counters + TileOf(message) * kCounterBytes);
  }

  const Membership group_;
};

// A place in a link's first slot, which stays in a register.
template <class Link>
__device__ char* PlaceInFirstSlot(const Link& link, uint32_t offset) {
  char* const place = link.FirstSlot() + offset;
  return std::is_same_v<Link, StagedLink> ? PinnedGlobal(place) : PinnedShared(place);
}

template <Kernel kKernel, class Message, uint32_t kMessageBytes>
using LinkOf = std::conditional_t<
    kKernel == Kernel::kFastBlock, BlockLink<Message>,
    std::conditional_t<kKernel == Kernel::kFastCluster, ClusterLink<Message, kMessageBytes>,
                       StagedLink>>;

}  // namespace jaxlstm::cuda::fast
