// Fork-join parallelism on a borrowed thread pool, cheap enough to use at every step of a sequence.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace jaxlstm::simd {

struct ThreadPool {
  int64_t threads;
  std::function<void(std::function<void()>)> schedule;
};

// The calling thread, and helpers from the pool that stay for as long as the team lives.
//
// A scheduled helper may start late or never, since other devices can hold the pool. So shares of
// work are claimed, not assigned, and the caller waits only for shares that someone has begun.
class Team {
 public:
  Team() = default;  // the caller alone
  Team(const ThreadPool& pool, int size);
  // A team with threads of its own. After each round they spin for a moment, and then they sleep.
  struct Resident {};
  Team(int size, Resident);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  int size() const { return size_; }

  // Calls body(share) for each share in [0, size()), and returns when all have finished. A thread
  // gets the same share every time unless it is late, so its data stays in its own cache.
  // Rethrows an exception from any share.
  template <class Body>
  void Run(const Body& body) {
    if (size_ == 1) return body(0);
    RunShares([](const void* f, int share) { (*static_cast<const Body*>(f))(share); }, &body);
  }

 private:
  using Function = void (*)(const void*, int);
  struct State;

  void RunShares(Function function, const void* body);

  int size_ = 1;
  std::shared_ptr<State> state_;  // a helper that starts after the team has gone still reads it
};

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Part `index` of [0, total) cut into `parts` nearly equal ones.
inline Range Part(int64_t total, int64_t parts, int64_t index) {
  if (parts == 1) return {0, total};  // a division takes as long as a small layer's whole product
  return {total * index / parts, total * (index + 1) / parts};
}

// One thread's share of a product: some parts of the columns, for some of the rows.
struct Share {
  Range parts, rows;
};

// Columns are divided first, so that each core keeps its own weights in its cache. Rows are divided
// too if the team is larger than that. Threads that are left over get nothing.
Share ShareOf(int64_t parts, int64_t rows, int threads, int thread);

}  // namespace jaxlstm::simd
