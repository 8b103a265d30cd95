// Turns flags into lists of the steps that run, so that the products never see padding.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "core/recurrence.h"
#include "cpu/simd/rnn/kernels.h"
#include "cpu/simd/team.h"

namespace jaxlstm::simd {

// One sequence. A *model* is the rows that share their matrices. Each call of a model may have its
// own bias and peepholes.
template <class Call>
struct Row {
  const Call* call;
  int64_t index;   // in its call
  int64_t number;  // in its model
};

// One step of one row.
struct Token {
  int64_t row;       // among the rows of the schedule
  int64_t position;  // in its call's sequences
  int64_t previous;  // the position of the row's last live step, or -1
  bool fresh;        // a reset has come since the row's last live step
};

// The live tokens of some rows, in the order of the forward pass. Step n of the schedule holds the
// n-th live step of each row that has so many, so rows with holes in different places, or with
// different directions, still share full tiles.
class Schedule {
 public:
  template <class Call>
  Schedule(const RecurrenceShape& shape, const std::vector<Row<Call>>& rows)
      : Schedule(shape, rows, {0, shape.steps}) {}

  // Of only a window of the steps, which are counted in each row's reading order.
  template <class Call>
  Schedule(const RecurrenceShape& shape, const std::vector<Row<Call>>& rows, Range window) {
    std::vector<Sequence> sequences;
    for (const Row<Call>& row : rows) sequences.push_back({&row.call->in, row.index});
    Build(shape, sequences, window);
  }

  int64_t steps() const { return step_begin_.size() - 1; }
  const Token& operator[](int64_t token) const { return tokens_[token]; }

  // The tokens of some steps. Within a step they are in order of row.
  Range Tokens(Range steps) const { return {step_begin_[steps.begin], step_begin_[steps.end]}; }
  // Those of one step that belong to some rows.
  Range Tokens(int64_t step, Range rows) const;

  // Cuts the steps into runs of at most about `tokens` tokens, but at least one step.
  std::vector<Range> Chunks(int64_t tokens) const;
  int64_t MostTokens(const std::vector<Range>& chunks) const;

  const std::vector<Token>& skipped() const { return skipped_; }
  int64_t LiveSteps(int64_t row) const { return live_steps_[row]; }
  // Whether a reset follows the row's last live step, which makes its final carry zero.
  bool EndsReset(int64_t row) const { return ends_reset_[row]; }

 private:
  struct Sequence {
    const RecurrenceInputs* in;
    int64_t index;
  };

  void Build(const RecurrenceShape& shape, const std::vector<Sequence>& sequences, Range window);

  std::vector<Token> tokens_, skipped_;
  std::vector<int64_t> step_begin_, live_steps_;
  std::vector<bool> ends_reset_;
};

inline Residuals ResidualsAt(const Residuals& all, const RecurrenceShape& shape, int64_t position) {
  if (!all.gates) return {};
  return {all.gates + position * shape.sums(), all.c + position * shape.units};
}

// Whether every bit of one row's h is 0.
inline bool IsZero(const RecurrenceShape& shape, const void* h) {
  const auto* const bytes = static_cast<const char*>(h);
  return bytes[0] == 0 && !std::memcmp(bytes, bytes + 1, shape.outputs * SizeOf(shape.type) - 1);
}

}  // namespace jaxlstm::simd
