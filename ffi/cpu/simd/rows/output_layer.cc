#include "cpu/simd/rows/output_layer.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <vector>

#include "cpu/simd/gemm/packed_matrix.h"
#include "cpu/simd/gemm/weight_gradient.h"

namespace jaxlstm::simd {
namespace {

// A thread is worth waking for this many multiply-adds, about 20 microseconds of them.
constexpr double kWorkPerThread = 1e6;

// Each chunk packs the kernel twice, and reads and writes its gradient. This many rows repay that.
constexpr int64_t kChunkRows = 512;
// A kernel of this many elements stays in the cache, and then so should a chunk.
constexpr int64_t kCachedKernel = 1 << 16, kCachedChunkRows = 256;

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

void Add(const float* from, Range range, float* to) {
  std::transform(to + range.begin, to + range.end, from + range.begin, to + range.begin,
                 std::plus<>());
}

// The call, and what all its threads read.
struct Layer : OutputLayer {
  Layer(const Kernels& kernels, const OutputLayer& call)
      : OutputLayer(call),
        gemm(kernels.gemm),
        row_kernels(kernels.rows),
        operand(gemm.Operand(type)),
        shares(smoothing > 0 ? class_weights.groups * classes : 0, smoothing / classes),
        all_shares(class_weights.groups) {
    if (shares.empty()) return;
    for (size_t i = 0; class_weights.data && i < shares.size(); ++i) {
      shares[i] *= class_weights.data[i];
    }
    for (int64_t group = 0; group < class_weights.groups; ++group) {
      const float* const first = &shares[group * classes];
      all_shares[group] = std::accumulate(first, first + classes, 0.0);
    }
  }

  // Which of so many groups a row is in.
  int64_t GroupOf(int64_t row, int64_t groups) const {
    return groups == 1 ? 0 : row / (rows / groups);
  }
  template <class T>
  T* OfRow(const ByClass<T>& values, int64_t row) const {
    return values.data + GroupOf(row, values.groups) * classes;
  }
  // The first row after this one that may have another bias or other class weights.
  int64_t EndOfGroups(int64_t row) const {
    int64_t end = rows;
    for (int64_t groups : {bias.groups, class_weights.groups}) {
      end = std::min(end, (GroupOf(row, groups) + 1) * (rows / groups));
    }
    return end;
  }

  bool HasClass(int64_t row) const { return labels[row] >= 0 && labels[row] < classes; }
  float OnLabel(int64_t row) const {
    return (1 - smoothing) * (class_weights.data ? OfRow(class_weights, row)[labels[row]] : 1);
  }
  float AllShares(int64_t row) const { return all_shares[GroupOf(row, class_weights.groups)]; }

  const GemmKernels& gemm;
  const RowKernels& row_kernels;
  const Type operand;
  // The part of a row's target that smoothing gives each class, grouped as the class weights are.
  std::vector<float> shares;
  std::vector<float> all_shares;  // their sum in each group
};

struct WeightSums {
  float* kernel;  // null if it is not wanted, as the bias's data is
  ByClass<float> bias;
};

// Some live rows, and what the threads that divide their classes know of them.
struct Chunk {
  explicit Chunk(int64_t capacity) : at_labels(capacity), slopes(capacity) {}

  void Take(const Layer& layer, const int64_t* live_rows, int64_t count) {
    rows = live_rows, size = count;
    runs.clear();
    for (int64_t begin = 0; begin < size; begin = runs.back().end) {
      const int64_t next = layer.EndOfGroups(rows[begin]);
      runs.push_back({begin, std::lower_bound(rows + begin, rows + size, next) - rows});
    }
  }

  const int64_t* rows = nullptr;
  int64_t size = 0;
  std::vector<Range> runs;       // of rows that are in the same groups
  std::vector<float> at_labels;  // each is written by the thread that has the label's class
  std::vector<RowSlope> slopes;
};

// One tile of the kernel, packed for the product that gives logits or for the one that gives dx.
class KernelTile {
 public:
  KernelTile(const Layer& layer, bool gives_logits, int64_t rows)
      : layer_(layer), gives_logits_(gives_logits), rows_(rows) {}

  void Multiply(Range classes, const float* const* a, float* const* c, int64_t rows,
                bool accumulate) {
    if (classes.begin != classes_.begin || !packed_) Pack(classes);
    packed_->Multiply(a, c, rows, {0, 1}, accumulate);
  }

