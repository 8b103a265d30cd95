// Divides a call among threads: by model, by row or by unit.
#include "cpu/simd/rnn/run.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <type_traits>

#include "cpu/simd/rnn/backward.h"
#include "cpu/simd/rnn/forward.h"
#include "cpu/simd/rnn/plan.h"

namespace jaxlstm::simd {
namespace {

// Rows that share their matrices and, going backward, the gradients of those.
template <class Call>
using Model = std::vector<Row<Call>>;

void RunWhole(const Kernels& kernels, const RecurrenceShape& shape, const ForwardWeights& weights,
              const Model<RecurrenceForward>& model, Team& team) {
  RunRows(kernels, shape, weights, model, team);
}

void RunWhole(const Kernels& kernels, const RecurrenceShape& shape, const BackwardWeights& weights,
              const Model<RecurrenceBackward>& model, Team& team) {
  const RowSums row_sums(shape, model);
  RunRows(kernels, shape, weights, model, team, row_sums.Others(), row_sums);
  row_sums.Finish(team);
}

// Gives the rows out from the longest down, to and fro, so that all get about as many live steps.
// Rows of one length stay with their neighbours, since narrow ones may share a line of the cache.
template <class Call>
std::vector<Model<Call>> BalanceRows(const RecurrenceShape& shape, const Model<Call>& model,
                                     int threads) {
  std::vector<std::pair<int64_t, size_t>> order;  // skipped steps, row
  for (const auto& [call, index, number] : model) {
    int64_t skipped = 0;
    for (int64_t t = 0; call->in.flags && t < shape.steps; ++t) {
      skipped += !(call->in.FlagsAt(shape.Position(index, t)) & kLive);
    }
    order.push_back({skipped, order.size()});
  }
  std::sort(order.begin(), order.end());
  std::vector<Model<Call>> groups(threads);
  if (order.front().first == order.back().first) {
    for (int thread = 0; thread < threads; ++thread) {
      const auto [begin, end] = Part(model.size(), threads, thread);
      groups[thread].assign(model.begin() + begin, model.begin() + end);
    }
    return groups;
  }
  for (size_t i = 0; i < order.size(); ++i) {
    const int turn = i % threads;
    groups[i / threads % 2 ? threads - 1 - turn : turn].push_back(model[order[i].second]);
  }
  return groups;
}

void RunByRow(const Kernels& kernels, const RecurrenceShape& shape, const ForwardWeights& weights,
              const Model<RecurrenceForward>& model, Team& team) {
  const auto groups = BalanceRows(shape, model, team.size());
  team.Run([&](int thread) {
    Team alone;
    RunRows(kernels, shape, weights, groups[thread], alone);
  });
}

struct Gradient {
  float* WeightGradients::* field;
  int64_t size;
};

std::vector<Gradient> WantedGradients(const RecurrenceShape& shape, const WeightGradients& dw) {
  const Gradient all[] = {{&WeightGradients::kernel, shape.inputs * shape.gates()},
                          {&WeightGradients::recurrent_kernel, shape.outputs * shape.gates()},
                          {&WeightGradients::bias, shape.sums()},
                          {&WeightGradients::projection, shape.units * shape.outputs}};
  std::vector<Gradient> wanted;
  for (const Gradient& gradient : all) {
    if (dw.*gradient.field) wanted.push_back(gradient);
  }
  return wanted;
}

// Each thread sums the weight gradients of its own rows, and those sums are added in a fixed order.
void RunByRow(const Kernels& kernels, const RecurrenceShape& shape, const BackwardWeights& weights,
              const Model<RecurrenceBackward>& model, Team& team) {
  const RowSums row_sums(shape, model);
  std::vector<WeightGradients> sums(team.size());
  sums[0] = row_sums.Others();
  const std::vector<Gradient> wanted = WantedGradients(shape, sums[0]);
  std::vector<ScratchMatrix> storage;
  for (const auto& [field, size] : wanted) {
    const ScratchMatrix& partial = storage.emplace_back(team.size() - 1, size);
    for (int i = 1; i < team.size(); ++i) sums[i].*field = partial[i - 1];
  }
  const auto groups = BalanceRows(shape, model, team.size());
  team.Run([&](int thread) {
    Team alone;
    RunRows(kernels, shape, weights, groups[thread], alone, sums[thread], row_sums);
  });
  row_sums.Finish(team);
  team.Run([&](int thread) {
    for (const auto& [field, size] : wanted) {
      const auto [begin, end] = Part(size, team.size(), thread);
      float* const total = sums[0].*field;
      for (int i = 1; i < team.size(); ++i) {
        std::transform(total + begin, total + end, sums[i].*field + begin, total + begin,
                       std::plus<>());
      }
    }
  });
}

ForwardWeights AllocatePacked(const Kernels& kernels, const RecurrenceShape& shape,
                              const RecurrenceForward& call, int threads, int64_t rows) {
  return {kernels, shape, call, threads, rows};
}

BackwardWeights AllocatePacked(const Kernels& kernels, const RecurrenceShape& shape,
                               const RecurrenceBackward& call, int threads, int64_t rows) {
  return {kernels, shape, threads, rows, /*wants_dx=*/call.dx != nullptr};
}

// All that packing reads.
using Matrices = std::array<const void*, 9>;

Matrices MatricesOf(const Weights& w, const Linearization& at = {}) {
  return {w.kernel,        w.recurrent_kernel,   w.projection,
          w.kernel_scales, w.recurrent_scales,   w.projection_scales,
          at.dkernel,      at.drecurrent_kernel, at.dprojection};
}

// The arrays that the calls of one model share: those, and any gradients of them.
using ModelKey = std::pair<Matrices, Matrices>;

ModelKey KeyOf(const RecurrenceForward& call) {
  return {MatricesOf(call.in.weights, call.linearization.value_or(Linearization{})), {}};
}

ModelKey KeyOf(const RecurrenceBackward& call) {
  const WeightGradients& dw = call.dw;
  return {MatricesOf(call.in.weights), {dw.kernel, dw.recurrent_kernel, dw.projection}};
}

// Runs some models one after another, each with the whole team.
template <class Call>
void RunModels(const Kernels& kernels, const RecurrenceShape& shape,
               const std::vector<Model<Call>>& models, Range range, Team& team, bool by_row) {
  if (range.size() == 0) return;
  const int64_t rows = CeilDiv(models[range.begin].size(), by_row ? team.size() : 1);
  const Call& first = *models[range.begin].front().call;
  // Threads that take rows read every part, but can share the packing if the parts stay wide.
  const int64_t wide_parts = std::max<int64_t>(shape.outputs / (6 * kernels.gemm.lanes), 1);
  const int parts = by_row ? std::min<int64_t>(wide_parts, team.size()) : team.size();
  auto packed = AllocatePacked(kernels, shape, first, parts, rows);
  for (int64_t i = range.begin; i < range.end; ++i) {
    const Call& call = *models[i].front().call;
    if (i == range.begin || KeyOf(call).first != KeyOf(*models[i - 1].front().call).first) {
      packed.Pack(shape, call, team);
    }
    if (by_row) {
      RunByRow(kernels, shape, packed, models[i], team);
    } else {
      RunWhole(kernels, shape, packed, models[i], team);
    }
  }
}

// Mapped calls of one model are one larger batch. Models keep the order of their first calls.
template <class Call>
std::vector<Model<Call>> GroupByModel(const RecurrenceShape& shape,
                                      const std::vector<Call>& calls) {
  std::vector<Model<Call>> models;
  std::map<ModelKey, size_t> places;
  for (const Call& call : calls) {
    const auto [place, is_new] = places.try_emplace(KeyOf(call), models.size());
    if (is_new) models.emplace_back();
    Model<Call>& model = models[place->second];
    for (int64_t row = 0; row < shape.batch; ++row) {
      model.push_back({&call, row, static_cast<int64_t>(model.size())});
    }
  }
  return models;
}

template <class Call>
void Run(const Kernels& kernels, const ThreadPool& pool, const RecurrenceShape& shape,
         const std::vector<Model<Call>>& models, const std::vector<Output>& outputs) {
  const int64_t count = models.size();
  const int64_t rows = models.front().size();
  const bool is_backward = std::is_same_v<Call, RecurrenceBackward>;
  const Work work{count, rows, is_backward, is_backward || RepaysPacking(shape, rows)};
  const Plan plan = MakePlan(kernels.gemm, shape, work, pool.threads);
  Team team(pool, plan.threads);
  for (const auto [data, bytes] : outputs) {
    if (data) AdviseHugePages(data, bytes);
  }
  // Other threads work apart, and do best to clear a page when they need it in their cache.
  if (plan.split == Split::kUnits) TouchHugePages(outputs, team);
  if (plan.split != Split::kModels) {
    return RunModels(kernels, shape, models, {0, count}, team, plan.split == Split::kRows);
  }
  team.Run([&](int thread) {
    Team alone;
    RunModels(kernels, shape, models, Part(count, team.size(), thread), alone, /*by_row=*/false);
  });
}

}  // namespace

void RunRecurrence(const Kernels& kernels, const ThreadPool& pool, const RecurrenceShape& shape,
                   const std::vector<RecurrenceForward>& calls) {
  if (calls.empty()) return;
  // The slices of a mapped result follow each other.
  const int64_t tokens = calls.size() * shape.steps * shape.batch;
  const RecurrenceForward& first = calls.front();
  const int64_t wide = SizeOf(Type::kF32);
  Run(kernels, pool, shape, GroupByModel(shape, calls),
      {{first.y, tokens * shape.outputs * SizeOf(shape.type)},
       {first.saved.gates, tokens * shape.sums() * wide},
       {first.saved.c, tokens * shape.units * wide}});
}

void RunRecurrence(const Kernels& kernels, const ThreadPool& pool, const RecurrenceShape& shape,
                   const std::vector<RecurrenceBackward>& calls) {
  if (calls.empty()) return;
  const int64_t tokens = calls.size() * shape.steps * shape.batch;
  const RecurrenceBackward& first = calls.front();
  std::vector<Output> outputs{{first.dx, tokens * shape.inputs * SizeOf(shape.type)}};
  const auto models = GroupByModel(shape, calls);
  WeightGradients matrices = first.dw;
  matrices.bias = nullptr;
  for (const auto& [field, size] : WantedGradients(shape, matrices)) {
    outputs.push_back({first.dw.*field, size * SizeOf(Type::kF32) * int64_t(models.size())});
  }
  Run(kernels, pool, shape, models, outputs);
}

}  // namespace jaxlstm::simd
