#include "cpu/simd/rows/run.h"

#include <algorithm>
#include <atomic>
#include <cfenv>

#include "cpu/simd/memory.h"
#include "cpu/simd/rows/few_columns.h"

namespace jaxlstm::simd {
namespace {

// A thread is worth waking for this many elements, about 20 microseconds of them.
constexpr int64_t kElementsPerThread = 1 << 16;
constexpr int64_t kPiecesPerThread = 16, kElementsPerPiece = 1 << 13;

// A thread takes a multiple of `granule` items at a time, unless that would leave another idle.
template <class Kernel, class Call>
void Divide(const ThreadPool& pool, Kernel kernel, const Call& call, int64_t items,
            int64_t elements, int64_t granule = 1) {
  if (items == 0) return;
  Team team(pool, std::min({pool.threads, items, elements / kElementsPerThread}));
  // Pieces are claimed as they come, so that a core that is late or slow holds up no other.
  const int64_t pieces = std::clamp<int64_t>(elements / kElementsPerPiece, 1, items);
  const int64_t even = CeilDiv(items, std::min(pieces, team.size() * kPiecesPerThread));
  const int64_t each = std::min(RoundUp(even, granule), CeilDiv(items, team.size()));
  std::atomic<int64_t> next{0};
  team.Run([&](int) {
    for (int64_t begin; (begin = next.fetch_add(each, std::memory_order_relaxed)) < items;) {
      kernel(call, begin, std::min(begin + each, items));
    }
  });
}

template <class Call>
void RunSoftmax(const RowKernels& kernels, const ThreadPool& pool,
                void (*kernel)(const Call&, int64_t, int64_t), const Call& call, void* output,
                Type type) {
  const int64_t elements = call.models * call.outer * call.width * call.inner;
  if (elements == 0) return;
  AdviseHugePages(output, elements * SizeOf(type));
  if (HasFewColumns(call)) {
    const auto as_rows = [&](const Call& call, int64_t begin, int64_t end) {
      RunAsRows(kernels, call, begin, end);
    };
    return Divide(pool, as_rows, call, call.models * call.outer, elements);
  }
  const int64_t across = CeilDiv(call.inner, kernels.lanes);  // vectors of columns
  Divide(pool, kernel, call, call.models * call.outer * across, elements,
         std::min<int64_t>(across, kMostColumnVectors));
}

template <class Call>
void RunCrossEntropy(const ThreadPool& pool, int lanes,
                     void (*kernel)(const Call&, int64_t, int64_t), const Call& call) {
  Divide(pool, kernel, call, call.rows, call.rows * call.width,
         call.inner == 1 ? 1 : kMostColumnVectors * lanes);
}

// XLA's threads flush subnormal numbers to zero. While this lives the thread does not, and nor does
// a team that it starts.
class KeepSubnormals {
 public:
  KeepSubnormals() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~KeepSubnormals() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
};

}  // namespace

void Run(const RowKernels& kernels, const ThreadPool& pool, const SoftmaxForward& call) {
  RunSoftmax(kernels, pool, kernels.softmax_forward, call, call.y, call.y_type);
}

void Run(const RowKernels& kernels, const ThreadPool& pool, const SoftmaxBackward& call) {
  RunSoftmax(kernels, pool, kernels.softmax_backward, call, call.dx, call.x_type);
}

void Run(const RowKernels& kernels, const ThreadPool& pool, const CrossEntropyForward& call) {
  RunCrossEntropy(pool, kernels.lanes, kernels.cross_entropy_forward, call);
}

void Run(const RowKernels& kernels, const ThreadPool& pool, const CrossEntropyBackward& call) {
  AdviseHugePages(call.dlogits, call.rows * call.width * SizeOf(call.type));
  RunCrossEntropy(pool, kernels.lanes, kernels.cross_entropy_backward, call);
}

void Run(const RowKernels& kernels, const ThreadPool& pool, const Elementwise& call) {
  const KeepSubnormals exact;
  AdviseHugePages(call.y, call.count * (call.f64 ? sizeof(double) : SizeOf(call.type)));
  Divide(pool, kernels.elementwise, call, call.count, call.count);
}

}  // namespace jaxlstm::simd
