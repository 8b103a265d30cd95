// A loop of one step that is run again and again, outside XLA. It keeps its matrices packed.
#pragma once

#include <memory>
#include <vector>

#include "cpu/simd/loop/runner.h"

namespace jaxlstm::simd {

class Stream {
 public:
  // Copies the loop's buffers. Its first `inputs` arguments and its results may change between
  // runs. The other arguments are its weights.
  Stream(const Kernels& kernels, const Loop& loop, size_t inputs, int most_threads);
  // Shares the weights, and has its own copies of the other buffers.
  Stream(const Stream& other);

  // One that may change.
  const Memory& buffer(size_t index) const;
  // An estimate of a run's time on one thread.
  double cycles() const;

  void Run();

 private:
  struct Shared;

  std::shared_ptr<const Shared> shared_;
  std::vector<Scratch> buffers_;
  Loop loop_;
  LoopRunner runner_;
  Team alone_;  // takes all the shares in turn, when another stream has the helpers
};

}  // namespace jaxlstm::simd
