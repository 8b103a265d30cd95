// Turns flags into lists of the steps that run, so that the products never see padding.
#pragma once

#include <cstdint>
#include <vector>

#include "core/lstm.h"
#include "cpu/simd/team.h"

namespace jaxlstm::simd {

// One sequence: row `index` of a call.
template <class Call>
struct Row {
  const Call* call;
  int64_t index;
};

// One step of one row.
struct Slot {
  int64_t row;       // among the rows of the schedule
  int64_t position;  // in its call's sequences
  int64_t previous;  // the position of the row's last live step, or -1
  bool fresh;        // a reset has come since the row's last live step
};

// The live slots of some rows, in the order of the forward pass. Step n of the schedule holds the
// n-th live step of each row that has so many, so rows with holes in different places, or with
// different directions, still share full tiles.
class Schedule {
 public:
  template <class Call>
  Schedule(const LstmShape& shape, const std::vector<Row<Call>>& rows) {
    std::vector<Sequence> sequences;
    for (const Row<Call>& row : rows) sequences.push_back({&row.call->in, row.index});
    Build(shape, sequences);
  }

  int64_t steps() const { return step_begin_.size() - 1; }
  const Slot& operator[](int64_t slot) const { return slots_[slot]; }

  // The slots of some steps. Within a step they are in order of row.
  Range Slots(Range steps) const { return {step_begin_[steps.begin], step_begin_[steps.end]}; }
  // Those of one step that belong to some rows.
  Range Slots(int64_t step, Range rows) const;

  // Cuts the steps into runs of at most about `slots` slots, but at least one step.
  std::vector<Range> Chunks(int64_t slots) const;
  int64_t MostSlots(const std::vector<Range>& chunks) const;

  const std::vector<Slot>& skipped() const { return skipped_; }
  int64_t LiveSteps(int64_t row) const { return live_steps_[row]; }
  // Whether a reset follows the row's last live step, which makes its final carry zero.
  bool EndsReset(int64_t row) const { return ends_reset_[row]; }

 private:
  struct Sequence {
    const LstmInputs* in;
    int64_t index;
  };

  void Build(const LstmShape& shape, const std::vector<Sequence>& sequences);

  std::vector<Slot> slots_, skipped_;
  std::vector<int64_t> step_begin_, live_steps_;
  std::vector<bool> ends_reset_;
};

// Those of rows that share their weights.
template <class Call>
const void* Peepholes(const LstmShape& shape, const std::vector<Row<Call>>& rows) {
  return Offset(rows.front().call->in.weights.vectors, shape.type, kGates * shape.units);
}

inline LstmResiduals ResidualsAt(const LstmResiduals& all, const LstmShape& shape,
                                 int64_t position) {
  if (!all.gates) return {};
  const int64_t at = position * shape.units;
  return {all.gates + at * kGates, all.c + at};
}

}  // namespace jaxlstm::simd
