#include "cpu/simd/team.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace jaxlstm::simd {
namespace {

constexpr int kCacheLine = 128;  // twice 64, because x86 fetches lines in pairs

// Waits are usually well under a microsecond. After this many spins the thread being waited for has
// probably lost its core, and needs ours.
constexpr int kSpinsBeforeYield = 1000;

// Calls that come this soon after each other find a resident helper awake. Waking takes half as
// long.
constexpr std::chrono::microseconds kTimeBeforeSleep{100};

template <class Condition>
void SpinUntil(Condition done) {
  for (int spins = 0; !done();) {
    if (spins == kSpinsBeforeYield) {
      std::this_thread::yield();
      continue;
    }
    ++spins;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

}  // namespace

struct Team::State {
  static constexpr int64_t kDismissed = -1;

  struct alignas(kCacheLine) Share {
    std::atomic<int64_t> claimed{0};  // the last round in which someone took it
  };

  explicit State(int size) : shares(size) { std::fegetenv(&float_mode); }

  // Runs each share of `round` that is still free, starting with the thread's own. A claim succeeds
  // only while that round is open, and that is what makes `function` and `body` safe to read.
  void Work(int thread, int64_t round) {
    for (size_t i = 0; i < shares.size(); ++i) {
      const int share = (thread + i) % shares.size();
      int64_t free = round - 1;
      std::atomic<int64_t>& claimed = shares[share].claimed;
      if (claimed.load(std::memory_order_relaxed) != free) continue;
      if (!claimed.compare_exchange_strong(free, round, std::memory_order_relaxed)) continue;
      try {
        function(body, share);
      } catch (...) {
        const std::lock_guard<std::mutex> lock(error_mutex);
        error = std::current_exception();
      }
      finished.fetch_add(1, std::memory_order_release);
    }
  }

  void Help(int thread) {
    // Results must not depend on who runs a share, so flush subnormals just if the caller does.
    std::fenv_t saved_mode;
    std::fegetenv(&saved_mode);
    std::fesetenv(&float_mode);
    for (int64_t seen = 0, now = 0;; seen = now) {
      SpinUntil([&] { return (now = round.load(std::memory_order_acquire)) != seen; });
      if (now == kDismissed) break;
      Work(thread, now);
    }
    std::fesetenv(&saved_mode);
  }

  // A helper that falls asleep just as a round begins may miss it, which only leaves it to others.
  void Reside(int thread) {
    std::fesetenv(&float_mode);
    for (int64_t seen = 0, now = 0; now != kDismissed; seen = now) {
      const auto is_new = [&] { return (now = round.load(std::memory_order_acquire)) != seen; };
      const auto bedtime = std::chrono::steady_clock::now() + kTimeBeforeSleep;
      int spins = 0;
      SpinUntil([&] {
        return is_new() || (++spins % 32 == 0 && std::chrono::steady_clock::now() > bedtime);
      });
      if (now == seen) {
        std::unique_lock<std::mutex> lock(sleep_mutex);
        ++sleepers;
        alarm.wait(lock, is_new);
        --sleepers;
      }
      if (now != kDismissed) Work(thread, now);
    }
  }

  void Begin(int64_t new_round) {
    round.store(new_round, std::memory_order_release);
    if (sleepers.load(std::memory_order_relaxed) == 0 && new_round != kDismissed) return;
    const std::lock_guard<std::mutex> lock(sleep_mutex);
    alarm.notify_all();
  }

  alignas(kCacheLine) std::atomic<int64_t> round{0};
  Function function = nullptr;
  const void* body = nullptr;
  alignas(kCacheLine) std::atomic<int64_t> finished{0};  // shares, over all rounds
  alignas(kCacheLine) std::vector<Share> shares;
  std::fenv_t float_mode;
  std::mutex error_mutex;
  std::exception_ptr error;
  std::atomic<int> sleepers{0};
  std::mutex sleep_mutex;
  std::condition_variable alarm;
};

Team::Team(const ThreadPool& pool, int size) : Team() {
  // Delegating first means that the destructor dismisses the helpers even if scheduling throws.
  if (size <= 1) return;
  size_ = size;
  state_ = std::make_shared<State>(size);
  for (int thread = 1; thread < size; ++thread) {
    pool.schedule([state = state_, thread, caller = std::this_thread::get_id()] {
      // A full pool runs the task at once on the caller's thread, which must not wait for itself.
      if (std::this_thread::get_id() != caller) state->Help(thread);
    });
  }
}

Team::Team(int size, Resident) : Team() {
  size_ = size;
  state_ = std::make_shared<State>(size);
  for (int thread = 1; thread < size; ++thread) {
    std::thread([state = state_, thread] { state->Reside(thread); }).detach();
  }
}

Team::~Team() {
  if (state_) state_->Begin(State::kDismissed);
}

void Team::RunShares(Function function, const void* body) {
  State& state = *state_;
  state.function = function;
  state.body = body;
  const int64_t round = state.round.load(std::memory_order_relaxed) + 1;
  state.Begin(round);
  state.Work(0, round);
  SpinUntil([&] { return state.finished.load(std::memory_order_acquire) == round * size_; });
  if (state.error) std::rethrow_exception(std::exchange(state.error, nullptr));
}

Share ShareOf(int64_t parts, int64_t rows, int threads, int thread) {
  if (threads == 1) return {{0, parts}, {0, rows}};
  if (threads == parts) return {{thread, thread + 1}, {0, rows}};
  const int64_t across = std::clamp<int64_t>(parts, 1, threads), down = threads / across;
  if (thread >= across * down) return {};
  return {Part(parts, across, thread % across), Part(rows, down, thread / across)};
}

}  // namespace jaxlstm::simd
