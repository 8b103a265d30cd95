#include "cpu/simd/rnn/plan.h"

#include <algorithm>
#include <cmath>

#include "cpu/simd/gemm/packed_matrix.h"
#include "cpu/simd/prices.h"

namespace jaxlstm::simd {
namespace {

using namespace prices;

constexpr double kCell = 50;  // cycles for one vector of units, in one token

// Going backward, threads that take rows each have weight gradients of their own. This bounds them.
constexpr double kMostRowSplitBytes = 256 << 20;

class Estimate {
 public:
  Estimate(const GemmKernels& gemm, const RecurrenceShape& shape, const Work& work)
      : shape_(shape),
        is_backward_(work.is_backward),
        packs_(work.packs),
        rows_(work.rows),
        unit_vectors_(CeilDiv(shape.units, gemm.lanes)),
        vector_lines_(gemm.lanes * sizeof(float) / kLineBytes),
        per_vector_(gemm.lanes * (shape.quantized ? 4 : gemm.PerWord(shape.type))),
        recurrent_(shape.outputs * (shape.gates() + shape.projected * shape.units) / per_vector_),
        input_(shape.inputs * shape.gates() /
               (1.0 * gemm.lanes * (shape.HasInt8Kernel() ? 4 : gemm.PerWord(shape.type)))) {}

  // One model's time when each of `threads` takes some of its rows.
  double ByRow(int64_t threads) const {
    const double all_gradients = is_backward_ * threads * WeightLines() * kLineBytes;
    if (threads > 1 && all_gradients > kMostRowSplitBytes) return INFINITY;
    const double adding = is_backward_ * (threads - 1) * WeightLines() * kPackedLine;
    const double preparing =
        packs_ ? PackedLines() * kPackedLine / threads : ReadingInputWeights(1);
    return preparing + adding / threads + Share(CeilDiv(rows_, threads), 1);
  }

  // Likewise when they divide its units, and then its rows if there are threads to spare.
  double ByUnit(int64_t threads) const {
    const int64_t most_parts = CeilDiv(unit_vectors_, is_backward_ ? kNarrowestPart : 1);
    const int64_t across = std::min(threads, most_parts), rows = CeilDiv(rows_, threads / across);
    const double part = 1.0 * CeilDiv(unit_vectors_, across) / unit_vectors_;
    // What a step multiplies by the weights comes mostly from the other threads.
    const double operand = (is_backward_ ? shape_.gates() : shape_.outputs) / per_vector_;
    const double fetching = rows * operand * vector_lines_ * (1 - part) * kSharedLine;
    const double meetings = (1 + shape_.projected) * std::log2(threads) * kMeeting;
    const double preparing =
        packs_ ? PackedLines() * part * kPackedLine : ReadingInputWeights(part);
    return preparing + Share(rows, part) + shape_.steps * (meetings + fetching);
  }

 private:
  double WeightLines() const { return (recurrent_ + input_) * vector_lines_; }
  double PackedLines() const { return shape_.quantized ? input_ * vector_lines_ : WeightLines(); }

  // A call that does not pack has too few tokens to hide this behind its arithmetic.
  double ReadingInputWeights(double part) const {
    const bool is_cached = WeightLines() * part * kLineBytes <= kCacheBytes;
    return input_ * vector_lines_ * part * (is_cached ? kCachedLine : kFarLine);
  }

  // The arithmetic of some rows, for a part of the units.
  double Share(double rows, double part) const {
    const double lines = recurrent_ * part * vector_lines_;
    const double reading = lines * (lines * kLineBytes <= kCacheBytes ? kCachedLine : kFarLine);
    const double stalls = lines * kLineBytes <= kLastCacheBytes ? 0 : lines * kUncachedLine;
    const double step = std::max(recurrent_ * part * rows * kMultiplyAdd, reading) + stalls;
    // The other products take many steps at once, so they are not bound by reading the weights.
    const double others = is_backward_ ? 2 * input_ + recurrent_ : input_;
    const double token = others * kMultiplyAdd + unit_vectors_ * kCell;
    const double gradients = is_backward_ * WeightLines() * part * kFarLine;
    return shape_.steps * (step + rows * part * token) + gradients;
  }

  const RecurrenceShape& shape_;
  const bool is_backward_, packs_;
  const int64_t rows_, unit_vectors_;
  const double vector_lines_, per_vector_;  // a vector's size in lines, and in weights
  const double recurrent_, input_;          // vectors of the weights that h meets, and that x does
};

}  // namespace

Plan MakePlan(const GemmKernels& gemm, const RecurrenceShape& shape, const Work& work,
              int64_t most_threads) {
  const Estimate estimate(gemm, shape, work);
  const int64_t models = work.models, rows = work.rows;
  const double alone = estimate.ByRow(1);
  Plan best{Split::kModels, 1};
  double least = models * alone;
  for (int threads = 2; threads <= most_threads; ++threads) {
    const double starting = kWaking + (threads - 1) * kHelper;
    if (starting >= least) break;
    const auto consider = [&](Split split, double cycles) {
      if (starting + cycles < least) least = starting + cycles, best = {split, threads};
    };
    consider(Split::kModels, CeilDiv(models, threads) * alone);
    if (threads <= rows) consider(Split::kRows, models * estimate.ByRow(threads));
    consider(Split::kUnits, models * estimate.ByUnit(threads));
  }
  return best;
}

}  // namespace jaxlstm::simd
