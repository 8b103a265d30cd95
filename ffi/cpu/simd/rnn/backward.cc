#include "cpu/simd/rnn/backward.h"

#include <algorithm>
#include <cstring>
#include <list>

#include "cpu/simd/gemm/weight_gradient.h"
#include "cpu/simd/prices.h"

namespace jaxlstm::simd {
namespace {

// The input and weight gradients are formed for a chunk of tokens at a time, and each chunk reads
// and writes all the weight gradients. While those stay in the cache, so should the gates'
// cotangents.
constexpr int64_t kCachedGradients = 1 << 18, kCachedChunkWords = 224;

// A thread with this many rows is bound by their arithmetic, and not by reading the weights.
constexpr int64_t kFewestRowsAlone = 32;

int64_t ChunkTokens(const GemmKernels& gemm, const RecurrenceShape& shape) {
  const bool is_cached = (shape.inputs + shape.outputs) * shape.gates() <= kCachedGradients;
  // A chunk ends with a whole step, so it needs some room to run over.
  const int64_t deepest = WeightGradient::MostDepth(gemm) * 8 / 9;
  return (is_cached ? kCachedChunkWords : deepest) * gemm.PerWord(shape.type);
}

class BackwardPass {
 public:
  BackwardPass(const Kernels& kernels, const RecurrenceShape& shape, const BackwardWeights& weights,
               const std::vector<Row<RecurrenceBackward>>& rows, Team& team,
               const WeightGradients& dw, const RowSums& row_sums)
      : gemm_(kernels.gemm),
        rnn_(kernels.rnn),
        shape_(shape),
        weights_(weights),
        rows_(rows),
        team_(team),
        dw_(dw),
        row_sums_(row_sums),
        schedule_(shape, rows),
        chunks_(schedule_.Chunks(ChunkTokens(gemm_, shape))),
        capacity_(schedule_.MostTokens(chunks_)),
        wants_dx_(rows.front().call->dx),
        wants_dh_(rows.front().call->dh),
        is_separate_(shape.kind().separate_gates > 0),
        d_from_x_(OperandRows(gemm_, shape.type, capacity_, shape.gates())),
        d_from_h_(OperandRows(gemm_, shape.type, is_separate_ * capacity_, shape.gates())),
        d_projected_(OperandRows(gemm_, shape.type, shape.projected * capacity_, shape.outputs)),
        unprojected_(dw.projection ? capacity_ : 0, shape.units),
        dx_(wants_dx_ * capacity_, shape.inputs),
        dc_(rows.size(), shape.units),
        dh_(rows.size(), shape.outputs),
        d_unprojected_(shape.projected * rows.size(), shape.units),
        zeros_(RoundUp(std::max(shape.units, shape.outputs), gemm_.lanes)),
        recurrent_dbias_(is_separate_ && dw.bias ? shape.gates() : 0),
        x_rows_(capacity_),
        old_h_rows_(capacity_),
        incoming_dh_rows_(capacity_),
        dh_rows_(capacity_),
        d_unprojected_rows_(capacity_),
        tokens_(capacity_),
        is_cut_(rows.size()) {
    for (int64_t n = 0; n < capacity_; ++n) {
      d_from_x_rows_.push_back(d_from_x_[n]);
      d_from_h_rows_.push_back(is_separate_ ? d_from_h_[n] : d_from_x_[n]);
      if (wants_dx_) dx_rows_.push_back(dx_[n]);
      if (shape.projected) d_projected_rows_.push_back(d_projected_[n]);
      if (dw.projection) unprojected_rows_.push_back(unprojected_[n]);
    }
    for (size_t row = 0; row < rows.size(); ++row) is_cut_[row] = schedule_.EndsReset(row);
    PlanWeightGradients();
  }

  void Run() {
    team_.Run([&](int thread) {
      ReadCarry(Part(rows_.size(), team_.size(), thread));
      if (wants_dx_) ZeroSkipped(Part(schedule_.skipped().size(), team_.size(), thread));
    });
    for (auto chunk = chunks_.rbegin(); chunk != chunks_.rend(); ++chunk) {
      RunChunk(*chunk, /*is_first=*/chunk == chunks_.rbegin());
    }
    if (chunks_.empty()) {
      for (WeightGradient& product : products_) product.Zero();
    }
    team_.Run([&](int thread) { WriteCarry(Part(rows_.size(), team_.size(), thread)); });
    if (!recurrent_dbias_.empty()) {  // only the separate gates have a bias of their own for h
      const int64_t separate = shape_.sums() - shape_.gates();
      std::copy_n(recurrent_dbias_.end() - separate, separate, dw_.bias + shape_.gates());
    }
  }