 private:
  void Pack(Range classes) {
    const int64_t inputs = layer_.inputs, width = classes.size();
    if (width != classes_.size()) {
      const int64_t depth = gives_logits_ ? inputs : width, columns = inputs + width - depth;
      packed_.emplace(layer_.gemm, layer_.type,
                      PackedMatrix::Layout{depth, columns, /*granule=*/1, /*threads=*/1, rows_});
    }
    classes_ = classes;
    const bool by_class = layer_.transposed;
    packed_->PackWindow(Offset(layer_.kernel, layer_.type, classes.begin * (by_class ? inputs : 1)),
                        by_class ? inputs : layer_.classes,
                        /*is_transposed=*/by_class == gives_logits_);
  }

  const Layer& layer_;
  const bool gives_logits_;
  const int64_t rows_;
  Range classes_{0, 0};
  std::optional<PackedMatrix> packed_;
};

// One thread's range of the classes, for one chunk after another.
class ClassRange {
 public:
  // The first range adds to dx itself. The others keep their parts of it, in `PartOfDx`.
  ClassRange(const Layer& layer, Range classes, int64_t capacity, WeightSums sums)
      : layer_(layer),
        classes_(classes),
        tiles_(CeilDiv(classes.size(), kTileClasses)),
        capacity_(capacity),
        weight_sums_(sums),
        holds_logits_(layer.dloss && !layer.logits),
        x_(layer.type == Type::kF32 ? 0 : capacity, layer.inputs),
        logits_((layer.logits    ? 0
                 : holds_logits_ ? tiles_
                                 : 1) *
                    capacity,
                TileClasses(0).size()),
        dlogits_(layer.dloss ? capacity : 0, TileClasses(0).size()),
        dx_(layer.dx && classes.begin > 0 ? capacity : 0, layer.inputs),
        sums_(3, capacity),
        to_logits_(layer, /*gives_logits=*/true, capacity),
        to_dx_(layer, /*gives_logits=*/false, capacity),
        x_rows_(capacity),
        logit_rows_(capacity),
        dlogit_rows_(capacity),
        dx_rows_(capacity) {
    for (int64_t n = 0; layer.dloss && n < capacity; ++n) dlogit_rows_[n] = dlogits_[n];
    if (sums.kernel) PlanKernelGradient();
  }

  LogitSums sums(int64_t first = 0) const {
    return {sums_[0] + first, sums_[1] + first, sums_[2] + first};
  }
  const float* PartOfDx(int64_t n) const { return dx_[n]; }

  void Gather(const Chunk& chunk) {
    const bool is_copied = layer_.type != Type::kF32;
    for (int64_t n = 0; n < chunk.size; ++n) {
      const int64_t at = chunk.rows[n] * layer_.inputs;
      if (layer_.dx) dx_rows_[n] = classes_.begin == 0 ? layer_.dx + at : dx_[n];
      if (!layer_.x) continue;
      const void* x = Offset(layer_.x, layer_.type, at);
      if (is_copied) layer_.gemm.pack_row(layer_.type, x, layer_.inputs, x_[n]);
      x_rows_[n] = is_copied ? x_[n] : static_cast<const float*>(x);
    }
  }

  void SumLogits(Chunk& chunk) {
    std::fill_n(sums().largest, chunk.size, kLowestFloat);
    std::fill_n(sums().others, chunk.size, -1.f);
    std::fill_n(sums().spread, chunk.size, 0.f);
    for (int64_t index = 0; index < tiles_; ++index) {
      const LogitTile tile = FindTile(chunk, index, /*is_formed=*/false);
      for (const Range run : chunk.runs) {
        layer_.row_kernels.add_logits(PartOf(tile, chunk, run), sums(run.begin));
      }
      for (int64_t n = 0; n < chunk.size; ++n) {
        const uint64_t label = layer_.labels[chunk.rows[n]] - tile.first_class;
        if (label < static_cast<uint64_t>(tile.width)) chunk.at_labels[n] = tile.logits[n][label];
      }
    }
  }

