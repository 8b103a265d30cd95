#include "cpu/simd/in_place/matrix.h"

#include <algorithm>
#include <vector>

namespace jaxlstm::simd {
namespace {

// A thread is worth waking for this many int8 multiply-adds. Reading a weight costs about four.
constexpr double kWorkPerThread = 4e6;
constexpr int64_t kRowsPerRead = 4;

}  // namespace

InPlaceMatrix::InPlaceMatrix(const Kernels& kernels, Type type, const PackedMatrix::Layout& layout,
                             const MatrixView& view)
    : kernels_(kernels),
      type_(type),
      view_(view),
      columns_(layout.columns),
      vectors_(CeilDiv(view.width, kernels.gemm.lanes)),
      parts_(std::min<int64_t>(layout.threads, CeilDiv(vectors_ * view.groups, layout.granule))) {}

Range InPlaceMatrix::Columns(Range parts) const {
  const auto first = [&](int64_t part) {
    return std::min(FirstVector(part) * view_.groups * kernels_.gemm.lanes, columns_);
  };
  return {first(parts.begin), first(parts.end)};
}

void InPlaceMatrix::Multiply(const float* const* a, float* const* c, int64_t rows, Range parts,
                             bool accumulate, bool from_the_end) const {
  if (rows == 0 || parts.size() == 0) return;
  const int64_t first = FirstVector(parts.begin), end = FirstVector(parts.end);
  const InPlaceProduct product{view_, first, end, rows, a, c, columns_, accumulate, from_the_end};
  const InPlaceKernels& products = kernels_.in_place;
  if (!view_.scales) {
    return (type_ == Type::kF32 ? products.multiply_widened : products.multiply)(view_.type,
                                                                                 product);
  }
  // Kept by the thread, since a step of a small layer takes about as long as an allocation.
  thread_local std::vector<uint32_t> scratch;
  const size_t words = std::min(rows, kInt8Rows) * Int8RowWords(view_.depth);
  if (scratch.size() < words) scratch.resize(words);
  products.multiply_int8(kernels_.gemm.Operand(type_), product, scratch.data());
}

void RunInt8Product(const Kernels& kernels, const ThreadPool& pool, Type type, const void* x,
                    int64_t rows, const MatrixView& view, float* y) {
  const double work = 1.0 * view.depth * view.width * (rows + kRowsPerRead);
  Team team(pool, std::max(1.0, std::min<double>(work / kWorkPerThread, pool.threads)));
  const InPlaceMatrix matrix(kernels, Type::kF32,
                             {view.depth, view.width, kMostTileVectors, team.size(), rows}, view);
  AdviseHugePages(y, rows * view.width * sizeof(float));
  team.Run([&](int thread) {
    const auto [parts, row_range] = ShareOf(matrix.parts(), rows, team.size(), thread);
    const ScratchMatrix widened(std::min(row_range.size(), kInt8Rows), view.depth);
    const float* a[kInt8Rows];
    float* c[kInt8Rows];
    for (int64_t first = row_range.begin; first < row_range.end; first += kInt8Rows) {
      const int64_t count = std::min(kInt8Rows, row_range.end - first);
      for (int64_t r = 0; r < count; ++r) {
        kernels.gemm.widen(type, Offset(x, type, (first + r) * view.depth), view.depth, widened[r]);
        a[r] = widened[r];
        c[r] = y + (first + r) * view.width;
      }
      matrix.Multiply(a, c, count, parts, /*accumulate=*/false, /*from_the_end=*/false);
    }
  });
}

}  // namespace jaxlstm::simd