 private:
  // One product for each set of cotangents.
  void PlanWeightGradients() {
    using Weight = WeightGradient::Weight;
    const auto add = [&](const std::vector<Weight>& weights,
                         const std::vector<const float*>& cotangents, int64_t columns) {
      products_.emplace_back(gemm_, shape_.type, weights, cotangents.data(), columns, capacity_,
                             team_.size());
    };
    const Weight kernel{dw_.kernel, shape_.inputs, x_rows_.data()}, bias{dw_.bias, 1, nullptr};
    const Weight recurrent_kernel{dw_.recurrent_kernel, shape_.outputs, old_h_rows_.data(),
                                  &zero_h_tokens_};
    if (is_separate_) {
      const Weight recurrent_bias{dw_.bias ? recurrent_dbias_.data() : nullptr, 1, nullptr};
      add({kernel, bias}, d_from_x_rows_, shape_.gates());
      add({recurrent_kernel, recurrent_bias}, d_from_h_rows_, shape_.gates());
    } else {
      add({kernel, recurrent_kernel, bias}, d_from_x_rows_, shape_.gates());
    }
    if (dw_.projection) {
      const Weight projection{dw_.projection, shape_.units, unprojected_rows_.data()};
      add({projection}, d_projected_rows_, shape_.outputs);
    }
  }

  void RunChunk(Range chunk, bool is_first) {
    const Range tokens = schedule_.Tokens(chunk);
    Plan(tokens);
    const int64_t parts = weights_.recurrent_kernel.parts();
    if (StepsByRow()) {
      team_.Run([&](int thread) {
        const Share share{{0, parts}, Part(rows_.size(), team_.size(), thread)};
        for (int64_t step = chunk.end; step >= chunk.begin; --step)
          Step(chunk, step, share, thread);
      });
    } else {
      // A thread needs all the gates' cotangents of a step for its part of dh, but only that part
      // of dh to go on to the step before. So the threads meet between the two.
      for (int64_t step = chunk.end; step >= chunk.begin; --step) {
        team_.Run([&](int thread) {
          Step(chunk, step, ShareOf(parts, rows_.size(), team_.size(), thread), thread);
        });
        if (shape_.projected && step > chunk.begin) {
          team_.Run([&](int thread) { ThroughProjection(step - 1, thread); });
        }
      }
    }
    team_.Run([&](int thread) {
      if (wants_dx_) InputGradient(tokens.size(), thread);
      for (WeightGradient& product : products_) product.Add(tokens.size(), !is_first, thread);
    });
  }

  // If a thread's part of the matrix outgrows its cache anyway, and it has rows enough to pay for
  // reading the whole, the threads do best to divide the rows. They then neither meet nor fetch
  // each other's cotangents until the chunk's gradients are formed.
  bool StepsByRow() const {
    const double bytes = 1.0 * shape_.outputs * shape_.gates() * SizeOf(gemm_.Operand(shape_.type));
    return bytes > prices::kCacheBytes * team_.size() && bytes <= prices::kLastCacheBytes &&
           int64_t(rows_.size()) >= kFewestRowsAlone * team_.size() && !shape_.projected &&
           schedule_.skipped().empty();
  }

  // Forms the dh that `step` passes back, and takes it through the cells of the step before.
  void Step(Range chunk, int64_t step, Share share, int thread) {
    const PackedMatrix& matrix = weights_.recurrent_kernel;
    if (step < chunk.end && (step > 0 || wants_dh_)) {
      const Range taken = InChunk(step, share.rows);
      matrix.Multiply(d_from_h_rows_.data() + taken.begin, dh_rows_.data() + taken.begin,
                      taken.size(), share.parts, /*accumulate=*/false, /*from_the_end=*/step % 2);
    }
    if (step == chunk.begin) {
      const int64_t tokens = schedule_.Tokens(chunk).size();
      for (WeightGradient& product : products_) product.Gather(tokens, thread);
    } else if (shape_.projected) {
      AddOutputCotangents(InChunk(step - 1, share.rows), matrix.Columns(share.parts));
    } else {
      RunCells(InChunk(step - 1, share.rows), matrix.Columns(share.parts));
    }
  }

  void ReadCarry(Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto [call, index, number] = rows_[row];
      const void* dh = Offset(call->final_dh, shape_.type, index * shape_.outputs);
      gemm_.widen(Type::kF32, call->final_dc + index * shape_.units, shape_.units, dc_[row]);
      gemm_.widen(shape_.type, dh, shape_.outputs, dh_[row]);
      row_sums_.Zero(number);
    }
  }

