// The forward passes find a line's largest value and its sum in one online pass. The pass that
// writes reads the line again, from the cache unless it is very long.
#include <cmath>

#include "cuda/kernels/lines.h"
#include "cuda/kernels/softmax.h"

namespace jaxlstm::cuda {
namespace {

// Up to here a warp has at most eight pieces for each lane. Beyond, a block is at least half full.
constexpr int64_t kWidestForWarp = 2048;

// The parts of a running sum of exponentials. It is exp(size * largest) * (1 + others): with the
// largest term left out, a sum that is close to it keeps all the digits of the rest.
enum { kLargest, kOthers };

__device__ void AddToSum(float* sum, float largest, float others, float size) {
  if (largest == -INFINITY) {
    if (others != others) sum[kOthers] = others;
    return;
  }
  const float ratio = expf(-fabsf(largest - sum[kLargest]) * size);
  // Ties are broken by `others`, so that two lanes that swap their sums get the same bits.
  const bool theirs =
      largest > sum[kLargest] || (largest == sum[kLargest] && others > sum[kOthers]);
  const float high = theirs ? others : sum[kOthers], low = theirs ? sum[kOthers] : others;
  sum[kOthers] = high + (1 + low) * ratio;
  if (theirs) sum[kLargest] = largest;
}

// An infinite largest value makes the whole line NaN, as it does in jax.nn.
__device__ float Others(const float* sum) { return sum[kOthers] + (sum[kLargest] - sum[kLargest]); }

template <Crew kCrew>
__device__ void OneLine(const SoftmaxForward& call, const Line<kCrew>& line) {
  constexpr int kSize = Line<kCrew>::kSize;
  const float scale = call.scale[line.outer / call.outer];
  const float sign = scale < 0 ? -1 : 1, size = scale * sign;
  float x[kSize], sum[2] = {-INFINITY, 0};
  line.Walk([&](auto piece) {
    piece.Load(call.x_type, call.x, x);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (piece.Keeps(call.mask, i)) AddToSum(sum, x[i] * sign, 0, size);
    }
  });
  line.Reduce(sum,
              [&](float* own, const float* b) { AddToSum(own, b[kLargest], b[kOthers], size); });
  const float log_sum = log1pf(Others(sum)), share = 1 / (1 + Others(sum));
  line.Walk([&](auto piece) {
    piece.Load(call.x_type, call.x, x);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float shifted = (x[i] * sign - sum[kLargest]) * size;
      const float y = call.log ? shifted - log_sum : expf(shifted) * share;
      x[i] = piece.Keeps(call.mask, i) ? y : call.log ? -INFINITY : 0;
    }
    piece.Store(call.y_type, call.y, x);
  });
}

template <Crew kCrew>
__device__ void OneLine(const SoftmaxBackward& call, const Line<kCrew>& line) {
  constexpr int kSize = Line<kCrew>::kSize;
  float y[kSize] = {}, dy[kSize], total[1] = {};
  line.Walk([&](auto piece) {
    piece.Load(call.y_type, call.dy, dy);
    if (!call.log) piece.Load(call.y_type, call.y, y);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (piece.Keeps(call.mask, i)) total[0] += call.log ? dy[i] : dy[i] * y[i];
    }
  });
  line.Reduce(total, [](float* own, const float* theirs) { own[0] += theirs[0]; });
  const float scale = call.scale[line.outer / call.outer];
  line.Walk([&](auto piece) {
    piece.Load(call.y_type, call.dy, dy);
    piece.Load(call.y_type, call.y, y);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      // For the likeliest entry, exp(y) - 1 keeps the digits that dy - total would cancel.
      const float dx = !call.log     ? y[i] * (dy[i] - total[0])
                       : y[i] > -.5f ? dy[i] - total[0] - expm1f(y[i]) * total[0]
                                     : dy[i] - expf(y[i]) * total[0];
      dy[i] = piece.Keeps(call.mask, i) ? dx * scale : 0;
    }
    piece.Store(call.x_type, call.dx, dy);
  });
}

__device__ float Logit(const CrossEntropySetup& call, int64_t at) {
  float value[1];
  Piece<1>{at, 0, 1}.Load(call.type, call.logits, value);
  return value[0];
}

