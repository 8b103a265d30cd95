// The gradients of the two kernels and the bias, summed one chunk of slots at a time.
#pragma once

#include <vector>

#include "cpu/simd/kernels.h"
#include "cpu/simd/memory.h"

namespace jaxlstm::simd {

// All three are one product. The left operand has a row for each thing that a weight multiplied:
// x, h, and 1 for the bias. The depth is the slots, and the right operand is their dz. A gradient
// that is not wanted has no rows.
class WeightGradient {
 public:
  WeightGradient(const Kernels& kernels, const LstmShape& shape, const LstmWeightGradients& dw,
                 int64_t most_slots, int members);

  // For each chunk, one thread sets every slot's sources. Then all the members gather, and after
  // that they all add.
  void SetSources(int64_t slot, const void* x, const void* h);
  void Gather(int64_t slots, int member);
  void Add(const float* const* dz, int64_t slots, bool accumulate, int member);

  // In place of all that, when there are no slots.
  void Zero();

 private:
  struct Source {
    int64_t width, first_strip;
    std::vector<const void*> slots;
  };

  const Kernels& kernels_;
  const Type type_;
  const int64_t gates_;  // 4H
  const int members_;
  float one_;  // holds a 1 of the call's type
  Source x_, h_, ones_;
  const ScratchMatrix strips_;  // each is [slots, lanes], a vector's width of the sources
  const ScratchMatrix panels_;  // one for each member
  std::vector<const float*> left_;
  std::vector<float*> out_;
};

}  // namespace jaxlstm::simd