  void WriteCarry(Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto [call, index, number] = rows_[row];
      gemm_.narrow(Type::kF32, Incoming(dc_, row), shape_.units, call->dc + index * shape_.units);
      if (!wants_dh_) continue;
      gemm_.narrow(shape_.type, Incoming(dh_, row), shape_.outputs,
                   Offset(call->dh, shape_.type, index * shape_.outputs));
    }
  }

  // What has reached a row from its later steps, as far as planning has come.
  const float* Incoming(const ScratchMatrix& state, int64_t row) const {
    return is_cut_[row] ? zeros_.data() : state[row];
  }

  // The h that a step read.
  const void* OldH(const Token& token) const {
    if (token.fresh) return zeros_.data();
    const auto [call, index, number] = rows_[token.row];
    return token.previous < 0 ? Offset(call->in.h, shape_.type, index * shape_.outputs)
                              : Offset(call->y, shape_.type, token.previous * shape_.outputs);
  }

  const void* Dy(const Token& token) const {
    return Offset(rows_[token.row].call->dy, shape_.type, token.position * shape_.outputs);
  }

  void* Dx(const Token& token) const {
    return Offset(rows_[token.row].call->dx, shape_.type, token.position * shape_.inputs);
  }

  void ZeroSkipped(Range skipped) {
    for (int64_t n = skipped.begin; n < skipped.end; ++n) {
      std::memset(Dx(schedule_.skipped()[n]), 0, shape_.inputs * SizeOf(shape_.type));
    }
  }

  // Notes where the tokens of a chunk read and write.
  void Plan(Range tokens) {
    first_token_ = tokens.begin;
    for (int64_t n = tokens.size() - 1; n >= 0; --n) {
      const Token& token = schedule_[first_token_ + n];
      const RecurrenceBackward& call = *rows_[token.row].call;
      x_rows_[n] = Offset(call.in.x, shape_.type, token.position * shape_.inputs);
      old_h_rows_[n] = OldH(token);
      incoming_dh_rows_[n] = Incoming(dh_, token.row);
      dh_rows_[n] = dh_[token.row];

      BackwardToken& places = tokens_[n];
      places.saved = ResidualsAt(call.saved, shape_, token.position);
      places.dc = Incoming(dc_, token.row);
      places.old_dc = dc_[token.row];
      places.d_from_x = d_from_x_[n];
      if (is_separate_) places.d_from_h = d_from_h_[n];
      places.peephole = call.in.weights.peephole;
      places.dbias = row_sums_.bias(rows_[token.row].number);
      places.dpeephole = row_sums_.peephole(rows_[token.row].number);
      if (dw_.projection) places.h = unprojected_[n];
      if (shape_.projected) {
        places.dy = zeros_.data();  // it comes through the projection, with dh
        places.dh = d_unprojected_rows_[n] = d_unprojected_[token.row];
      } else {
        places.dy = Dy(token);
        places.dh = incoming_dh_rows_[n];
      }
      is_cut_[token.row] = token.fresh;
    }
    // Most calls start from zeros, and then their first step adds nothing to one of the gradients.
    const auto first = old_h_rows_.begin();
    const auto is_zero = [&](const void* h) { return IsZero(shape_, h); };
    zero_h_tokens_ = std::find_if_not(first, first + tokens.size(), is_zero) - first;
  }

  // The tokens of one step that belong to some rows, counted within the chunk.
  Range InChunk(int64_t step, Range rows) const {
    const Range tokens = schedule_.Tokens(step, rows);
    return {tokens.begin - first_token_, tokens.end - first_token_};
  }

  void RunCells(Range tokens, Range units) {
    rnn_.cells[shape_.cell].backward(shape_.type, shape_.options, tokens_.data() + tokens.begin,
                                     tokens.size(), {units.begin, units.end, shape_.units});
  }

  void AddOutputCotangents(Range tokens, Range outputs) {
    for (int64_t n = tokens.begin; n < tokens.end; ++n) {
      rnn_.add_cotangents(shape_.type, incoming_dh_rows_[n], Dy(schedule_[first_token_ + n]),
                          {outputs.begin, outputs.end, shape_.outputs}, d_projected_[n]);
    }
  }

