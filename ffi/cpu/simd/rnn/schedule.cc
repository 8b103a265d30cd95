#include "cpu/simd/rnn/schedule.h"

#include <algorithm>

namespace jaxlstm::simd {

void Schedule::Build(const RecurrenceShape& shape, const std::vector<Sequence>& sequences,
                     Range window) {
  const auto position = [&](const Sequence& sequence, int64_t n) {
    return shape.Position(sequence.index, *sequence.in->reverse ? shape.steps - 1 - n : n);
  };

  std::vector<int64_t> next(
      window.size());  // first the size of each step, then its next free token
  for (const Sequence& sequence : sequences) {
    int64_t live = 0;
    for (int64_t n = window.begin; n < window.end; ++n) {
      if (sequence.in->FlagsAt(position(sequence, n)) & kLive) ++next[live++];
    }
    live_steps_.push_back(live);
  }
  step_begin_ = {0};
  for (int64_t step = 0; step < window.size() && next[step] > 0; ++step) {
    step_begin_.push_back(step_begin_[step] + next[step]);
    next[step] = step_begin_[step];
  }

  tokens_.resize(step_begin_.back());
  for (int64_t row = 0; row < static_cast<int64_t>(sequences.size()); ++row) {
    bool fresh = false;
    for (int64_t n = window.begin, step = 0, previous = -1; n < window.end; ++n) {
      const int64_t at = position(sequences[row], n);
      const uint8_t flags = sequences[row].in->FlagsAt(at);
      fresh = fresh || (flags & kReset);
      if (flags & kLive) {
        tokens_[next[step++]++] = {row, at, previous, fresh};
        previous = at;
        fresh = false;
      } else {
        skipped_.push_back({row, at, previous, fresh});
      }
    }
    ends_reset_.push_back(fresh);
  }
}

Range Schedule::Tokens(int64_t step, Range rows) const {
  const auto first_from = [&](int64_t row) {
    return std::partition_point(tokens_.begin() + step_begin_[step],
                                tokens_.begin() + step_begin_[step + 1],
                                [row](const Token& token) { return token.row < row; }) -
           tokens_.begin();
  };
  return {first_from(rows.begin), first_from(rows.end)};
}

std::vector<Range> Schedule::Chunks(int64_t tokens) const {
  // Even chunks, since a short last one would pay for a whole pass over the weights.
  const int64_t total = tokens_.size();
  const int64_t even = total == 0 ? 0 : CeilDiv(total, CeilDiv(total, tokens));
  std::vector<Range> chunks;
  for (int64_t step = 0; step < steps(); ++step) {
    if (chunks.empty() || Tokens(chunks.back()).size() >= even) chunks.push_back({step, step});
    ++chunks.back().end;
  }
  return chunks;
}

int64_t Schedule::MostTokens(const std::vector<Range>& chunks) const {
  int64_t most = 0;
  for (const Range& chunk : chunks) most = std::max(most, Tokens(chunk).size());
  return most;
}

}  // namespace jaxlstm::simd
