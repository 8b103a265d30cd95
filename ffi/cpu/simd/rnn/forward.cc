#include "cpu/simd/rnn/forward.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "cpu/simd/rnn/depth_split.h"

namespace jaxlstm::simd {
namespace {

// x is multiplied by the kernel for this many tokens at a time. That is enough rows to pay for
// streaming the kernel through the cache, and few enough for the result to stay there.
constexpr int64_t kChunkTokens = 96;

// A call that keeps no y is scheduled this many tokens at a time, so that nothing grows with T.
constexpr int64_t kWindowTokens = 1 << 15;

// A chunk holds at least a whole step, and the scratch of thousands of rows outgrows the cache. So
// one thread takes them in groups that fill a chunk, each through all the steps. A group has at
// least this many tokens, which repay setting it up.
constexpr int64_t kFewestTokensInAGroup = 2048;

// An h narrower than this is multiplied about as quickly as a product is copied.
constexpr int64_t kNarrowestZeros = 64;

// Copying fewer elements than this takes less time than a meeting of the threads.
constexpr int64_t kFewestCopiesToDivide = 1 << 14;

// Runs a window of the steps. A later window goes on from the carry that the last one wrote.
class ForwardPass {
 public:
  ForwardPass(const Kernels& kernels, const RecurrenceShape& shape, const ForwardWeights& weights,
              const std::vector<Row<RecurrenceForward>>& rows, Range window, Team& team)
      : gemm_(kernels.gemm),
        rnn_(kernels.rnn),
        shape_(shape),
        weights_(weights),
        rows_(rows),
        team_(team),
        is_first_window_(window.begin == 0),
        schedule_(shape, rows, window),
        chunks_(schedule_.Chunks(kChunkTokens)),
        capacity_(schedule_.MostTokens(chunks_)),
        adds_products_(shape.kind().separate_gates == 0),
        x_(capacity_, shape.type == Type::kF32 ? 0 : shape.inputs),
        from_x_(capacity_, weights.columns),
        from_h_(
            adds_products_
                ? 0
                : std::max<int64_t>(rows.size(), weights.tangents.recurrent_kernel ? capacity_ : 0),
            weights.columns),
        c_(rows.size(), shape.units),
        h_(2 * rows.size(), shape.outputs),
        unprojected_(OperandRows(gemm_, shape.type, shape.projected * rows.size(), shape.units)),
        projected_(shape.projected * rows.size(), shape.outputs),
        zeros_(RoundUp(std::max(shape.units, shape.outputs), gemm_.lanes)),
        x_rows_(capacity_),
        h_rows_(capacity_),
        unprojected_rows_(capacity_),
        from_x_rows_(capacity_),
        from_h_rows_(capacity_),
        projected_rows_(capacity_),
        tokens_(capacity_) {
    const RecurrenceForward& call = *rows.front().call;
    if (call.linearization) {
      terms_.emplace(gemm_, shape, weights.tangents, capacity_);
    } else if (DepthSplit::Suits(shape, rows.size(), team.size())) {
      depth_split_.emplace(kernels, shape, call.in.weights, weights.columns, rows.size(),
                           team.size());
    }
    if (StartsFromZeros()) product_of_zeros_.emplace(team.size(), weights.columns);
  }

  void Run() {
    Divide(rows_.size(), [&](Range rows) { ReadCarry(rows); });
    Divide(schedule_.skipped().size(), [&](Range skipped) { ZeroSkipped(skipped); });
    for (const Range& chunk : chunks_) {
      const Range tokens = schedule_.Tokens(chunk);
      first_token_ = tokens.begin;
      Divide(tokens.size(), [&](Range part) { Gather(chunk, part); });
      team_.Run([&](int thread) { MultiplyInputs(tokens.size(), thread); });
      for (int64_t step = chunk.begin; step < chunk.end; ++step) {
        team_.Run([&](int thread) { Step(step, thread); });
        if (shape_.projected) team_.Run([&](int thread) { Project(step, thread); });
      }
    }
    Divide(rows_.size(), [&](Range rows) { WriteCarry(rows); });
  }

 private:
  // Calls `copy` on parts of [0, count), each index of which stands for copying about one row.
  template <class Copy>
  void Divide(int64_t count, Copy copy) {
    if (count * shape_.units < kFewestCopiesToDivide) return copy(Range{0, count});
    team_.Run([&](int thread) { copy(Part(count, team_.size(), thread)); });
  }

  // A row's h before `step`. There are two buffers, as threads read the old h while others write.
  float* H(int64_t row, int64_t step) const { return h_[step % 2 * rows_.size() + row]; }

