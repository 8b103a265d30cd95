// Divides a call among threads: by model, by row or by unit.
#include "cpu/simd/lstm.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <type_traits>

#include "cpu/simd/backward.h"
#include "cpu/simd/forward.h"

namespace jaxlstm::simd {
namespace {

// A thread is worth waking for this many multiply-adds, about 20 microseconds of them.
constexpr double kWorkPerThread = 1e6;

// A thread is worth meeting at every step for this many multiply-adds of the recurrent product.
constexpr int64_t kStepWorkPerThread = 24000;

// Threads that take rows never wait for each other, but each reads all the weights at every step.
// That pays while the recurrent weights fit a core's cache.
constexpr int64_t kCachedWeightBytes = 1 << 20;

// Going backward, each of those threads also has weight gradients of its own. This bounds them all.
constexpr int64_t kMostRowSplitBytes = 256 << 20;

// Rows that share their weights and, going backward, their weight gradients.
template <class Call>
using Model = std::vector<Row<Call>>;

template <class Call>
constexpr bool kIsForward = std::is_same_v<Call, LstmForward>;

template <class Call>
using PackedWeights = std::conditional_t<kIsForward<Call>, ForwardWeights, BackwardWeights>;

enum class Split { kModels, kRows, kUnits };

struct Plan {
  Split split;
  int threads;
};

Plan MakePlan(const Kernels& kernels, const LstmShape& shape, int64_t models, int64_t rows,
              int64_t pool_threads) {
  const double recurrent = 1.0 * kGates * shape.units * shape.units;
  const double weights = recurrent + 1.0 * kGates * shape.units * shape.inputs;
  const auto at_most = [](double wanted, int64_t limit) -> int {
    return std::max(1.0, std::min<double>(wanted, limit));
  };
  // Packing the weights costs about as much as multiplying 16 rows by them.
  const int threads =
      at_most(weights * models * (rows * shape.steps + 16) / kWorkPerThread, pool_threads);
  if (threads == 1 || models % threads == 0 || models >= 4 * threads) {
    return {Split::kModels, threads};
  }
  const bool cached = recurrent * sizeof(float) <= kCachedWeightBytes &&
                      weights * sizeof(float) * threads <= kMostRowSplitBytes;
  if (cached && rows / threads >= std::min(4, kernels.tile_rows)) return {Split::kRows, threads};
  const int by_unit = at_most(recurrent * rows / kStepWorkPerThread, threads);
  const int by_row = cached ? at_most(rows, threads) : 1;
  const int by_model = at_most(models, threads);
  if (by_model >= std::max(by_unit, by_row)) return {Split::kModels, by_model};
  return by_row > by_unit ? Plan{Split::kRows, by_row} : Plan{Split::kUnits, by_unit};
}

void RunWhole(const Kernels& kernels, const LstmShape& shape, const ForwardWeights& weights,
              const Model<LstmForward>& model, Team& team) {
  RunRows(kernels, shape, weights, model, team);
}

void RunWhole(const Kernels& kernels, const LstmShape& shape, const BackwardWeights& weights,
              const Model<LstmBackward>& model, Team& team) {
  RunRows(kernels, shape, weights, model, team, model.front().call->dw);
}

// Deals the rows out from the longest down, to and fro, so that all get about as many live steps.
template <class Call>
std::vector<Model<Call>> Deal(const LstmShape& shape, const Model<Call>& model, int members) {
  std::vector<std::pair<int64_t, size_t>> order;  // skipped steps, row
  for (const auto& [call, index] : model) {
    int64_t skipped = 0;
    for (int64_t t = 0; t < shape.steps; ++t) {
      skipped += !(call->in.flags[shape.Position(index, t)] & kLive);
    }
    order.push_back({skipped, order.size()});
  }
  std::sort(order.begin(), order.end());
  std::vector<Model<Call>> hands(members);
  for (size_t i = 0; i < order.size(); ++i) {
    const int turn = i % members;
    hands[i / members % 2 ? members - 1 - turn : turn].push_back(model[order[i].second]);
  }
  return hands;
}

void RunByRow(const Kernels& kernels, const LstmShape& shape, const ForwardWeights& weights,
              const Model<LstmForward>& model, Team& team) {
  const auto hands = Deal(shape, model, team.size());
  team.Run([&](int member) {
    Team alone;
    RunRows(kernels, shape, weights, hands[member], alone);
  });
}

// Each member sums the weight gradients of its own rows, and those sums are added in a fixed order.
void RunByRow(const Kernels& kernels, const LstmShape& shape, const BackwardWeights& weights,
              const Model<LstmBackward>& model, Team& team) {
  const int64_t gates = kGates * shape.units;
  const int64_t kernel_size = shape.wanted.kernel ? shape.inputs * gates : 0;
  const int64_t recurrent_size = shape.wanted.recurrent_kernel ? shape.units * gates : 0;
  const int64_t vectors_size = shape.wanted.vectors ? shape.vectors() : 0;
  const ScratchMatrix partial(team.size() - 1, kernel_size + recurrent_size + vectors_size);
  std::vector<LstmWeightGradients> sums{model.front().call->dw};
  for (int i = 0; i < team.size() - 1; ++i) {
    float* const data = partial[i];
    sums.push_back(
        {data, data + kernel_size, vectors_size ? data + kernel_size + recurrent_size : nullptr});
  }
  const auto hands = Deal(shape, model, team.size());
  team.Run([&](int member) {
    Team alone;
    RunRows(kernels, shape, weights, hands[member], alone, sums[member]);
  });
  team.Run([&](int member) {
    const auto add = [&](float* LstmWeightGradients::* field, int64_t size) {
      const auto [begin, end] = Part(size, team.size(), member);
      float* const total = sums[0].*field;
      for (int i = 1; i < team.size(); ++i) {
        std::transform(total + begin, total + end, sums[i].*field + begin, total + begin,
                       std::plus<>());
      }
    };
    add(&LstmWeightGradients::kernel, kernel_size);
    add(&LstmWeightGradients::recurrent_kernel, recurrent_size);
    add(&LstmWeightGradients::vectors, vectors_size);
  });
}

// Runs some models one after another, each with the whole team.
template <class Call>
void RunModels(const Kernels& kernels, const LstmShape& shape,
               const std::vector<Model<Call>>& models, Range range, Team& team, bool by_row) {
  if (range.size() == 0) return;
  const int64_t rows = CeilDiv(models[range.begin].size(), by_row ? team.size() : 1);
  PackedWeights<Call> packed(kernels, shape, by_row ? 1 : team.size(), rows);
  for (int64_t i = range.begin; i < range.end; ++i) {
    const LstmWeights& weights = models[i].front().call->in.weights;
    if (i == range.begin || !(weights == models[i - 1].front().call->in.weights)) {
      packed.Pack(weights, team);
    }
    if (by_row) {
      RunByRow(kernels, shape, packed, models[i], team);
    } else {
      RunWhole(kernels, shape, packed, models[i], team);
    }
  }
}

// The arrays that the calls of one model share.
using ModelKey = std::array<const void*, 6>;

ModelKey KeyOf(const LstmForward& call) {
  const LstmWeights& w = call.in.weights;
  return {w.kernel, w.recurrent_kernel, w.vectors};
}

ModelKey KeyOf(const LstmBackward& call) {
  const LstmWeights& w = call.in.weights;
  return {w.kernel,       w.recurrent_kernel,       w.vectors,
          call.dw.kernel, call.dw.recurrent_kernel, call.dw.vectors};
}

// Mapped calls of one model are one larger batch. Models keep the order of their first calls.
template <class Call>
std::vector<Model<Call>> GroupByModel(const LstmShape& shape, const std::vector<Call>& calls) {
  std::vector<Model<Call>> models;
  std::map<ModelKey, size_t> places;
  for (const Call& call : calls) {
    const auto [place, is_new] = places.try_emplace(KeyOf(call), models.size());
    if (is_new) models.emplace_back();
    for (int64_t row = 0; row < shape.batch; ++row) models[place->second].push_back({&call, row});
  }
  return models;
}

template <class Call>
void Run(const Kernels& kernels, const ThreadPool& pool, const LstmShape& shape,
         const std::vector<Model<Call>>& models) {
  const int64_t count = models.size();
  const Plan plan = MakePlan(kernels, shape, count, models.front().size(), pool.threads);
  Team team(pool, plan.threads);
  if (plan.split != Split::kModels) {
    return RunModels(kernels, shape, models, {0, count}, team, plan.split == Split::kRows);
  }
  team.Run([&](int member) {
    Team alone;
    RunModels(kernels, shape, models, Part(count, team.size(), member), alone, /*by_row=*/false);
  });
}

}  // namespace

void RunLstm(const Kernels& kernels, const ThreadPool& pool, const LstmShape& shape,
             const std::vector<LstmForward>& calls) {
  if (calls.empty()) return;
  // The slices of a mapped result follow each other.
  const int64_t count = calls.size() * shape.steps * shape.batch * shape.units;
  const LstmForward& first = calls.front();
  AdviseHugePages(first.y, count * SizeOf(shape.type));
  if (first.saved.gates) {
    AdviseHugePages(first.saved.gates, count * kGates * sizeof(float));
    AdviseHugePages(first.saved.c, count * sizeof(float));
  }
  Run(kernels, pool, shape, GroupByModel(shape, calls));
}

void RunLstm(const Kernels& kernels, const ThreadPool& pool, const LstmShape& shape,
             const std::vector<LstmBackward>& calls) {
  if (calls.empty()) return;
  const int64_t slots = calls.size() * shape.steps * shape.batch;
  const LstmBackward& first = calls.front();
  if (first.dx) AdviseHugePages(first.dx, slots * shape.inputs * SizeOf(shape.type));
  const auto models = GroupByModel(shape, calls);
  const int64_t row_bytes = models.size() * kGates * shape.units * sizeof(float);
  if (first.dw.kernel) AdviseHugePages(first.dw.kernel, shape.inputs * row_bytes);
  if (first.dw.recurrent_kernel)
    AdviseHugePages(first.dw.recurrent_kernel, shape.units * row_bytes);
  Run(kernels, pool, shape, models);
}

}  // namespace jaxlstm::simd
