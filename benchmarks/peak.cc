// Measures the most float32 arithmetic that this CPU's cores can do together.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
typedef float Vec __attribute__((vector_size(4 * kLanes)));

// Enough independent sums to fill every multiply-add pipeline.
constexpr int kSums = 12;
constexpr long kRounds = 20'000'000;

void Spin() {
  volatile float unknown = 0.5f;
  const Vec half = unknown - Vec{};
  Vec sums[kSums];
  for (Vec& sum : sums) sum = unknown - Vec{};
  for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (Vec& sum : sums) sum = sum * half + half;
  }
  Vec total{};
  for (const Vec& sum : sums) total += sum;
  unknown = total[0];
}

}  // namespace

int main(int argc, char** argv) {
  const int cores = argc > 1 ? std::atoi(argv[1]) : std::thread::hardware_concurrency();
  double best = 0;
  for (int trial = 0; trial < 20; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (int core = 0; core < cores; ++core) threads.emplace_back(Spin);
    for (std::thread& thread : threads) thread.join();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    const double rate = 2e-9 * kLanes * kSums * kRounds * cores / taken.count();
    if (rate > best) best = rate;
  }
  std::printf("%.0f\n", best);
}