  void AddGradients(const Chunk& chunk, bool is_first) {
    const ByClass<float> dbias = weight_sums_.bias;
    for (int64_t group = 0; dbias.data && is_first && group < dbias.groups; ++group) {
      std::fill_n(dbias.data + group * layer_.classes + classes_.begin, classes_.size(), 0.f);
    }
    if (kernel_gradient_ && !layer_.transposed) kernel_gradient_->Gather(chunk.size, 0);
    // From the last tile to the first, since the logits that were formed last are still cached.
    for (int64_t index = tiles_ - 1; index >= 0; --index) {
      const LogitTile tile = FindTile(chunk, index, /*is_formed=*/true);
      for (const Range run : chunk.runs) {
        layer_.row_kernels.logit_gradients(
            layer_.operand, PartOf(tile, chunk, run), &chunk.slopes[run.begin],
            &dlogit_rows_[run.begin],
            dbias.data ? layer_.OfRow(dbias, chunk.rows[run.begin]) + tile.first_class : nullptr);
      }
      if (kernel_gradient_) AddKernelGradient(tile, /*accumulate=*/!is_first);
      if (!layer_.dx) continue;
      to_dx_.Multiply(TileClasses(index), dlogit_rows_.data(), dx_rows_.data(), chunk.size,
                      /*accumulate=*/index < tiles_ - 1);
    }
  }

 private:
  Range TileClasses(int64_t index) const {
    const int64_t begin = classes_.begin + index * kTileClasses;
    return {begin, std::min(begin + kTileClasses, classes_.end)};
  }

  // Forms a tile's product, unless its logits are there from an earlier sweep.
  LogitTile FindTile(const Chunk& chunk, int64_t index, bool is_formed) {
    const Range classes = TileClasses(index);
    for (int64_t n = 0; n < chunk.size; ++n) {
      logit_rows_[n] = layer_.logits
                           ? layer_.logits + chunk.rows[n] * layer_.classes + classes.begin
                           : logits_[holds_logits_ * index * capacity_ + n];
    }
    if (!is_formed) {
      to_logits_.Multiply(classes, x_rows_.data(), logit_rows_.data(), chunk.size,
                          /*accumulate=*/false);
    }
    return {chunk.size, classes.begin, classes.size(), logit_rows_.data()};
  }

  // One run of a tile's rows, with what the row kernels are to apply to it.
  LogitTile PartOf(const LogitTile& tile, const Chunk& chunk, Range run) const {
    const int64_t row = chunk.rows[run.begin];
    const ByClass<const float> shares{layer_.shares.data(), layer_.class_weights.groups};
    LogitTile part{run.size(), tile.first_class, tile.width, tile.logits + run.begin};
    part.bias = layer_.OfRow(layer_.bias, row) + tile.first_class;
    if (!layer_.shares.empty()) part.shares = layer_.OfRow(shares, row) + tile.first_class;
    part.soft_cap = layer_.soft_cap;
    return part;
  }

  // The gradient of a transposed kernel is the same product, with its two operands exchanged.
  void PlanKernelGradient() {
    const float* const* left = x_rows_.data();
    const float* const* right = dlogit_rows_.data();
    const bool by_class = layer_.transposed;
    if (by_class) std::swap(left, right);
    const WeightGradient::Weight weight{weight_sums_.kernel,
                                        by_class ? TileClasses(0).size() : layer_.inputs,
                                        reinterpret_cast<const void* const*>(left)};
    kernel_gradient_.emplace(layer_.gemm, layer_.operand, std::vector{weight}, right,
                             by_class ? layer_.inputs : layer_.classes, capacity_, /*threads=*/1);
  }

  void AddKernelGradient(const LogitTile& tile, bool accumulate) {
    const Range inputs{0, layer_.inputs}, classes{0, tile.width};
    if (layer_.transposed) {
      kernel_gradient_->Gather(tile.rows, 0);
      const WeightGradient::Window window{classes, inputs, tile.first_class * layer_.inputs};
      kernel_gradient_->AddTo(window, tile.rows, accumulate, 0);
    } else {
      kernel_gradient_->AddTo({inputs, classes, tile.first_class}, tile.rows, accumulate, 0);
    }
  }

  const Layer& layer_;
  const Range classes_;
  const int64_t tiles_, capacity_;
  const WeightSums weight_sums_;
  const bool holds_logits_;  // whether `logits_` has every tile, from one sweep to the other
  const ScratchMatrix x_, logits_, dlogits_, dx_, sums_;
  KernelTile to_logits_, to_dx_;
  std::optional<WeightGradient> kernel_gradient_;

