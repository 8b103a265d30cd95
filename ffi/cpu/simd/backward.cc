#include "cpu/simd/backward.h"

#include <algorithm>
#include <cstring>

#include "cpu/simd/weight_gradient.h"

namespace jaxlstm::simd {
namespace {

// The input and weight gradients are formed for this many words of slots at a time, while their
// gate gradients are still in the cache. Each chunk reads and writes all the weight gradients.
constexpr int64_t kChunkWords = 224;

class BackwardPass {
 public:
  BackwardPass(const Kernels& kernels, const LstmShape& shape, const BackwardWeights& weights,
               const std::vector<Row<LstmBackward>>& rows, Team& team,
               const LstmWeightGradients& dw)
      : kernels_(kernels),
        shape_(shape),
        weights_(weights),
        rows_(rows),
        team_(team),
        schedule_(shape, rows),
        chunks_(schedule_.Chunks(kChunkWords * kernels.PerWord(shape.type))),
        capacity_(schedule_.MostSlots(chunks_)),
        gates_(kGates * shape.units),
        dz_(capacity_, gates_),
        dx_(capacity_, shape.inputs * shape.wanted.x),
        dc_(rows.size(), shape.units),
        dh_(rows.size(), shape.units),
        dpeephole_(shape.cell.peepholes ? rows.size() : 0, kPeepholes * shape.units),
        dw_(kernels, shape, dw, capacity_, team.size()),
        dvectors_(dw.vectors),
        zeros_(RoundUp(shape.units, kernels.lanes)),
        dh_rows_(capacity_),
        cells_(capacity_),
        zeroed_(rows.size()) {
    for (int64_t n = 0; n < capacity_; ++n) {
      dz_rows_.push_back(dz_[n]);
      dx_rows_.push_back(dx_[n]);
    }
    for (size_t row = 0; row < rows.size(); ++row) zeroed_[row] = schedule_.EndsReset(row);
  }

  void Run() {
    team_.Run([&](int member) {
      ReadCarry(Part(rows_.size(), team_.size(), member));
      if (shape_.wanted.x) ZeroSkipped(Part(schedule_.skipped().size(), team_.size(), member));
    });
    for (auto chunk = chunks_.rbegin(); chunk != chunks_.rend(); ++chunk) {
      const Range slots = schedule_.Slots(*chunk);
      Plan(slots);
      for (int64_t step = chunk->end; step >= chunk->begin; --step) {
        // A member needs the whole dz of a step for its part of dh, but only that part of dh for
        // its part of the next dz. So the round ends between the two.
        team_.Run([&](int member) {
          const Share share =
              ShareOf(weights_.recurrent_kernel.parts(), rows_.size(), team_.size(), member);
          if (step < chunk->end) PassBack(step, share);
          if (step > chunk->begin) Cells(step - 1, share);
          if (step == chunk->begin) dw_.Gather(slots.size(), member);
        });
      }
      team_.Run([&](int member) {
        if (shape_.wanted.x) InputGradient(slots.size(), member);
        dw_.Add(dz_rows_.data(), slots.size(), /*accumulate=*/chunk != chunks_.rbegin(), member);
      });
    }
    if (chunks_.empty()) dw_.Zero();
    team_.Run([&](int member) {
      WriteCarry(Part(rows_.size(), team_.size(), member));
      if (dvectors_) SumPeepholeGradients(Part(shape_.vectors() - gates_, team_.size(), member));
    });
  }

 private:
  void ReadCarry(Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const LstmBackward& call = *rows_[row].call;
      const int64_t at = rows_[row].index * shape_.units;
      const void* dh = Offset(call.final_dh, shape_.type, at);
      kernels_.widen(Type::kF32, call.final_dc + at, shape_.units, dc_[row]);
      kernels_.widen(shape_.type, dh, shape_.units, dh_[row]);
      if (shape_.cell.peepholes) std::fill_n(dpeephole_[row], kPeepholes * shape_.units, 0.f);
    }
  }

  void WriteCarry(Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const LstmBackward& call = *rows_[row].call;
      const int64_t at = rows_[row].index * shape_.units;
      kernels_.narrow(Type::kF32, Incoming(dc_, row), shape_.units, call.dc + at);
      kernels_.narrow(shape_.type, Incoming(dh_, row), shape_.units,
                      Offset(call.dh, shape_.type, at));
    }
  }

  // Each row has summed its own, so that no two members ever add to one place.
  void SumPeepholeGradients(Range part) {
    float* const total = dvectors_ + gates_;
    std::fill(total + part.begin, total + part.end, 0.f);
    for (size_t row = 0; row < rows_.size(); ++row) {
      for (int64_t k = part.begin; k < part.end; ++k) total[k] += dpeephole_[row][k];
    }
  }

  // What has reached a row from its later steps, as far as planning has come.
  const float* Incoming(const ScratchMatrix& state, int64_t row) const {
    return zeroed_[row] ? zeros_.data() : state[row];
  }