  void ThroughProjection(int64_t step, int thread) {
    const PackedMatrix& matrix = weights_.projection;
    const Share share = ShareOf(matrix.parts(), rows_.size(), team_.size(), thread);
    const Range taken = InChunk(step, share.rows);
    matrix.Multiply(d_projected_rows_.data() + taken.begin,
                    d_unprojected_rows_.data() + taken.begin, taken.size(), share.parts,
                    /*accumulate=*/false);
    RunCells(taken, matrix.Columns(share.parts));
  }

  void InputGradient(int64_t tokens, int thread) {
    const auto [parts, rows] = ShareOf(weights_.kernel.parts(), tokens, team_.size(), thread);
    weights_.kernel.Multiply(d_from_x_rows_.data() + rows.begin, dx_rows_.data() + rows.begin,
                             rows.size(), parts, /*accumulate=*/false);
    const Range columns = weights_.kernel.Columns(parts);
    for (int64_t n = rows.begin; n < rows.end; ++n) {
      void* dx = Offset(Dx(schedule_[first_token_ + n]), shape_.type, columns.begin);
      gemm_.narrow(shape_.type, dx_[n] + columns.begin, columns.size(), dx);
    }
  }

  const GemmKernels& gemm_;
  const RnnKernels& rnn_;
  const RecurrenceShape& shape_;
  const BackwardWeights& weights_;
  const std::vector<Row<RecurrenceBackward>>& rows_;
  Team& team_;
  const WeightGradients dw_;
  const RowSums& row_sums_;
  const Schedule schedule_;
  const std::vector<Range> chunks_;
  const int64_t capacity_;  // tokens in a chunk
  const bool wants_dx_, wants_dh_;
  const bool is_separate_;  // whether the two products have different cotangents
  const ScratchMatrix d_from_x_, d_from_h_, d_projected_, unprojected_, dx_;  // for each token
  const ScratchMatrix dc_, dh_, d_unprojected_;                               // for each row
  const std::vector<float> zeros_;
  std::vector<float> recurrent_dbias_;  // [G]: the sum of d_from_h_ over all tokens
  std::list<WeightGradient> products_;

  // For each token of the current chunk, which starts at first_token_.
  int64_t first_token_ = 0;
  int64_t zero_h_tokens_ = 0;  // how many of its first tokens read an h of zeros
  std::vector<const void*> x_rows_, old_h_rows_, unprojected_rows_;
  std::vector<const float*> d_from_x_rows_, d_from_h_rows_, d_projected_rows_, incoming_dh_rows_;
  std::vector<float*> dx_rows_, dh_rows_, d_unprojected_rows_;
  std::vector<BackwardToken> tokens_;

  std::vector<bool> is_cut_;  // for each row, whether a reset cuts it off from its later steps
};

// Its parts differ by at most one vector, since every step waits for the widest.
PackedMatrix Transposed(const GemmKernels& gemm, Type type, int64_t depth, int64_t columns,
                        int threads, int64_t rows) {
  const int64_t most_parts = CeilDiv(columns, kNarrowestPart * gemm.lanes);
  const int parts = std::min<int64_t>(threads, most_parts);
  return {gemm, type, {depth, columns, /*granule=*/1, parts, rows}};
}

}  // namespace

BackwardWeights::BackwardWeights(const Kernels& kernels, const RecurrenceShape& shape, int threads,
                                 int64_t rows, bool wants_dx)
    : kernel(Transposed(kernels.gemm, shape.type, shape.gates(), wants_dx * shape.inputs, threads,
                        rows * shape.steps)),
      recurrent_kernel(
          Transposed(kernels.gemm, shape.type, shape.gates(), shape.outputs, threads, rows)),
      projection(Transposed(kernels.gemm, shape.type, shape.outputs, shape.projected * shape.units,
                            threads, rows)) {}

void BackwardWeights::Pack(const RecurrenceShape&, const RecurrenceBackward& call, Team& team) {
  const Weights& weights = call.in.weights;
  team.Run([&](int thread) {
    const auto pack = [&](PackedMatrix& packed, const void* matrix) {
      packed.PackTransposed(matrix, Part(packed.parts(), team.size(), thread));
    };
    pack(kernel, weights.kernel);
    pack(recurrent_kernel, weights.recurrent_kernel);
    pack(projection, weights.projection);
  });
}

void RunRows(const Kernels& kernels, const RecurrenceShape& shape, const BackwardWeights& weights,
             const std::vector<Row<RecurrenceBackward>>& rows, Team& team,
             const WeightGradients& dw, const RowSums& row_sums) {
  BackwardPass(kernels, shape, weights, rows, team, dw, row_sums).Run();
}

}  // namespace jaxlstm::simd
