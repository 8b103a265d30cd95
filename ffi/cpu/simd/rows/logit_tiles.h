// The cross-entropy of an output layer, on one tile of its logits: some rows, for a few classes.
#pragma once

#include "cpu/simd/rows/kernels.h"
#include "cpu/simd/rows/lines.h"

namespace jaxlstm::simd {
namespace {

// Adds a part of each row to the sums of up to a vector of rows. `others` is as in `LogitSums`.
JAXLSTM_INLINE void Merge(const LogitSums& sums, int64_t row, int count, Vec largest, Vec others,
                          Vec spread) {
  const Vec old_largest = Load(sums.largest, row, count),
            old_others = Load(sums.others, row, count);
  const Ints is_higher = largest > old_largest;
  const Vec scale = ExpOfNegative(-Abs(largest - old_largest));
  const Vec higher = is_higher ? others : old_others, lower = is_higher ? old_others : others;
  Store(is_higher ? largest : old_largest, sums.largest, row, count);
  Store(higher + (lower + 1) * scale, sums.others, row, count);
  Store(Load(sums.spread, row, count) + spread, sums.spread, row, count);
}

void MergeLogitSums(const LogitSums& from, int64_t begin, int64_t end, const LogitSums& into) {
  for (int64_t row = begin; row < end; row += kLanes) {
    const int count = LanesUpTo(row, end);
    Merge(into, row, count, Load(from.largest, row, count), Load(from.others, row, count),
          Load(from.spread, row, count));
  }
}

// Stands in for a bias or shares. They are read for every row, so adding it is quicker than a
// branch.
alignas(Vec) constexpr float kZeros[kTileClasses] = {};

// Gives a capped tile its bias and its cap, in place. Returns the bias that a tile then still
// lacks.
__attribute__((noinline)) const float* ApplyCap(const LogitTile& tile) {
  if (tile.soft_cap == 0) return tile.bias;
  const Line<false> line{0, tile.width, nullptr};
  const float* const bias = tile.bias;
  const float cap = tile.soft_cap, inverse = 1 / cap;
  for (int64_t row = 0; row < tile.rows; ++row) {
    float* const logits = tile.logits[row];
    line.Write<F32>(logits, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return cap * Tanh((Load(logits, at, lanes) + Load(bias, at, lanes)) * inverse);
    });
  }
  return kZeros;
}

void AddLogits(const LogitTile& tile, const LogitSums& sums) {
  const Line<false> line{0, tile.width, nullptr};
  const float *const bias = ApplyCap(tile), *const shares = tile.shares;
  for (int64_t first = 0; first < tile.rows; first += kLanes) {
    const int count = LanesUpTo(first, tile.rows);
    Vec by_lane[kLanes];
    for (int i = 0; i < count; ++i) {
      float* const logits = tile.logits[first + i];
      by_lane[i] = line.Largest([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
        const Vec logit = Load(logits, at, lanes) + Load(bias, at, lanes);
        Store(logit, logits, at, lanes);
        return line.Keep(logit, at, lanes, -kInfinity);
      });
    }
    // A tile may have nothing but -inf in a row that is finite elsewhere.
    const Vec largest = AtLeast(LargestOfEach(by_lane, count), kLowestFloat);
    SumsOfOthers others;
    for (int i = 0; i < count; ++i) {
      const float* const logits = tile.logits[first + i];
      const auto shifted = [&, top = largest[i]](int64_t at, int lanes) JAXLSTM_LAMBDA {
        return line.Keep(Load(logits, at, lanes) - top, at, lanes, -kInfinity);
      };
      others.AddRow(line, shifted, [](int64_t, Vec) JAXLSTM_LAMBDA {});
      if (!shares) continue;
      by_lane[i] = line.Sum([&](int64_t at, int lanes) JAXLSTM_LAMBDA {
        return Weighted(Load(shares, at, lanes), Load(logits, at, lanes));
      });
    }
    Merge(sums, first, count, largest, others.Result(), shares ? SumOfEach(by_lane, count) : Vec{});
  }
}

void LogsOfSums(float* others, int64_t count) {
  for (int64_t at = 0; at < count; at += kLanes) {
    const int lanes = LanesUpTo(at, count);
    Store(Log1p(Load(others, at, lanes)), others, at, lanes);
  }
}

template <class Operand>
void LogitGradients(const LogitTile& tile, const RowSlope* slopes, float* const* gradients,
                    float* dbias) {
  const Line<false> line{0, tile.width, nullptr};
  const float cap = tile.soft_cap, inverse = cap == 0 ? 0 : 1 / cap;
  const float* const shares = tile.shares ? tile.shares : kZeros;
  Vec totals[kTileClasses / kLanes] = {};
  for (int64_t row = 0; row < tile.rows; ++row) {
    const RowSlope slope = slopes[row];
    const float* const logits = tile.logits[row];
    const float* const ahead = tile.logits[Least(row + 4, tile.rows - 1)];
    float* const gradient = gradients[row];
    const auto log_p = [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      return Load(logits, at, lanes) - slope.saved.largest - slope.saved.log_sum;
    };
    const int64_t label = slope.label - tile.first_class;
    const bool has_label = label >= 0 && label < tile.width;
    const Ints place = has_label ? static_cast<int32_t>(label) - LaneIndices() : Ints{} - 1;
    Vec at_label{};
    if (has_label) {  // p - 1 would cancel if p is close to 1
      const Vec of_label = Splat(log_p(label, 1)[0]);
      at_label =
          slope.on_label * Expm1OfNegative(of_label) + slope.on_all * ExpOfNegative(of_label);
    }
    const float on_p = slope.on_label + slope.on_all;
    const auto term = [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
      Prefetch<F32>(ahead, at);
      const Vec elsewhere = ExpOfNegative(log_p(at, lanes)) * on_p;
      const Vec unsmoothed = place == static_cast<int32_t>(at) ? at_label : elsewhere;
      Vec dlogit = (unsmoothed - Load(shares, at, lanes)) * slope.dloss;
      if (cap != 0) {
        // The slope of the cap is 1 - tanh^2. In this form it is exactly 0 at the cap.
        const Vec logit = Load(logits, at, lanes);
        dlogit *= ((cap - logit) * inverse) * ((cap + logit) * inverse);
      }
      return line.Keep(dlogit, at, lanes, 0);
    };
    line.Walk(0, tile.width, term, [&](int64_t at, int, Vec value) JAXLSTM_LAMBDA {
      Store<Operand>(value, gradient, at);
      totals[static_cast<uint64_t>(at) / kLanes] += value;
    });
  }
  if (!dbias) return;
  line.Write<F32>(dbias, [&](int64_t at, int lanes) JAXLSTM_LAMBDA {
    return Load(dbias, at, lanes) + totals[at / kLanes];
  });
}

}  // namespace
}  // namespace jaxlstm::simd