template <Crew kCrew>
__device__ void OneLine(const CrossEntropyForward& call, const Line<kCrew>& line) {
  constexpr int kSize = Line<kCrew>::kSize, kTotal = 2;
  const int32_t label = call.labels[line.outer];
  float loss = label == kIgnoredLabel ? 0 : NAN;
  LogSumExp saved{};
  if (label >= 0 && label < call.width) {  // the same for the whole crew
    // Smoothing needs the logits' mean. It is taken about the label's, in case they are all large.
    const float at_label = Logit(call, line.start + label);
    const float origin = at_label == -INFINITY ? 0 : at_label;
    const float spread = call.smoothing / call.width;  // on each term, or their sum could overflow
    float x[kSize], sum[3] = {-INFINITY, 0, 0};
    line.Walk([&](auto piece) {
      piece.Load(call.type, call.logits, x);
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (!piece.Has(i)) continue;
        AddToSum(sum, x[i], 0, 1);
        sum[kTotal] += (x[i] - origin) * spread;
      }
    });
    line.Reduce(sum, [](float* own, const float* theirs) {
      AddToSum(own, theirs[kLargest], theirs[kOthers], 1);
      own[kTotal] += theirs[kTotal];
    });
    saved = {sum[kLargest], log1pf(Others(sum))};
    // A term whose weight is 0 is left out, since it may be infinite.
    loss = saved.log_sum;
    if (call.smoothing < 1) loss += (1 - call.smoothing) * (saved.largest - at_label);
    if (call.smoothing > 0) loss += call.smoothing * (saved.largest - origin) - sum[kTotal];
  }
  if (threadIdx.x % Line<kCrew>::kMembers == 0) {
    call.loss[line.outer] = loss;
    call.saved[line.outer] = saved;
  }
}

template <Crew kCrew>
__device__ void OneLine(const CrossEntropyBackward& call, const Line<kCrew>& line) {
  constexpr int kSize = Line<kCrew>::kSize;
  const int32_t label = call.labels[line.outer];
  const bool valid = label >= 0 && label < call.width;
  const LogSumExp saved = call.saved[line.outer];
  const float dloss = call.dloss[line.outer], spread = call.smoothing / call.width;
  float x[kSize];
  line.Walk([&](auto piece) {
    piece.Load(call.type, call.logits, x);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float log_p = x[i] - saved.largest - saved.log_sum;
      // At the label, p - 1 would cancel in a confident row.
      const float slope = piece.at + i == line.start + label
                              ? expm1f(log_p) + (call.smoothing - spread)
                              : expf(log_p) - spread;
      x[i] = valid ? slope * dloss : label == kIgnoredLabel ? 0 : NAN;
    }
    piece.Store(call.type, call.dlogits, x);
  });
}

template <class Call>
struct Job {
  Call call;
  int64_t outer, width, inner;
};

template <class Call, Crew kCrew>
__global__ void __launch_bounds__(kThreads, 2) Lines(const __grid_constant__ Job<Call> job) {
  const Line<kCrew> line(job.width, job.inner);
  if (line.outer < job.outer) OneLine(job.call, line);  // a crew leaves or stays as a whole
}

template <Crew kCrew, class Call>
void LaunchCrews(void* stream, const Job<Call>& job) {
  const int64_t blocks = CeilDiv(job.outer * job.inner, kThreads / Line<kCrew>::kMembers);
  if (blocks > 0) LaunchKernel(Lines<Call, kCrew>, stream, Grid{blocks, kReduceBytes}, job);
}

template <class Call>
void LaunchRows(void* stream, const Job<Call>& job) {
  if (job.width <= kWidestForWarp) return LaunchCrews<Crew::kWarp>(stream, job);
  LaunchCrews<Crew::kBlock>(stream, job);
}

template <class Call>
void LaunchSoftmax(void* stream, const Call& call) {
  const Job<Call> job{call, call.models * call.outer, call.width, call.inner};
  if (call.inner == 1) return LaunchRows(stream, job);
  LaunchCrews<Crew::kThread>(stream, job);
}

}  // namespace

void Launch(void* stream, const SoftmaxForward& call) { LaunchSoftmax(stream, call); }
void Launch(void* stream, const SoftmaxBackward& call) { LaunchSoftmax(stream, call); }

void Launch(void* stream, const CrossEntropyForward& call) {
  LaunchRows(stream, Job<CrossEntropyForward>{call, call.rows, call.width, 1});
}

void Launch(void* stream, const CrossEntropyBackward& call) {
  LaunchRows(stream, Job<CrossEntropyBackward>{call, call.rows, call.width, 1});
}

}  // namespace jaxlstm::cuda
