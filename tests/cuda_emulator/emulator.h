// What the emulated instructions need of the scheduler.
#pragma once

#include <cstdint>
#include <map>
#include <random>
#include <vector>

#include "cuda/grid.h"

namespace jaxlstm::cuda {

constexpr char kPoison = -1;  // a NaN in every float type

// What EMULATOR_FAULT may name. Each acts as a mistake in a kernel would.
enum class Fault {
  kNone,
  kBarrier,         // __syncthreads is left out
  kWarpBarrier,     // SyncWarp is left out
  kClusterBarrier,  // the cluster's barriers are left out
  kCounter,         // a wait for a counter ends one arrival early
  kLostArrival,     // one block never adds to a counter
  kMbarrier,        // a wait for an mbarrier is left out
  kParity,          // a wait for an mbarrier is for the wrong phase
  kByteCount,       // an mbarrier expects one store too few
  kLostStore,       // one thread never sends its asynchronous stores
  kOverrun,         // a block asks for too little shared memory
  kMemory,          // the card has no memory left for a launch, which is no mistake of a kernel
};

struct Fiber;
using Waiters = std::vector<Fiber*>;

struct Mbarrier {
  bool parity = false;                          // of the current phase
  int64_t expected = -1, sent = 0, landed = 0;  // bytes, in the current phase
  Waiters waiters;
};

struct AsyncStore {
  int block;
  uint32_t offset;
  Mbarrier* mbarrier;
  uint32_t words[4];
};

struct Warp {
  Waiters waiters;
  void* lanes[32];
};

struct Block {
  std::vector<char> memory;  // with a guard on each side
  Waiters waiters;
  Warp warps[32];
  std::map<uint32_t, Mbarrier> mbarriers;  // by their offsets
  int started = 0, finished = 0;           // threads
  const uint32_t* polled = nullptr;  // the counter that the block has read since its last barrier
  uint32_t polled_value = 0;

  char* Shared();
};

// The blocks that are on the card together: a cluster, a cooperative grid, or just one.
struct Residents {
  Grid grid;
  Fault fault;
  int order;
  std::minstd_rand random;
  std::vector<Block> blocks;

  std::vector<AsyncStore> in_flight;
  std::map<const uint32_t*, Waiters> counters;
  Waiters at_cluster;
  size_t cluster_arrivals = 0;  // over all its barriers so far

  Waiters ready;
  bool is_stuck = false;  // nothing more can happen, so polling threads run out their clocks
  const char* error = nullptr;
};

extern Residents* residents;

// Of the running thread.
Block& OwnBlock();
size_t& OwnClusterArrivals();

// Fails the launch unless the condition holds. A thread that fails does not return.
void Require(bool condition, const char* otherwise);

// Suspends the running thread until someone wakes `waiters`.
void Sleep(Waiters& waiters);
// The same for a thread that is trying something in a loop, which a card would not suspend.
void Poll(Waiters& waiters);
void Wake(Waiters& waiters);
// Waits for so many threads, which then go on in the order in which they came.
void Meet(Waiters& waiters, size_t threads);

// Lands one of the stores that are in flight.
void LandStore();
// Checks that nothing was left half done in a block whose threads have all returned.
void CheckMbarriersAtExit(const Block& block);

// Leaves `data` for the warp and waits for all 32 lanes. The last to come runs `together` on
// everyone's data, by lane.
void MeetWarp(void* data, void (*together)(void* const (&lanes)[32]));

}  // namespace jaxlstm::cuda
