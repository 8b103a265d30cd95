#include "cpu/simd/backward.h"

#include <algorithm>
#include <cstring>

namespace jaxlstm::simd {
namespace {

// The input and weight gradients are formed for this many slots at a time, while their gate
// gradients are still in the cache. Each chunk reads and writes all the weight gradients.
constexpr int64_t kChunkSlots = 224;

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
        chunks_(schedule_.Chunks(kChunkSlots)),
        capacity_(schedule_.MostSlots(chunks_)),
        gates_(kGates * shape.units),
        sources_(shape.inputs + shape.units + 1),
        dz_(capacity_, gates_),
        dx_(capacity_, shape.inputs),
        dc_(rows.size(), shape.units),
        dh_(rows.size(), shape.units),
        dpeephole_(shape.cell.peepholes ? rows.size() : 0, kPeepholes * shape.units),
        read_(capacity_, sources_ + kernels.lanes),
        dz_panels_(team.size(), capacity_ * kTileVectors * kernels.lanes),
        zeros_(RoundUp(shape.units, kernels.lanes)),
        dh_rows_(capacity_),
        cells_(capacity_),
        zeroed_(rows.size()) {
    for (int64_t n = 0; n < capacity_; ++n) {
      dz_rows_.push_back(dz_[n]);
      dx_rows_.push_back(dx_[n]);
    }
    for (int64_t k = 0; k < shape.inputs; ++k) dw_rows_.push_back(dw.kernel + k * gates_);
    for (int64_t k = 0; k < shape.units; ++k) dw_rows_.push_back(dw.recurrent_kernel + k * gates_);
    dw_rows_.push_back(dw.vectors);
    for (int64_t k = 0; k < sources_; ++k) read_columns_.push_back(read_[0] + k);
    for (size_t row = 0; row < rows.size(); ++row) zeroed_[row] = schedule_.EndsReset(row);
  }

  void Run() {
    team_.Run([&](int member) {
      ReadCarry(Part(rows_.size(), team_.size(), member));
      ZeroSkipped(Part(schedule_.skipped().size(), team_.size(), member));
    });
    for (auto chunk = chunks_.rbegin(); chunk != chunks_.rend(); ++chunk) {
      const Range slots = schedule_.Slots(*chunk);
      Plan(slots);
      for (int64_t step = chunk->end; step >= chunk->begin; --step) {
        // A member needs the whole dz of a step for its part of dh, but only that part of dh for
        // its part of the next dz. So the round ends between the two.
        team_.Run([&](int member) {
          const Share share =
              ShareOf(weights_.recurrent_kernel.panels(), rows_.size(), team_.size(), member);
          if (step < chunk->end) PassBack(step, share);
          if (step > chunk->begin) Cells(step - 1, share);
          if (step == chunk->begin) Gather(Part(slots.size(), team_.size(), member));
        });
      }
      team_.Run([&](int member) {
        InputGradient(slots.size(), member);
        WeightGradient(slots.size(), /*accumulate=*/chunk != chunks_.rbegin(), member);
      });
    }
    if (chunks_.empty()) {
      for (float* row : dw_rows_) std::fill_n(row, gates_, 0.f);
    }
    team_.Run([&](int member) {
      WriteCarry(Part(rows_.size(), team_.size(), member));
      SumPeepholeGradients(Part(shape_.vectors() - gates_, team_.size(), member));
    });
  }

 private:
  void ReadCarry(Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const LstmBackward& call = *rows_[row].call;
      const int64_t at = rows_[row].index * shape_.units;
      const void* dh = Offset(call.final_dh, shape_.type, at);
      kernels_.widen(Type::kF32, call.final_dc + at, 0, dc_[row], 0, 1, shape_.units);
      kernels_.widen(shape_.type, dh, 0, dh_[row], 0, 1, shape_.units);
      if (shape_.cell.peepholes) std::fill_n(dpeephole_[row], kPeepholes * shape_.units, 0.f);
    }
  }

