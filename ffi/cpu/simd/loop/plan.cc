#include "cpu/simd/loop/plan.h"

#include <algorithm>
#include <cmath>

#include "core/types.h"
#include "cpu/simd/gemm/weight_gradient.h"
#include "cpu/simd/prices.h"

namespace jaxlstm::simd {
namespace {

using Split = LoopPlan::Split;
using namespace prices;

constexpr double kVector = 2.5;  // cycles for an instruction on one vector, on average

// For a stream to use helpers at all. They may be asleep, or on a far core.
constexpr double kStreamHelpers = 6e3;

constexpr int64_t kMostRowsOfAThread = 64;  // more would gain nothing, and leave its cache
constexpr int64_t kProductTokens = 96, kMostChunkBytes = 8 << 20;

// What one row costs in one step.
struct Work {
  double waiting = 0;        // cycles in the products that each step waits for
  double waiting_lines = 0;  // of the matrices that those read
  double cached_lines = 0;   // the same, with each matrix counted once
  double operand_lines = 0;  // of their rows and results
  double batched = 0;        // cycles in the other products, and in sums
  double within_rows = 0;    // cycles in all else
  double packed_lines = 0;   // of every matrix that a call packs or sums
  int stages = 0;
  bool has_sums = false;
};

Work WorkOf(const GemmKernels& gemm, const Loop& loop, bool is_stream) {
  Work work;
  std::vector<const Instruction*> first_uses;
  int64_t stage = -1;
  for (const Instruction& in : loop.instructions) {
    work.stages += in.phase == Phase::kEachStep && in.stage != stage;
    work.has_sums |= in.phase == Phase::kSums;
    stage = in.stage;
    const double vectors = 1.0 * in.outer * CeilDiv(in.inner, gemm.lanes);
    if (in.form() < Form::kProduct) {
      work.within_rows += (vectors + 1) * kVector;
      continue;
    }
    const auto is_same = [&](const Instruction* use) { return SharesMatrix(*use, in); };
    const bool is_new =
        in.form() == Form::kSum || std::none_of(first_uses.begin(), first_uses.end(), is_same);
    if (is_new) first_uses.push_back(&in);
    const double words = in.operation == Operation::int8_product ? in.depth / 4.0 : in.depth;
    const double line = kLineBytes / sizeof(float), lines = words * in.inner / line;
    work.packed_lines += is_new && !is_stream ? lines : 0;
    (in.phase == Phase::kEachStep ? work.waiting : work.batched) += vectors * words * kMultiplyAdd;
    if (in.phase != Phase::kEachStep) continue;
    work.waiting_lines += lines;
    work.cached_lines += is_new ? lines : 0;
    work.operand_lines += in.outer * (in.depth + in.inner) / line;
  }
  return work;
}

// The time of one model.
double Cycles(const Work& work, const Loop& loop, Split split, int threads) {
  const bool by_column = split == Split::kColumns;
  const double rows = CeilDiv(loop.rows, threads), columns = by_column ? 1.0 / threads : 1;
  const double products = by_column ? loop.rows * columns : rows;
  const bool fits = work.cached_lines * columns * kLineBytes <= kCacheBytes;
  const double reading = work.waiting_lines * columns * (fits ? kCachedLine : kFarLine);
  double step = std::max(products * work.waiting, reading) + products * work.batched;
  step += rows * work.within_rows;
  if (by_column) {
    step += work.stages * std::log2(threads) * kMeeting;
    step += products * work.operand_lines * kSharedLine;
  }
  return loop.steps * step + work.packed_lines * kPackedLine / threads;
}

// A sum rewrites its whole result for each chunk, so it needs more tokens than a product does, and
// more again if the results do not stay in the cache.
int64_t SumTokens(const GemmKernels& gemm, const Work& work) {
  const bool fits = work.packed_lines * kLineBytes <= kCacheBytes;
  return fits ? kDepthBlock : WeightGradient::MostDepth(gemm);
}

int64_t BytesOfARow(const Loop& loop, Storage storage) {
  int64_t width = 1;
  for (const Memory& memory : loop.memories) width += memory.storage == storage ? memory.width : 0;
  return width * sizeof(float);
}

}  // namespace

LoopPlan PlanLoop(const GemmKernels& gemm, const Loop& loop, int64_t most_threads, bool is_stream) {
  const Work work = WorkOf(gemm, loop, is_stream);
  const double alone = Cycles(work, loop, Split::kModels, 1);
  LoopPlan plan{Split::kModels, 1, 0, 0, 0, loop.models * alone};
  double least = plan.cycles;
  for (int threads = 2; threads <= most_threads; ++threads) {
    const double starting =
        is_stream ? kStreamHelpers + threads * kMeeting : kWaking + (threads - 1) * kHelper;
    const auto consider = [&](Split split, double cycles) {
      if (starting + cycles >= least) return;
      least = starting + cycles, plan.split = split, plan.threads = threads;
    };
    if (!is_stream) consider(Split::kModels, CeilDiv(loop.models, threads) * alone);
    for (Split split : {Split::kRows, Split::kColumns}) {
      consider(split, loop.models * Cycles(work, loop, split, threads));
    }
  }

  plan.block_rows = CeilDiv(loop.rows, CeilDiv(loop.rows, kMostRowsOfAThread * plan.team_size()));
  const int64_t wanted =
      std::max(kProductTokens * plan.groups(), work.has_sums * SumTokens(gemm, work));
  const int64_t tokens = std::min(wanted, kMostChunkBytes / BytesOfARow(loop, Storage::kChunk));
  const int64_t most_steps = std::max<int64_t>(tokens / plan.block_rows, 1);
  plan.chunk_steps = CeilDiv(loop.steps, CeilDiv(loop.steps, most_steps));
  plan.tile_rows =
      std::clamp<int64_t>(kTileBytes / BytesOfARow(loop, Storage::kTile), 1, kMostTileRows);
  return plan;
}

}  // namespace jaxlstm::simd
