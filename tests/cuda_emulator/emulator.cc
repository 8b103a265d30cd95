// Runs a grid on one host thread, with a fiber for each CUDA thread.
//
// A fiber runs until it meets a barrier, and then the most recently woken one goes next. So some
// threads get as far ahead of others as the barriers allow, which is what exposes a missing one. It
// cannot show a missing memory fence. These environment variables are read at each launch:
//
//   EMULATOR_ORDER  0: high threads run ahead. 1: low threads do. More: a seed for a random order.
//   EMULATOR_FAULT  "barrier" ignores __syncthreads, and "overrun" gives a block too little shared
//                   memory, to show that the tests would notice.
#include "emulator.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/devices.h"
#include "cuda/kernels/device.h"

namespace jaxlstm::cuda {

Index threadIdx, blockIdx;

namespace {

constexpr Device kH100{90, 132, 227 << 10, 16, true};
constexpr size_t kStackBytes = 32 << 10;
constexpr size_t kGuardBytes = 4096;  // on each side of a block's shared memory
constexpr char kPoison = -1;          // a NaN in every float type

struct Fiber {
  jmp_buf context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  int block, thread;  // the block among those that are resident
};

struct Barrier {
  std::vector<Fiber*> waiting;
};

struct Warp {
  Barrier barrier;
  void* lanes[32];
};

struct Block {
  std::vector<char> memory;
  Barrier barrier;
  Warp warps[kWarps];
  int started = 0, finished = 0;  // threads
};

// The blocks that are on the card together: a cluster, a cooperative grid, or just one.
struct Residents {
  Grid grid;
  const std::function<void()>* body;
  bool ignore_barriers;
  std::vector<Block> blocks;
  Barrier all;
  std::vector<Fiber*> ready;
  const char* error = nullptr;
};

Residents* residents;
Fiber* current;
jmp_buf scheduler;

__attribute__((noinline)) void Switch(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void Yield() { Switch(current->context, scheduler); }
Block& OwnBlock() { return residents->blocks[current->block]; }

void Require(bool condition, const char* otherwise) {
  if (!condition) residents->error = otherwise;
}

void Wait(Barrier& barrier, size_t threads) {
  barrier.waiting.push_back(current);
  if (barrier.waiting.size() == threads) {
    residents->ready.insert(residents->ready.end(), barrier.waiting.rbegin(),
                            barrier.waiting.rend());
    barrier.waiting.clear();
  }
  Yield();
}

void FiberMain() {
  for (;;) {
    Yield();
    ++OwnBlock().started;
    (*residents->body)();
    ++OwnBlock().finished;
  }
}

// ucontext only sets up the stack. Its own switch makes a system call, which _longjmp does not.
__attribute__((noinline)) std::unique_ptr<Fiber> NewFiber() {
  static ucontext_t start;
  current = new Fiber;
  getcontext(&start);
  start.uc_stack.ss_sp = current->stack.get();
  start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, FiberMain, 0);
  if (!_setjmp(scheduler)) setcontext(&start);
  return std::unique_ptr<Fiber>(current);
}

std::string Setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

void RunResidents(Residents& run, int64_t first_block, size_t shared_bytes, int order) {
  static std::vector<std::unique_ptr<Fiber>> fibers;
  residents = &run;
  for (Block& block : run.blocks) block.memory.assign(shared_bytes + 2 * kGuardBytes, kPoison);
  for (size_t i = 0; i < run.blocks.size() * kThreads; ++i) {
    if (i == fibers.size()) fibers.push_back(NewFiber());
    fibers[i]->block = i / kThreads;
    fibers[i]->thread = i % kThreads;
    run.ready.push_back(fibers[i].get());
  }
  if (order == 1) std::reverse(run.ready.begin(), run.ready.end());
  std::minstd_rand random(order);
  while (!run.ready.empty() && !run.error) {
    if (order > 1) std::swap(run.ready.back(), run.ready[random() % run.ready.size()]);
    current = run.ready.back();
    run.ready.pop_back();
    threadIdx.x = current->thread;
    blockIdx.x = first_block + current->block;
    Switch(scheduler, current->context);
  }

  const auto intact = [](auto from) {
    return std::count(from, from + kGuardBytes, kPoison) == kGuardBytes;
  };
  for (const Block& block : run.blocks) {
    if (run.error) break;
    Require(block.finished == kThreads, "deadlock: some threads never reached a barrier");
    Require(intact(block.memory.begin()) && intact(block.memory.rbegin()),
            "a write outside shared memory");
  }
  if (run.error) {
    fibers.clear();  // some are stuck inside the kernel
    throw std::runtime_error(std::string("emulator: ") + run.error);
  }
}

}  // namespace

void __syncthreads() {
  if (!residents->ignore_barriers) Wait(OwnBlock().barrier, kThreads);
}

void SyncCluster() {
  Require(residents->grid.cluster > 1, "a cluster barrier without a cluster");
  Wait(residents->all, residents->blocks.size() * kThreads);
}

void SyncGrid() {
  Require(residents->grid.cooperative, "a grid barrier in an ordinary launch");
  Wait(residents->all, residents->blocks.size() * kThreads);
}

void MeetWarp(void* data, void (*together)(void* const (&)[32])) {
  Warp& warp = OwnBlock().warps[current->thread / 32];
  warp.lanes[current->thread % 32] = data;
  if (warp.barrier.waiting.size() == 31) together(warp.lanes);
  Wait(warp.barrier, 32);
}

char* SharedMemory() { return OwnBlock().memory.data() + kGuardBytes; }

char* InBlock(char* shared, int rank) {
  const bool exists =
      residents->grid.cluster > 1 && rank >= 0 && rank < static_cast<int>(residents->blocks.size());
  Require(exists, "no such block in the cluster");
  if (!exists) return shared;
  Block& peer = residents->blocks[rank];
  Require(peer.started > 0 && peer.finished < kThreads,
          "shared memory of a block that is not running");
  return peer.memory.data() + (shared - OwnBlock().memory.data());
}

void Emulate(const Grid& grid, const std::function<void()>& thread) {
  const int64_t together = grid.cooperative ? grid.blocks : grid.cluster;
  const int most = grid.cooperative ? kH100.multiprocessors : kH100.cluster_blocks;
  if (grid.blocks < 1 || grid.blocks % together || together > most ||
      grid.shared_bytes > grid.shared_limit || grid.shared_limit > kH100.shared_bytes) {
    throw std::runtime_error("emulator: a card would refuse this launch");
  }

  static std::mutex one_at_a_time;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  const int order = std::stoi(Setting("EMULATOR_ORDER", "0"));
  const std::string fault = Setting("EMULATOR_FAULT", "");
  const size_t shared_bytes = grid.shared_bytes - (fault == "overrun" ? 2 * kChunkBytes : 0);
  for (int64_t done = 0; done < grid.blocks; done += together) {
    Residents run{grid, &thread, fault == "barrier", std::vector<Block>(together), {}, {}};
    RunResidents(run, order == 1 ? done : grid.blocks - together - done, shared_bytes, order);
  }
}

Cards FindCards() { return {{kH100}, ""}; }
Device CurrentDevice() { return kH100; }

}  // namespace jaxlstm::cuda
