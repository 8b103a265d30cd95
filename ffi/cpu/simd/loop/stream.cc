#include "cpu/simd/loop/stream.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jaxlstm::simd {
namespace {

constexpr int kMostThreads = 64;

// Treats subnormal floats as 0 while it lives, as XLA's threads do. A carry that decays would
// otherwise reach them, and they can take a hundred times as long.
class FlushSubnormals {
 public:
  FlushSubnormals() : before_(Get()) { Set(before_ | kFlush); }
  ~FlushSubnormals() { Set(before_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;
  static uint64_t Get() { return _mm_getcsr(); }
  static void Set(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t Get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t Get() { return 0; }
  static void Set(uint64_t) {}
#endif
  const uint64_t before_;
};

// The process has one resident team of each size, which one stream at a time may borrow. So ten
// thousand streams need no more threads than one does.
class BorrowedTeam {
 public:
  explicit BorrowedTeam(int size) : slot_(slots_[size]), size_(size) {
    is_ours_ = size > 1 && !slot_.is_taken.exchange(true, std::memory_order_acquire);
  }
  ~BorrowedTeam() {
    if (is_ours_) slot_.is_taken.store(false, std::memory_order_release);
  }

  Team& Or(Team& otherwise) {
    if (is_ours_ && !slot_.team) slot_.team = new Team(size_, Team::Resident{});
    return is_ours_ ? *slot_.team : otherwise;
  }

 private:
  struct Slot {
    std::atomic<bool> is_taken;
    Team* team;  // never destroyed
  };

  // A child of `fork` has none of its parent's threads.
  static void Forget() {
    for (Slot& slot : slots_) slot.is_taken = false, slot.team = nullptr;
  }

  static inline Slot slots_[kMostThreads + 1];
  static inline const int at_fork_ = pthread_atfork(nullptr, nullptr, Forget);
  Slot& slot_;
  const int size_;
  bool is_ours_;
};

void MoveInto(std::vector<Scratch>& owner, Memory& memory) {
  float* const copy = owner.emplace_back(CeilDiv(memory.bytes, sizeof(float))).data();
  memory.data = static_cast<char*>(std::memcpy(copy, memory.data, memory.bytes));
}

// Whether a memory is read only by products, which have their packed copies.
bool IsOnlyPacked(const Loop& loop, int64_t memory) {
  return std::none_of(loop.instructions.begin(), loop.instructions.end(), [&](const auto& in) {
    const bool packs = in.form() == Form::kProduct && in.operation != Operation::int8_product;
    const int sources = InfoOf(in.operation).sources;
    return in.a.memory == memory || (sources > 1 && in.b.memory == memory && !packs) ||
           (sources > 2 && in.c.memory == memory) || (sources > 3 && in.d.memory == memory);
  });
}

}  // namespace

struct Stream::Shared {
  Shared(const Kernels& kernels, const Loop& given, size_t inputs, int most_threads)
      : kernels(kernels),
        inputs(inputs),
        loop(given),
        plan(PlanLoop(kernels.gemm, loop, std::min(most_threads, kMostThreads),
                      /*is_stream=*/true)) {
    for (size_t i = inputs; i < loop.memories.size(); ++i) {
      Memory& memory = loop.memories[i];
      if (memory.storage == Storage::kArgument && !IsOnlyPacked(loop, i)) MoveInto(weights, memory);
    }
    Team alone;
    for (int64_t model = 0; model < loop.models; ++model) {
      matrices.emplace_back(kernels, loop, plan).Pack(loop, model, alone);
    }
  }

  bool MayChange(size_t index) const {
    return index < loop.memories.size() &&
           loop.memories[index].storage == (index < inputs ? Storage::kArgument : Storage::kResult);
  }

  // `from`, with copies of the buffers that may change.
  Loop Copy(Loop from, std::vector<Scratch>& owner) const {
    for (size_t i = 0; i < from.memories.size(); ++i) {
      if (MayChange(i)) MoveInto(owner, from.memories[i]);
    }
    return from;
  }

  const Kernels& kernels;
  const size_t inputs;
  Loop loop;  // its other buffers are the first caller's, and may be gone
  const LoopPlan plan;
  std::vector<Scratch> weights;
  std::deque<LoopMatrices> matrices;  // for each model
};

Stream::Stream(const Kernels& kernels, const Loop& loop, size_t inputs, int most_threads)
    : shared_(std::make_shared<Shared>(kernels, loop, inputs, most_threads)),
      loop_(shared_->Copy(shared_->loop, buffers_)),
      runner_(kernels, loop_, shared_->plan),
      alone_({1, [](auto) {}}, shared_->plan.threads) {}

Stream::Stream(const Stream& other)
    : shared_(other.shared_),
      loop_(shared_->Copy(other.loop_, buffers_)),
      runner_(shared_->kernels, loop_, shared_->plan),
      alone_({1, [](auto) {}}, shared_->plan.threads) {}

const Memory& Stream::buffer(size_t index) const {
  if (!shared_->MayChange(index)) throw std::out_of_range("a stream has no such buffer");
  return loop_.memories[index];
}

double Stream::cycles() const { return shared_->plan.cycles; }

void Stream::Run() {
  const FlushSubnormals flush;
  BorrowedTeam borrowed(alone_.size());
  for (int64_t model = 0; model < loop_.models; ++model) {
    runner_.Run(model, shared_->matrices[model], borrowed.Or(alone_));
  }
}

}  // namespace jaxlstm::simd