  // A row's product of h can reuse its scratch at every step, unless a term is there in advance.
  int64_t FromH(int64_t n, const Token& token) const {
    return weights_.tangents.recurrent_kernel ? n : token.row;
  }

  void* Y(const Token& token) const {
    void* const y = rows_[token.row].call->y;
    return y ? Offset(y, shape_.type, token.position * shape_.outputs) : nullptr;
  }

  void ReadCarry(Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto [call, index, number] = rows_[row];
      const float* c = is_first_window_ ? call->in.c : call->c;
      gemm_.widen(Type::kF32, c + index * shape_.units, shape_.units, c_[row]);
      const void* h =
          Offset(is_first_window_ ? call->in.h : call->h, shape_.type, index * shape_.outputs);
      for (int64_t step : {0, 1}) {  // the second for its padding
        gemm_.pack_row(shape_.type, h, shape_.outputs, H(row, step));
      }
    }
  }

  void WriteCarry(Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto [call, index, number] = rows_[row];
      const bool is_zero = schedule_.EndsReset(row);
      const float* c = is_zero ? zeros_.data() : c_[row];
      const float* h = is_zero ? zeros_.data() : H(row, schedule_.LiveSteps(row));
      gemm_.narrow(Type::kF32, c, shape_.units, call->c + index * shape_.units);
      gemm_.unpack_row(shape_.type, h, shape_.outputs,
                       Offset(call->h, shape_.type, index * shape_.outputs));
    }
  }

  void ZeroSkipped(Range skipped) {
    for (int64_t n = skipped.begin; n < skipped.end; ++n) {
      const Token& token = schedule_.skipped()[n];
      if (void* y = Y(token)) std::memset(y, 0, shape_.outputs * SizeOf(shape_.type));
      const Residuals saved = ResidualsAt(rows_[token.row].call->saved, shape_, token.position);
      if (!saved.gates) continue;
      std::fill_n(saved.gates, shape_.sums(), 0.f);
      std::fill_n(saved.c, shape_.units, 0.f);
    }
  }

  // Converts any 16-bit x for part of a chunk, and notes where those tokens read and write.
  void Gather(Range chunk, Range part) {
    int64_t step = chunk.begin;
    for (int64_t n = part.begin; n < part.end; ++n) {
      while (schedule_.Tokens({step, step + 1}).end <= first_token_ + n) ++step;
      const Token& token = schedule_[first_token_ + n];
      const RecurrenceForward& call = *rows_[token.row].call;
      if (call.in.x) {
        const void* x = Offset(call.in.x, shape_.type, token.position * shape_.inputs);
        if (shape_.type != Type::kF32) gemm_.pack_row(shape_.type, x, shape_.inputs, x_[n]);
        x_rows_[n] = shape_.type == Type::kF32 ? static_cast<const float*>(x) : x_[n];
      } else {
        std::fill_n(from_x_[n], weights_.columns, 0.f);
      }
      if (terms_) terms_->Gather(n, token, rows_[token.row]);
      h_rows_[n] = token.fresh ? zeros_.data() : H(token.row, step);

      ForwardToken& places = tokens_[n];
      places.from_x = from_x_rows_[n] = from_x_[n];
      places.from_h = from_h_rows_[n] = adds_products_ ? from_x_[n] : from_h_[FromH(n, token)];
      places.bias = call.in.weights.bias;
      places.peephole = call.in.weights.peephole;
      places.old_c = token.fresh ? zeros_.data() : c_[token.row];
      places.c = c_[token.row];
      places.saved = ResidualsAt(call.saved, shape_, token.position);
      if (shape_.projected) {
        unprojected_rows_[n] = places.h = unprojected_[token.row];
        projected_rows_[n] = projected_[token.row];
      } else {
        places.h = H(token.row, step + 1);
        places.y = Y(token);
      }
    }
  }

  void MultiplyInputs(int64_t tokens, int thread) {
    if (depth_split_) return depth_split_->Multiply(x_rows_.data(), h_rows_.data(), tokens, thread);
    const auto [parts, rows] = ShareOf(weights_.kernel.parts(), tokens, team_.size(), thread);
    if (rows_.front().call->in.x) {
      weights_.kernel.Multiply(x_rows_.data() + rows.begin, from_x_rows_.data() + rows.begin,
                               rows.size(), parts, /*accumulate=*/false);
    }
    if (terms_) terms_->AddToSums(from_x_rows_.data(), from_h_rows_.data(), {parts, rows});
  }

  // A thread's share of one step's product. Its rows are counted within the chunk.
  Share ShareOfStep(const WeightMatrix& matrix, int64_t step, int thread) const {
    const Range all = schedule_.Tokens({step, step + 1});
    const auto [parts, rows] = ShareOf(matrix.parts(), all.size(), team_.size(), thread);
    const int64_t first = all.begin - first_token_;
    return {parts, {first + rows.begin, first + rows.end}};
  }