  // The h that a step read.
  const void* OldH(const Slot& slot) const {
    if (slot.fresh) return zeros_.data();
    const auto [call, index] = rows_[slot.row];
    return slot.previous < 0 ? Offset(call->in.h, shape_.type, index * shape_.units)
                             : Offset(call->y, shape_.type, slot.previous * shape_.units);
  }

  void* Dx(const Slot& slot) const {
    return Offset(rows_[slot.row].call->dx, shape_.type, slot.position * shape_.inputs);
  }

  void ZeroSkipped(Range skipped) {
    for (int64_t n = skipped.begin; n < skipped.end; ++n) {
      std::memset(Dx(schedule_.skipped()[n]), 0, shape_.inputs * SizeOf(shape_.type));
    }
  }

  // Notes where the slots of a chunk read and write.
  void Plan(Range slots) {
    first_slot_ = slots.begin;
    for (int64_t n = slots.size() - 1; n >= 0; --n) {
      const Slot& slot = schedule_[first_slot_ + n];
      const LstmBackward& call = *rows_[slot.row].call;
      dh_rows_[n] = dh_[slot.row];
      cells_[n] = {ResidualsAt(call.saved, shape_, slot.position),
                   Offset(call.dy, shape_.type, slot.position * shape_.units),
                   Incoming(dh_, slot.row),
                   Incoming(dc_, slot.row),
                   dc_[slot.row],
                   dz_[n],
                   shape_.cell.peepholes ? dpeephole_[slot.row] : nullptr};
      dw_.SetSources(n, Offset(call.in.x, shape_.type, slot.position * shape_.inputs), OldH(slot));
      zeroed_[slot.row] = slot.fresh;
    }
  }

  void Cells(int64_t step, const Share& share) {
    const Range slots = schedule_.Slots(step, share.rows);
    const Range units = weights_.recurrent_kernel.Columns(share.parts);
    kernels_.backward_cells(shape_.type, shape_.cell, cells_.data() + (slots.begin - first_slot_),
                            slots.size(), {units.begin, units.end, shape_.units},
                            Peepholes(shape_, rows_));
  }

  void PassBack(int64_t step, const Share& share) {
    const Range slots = schedule_.Slots(step, share.rows);
    const int64_t n = slots.begin - first_slot_;
    weights_.recurrent_kernel.Multiply(dz_rows_.data() + n, dh_rows_.data() + n, slots.size(),
                                       share.parts, /*accumulate=*/false);
  }

  void InputGradient(int64_t slots, int member) {
    const auto [parts, rows] = ShareOf(weights_.kernel.parts(), slots, team_.size(), member);
    weights_.kernel.Multiply(dz_rows_.data() + rows.begin, dx_rows_.data() + rows.begin,
                             rows.size(), parts, /*accumulate=*/false);
    const Range columns = weights_.kernel.Columns(parts);
    for (int64_t n = rows.begin; n < rows.end; ++n) {
      void* dx = Offset(Dx(schedule_[first_slot_ + n]), shape_.type, columns.begin);
      kernels_.narrow(shape_.type, dx_[n] + columns.begin, columns.size(), dx);
    }
  }

  const Kernels& kernels_;
  const LstmShape& shape_;
  const BackwardWeights& weights_;
  const std::vector<Row<LstmBackward>>& rows_;
  Team& team_;
  const Schedule schedule_;
  const std::vector<Range> chunks_;
  const int64_t capacity_;  // slots in a chunk
  const int64_t gates_;     // 4H
  const ScratchMatrix dz_, dx_, dc_, dh_, dpeephole_;
  WeightGradient dw_;
  float* const dvectors_;  // or null
  const std::vector<float> zeros_;

  // For each slot of the current chunk, which starts at first_slot_.
  int64_t first_slot_ = 0;
  std::vector<const float*> dz_rows_;
  std::vector<float*> dx_rows_, dh_rows_;
  std::vector<BackwardCell> cells_;

  std::vector<bool> zeroed_;  // for each row, whether a reset cuts it off from its later steps
};

}  // namespace

// Parts narrower than two vectors would be bound by their loads, so rows are divided instead.
BackwardWeights::BackwardWeights(const Kernels& kernels, const LstmShape& shape, int members,
                                 int64_t rows)
    : kernel(kernels, shape.type,
             {kGates * shape.units, shape.inputs * shape.wanted.x, 2, members, rows * shape.steps}),
      recurrent_kernel(kernels, shape.type, {kGates * shape.units, shape.units, 2, members, rows}) {
}

void BackwardWeights::Pack(const LstmWeights& weights, Team& team) {
  team.Run([&](int member) {
    kernel.PackTransposed(weights.kernel, Part(kernel.parts(), team.size(), member));
    recurrent_kernel.PackTransposed(weights.recurrent_kernel,
                                    Part(recurrent_kernel.parts(), team.size(), member));
  });
}

void RunRows(const Kernels& kernels, const LstmShape& shape, const BackwardWeights& weights,
             const std::vector<Row<LstmBackward>>& rows, Team& team,
             const LstmWeightGradients& dw) {
  BackwardPass(kernels, shape, weights, rows, team, dw).Run();
}

}  // namespace jaxlstm::simd
