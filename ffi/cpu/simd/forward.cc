#include "cpu/simd/forward.h"

#include <algorithm>
#include <cstring>

namespace jaxlstm::simd {
namespace {

// The input is projected for this many slots at a time. That is enough rows to pay for streaming
// the input kernel through the cache, and few enough for the result to stay there.
constexpr int64_t kChunkSlots = 96;

class ForwardPass {
 public:
  ForwardPass(const Kernels& kernels, const LstmShape& shape, const ForwardWeights& weights,
              const std::vector<Row<LstmForward>>& rows, Team& team)
      : kernels_(kernels),
        shape_(shape),
        weights_(weights),
        rows_(rows),
        team_(team),
        schedule_(shape, rows),
        chunks_(schedule_.Chunks(kChunkSlots)),
        capacity_(schedule_.MostSlots(chunks_)),
        x_(capacity_, shape.type == Type::kF32 ? 0 : shape.inputs),
        z_(capacity_, weights.columns),
        c_(rows.size(), shape.units),
        h_(2 * rows.size(), shape.units),
        zeros_(RoundUp(shape.units, kernels.lanes)),
        h_rows_(capacity_),
        cells_(capacity_) {
    for (int64_t n = 0; n < capacity_; ++n) {
      x_rows_.push_back(x_[n]);
      z_rows_.push_back(z_[n]);
    }
  }

  void Run() {
    team_.Run([&](int member) {
      ReadCarry(Part(rows_.size(), team_.size(), member));
      ZeroSkipped(Part(schedule_.skipped().size(), team_.size(), member));
    });
    for (const Range& chunk : chunks_) {
      const Range slots = schedule_.Slots(chunk);
      first_slot_ = slots.begin;
      team_.Run([&](int member) { Gather(chunk, Part(slots.size(), team_.size(), member)); });
      team_.Run([&](int member) { Project(slots.size(), member); });
      for (int64_t step = chunk.begin; step < chunk.end; ++step) {
        team_.Run([&](int member) { Step(step, member); });
      }
    }
    team_.Run([&](int member) { WriteCarry(Part(rows_.size(), team_.size(), member)); });
  }

 private:
  // A row's h before `step`. There are two buffers, as members read the old h while others write.
  float* H(int64_t row, int64_t step) const { return h_[step % 2 * rows_.size() + row]; }

  void ReadCarry(Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const LstmInputs& in = rows_[row].call->in;
      const int64_t at = rows_[row].index * shape_.units;
      kernels_.widen(Type::kF32, in.c + at, shape_.units, c_[row]);
      for (int64_t step : {0, 1}) {  // the second for its padding
        kernels_.pack_row(shape_.type, Offset(in.h, shape_.type, at), shape_.units, H(row, step));
      }
    }
  }

  void WriteCarry(Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const LstmForward& call = *rows_[row].call;
      const int64_t at = rows_[row].index * shape_.units;
      const bool zero = schedule_.EndsReset(row);
      const float* h = zero ? zeros_.data() : H(row, schedule_.LiveSteps(row));
      kernels_.narrow(Type::kF32, zero ? zeros_.data() : c_[row], shape_.units, call.c + at);
      kernels_.unpack_row(shape_.type, h, shape_.units, Offset(call.h, shape_.type, at));
    }
  }

  void ZeroSkipped(Range skipped) {
    const int64_t bytes = shape_.units * SizeOf(shape_.type);
    for (int64_t n = skipped.begin; n < skipped.end; ++n) {
      const Slot& slot = schedule_.skipped()[n];
      const LstmForward& call = *rows_[slot.row].call;
      std::memset(Offset(call.y, shape_.type, slot.position * shape_.units), 0, bytes);
      if (const LstmResiduals saved = ResidualsAt(call.saved, shape_, slot.position); saved.gates) {
        std::fill_n(saved.gates, kGates * shape_.units, 0.f);
        std::fill_n(saved.c, shape_.units, 0.f);
      }
    }
  }

