// Runs a grid on one host thread, with a fiber for each CUDA thread.
//
// A fiber runs until it has to wait, and then the most recently woken one goes next. So some
// threads get as far ahead of others as the barriers allow, which is what exposes a missing one. It
// cannot show a missing memory fence. These environment variables are read at each launch:
//
//   EMULATOR_ORDER            0: high threads run ahead. 1: low ones do. More: a random seed.
//   EMULATOR_FAULT            A name in kFaults, which is planted to show that tests would notice.
//   EMULATOR_MULTIPROCESSORS  How many the card has, so that a small batch can fill it.
//   EMULATOR_CLUSTER_BLOCKS   The largest cluster. An A100 has 1.
#include "emulator.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <stdexcept>
#include <string>

#include "cuda/devices.h"
#include "cuda/kernels/device.h"

namespace jaxlstm::cuda {

Index threadIdx, blockIdx, blockDim;
Residents* residents;

struct Fiber {
  static constexpr size_t kStackBytes = 32 << 10;

  jmp_buf context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  int block, thread;  // the block among those that are resident
  size_t cluster_arrivals;
  bool is_polling;
};

namespace {

constexpr size_t kGuardBytes = 4096;  // on each side of a block's shared memory

const std::map<std::string, Fault> kFaults = {{"", Fault::kNone},
                                              {"barrier", Fault::kBarrier},
                                              {"warp-barrier", Fault::kWarpBarrier},
                                              {"cluster-barrier", Fault::kClusterBarrier},
                                              {"counter", Fault::kCounter},
                                              {"lost-arrival", Fault::kLostArrival},
                                              {"mbarrier", Fault::kMbarrier},
                                              {"parity", Fault::kParity},
                                              {"byte-count", Fault::kByteCount},
                                              {"lost-store", Fault::kLostStore},
                                              {"overrun", Fault::kOverrun},
                                              {"memory", Fault::kMemory}};

std::vector<std::unique_ptr<Fiber>> fibers;
const std::function<void()>* body;
Fiber* current;  // null while the scheduler runs
jmp_buf scheduler;

__attribute__((noinline)) void Switch(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void Yield() { Switch(current->context, scheduler); }

void FiberMain() {
  for (;;) {
    Yield();
    ++OwnBlock().started;
    (*body)();
    if (++OwnBlock().finished == residents->grid.threads) CheckMbarriersAtExit(OwnBlock());
  }
}

// ucontext only sets up the stack. Its own switch makes a system call, which _longjmp does not.
__attribute__((noinline)) std::unique_ptr<Fiber> NewFiber() {
  static ucontext_t start;
  current = new Fiber;
  getcontext(&start);
  start.uc_stack.ss_sp = current->stack.get();
  start.uc_stack.ss_size = Fiber::kStackBytes;
  makecontext(&start, FiberMain, 0);
  if (!_setjmp(scheduler)) setcontext(&start);
  return std::unique_ptr<Fiber>(current);
}

std::string Setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

void MakeReady(Residents& run) {
  const int threads = run.grid.threads;
  for (size_t i = 0; i < run.blocks.size() * threads; ++i) {
    if (i == fibers.size()) fibers.push_back(NewFiber());
    fibers[i]->block = i / threads;
    fibers[i]->thread = i % threads;
    fibers[i]->cluster_arrivals = 0;
    fibers[i]->is_polling = false;
    run.ready.push_back(fibers[i].get());
  }
  current = nullptr;
  if (run.order == 1) std::reverse(run.ready.begin(), run.ready.end());
}

// Stores land only when no thread can go on without them, or at random in a random order.
Fiber* Next(Residents& run) {
  const bool is_random = run.order > 1;
  while (!run.in_flight.empty() && !run.error &&
         (run.ready.empty() || (is_random && run.random() % 64 == 0))) {
    LandStore();
  }
  if (run.error) return nullptr;
  if (run.ready.empty()) {
    run.is_stuck = true;
    const auto last = fibers.begin() + run.blocks.size() * run.grid.threads;
    const auto found = std::find_if(fibers.begin(), last, [](auto& f) { return f->is_polling; });
    return found == last ? nullptr : found->get();
  }
  if (is_random) std::swap(run.ready.back(), run.ready[run.random() % run.ready.size()]);
  Fiber* const next = run.ready.back();
  run.ready.pop_back();
  return next;
}

void RunResidents(Residents& run, int64_t first_block) {
  residents = &run;
  const size_t shared_bytes = run.grid.shared_bytes - (run.fault == Fault::kOverrun ? 128 : 0);
  for (Block& block : run.blocks) block.memory.assign(shared_bytes + 2 * kGuardBytes, kPoison);
  blockDim.x = run.grid.threads;
  MakeReady(run);
  while ((current = Next(run))) {
    threadIdx.x = current->thread;
    blockIdx.x = first_block + current->block;
    Switch(scheduler, current->context);
    current = nullptr;
  }

  const auto intact = [](auto from) {
    return std::count(from, from + kGuardBytes, kPoison) == kGuardBytes;
  };
  for (const Block& block : run.blocks) {
    Require(block.finished == run.grid.threads, "deadlock: some threads never reached a barrier");
    Require(intact(block.memory.begin()) && intact(block.memory.rbegin()),
            "a write outside shared memory");
  }
  if (run.error) {
    fibers.clear();  // some are stuck inside the kernel
    throw std::runtime_error(std::string("emulator: ") + run.error);
  }
}

}  // namespace

char* Block::Shared() { return memory.data() + kGuardBytes; }
Block& OwnBlock() { return residents->blocks[current->block]; }
size_t& OwnClusterArrivals() { return current->cluster_arrivals; }

void Require(bool condition, const char* otherwise) {
  if (condition) return;
  if (!residents->error) residents->error = otherwise;
  if (current) Yield();
}

void Sleep(Waiters& waiters) {
  waiters.push_back(current);
  Yield();
}

void Poll(Waiters& waiters) {
  if (residents->is_stuck) return;
  current->is_polling = true;
  Sleep(waiters);
  current->is_polling = false;
}

void Wake(Waiters& waiters) {
  residents->ready.insert(residents->ready.end(), waiters.rbegin(), waiters.rend());
  waiters.clear();
}

void Meet(Waiters& waiters, size_t threads) {
  waiters.push_back(current);
  if (waiters.size() == threads) Wake(waiters);
  Yield();
}

void Emulate(const Grid& grid, const std::function<void()>& thread) {
  const int64_t together = grid.cooperative ? grid.blocks : grid.cluster;
  const Device card = CurrentDevice();
  const int most = grid.cooperative ? card.multiprocessors : card.cluster_blocks;
  if (grid.blocks < 1 || grid.blocks % together || together > most || grid.threads % 32 ||
      grid.threads < 32 || grid.threads > 1024 || grid.shared_bytes > grid.shared_limit ||
      grid.shared_limit > card.shared_bytes) {
    throw std::runtime_error("emulator: a card would refuse this launch");
  }

  static std::mutex one_at_a_time;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  const int order = std::stoi(Setting("EMULATOR_ORDER", "0"));
  const Fault fault = kFaults.at(Setting("EMULATOR_FAULT", ""));
  if (fault == Fault::kMemory) throw std::bad_alloc();
  body = &thread;
  for (int64_t done = 0; done < grid.blocks; done += together) {
    Residents run{};
    run.grid = grid, run.fault = fault, run.order = order;
    run.random.seed(order);
    run.blocks.resize(together);
    RunResidents(run, order == 1 ? done : grid.blocks - together - done);
  }
}

// An H100.
Device CurrentDevice() {
  const int multiprocessors = std::stoi(Setting("EMULATOR_MULTIPROCESSORS", "132"));
  const int cluster_blocks = std::stoi(Setting("EMULATOR_CLUSTER_BLOCKS", "16"));
  return WithNominalClusters({90, multiprocessors, 227 << 10, cluster_blocks, true});
}

Device MeasureCard(int) { return CurrentDevice(); }
Cards FindCards() { return {{CurrentDevice()}, ""}; }

}  // namespace jaxlstm::cuda