  // Whether the first step has enough work, all of it on an h of zeros, to repay MultiplyZeros.
  bool StartsFromZeros() const {
    if (!is_first_window_ || int64_t(rows_.size()) <= gemm_.tile_rows) return false;
    if (shape_.outputs < kNarrowestZeros) return false;
    return std::all_of(rows_.begin(), rows_.end(), [&](const Row<RecurrenceForward>& row) {
      return IsZero(shape_, Offset(row.call->in.h, shape_.type, row.index * shape_.outputs));
    });
  }

  // One row's product serves them all. It has to be formed, as a weight may be infinite or NaN.
  void MultiplyZeros(Share share, bool accumulate, float* product) {
    const float* const zeros = zeros_.data();
    weights_.recurrent_kernel.Multiply(&zeros, &product, 1, share.parts, /*accumulate=*/false);
    const auto [first, end] = weights_.recurrent_kernel.Columns(share.parts);
    for (int64_t n = share.rows.begin; n < share.rows.end; ++n) {
      float* const sums = from_h_rows_[n] + first;
      if (accumulate) {
        std::transform(product + first, product + end, sums, sums, std::plus<>());
      } else {
        std::copy(product + first, product + end, sums);
      }
    }
  }

  void Step(int64_t step, int thread) {
    const WeightMatrix& matrix = weights_.recurrent_kernel;
    const auto [parts, tokens] = ShareOfStep(matrix, step, thread);
    const Range columns = matrix.Columns(parts);
    const bool accumulate = adds_products_ || weights_.tangents.recurrent_kernel;
    if (depth_split_) {
      depth_split_->AddUp(from_x_rows_.data(), from_h_rows_.data(), tokens, columns);
    } else if (step == 0 && product_of_zeros_) {
      MultiplyZeros({parts, tokens}, accumulate, (*product_of_zeros_)[thread]);
    } else {
      matrix.Multiply(h_rows_.data() + tokens.begin, from_h_rows_.data() + tokens.begin,
                      tokens.size(), parts, accumulate, /*from_the_end=*/step % 2);
    }
    const int gates = shape_.kind().gates;
    Span units{0, shape_.units, shape_.units};
    if (columns.size() < weights_.columns) {
      units = {columns.begin / gates, std::min(columns.end / gates, shape_.units), shape_.units};
    }
    const RnnKernels::Passes& cell = rnn_.cells[shape_.cell];
    const ForwardToken* const first = tokens_.data() + tokens.begin;
    if (terms_) {
      cell.tangents(shape_.type, shape_.options, first, terms_->tokens() + tokens.begin,
                    tokens.size(), units);
    } else {
      cell.forward(shape_.type, shape_.options, first, tokens.size(), units);
    }
  }

  void Project(int64_t step, int thread) {
    const WeightMatrix& matrix = weights_.projection;
    const auto [parts, tokens] = ShareOfStep(matrix, step, thread);
    matrix.Multiply(unprojected_rows_.data() + tokens.begin, projected_rows_.data() + tokens.begin,
                    tokens.size(), parts, /*accumulate=*/false);
    if (terms_) terms_->AddToProjected(projected_rows_.data(), {parts, tokens});
    const Range columns = matrix.Columns(parts);
    for (int64_t n = tokens.begin; n < tokens.end; ++n) {
      const Token& token = schedule_[first_token_ + n];
      rnn_.write_output(shape_.type, projected_rows_[n],
                        {columns.begin, columns.end, shape_.outputs}, Y(token),
                        H(token.row, step + 1));
    }
  }

  const GemmKernels& gemm_;
  const RnnKernels& rnn_;
  const RecurrenceShape& shape_;
  const ForwardWeights& weights_;
  const std::vector<Row<RecurrenceForward>>& rows_;
  Team& team_;
  const bool is_first_window_;
  const Schedule schedule_;
  const std::vector<Range> chunks_;
  const int64_t capacity_;          // tokens in a chunk
  const bool adds_products_;        // whether the product of h goes straight onto that of x
  const ScratchMatrix x_, from_x_;  // for each token of a chunk
  const ScratchMatrix from_h_, c_, h_, unprojected_, projected_;  // for each row
  const std::vector<float> zeros_;