  // For each row of the chunk.
  std::vector<const float*> x_rows_;
  std::vector<float*> logit_rows_, dlogit_rows_, dx_rows_;
};

using ClassRanges = std::vector<std::optional<ClassRange>>;

// Joins the threads' sums for some rows of a chunk, and writes their losses and residuals.
void FinishLosses(const Layer& layer, const ClassRanges& ranges, const Chunk& chunk, Range part) {
  const LogitSums sums = ranges.front()->sums();
  for (size_t i = 1; i < ranges.size(); ++i) {
    layer.row_kernels.merge_logit_sums(ranges[i]->sums(), part.begin, part.end, sums);
  }
  layer.row_kernels.logs_of_sums(sums.others + part.begin, part.size());
  for (int64_t n = part.begin; n < part.end; ++n) {
    const int64_t row = chunk.rows[n];
    if (!layer.HasClass(row)) {
      layer.loss[row] = kNaN, layer.saved[row] = {};
      continue;
    }
    const float largest = sums.largest[n], log_sum = sums.others[n], total = largest + log_sum;
    const float on_label = layer.OnLabel(row), all_shares = layer.AllShares(row);
    // A term whose weight is 0 is left out, since it may be infinite.
    float loss = (all_shares * largest - sums.spread[n]) + all_shares * log_sum;
    if (on_label != 0) loss += on_label * (largest - chunk.at_labels[n] + log_sum);
    if (layer.z_loss != 0) loss += layer.z_loss * total * total;
    layer.loss[row] = loss, layer.saved[row] = {largest, log_sum};
  }
}

void FindSlopes(const Layer& layer, Chunk& chunk, Range part) {
  for (int64_t n = part.begin; n < part.end; ++n) {
    const int64_t row = chunk.rows[n];
    const bool is_class = layer.HasClass(row);
    RowSlope& slope = chunk.slopes[n];
    slope.saved = layer.saved[row];
    slope.label = layer.labels[row];
    slope.dloss = is_class ? layer.dloss[row] : kNaN;
    slope.on_label = is_class ? layer.OnLabel(row) : 0;
    slope.on_all =
        layer.AllShares(row) + 2 * layer.z_loss * (slope.saved.largest + slope.saved.log_sum);
  }
}

// Takes some live rows in chunks of at most `most_rows`. The team divides the classes.
void RunByClass(const Layer& layer, const int64_t* rows, int64_t count, int64_t most_rows,
                WeightSums sums, Team& team) {
  const int64_t chunks = CeilDiv(count, most_rows), capacity = CeilDiv(count, chunks);
  const int64_t lanes = layer.gemm.lanes;
  ClassRanges ranges(team.size());
  Chunk chunk(capacity);
  for (int64_t index = 0; index < chunks; ++index) {
    const Range taken = Part(count, chunks, index);
    chunk.Take(layer, rows + taken.begin, taken.size());
    team.Run([&](int thread) {
      if (index == 0) {
        const auto [begin, end] = Part(CeilDiv(layer.classes, lanes), team.size(), thread);
        const Range classes{begin * lanes, std::min(end * lanes, layer.classes)};
        ranges[thread].emplace(layer, classes, capacity, sums);
      }
      ranges[thread]->Gather(chunk);
      if (layer.loss) ranges[thread]->SumLogits(chunk);
    });
    team.Run([&](int thread) {
      const Range part = Part(chunk.size, team.size(), thread);
      if (layer.loss) FinishLosses(layer, ranges, chunk, part);
      if (layer.dloss) FindSlopes(layer, chunk, part);
    });
    if (!layer.dloss) continue;
    team.Run([&](int thread) { ranges[thread]->AddGradients(chunk, /*is_first=*/index == 0); });
    if (!layer.dx) continue;
    team.Run([&](int thread) {
      const Range part = Part(chunk.size, team.size(), thread);
      for (int64_t n = part.begin; n < part.end; ++n) {
        for (int i = 1; i < team.size(); ++i) {
          Add(ranges[i]->PartOfDx(n), {0, layer.inputs}, layer.dx + chunk.rows[n] * layer.inputs);
        }
      }
    });
  }
}

// Each thread takes all the classes of its own rows, and sums weight gradients of its own.
void RunByRow(const Layer& layer, const std::vector<int64_t>& rows, int64_t most_rows, Team& team) {
  const int64_t weights = layer.dkernel ? layer.inputs * layer.classes : 0;
  const int64_t biases = layer.dbias.data ? layer.dbias.groups * layer.classes : 0;
  const ScratchMatrix kernels(team.size() - 1, weights), bias(team.size() - 1, biases);
  team.Run([&](int thread) {
    WeightSums sums{layer.dkernel, layer.dbias};
    if (thread > 0 && sums.kernel) sums.kernel = kernels[thread - 1];
    if (thread > 0 && sums.bias.data) sums.bias.data = bias[thread - 1];
    const Range taken = Part(rows.size(), team.size(), thread);
    Team alone;
    RunByClass(layer, rows.data() + taken.begin, taken.size(), most_rows, sums, alone);
  });
  team.Run([&](int thread) {
    for (int i = 1; i < team.size(); ++i) {
      Add(kernels[i - 1], Part(weights, team.size(), thread), layer.dkernel);
      Add(bias[i - 1], Part(biases, team.size(), thread), layer.dbias.data);
    }
  });
}

// Gives ignored rows their zeros, and lists the others.
std::vector<int64_t> LiveRows(const OutputLayer& call) {
  std::vector<int64_t> live;
  live.reserve(call.rows);
  for (int64_t row = 0; row < call.rows; ++row) {
    if (call.labels[row] != kIgnoredLabel) {
      live.push_back(row);
      continue;
    }
    if (call.dx) std::fill_n(call.dx + row * call.inputs, call.inputs, 0.f);
    if (!call.loss) continue;
    call.loss[row] = 0, call.saved[row] = {};
    if (call.logits) std::fill_n(call.logits + row * call.classes, call.classes, 0.f);
  }
  return live;
}

// How many threads some rows of a call are worth.
int64_t ThreadsFor(const OutputLayer& call, int64_t rows, int64_t most) {
  // Packing a weight costs about as much as 16 multiply-adds, and so does a logit's exponential.
  const double work = (call.dloss ? 3.0 : 1.0) * (rows + 16) * (call.inputs + 16) * call.classes;
  return std::max(1.0, std::min<double>(work / kWorkPerThread, most));
}

void RunOne(const Kernels& kernels, const ThreadPool& pool, const OutputLayer& call) {
  const int64_t weights = call.inputs * call.classes;
  if (call.dx) AdviseHugePages(call.dx, call.rows * call.inputs * sizeof(float));
  if (call.dkernel) AdviseHugePages(call.dkernel, weights * sizeof(float));
  if (call.loss && call.logits) {
    AdviseHugePages(call.logits, call.rows * call.classes * sizeof(float));
  }
  const std::vector<int64_t> live = LiveRows(call);
  const int64_t rows = live.size();
  if (rows == 0) {
    if (call.dkernel) std::fill_n(call.dkernel, weights, 0.f);
    if (call.dbias.data) std::fill_n(call.dbias.data, call.dbias.groups * call.classes, 0.f);
    return;
  }
  const Layer layer(kernels, call);
  const int64_t threads = ThreadsFor(call, rows, pool.threads), held = call.most_rows;
  const int64_t best = weights <= kCachedKernel ? kCachedChunkRows : kChunkRows;
  // Threads that divide the classes each repeat some work for every row, which a whole tile repays.
  // Those that divide the rows each repeat some for every class.
  const int64_t at_once = std::min(rows, held);
  if (call.classes < std::min(at_once, threads * kTileClasses) && threads <= at_once) {
    Team team(pool, threads);
    RunByRow(layer, live, std::min(best, held / threads), team);
  } else {
    Team team(pool, std::min(threads, CeilDiv(call.classes, kernels.gemm.lanes)));
    RunByClass(layer, live.data(), rows, std::min(best, held), {call.dkernel, call.dbias}, team);
  }
}

}  // namespace

void RunOutputLayers(const Kernels& kernels, const ThreadPool& pool,
                     const std::vector<OutputLayer>& calls) {
  if (calls.empty()) return;
  const int64_t count = calls.size(), rows = calls.front().rows;
  if (count == 1 || ThreadsFor(calls.front(), rows, pool.threads) == pool.threads) {
    for (const OutputLayer& call : calls) RunOne(kernels, pool, call);
    return;
  }
  // No call can keep all the threads busy, so they take whole calls.
  Team team(pool, ThreadsFor(calls.front(), count * rows, std::min(count, pool.threads)));
  team.Run([&](int thread) {
    const Range taken = Part(count, team.size(), thread);
    for (int64_t i = taken.begin; i < taken.end; ++i) RunOne(kernels, {1, nullptr}, calls[i]);
  });
}

}  // namespace jaxlstm::simd
