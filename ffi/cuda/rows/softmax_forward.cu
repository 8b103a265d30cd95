// Softmax and log_softmax. A thread takes its exponentials about the largest value that it has seen
// itself, and corrects them by one factor afterwards. So its team has to meet only once.
#include "cuda/rows/launch.h"

namespace jaxlstm::cuda {
namespace rows {

template <class X, class Y, bool kLog, bool kMasked>
struct Softmax {
  using Call = SoftmaxForward;
  using Sum = ExpSum<kLog>;
  static constexpr int kVector = kVectorOf<X, Y>, kLarge = kMasked ? 32 : 64;
  static constexpr int kSumBytes = sizeof(Sum);

  template <Layout kLayout>
  static __device__ __forceinline__ void Run(const Call& call, const Tiling& tiling) {
    using Own = Share<kLayout, kVector, kLarge>;
    const Place place = FindPlace<kLayout>(tiling);
    const Team<kLayout> team(tiling, place);

    // The sign of the scale goes into x. Its size must not be 0, which would turn -inf into NaN.
    const float scale = call.scale[place.model];
    const uint32_t sign = scale < 0 ? Repeated<X>::kSign : 0;
    const float size = fabsf(scale) < FLT_MIN ? FLT_MIN : fabsf(scale), rate = size * kLog2E;

    int64_t round = 0;
    Own share(tiling, place, round);
    float values[Own::kSlots];
    decltype(share.template LoadMask<kMasked>(call.mask)) keeps;
    typename Own::template Slots<X> x;
    const auto load = [&] {
      x = share.template Load<X>(call.x, 0);
      keeps = share.template LoadMask<kMasked>(call.mask);
      share.Flip(x, sign, Repeated<X>::kMinusInfinity);
#pragma unroll
      for (int i = 0; i < Own::kSlots; ++i) values[i] = keeps[i] ? x[i] : -INFINITY;
    };

    // Afterwards, `values` has the last round's differences from `origin`, or their exponentials.
    Sum sum;
    for (;;) {
      load();
      Sum part{kMasked ? sum.largest : x.Largest(sum.largest)};
#pragma unroll
      for (int i = 0; kMasked && i < Own::kSlots; ++i)
        part.largest = fmaxf(part.largest, values[i]);
#pragma unroll
      for (int i = 0; i < Own::kSlots; ++i) {
        const float difference = values[i] - part.largest, term = part.AddTerm(difference, rate);
        values[i] = kLog ? difference : term;
      }
      if constexpr (Own::kHasRounds) part.Add(sum, rate);
      sum = part;
      if (!Own::kHasRounds || round + 1 == tiling.rounds) break;
      share = Own(tiling, place, ++round);
    }
    const float origin = sum.largest;
    team.Merge(sum, rate);

    // What log_softmax adds to a scaled difference, or softmax multiplies an exponential by.
    const float about_largest = kLog ? -sum.Log() : Reciprocal(sum.rest),
                gap = origin - sum.largest;
    float correction = kLog ? gap * size + about_largest : Exp2(gap * rate) * about_largest;

    // The rounds go backward, since the latest are the likeliest to be in the cache still.
    for (;;) {
      share.template Store<Y>(call.y, [&](int i) {
        if (kLog) return keeps[i] ? values[i] * size + correction : -INFINITY;
        return keeps[i] ? values[i] * correction : 0;
      });
      if (!Own::kHasRounds || round == 0) break;
      share = Own(tiling, place, --round);
      load();
#pragma unroll
      for (int i = 0; i < Own::kSlots; ++i) {
        const float difference = values[i] - sum.largest;
        values[i] = kLog ? difference : Exp2(difference * rate);
      }
      correction = about_largest;
    }
  }
};

}  // namespace rows

void Launch(void* stream, const SoftmaxForward& call) {
  rows::LaunchSoftmax<rows::Softmax>(stream, call);
}

}  // namespace jaxlstm::cuda