  // For each token of the current chunk, which starts at first_token_.
  int64_t first_token_ = 0;
  std::vector<const float*> x_rows_, h_rows_, unprojected_rows_;
  std::vector<float*> from_x_rows_, from_h_rows_, projected_rows_;
  std::vector<ForwardToken> tokens_;
  std::optional<TangentTerms> terms_;  // in a pass of tangents
  std::optional<DepthSplit> depth_split_;
  std::optional<ScratchMatrix> product_of_zeros_;  // for each thread, if every h starts as 0
};

void RunWindows(const Kernels& kernels, const RecurrenceShape& shape, const ForwardWeights& weights,
                const std::vector<Row<RecurrenceForward>>& rows, Team& team) {
  const int64_t length = rows.front().call->y ? shape.steps : CeilDiv(kWindowTokens, rows.size());
  for (int64_t begin = 0; begin < shape.steps; begin += length) {
    const Range window{begin, std::min(begin + length, shape.steps)};
    ForwardPass(kernels, shape, weights, rows, window, team).Run();
  }
}

}  // namespace

// Up to these sizes, reading the weights in place was measured to be faster than packing them.
bool IsShort(int64_t steps, int64_t rows) { return steps <= 16 && steps * rows <= 192; }

bool RepaysPacking(const RecurrenceShape& shape, int64_t rows) {
  const bool can_pack = !shape.HasInt8Kernel() && shape.MatrixType() == shape.type;
  return can_pack && !IsShort(shape.steps, rows);
}

ForwardWeights::ForwardWeights(const Kernels& kernels, const RecurrenceShape& shape,
                               const RecurrenceForward& call, int threads, int64_t rows)
    : columns(shape.kind().gates * RoundUp(shape.units, kernels.gemm.lanes)),
      kernel(kernels, shape.type,
             {shape.inputs, columns, shape.kind().gates, threads, rows * shape.steps},
             RepaysPacking(shape, rows)),
      recurrent_kernel(kernels, shape.type,
                       {shape.outputs, columns, shape.kind().gates, threads, rows},
                       !shape.quantized && RepaysPacking(shape, rows)),
      projection(kernels, shape.type,
                 {shape.units, shape.projected * shape.outputs, kNarrowestPart, threads, rows},
                 !shape.quantized && RepaysPacking(shape, rows)) {
  if (!call.linearization) return;
  const auto lay_out = [&](std::optional<WeightMatrix>& tangent, const WeightMatrix& like) {
    tangent.emplace(kernels, shape.type, like.layout(), like.packs());
  };
  if (call.linearization->dkernel) lay_out(tangents.kernel, kernel);
  if (call.linearization->drecurrent_kernel) lay_out(tangents.recurrent_kernel, recurrent_kernel);
  if (call.linearization->dprojection) lay_out(tangents.projection, projection);
}

void ForwardWeights::Pack(const RecurrenceShape& shape, const RecurrenceForward& call, Team& team) {
  const auto load_all = [&](int thread) {
    const auto load = [&](WeightMatrix& matrix, const void* values, const float* scales,
                          int64_t depth, int groups, int64_t width) {
      matrix.Load({values, scales, depth, groups, width, shape.MatrixType()}, team.size(), thread);
    };
    const int gates = shape.kind().gates;
    const int64_t inputs = shape.inputs, units = shape.units, outputs = shape.outputs;
    const Weights& w = call.in.weights;
    load(kernel, w.kernel, w.kernel_scales, inputs, gates, units);
    load(recurrent_kernel, w.recurrent_kernel, w.recurrent_scales, outputs, gates, units);
    load(projection, w.projection, w.projection_scales, units, 1, outputs);
    const auto& at = call.linearization;
    auto& [of_kernel, of_recurrent, of_projection] = tangents;
    if (of_kernel) load(*of_kernel, at->dkernel, nullptr, inputs, gates, units);
    if (of_recurrent) load(*of_recurrent, at->drecurrent_kernel, nullptr, outputs, gates, units);
    if (of_projection) load(*of_projection, at->dprojection, nullptr, units, 1, outputs);
  };
  kernel.packs() ? team.Run(load_all) : load_all(0);
}

void RunRows(const Kernels& kernels, const RecurrenceShape& shape, const ForwardWeights& weights,
             const std::vector<Row<RecurrenceForward>>& rows, Team& team) {
  const int64_t count = rows.size(), steps = std::max<int64_t>(shape.steps, 1);
  const int64_t groups = count / std::max(kChunkTokens, kFewestTokensInAGroup / steps);
  if (groups < 2 || team.size() > 1) return RunWindows(kernels, shape, weights, rows, team);
  for (int64_t group = 0; group < groups; ++group) {
    const auto [begin, end] = Part(count, groups, group);
    RunWindows(kernels, shape, weights, {rows.begin() + begin, rows.begin() + end}, team);
  }
}

}  // namespace jaxlstm::simd
