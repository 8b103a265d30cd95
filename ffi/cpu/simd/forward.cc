#include "cpu/simd/forward.h"

#include <algorithm>
#include <cstring>

namespace jaxlstm::simd {
namespace {

// The input is projected for this many slots at a time. That is enough rows to pay for streaming
// the input kernel through the cache, and few enough for the result to stay there.
constexpr int64_t kChunkSlots = 96;

// Packing goes through this many rows of a matrix at a time, so that it reads whole pages.
constexpr int64_t kPackRows = 16;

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
        x_(capacity_, shape.inputs),
        z_(capacity_, weights.panels * weights.width),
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
      kernels_.widen(Type::kF32, in.c + at, 0, c_[row], 0, 1, shape_.units);
      kernels_.widen(shape_.type, Offset(in.h, shape_.type, at), 0, H(row, 0), 0, 1, shape_.units);
    }
  }

  void WriteCarry(Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const LstmForward& call = *rows_[row].call;
      const int64_t at = rows_[row].index * shape_.units;
      const bool zero = schedule_.EndsReset(row);
      const float* h = zero ? zeros_.data() : H(row, schedule_.LiveSteps(row));
      kernels_.narrow(Type::kF32, zero ? zeros_.data() : c_[row], call.c + at, shape_.units);
      kernels_.narrow(shape_.type, h, Offset(call.h, shape_.type, at), shape_.units);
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
        std::memset(saved.h, 0, bytes);
      }
    }
  }

  // Copies in x for part of a chunk, and notes where those slots read and write.
  void Gather(Range chunk, Range part) {
    int64_t step = chunk.begin;
    for (int64_t n = part.begin; n < part.end; ++n) {
      while (schedule_.Slots({step, step + 1}).end <= first_slot_ + n) ++step;
      const Slot& slot = schedule_[first_slot_ + n];
      const LstmForward& call = *rows_[slot.row].call;
      const void* x = Offset(call.in.x, shape_.type, slot.position * shape_.inputs);
      kernels_.widen(shape_.type, x, 0, x_[n], 0, 1, shape_.inputs);
      h_rows_[n] = slot.fresh ? zeros_.data() : H(slot.row, step);
      cells_[n] = {z_[n],
                   slot.fresh ? zeros_.data() : c_[slot.row],
                   h_rows_[n],
                   c_[slot.row],
                   H(slot.row, step + 1),
                   Offset(call.y, shape_.type, slot.position * shape_.units),
                   ResidualsAt(call.saved, shape_, slot.position)};
    }
  }

  // z[slots] = (or +=) a[slots] times some panels of a matrix.
  void Multiply(const std::vector<const float*>& a, Range slots, const Scratch& matrix,
                int64_t depth, Range panels, bool accumulate) {
    const int64_t width = weights_.width;
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      kernels_.multiply({slots.size(), depth, width, a.data() + slots.begin, 1,
                         matrix.data() + panel * depth * width, z_rows_.data() + slots.begin,
                         panel * width, accumulate});
    }
  }

  void Project(int64_t slots, int member) {
    const Share share = ShareOf(weights_.panels, slots, team_.size(), member);
    Multiply(x_rows_, share.rows, weights_.kernel, shape_.inputs, share.panels, false);
  }

  void Step(int64_t step, int member) {
    const Range all = schedule_.Slots({step, step + 1});
    const Share share = ShareOf(weights_.panels, all.size(), team_.size(), member);
    const int64_t first = all.begin - first_slot_;
    const Range slots{first + share.rows.begin, first + share.rows.end};
    Multiply(h_rows_, slots, weights_.recurrent_kernel, shape_.units, share.panels, true);
    const Units units{share.panels.begin * kernels_.lanes,
                      std::min(share.panels.end * kernels_.lanes, shape_.units), shape_.units};
    kernels_.forward_cells(shape_.type, shape_.cell, cells_.data() + slots.begin, slots.size(),
                           units, weights_.bias.data(), Peepholes(shape_, rows_));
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

ForwardWeights::ForwardWeights(const Kernels& kernels, const LstmShape& shape, int /*members*/)
    : panels(CeilDiv(shape.units, kernels.lanes)),
      width(kGates * kernels.lanes),
      kernel(panels * shape.inputs * width),
      recurrent_kernel(panels * shape.units * width),
      bias(panels * width),
      kernels_(kernels),
      shape_(shape) {}

void ForwardWeights::Pack(const LstmWeights& weights, Team& team) {
  const int64_t units = shape_.units, lanes = kernels_.lanes;
  team.Run([&](int member) {
    const Range own = Part(panels, team.size(), member);
    const auto pack = [&](const void* matrix, int64_t depth, const Scratch& packed) {
      for (int64_t k = 0; k < depth; k += kPackRows) {
        for (int gate = 0; gate < kGates; ++gate) {
          for (int64_t panel = own.begin; panel < own.end; ++panel) {
            const int64_t from = (k * kGates + gate) * units + panel * lanes;
            kernels_.widen(shape_.type, Offset(matrix, shape_.type, from), kGates * units,
                           packed.data() + (panel * depth + k) * width + gate * lanes, width,
                           std::min(kPackRows, depth - k), std::min(lanes, units - panel * lanes));
          }
        }
      }
    };
    pack(weights.kernel, shape_.inputs, kernel);
    pack(weights.recurrent_kernel, units, recurrent_kernel);
    pack(weights.vectors, 1, bias);
  });
}

void RunRows(const Kernels& kernels, const LstmShape& shape, const ForwardWeights& weights,
             const std::vector<Row<LstmForward>>& rows, Team& team) {
  ForwardPass(kernels, shape, weights, rows, team).Run();
}

}  // namespace jaxlstm::simd