  // Converts any 16-bit x for part of a chunk, and notes where those slots read and write.
  void Gather(Range chunk, Range part) {
    int64_t step = chunk.begin;
    for (int64_t n = part.begin; n < part.end; ++n) {
      while (schedule_.Slots({step, step + 1}).end <= first_slot_ + n) ++step;
      const Slot& slot = schedule_[first_slot_ + n];
      const LstmForward& call = *rows_[slot.row].call;
      const void* x = Offset(call.in.x, shape_.type, slot.position * shape_.inputs);
      if (shape_.type == Type::kF32) {
        x_rows_[n] = static_cast<const float*>(x);
      } else {
        kernels_.pack_row(shape_.type, x, shape_.inputs, x_[n]);
      }
      h_rows_[n] = slot.fresh ? zeros_.data() : H(slot.row, step);
      cells_[n] = {z_[n],
                   slot.fresh ? zeros_.data() : c_[slot.row],
                   c_[slot.row],
                   H(slot.row, step + 1),
                   Offset(call.y, shape_.type, slot.position * shape_.units),
                   ResidualsAt(call.saved, shape_, slot.position)};
    }
  }

  void Project(int64_t slots, int member) {
    const auto [parts, rows] = ShareOf(weights_.kernel.parts(), slots, team_.size(), member);
    weights_.kernel.Multiply(x_rows_.data() + rows.begin, z_rows_.data() + rows.begin, rows.size(),
                             parts, /*accumulate=*/false);
  }

  void Step(int64_t step, int member) {
    const Panels& matrix = weights_.recurrent_kernel;
    const Range all = schedule_.Slots({step, step + 1});
    const auto [parts, rows] = ShareOf(matrix.parts(), all.size(), team_.size(), member);
    const int64_t n = all.begin - first_slot_ + rows.begin;
    matrix.Multiply(h_rows_.data() + n, z_rows_.data() + n, rows.size(), parts,
                    /*accumulate=*/true);
    const Range columns = matrix.Columns(parts);
    const Units units{columns.begin / kGates, std::min(columns.end / kGates, shape_.units),
                      shape_.units};
    kernels_.forward_cells(shape_.type, shape_.cell, cells_.data() + n, rows.size(), units,
                           weights_.bias.data(), Peepholes(shape_, rows_));
  }

  const Kernels& kernels_;
  const LstmShape& shape_;
  const ForwardWeights& weights_;
  const std::vector<Row<LstmForward>>& rows_;
  Team& team_;
  const Schedule schedule_;
  const std::vector<Range> chunks_;
  const int64_t capacity_;  // slots in a chunk
  const ScratchMatrix x_, z_, c_, h_;
  const std::vector<float> zeros_;

  // For each slot of the current chunk, which starts at first_slot_.
  int64_t first_slot_ = 0;
  std::vector<const float*> x_rows_, h_rows_;
  std::vector<float*> z_rows_;
  std::vector<ForwardCell> cells_;
};

}  // namespace

ForwardWeights::ForwardWeights(const Kernels& kernels, const LstmShape& shape, int members,
                               int64_t rows)
    : columns(kGates * RoundUp(shape.units, kernels.lanes)),
      kernel(kernels, shape.type, {shape.inputs, columns, kGates, members, rows * shape.steps}),
      recurrent_kernel(kernels, shape.type, {shape.units, columns, kGates, members, rows}),
      bias(columns),
      kernels_(kernels),
      shape_(shape) {}

void ForwardWeights::Pack(const LstmWeights& weights, Team& team) {
  const int64_t units = shape_.units, lanes = kernels_.lanes;
  team.Run([&](int member) {
    const Range own = Part(kernel.parts(), team.size(), member);
    kernel.PackGates(weights.kernel, units, own);
    recurrent_kernel.PackGates(weights.recurrent_kernel, units, own);
  });
  for (int gate = 0; gate < kGates; ++gate) {
    for (int64_t unit = 0; unit < units; unit += lanes) {
      kernels_.widen(shape_.type, Offset(weights.vectors, shape_.type, gate * units + unit),
                     std::min(lanes, units - unit), bias.data() + unit * kGates + gate * lanes);
    }
  }
}

void RunRows(const Kernels& kernels, const LstmShape& shape, const ForwardWeights& weights,
             const std::vector<Row<LstmForward>>& rows, Team& team) {
  ForwardPass(kernels, shape, weights, rows, team).Run();
}

}  // namespace jaxlstm::simd
