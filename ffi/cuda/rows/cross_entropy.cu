// Cross-entropy and its gradient. Each reads the logits once, whatever their width, and neither
// reads a row whose label is not a class.
#include "cuda/rows/launch.h"

namespace jaxlstm::cuda {
namespace rows {

// A row's label, and the logit there.
template <class X>
struct Target {
  __device__ __forceinline__ Target(const CrossEntropySetup& call, const Place& place)
      : label(place.has_line ? call.labels[place.row] : kIgnoredLabel),
        is_class(label >= 0 && label < call.width),
        index(place.start + label),
        to_read(place) {
    to_read.has_line = is_class;
    logit.Fill(0);
    if (is_class) logit.Load(static_cast<const typename X::Element*>(call.logits) + index);
  }

  // The loss and the gradient, if the label is not a class.
  __device__ __forceinline__ float Otherwise() const { return label == kIgnoredLabel ? 0 : NAN; }

  int32_t label;
  bool is_class;
  int64_t index;
  Place to_read;
  Packed<X, 1> logit;
};

template <class X, bool kSmooths>
struct CrossEntropy {
  using Call = CrossEntropyForward;
  using Sum = ExpSum<true, kSmooths>;
  static constexpr int kVector = kVectorOf<X>, kLarge = 64, kSumBytes = sizeof(Sum);

  template <Layout kLayout>
  static __device__ __forceinline__ void Run(const Call& call, const Tiling& tiling) {
    using Own = Share<kLayout, kVector, kLarge>;
    const Place place = FindPlace<kLayout>(tiling);
    const Team<kLayout> team(tiling, place);
    const Target<X> target(call, place);

    // Smoothing needs the logits' mean. It is taken about the label's, in case they are all large,
    // and each term is weighted, or their sum could overflow.
    const float at_label = target.logit[0], origin = at_label == -INFINITY ? 0 : at_label;
    const float spread = call.smoothing * Reciprocal(call.width);
    Sum sum;
    for (int64_t round = 0; round < (Own::kHasRounds ? tiling.rounds : 1); ++round) {
      const Own share(tiling, target.to_read, round);
      const auto x = share.template Load<X>(call.logits, Repeated<X>::kMinusInfinity);
      Sum part{x.Largest(sum.largest)};
#pragma unroll
      for (int i = 0; i < Own::kSlots; ++i) {
        const float difference = x[i] - part.largest;
        part.AddTerm(difference, kLog2E);
        if (kSmooths && share.Has(i)) part.plain += difference * spread;
      }
      if (const int full = share.FullSlots(); kSmooths && full > 0) {
        part.plain += (part.largest - origin) * (spread * full);
      }
      if constexpr (Own::kHasRounds) part.Add(sum, kLog2E);
      sum = part;
    }
    team.Merge(sum, kLog2E);
    if (place.member != 0 || !place.has_line) return;

    // A term whose weight is 0 is left out, since it may be infinite.
    const LogSumExp saved{sum.largest, sum.Log()};
    float loss = saved.log_sum;
    if (call.smoothing < 1) loss += (1 - call.smoothing) * (saved.largest - at_label);
    if (kSmooths) loss += call.smoothing * (saved.largest - origin) - sum.plain;
    call.loss[place.row] = target.is_class ? loss : target.Otherwise();
    call.saved[place.row] = target.is_class ? saved : LogSumExp{};
  }
};

template <class X>
struct CrossEntropyGradient {
  using Call = CrossEntropyBackward;
  static constexpr int kVector = kVectorOf<X>, kLarge = 32, kSumBytes = 0;

  template <Layout kLayout>
  static __device__ __forceinline__ void Run(const Call& call, const Tiling& tiling) {
    using Own = Share<kLayout, kVector, kLarge>;
    const Place place = FindPlace<kLayout>(tiling);
    if (!place.has_line) return;
    const Target<X> target(call, place);
    const LogSumExp saved = target.is_class ? call.saved[place.row] : LogSumExp{};
    const float dloss = target.is_class ? call.dloss[place.row] : target.Otherwise();
    const float spread = target.is_class ? call.smoothing * Reciprocal(call.width) : 0;

    // With no sum to merge, the tiling gives a row as many threads as hold it in one round.
    const Own share(tiling, place, 0);
    const auto x = Own(tiling, target.to_read, 0).template Load<X>(call.logits, 0);
    share.template Store<X>(call.dlogits, [&](int i) {
      return (Exp2((x[i] - saved.largest) * kLog2E - saved.log_sum * kLog2E) - spread) * dloss;
    });

    // At the label, p - 1 would cancel in a confident row. The thread that has just stored that
    // element stores it again, so the two stores keep their order.
    if (target.is_class && share.Holds(target.label)) {
      const float log_p = target.logit[0] - saved.largest - saved.log_sum;
      const float slope = (expm1f(log_p) + (call.smoothing - spread)) * dloss;
      Packed<X, 1>::StoreIf(true, static_cast<typename X::Element*>(call.dlogits) + target.index,
                            &slope);
    }
  }
};

}  // namespace rows

void Launch(void* stream, const CrossEntropyForward& call) {
  using namespace rows;
  WithType(call.type, [&](auto x) {
    using X = decltype(x);
    const auto launch =
        call.smoothing > 0 ? LaunchOp<CrossEntropy<X, true>> : LaunchOp<CrossEntropy<X, false>>;
    launch(stream, call, {1, call.rows, call.width, 1});
  });
}

void Launch(void* stream, const CrossEntropyBackward& call) {
  using namespace rows;
  WithType(call.type, [&](auto x) {
    LaunchOp<CrossEntropyGradient<decltype(x)>>(stream, call, {1, call.rows, call.width, 1});
  });
}

}  // namespace jaxlstm::cuda