  void WriteCarry(Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const LstmBackward& call = *rows_[row].call;
      const int64_t at = rows_[row].index * shape_.units;
      kernels_.narrow(Type::kF32, Incoming(dc_, row), call.dc + at, shape_.units);
      kernels_.narrow(shape_.type, Incoming(dh_, row), Offset(call.dh, shape_.type, at),
                      shape_.units);
    }
  }

  // Each row has summed its own, so that no two members ever add to one place.
  void SumPeepholeGradients(Range part) {
    float* const total = dw_rows_.back() + gates_;
    std::fill(total + part.begin, total + part.end, 0.f);
    for (size_t row = 0; row < rows_.size(); ++row) {
      for (int64_t k = part.begin; k < part.end; ++k) total[k] += dpeephole_[row][k];
    }
  }

  // What has reached a row from its later steps, as far as planning has come.
  const float* Incoming(const ScratchMatrix& state, int64_t row) const {
    return zeroed_[row] ? zeros_.data() : state[row];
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
      zeroed_[slot.row] = slot.fresh;
    }
  }

  void Cells(int64_t step, const Share& share) {
    const Range slots = schedule_.Slots(step, share.rows);
    const Range units = weights_.recurrent_kernel.Columns(share.panels);
    kernels_.backward_cells(shape_.type, shape_.cell, cells_.data() + (slots.begin - first_slot_),
                            slots.size(), {units.begin, units.end, shape_.units},
                            Peepholes(shape_, rows_));
  }

  void PassBack(int64_t step, const Share& share) {
    const Range slots = schedule_.Slots(step, share.rows);
    const int64_t n = slots.begin - first_slot_;
    weights_.recurrent_kernel.Multiply(dz_rows_.data() + n, dh_rows_.data() + n, slots.size(),
                                       share.panels);
  }

  // Lays side by side what the weights multiplied at each slot: x, h, and 1 for the bias.
  void Gather(Range part) {
    for (int64_t n = part.begin; n < part.end; ++n) {
      const Slot& slot = schedule_[first_slot_ + n];
      const void* x =
          Offset(rows_[slot.row].call->in.x, shape_.type, slot.position * shape_.inputs);
      kernels_.widen(shape_.type, x, 0, read_[n], 0, 1, shape_.inputs);
      kernels_.widen(shape_.type, cells_[n].saved.h, 0, read_[n] + shape_.inputs, 0, 1,
                     shape_.units);
      read_[n][sources_ - 1] = 1;
    }
  }

  void InputGradient(int64_t slots, int member) {
    const auto [panels, part] = ShareOf(weights_.kernel.panels(), slots, team_.size(), member);
    weights_.kernel.Multiply(dz_rows_.data() + part.begin, dx_rows_.data() + part.begin,
                             part.size(), panels);
    const Range columns = weights_.kernel.Columns(panels);
    for (int64_t n = part.begin; n < part.end; ++n) {
      void* dx = Offset(Dx(schedule_[first_slot_ + n]), shape_.type, columns.begin);
      kernels_.narrow(shape_.type, dx_[n] + columns.begin, dx, columns.size());
    }
  }

  void WeightGradient(int64_t slots, bool accumulate, int member) {
    const int64_t width = kTileVectors * kernels_.lanes;
    const auto [panels, part] = ShareOf(CeilDiv(gates_, width), sources_, team_.size(), member);
    float* const panel = dz_panels_[member];
    for (int64_t at = panels.begin * width; at < panels.end * width; at += width) {
      const int64_t columns = std::min(width, gates_ - at);
      kernels_.widen(Type::kF32, dz_[0] + at, dz_.stride(), panel, RoundUp(columns, kernels_.lanes),
                     slots, columns);
      kernels_.multiply({part.size(), slots, columns, read_columns_.data() + part.begin,
                         read_.stride(), panel, dw_rows_.data() + part.begin, at, accumulate});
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
  const int64_t sources_;   // the rows of all three weights together
  const ScratchMatrix dz_, dx_, dc_, dh_, dpeephole_, read_, dz_panels_;
  const std::vector<float> zeros_;
  std::vector<const float*> read_columns_;
  std::vector<float*> dw_rows_;

  // For each slot of the current chunk, which starts at first_slot_.
  int64_t first_slot_ = 0;
  std::vector<const float*> dz_rows_;
  std::vector<float*> dx_rows_, dh_rows_;
  std::vector<BackwardCell> cells_;

  std::vector<bool> zeroed_;  // for each row, whether a reset cuts it off from its later steps
};

}  // namespace

TransposedMatrix::TransposedMatrix(const Kernels& kernels, const LstmShape& shape, int64_t columns,
                                   int members)
    : kernels_(kernels),
      type_(shape.type),
      depth_(kGates * shape.units),
      columns_(columns),
      vectors_(CeilDiv(columns, kernels.lanes)),
      // Panels narrower than half a tile are bound by their loads, so rows are divided instead.
      panels_(std::min(RoundUp(CeilDiv(vectors_, kTileVectors), members),
                       CeilDiv(vectors_, kTileVectors / 2))),
      data_(depth_ * vectors_ * kernels.lanes) {}

Range TransposedMatrix::Columns(Range panels) const {
  if (panels.size() == 0) return {};
  const auto edge = [&](int64_t panel) { return vectors_ * panel / panels_ * kernels_.lanes; };
  return {edge(panels.begin), std::min(edge(panels.end), columns_)};
}

void TransposedMatrix::Pack(const void* matrix, Range panels) {
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    const Range columns = Columns({panel, panel + 1});
    const int64_t at = columns.begin * depth_;
    kernels_.widen_transposed(type_, Offset(matrix, type_, at), depth_, data_.data() + at,
                              RoundUp(columns.size(), kernels_.lanes), columns.size(), depth_);
  }
}

void TransposedMatrix::Multiply(const float* const* dz, float* const* out, int64_t rows,
                                Range panels) const {
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    const Range columns = Columns({panel, panel + 1});
    kernels_.multiply({rows, depth_, columns.size(), dz, 1, data_.data() + columns.begin * depth_,
                       out, columns.begin, /*accumulate=*/false});
  }
}

BackwardWeights::BackwardWeights(const Kernels& kernels, const LstmShape& shape, int members)
    : kernel(kernels, shape, shape.inputs, members),
      recurrent_kernel(kernels, shape, shape.units, members) {}

void BackwardWeights::Pack(const LstmWeights& weights, Team& team) {
  team.Run([&](int member) {
    kernel.Pack(weights.kernel, Part(kernel.panels(), team.size(), member));
    recurrent_kernel.Pack(weights.recurrent_kernel,
                          Part(recurrent_kernel.panels(), team.size(), member));
  });
}

void RunRows(const Kernels& kernels, const LstmShape& shape, const BackwardWeights& weights,
             const std::vector<Row<LstmBackward>>& rows, Team& team,
             const LstmWeightGradients& dw) {
  BackwardPass(kernels, shape, weights, rows, team, dw).Run();
}

}  // namespace jaxlstm::simd
