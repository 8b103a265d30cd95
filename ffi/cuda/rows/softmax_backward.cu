// The gradients of softmax, y (dy - sum(y dy)), and of log_softmax, dy - exp(y) sum(dy), each times
// the scale.
#include "cuda/rows/launch.h"

namespace jaxlstm::cuda {
namespace rows {

// At most one entry of a line has a log-probability above this, since exp(-0.5) is over a half.
constexpr float kLikeliest = -0.5f;

template <class X, class Y, bool kLog, bool kMasked>
struct SoftmaxGradient {
  using Call = SoftmaxBackward;
  static constexpr int kVector = kVectorOf<X, Y>, kLarge = 32, kSumBytes = sizeof(PlainSum);

  template <Layout kLayout>
  static __device__ __forceinline__ void Run(const Call& call, const Tiling& tiling) {
    using Own = Share<kLayout, kVector, kLarge>;
    const Place place = FindPlace<kLayout>(tiling);
    const Team<kLayout> team(tiling, place);
    const float scale = call.scale[place.model];

    int64_t round = 0;
    Own share(tiling, place, round);
    typename Own::template Slots<Y> y, dy;
    decltype(share.template LoadMask<kMasked>(call.mask)) keeps;
    const auto load = [&](bool needs_y) {
      dy = share.template Load<Y>(call.dy, 0);
      keeps = share.template LoadMask<kMasked>(call.mask);
      if (needs_y) y = share.template Load<Y>(call.y, kLog ? Repeated<Y>::kMinusInfinity : 0);
    };

    // For the likeliest entry, exp(y) - 1 keeps the digits that dy - exp(y) sum(dy) would cancel.
    float below_one = 0;
    const auto look_at_y = [&] {
      if (kLog) below_one = ExpMinusOne(y.Largest(kLikeliest));
    };

    // The sum for log_softmax has no y in it. So with rounds, y is read only once, further down.
    constexpr bool kReadsYLate = kLog && Own::kHasRounds;
    PlainSum sum;
    for (;;) {
      load(!kReadsYLate);
      if (!kReadsYLate) look_at_y();
      // This is 0. Because it needs y, the assembler cannot put off y's loads until dy has arrived.
      PlainSum part{kLog && !kReadsYLate ? 0 * below_one : 0};
#pragma unroll
      for (int i = 0; i < Own::kSlots; ++i) {
        if (keeps[i]) part.total += kLog ? dy[i] : dy[i] * y[i];
      }
      sum.Add(part);
      if (!Own::kHasRounds || round + 1 == tiling.rounds) break;
      share = Own(tiling, place, ++round);
    }
    if (kReadsYLate) y = share.template Load<Y>(call.y, Repeated<Y>::kMinusInfinity), look_at_y();
    team.Merge(sum);

    // The rounds go backward, since the latest are the likeliest to be in the cache still.
    for (;;) {
      share.template Store<X>(call.dx, [&](int i) {
        if (!kLog) return keeps[i] ? y[i] * (dy[i] - sum.total) * scale : 0;
        float slope = dy[i], p = Exp2(y[i] * kLog2E);
        if (y[i] > kLikeliest) slope -= sum.total, p = below_one;
        return keeps[i] ? (slope - p * sum.total) * scale : 0;
      });
      if (!Own::kHasRounds || round == 0) break;
      share = Own(tiling, place, --round);
      load(true), look_at_y();
    }
  }

  // For x in [kLikeliest, 0], where the terms left out of the series are under an ulp.
  static __device__ __forceinline__ float ExpMinusOne(float x) {
    float series = 1 / 40320.f;
    series = series * x + 1 / 5040.f;
    series = series * x + 1 / 720.f;
    series = series * x + 1 / 120.f;
    series = series * x + 1 / 24.f;
    series = series * x + 1 / 6.f;
    series = series * x + 1 / 2.f;
    return series * x * x + x;
  }
};

}  // namespace rows

void Launch(void* stream, const SoftmaxBackward& call) {
  rows::LaunchSoftmax<rows::SoftmaxGradient>(stream, call);
}

}  // namespace jaxlstm::cuda
