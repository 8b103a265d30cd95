#include "cpu/simd/memory.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <new>

#include "core/types.h"

namespace jaxlstm::simd {
namespace {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kLineFloats = kCacheLine / sizeof(float);
constexpr int64_t kHugePage = 2 << 20;

struct Block {
  float* data;
  int64_t bytes;
};

// Released blocks, oldest first. Small ones are kept too, since aligned_alloc is slow beside a
// step.
class SpareBlocks {
 public:
  SpareBlocks() { blocks_.reserve(kMostBlocks + 1); }  // so that Give cannot throw

  std::mutex& mutex() { return mutex_; }

  // The newest that fits without wasting half of itself, or a null one.
  Block Take(int64_t bytes) {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (size_t i = blocks_.size(); i-- > 0;) {
      if (blocks_[i].bytes >= bytes && blocks_[i].bytes / 2 < bytes) return Remove(i);
    }
    return {};
  }

  void Give(Block block) {
    if (block.bytes > kMostBytes) return std::free(block.data);
    const std::lock_guard<std::mutex> lock(mutex_);
    blocks_.push_back(block);
    bytes_ += block.bytes;
    while (bytes_ > kMostBytes || blocks_.size() > kMostBlocks) std::free(Remove(0).data);
  }

 private:
  static constexpr int64_t kMostBytes = 128 << 20;
  static constexpr size_t kMostBlocks = 512;

  Block Remove(size_t index) {
    const Block block = blocks_[index];
    blocks_.erase(blocks_.begin() + index);
    bytes_ -= block.bytes;
    return block;
  }

  std::mutex mutex_;
  std::vector<Block> blocks_;
  int64_t bytes_ = 0;
};

// Never destroyed, since XLA's threads may still be running when the process exits.
SpareBlocks& Spares() {
  static auto* spares = new SpareBlocks;
  // A stream may be copied in a child of `fork`, which must not inherit another thread's lock.
  [[maybe_unused]] static const int at_fork =
      pthread_atfork([] { spares->mutex().lock(); }, [] { spares->mutex().unlock(); },
                     [] { spares->mutex().unlock(); });
  return *spares;
}

}  // namespace

void AdviseHugePages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < kHugePage) return;
  // Up to the array's very ends, since XLA puts its temporaries side by side, and a huge page may
  // then span two of them. It is only advice, so a refusal changes nothing.
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = address / page * page;
  madvise(reinterpret_cast<void*>(begin), address + bytes - begin, MADV_HUGEPAGE);
#endif
}

void TouchHugePages(const std::vector<Output>& outputs, Team& team) {
  std::vector<char*> pages;
  for (const auto [data, bytes] : outputs) {
    if (!data || bytes < kHugePage) continue;
    const int64_t first = -reinterpret_cast<uintptr_t>(data) % kHugePage;
    for (int64_t at = first; at < bytes; at += kHugePage) {
      pages.push_back(static_cast<char*>(data) + at);
    }
  }
  if (pages.empty()) return;
  std::atomic<size_t> next{0};
  team.Run([&](int) {
    for (size_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < pages.size();)
      *pages[i] = 0;
  });
}

Scratch::Scratch(int64_t floats) : data_(nullptr, Release{}) {
  const int64_t needed = (floats + 1) * sizeof(float);
  const int64_t alignment = needed >= kHugePage ? kHugePage : kCacheLine;
  const int64_t bytes = RoundUp(needed, alignment);
  Block block = Spares().Take(bytes);
  if (!block.data) {
    block = {static_cast<float*>(std::aligned_alloc(alignment, bytes)), bytes};
    if (!block.data) throw std::bad_alloc();
    AdviseHugePages(block.data, bytes);
  }
  data_ = {block.data, Release{block.bytes}};
}

void Scratch::Release::operator()(float* data) const { Spares().Give({data, bytes}); }

// An odd number of cache lines to a row spreads the rows of a tile over the sets of the cache.
ScratchMatrix::ScratchMatrix(int64_t rows, int64_t columns)
    : stride_((CeilDiv(columns, kLineFloats) | 1) * kLineFloats), storage_(rows * stride_) {}

}  // namespace jaxlstm::simd
