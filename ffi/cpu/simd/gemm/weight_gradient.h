// The gradients of the weights of a linear map, summed over one batch of rows after another.
//
// A weight's gradient is its transposed input times the cotangents of its output. Weights that add
// to the same output, a bias among them, make one product, so that the cotangents are packed once.
// The depth of that product is the rows. Each input is first copied in blocks that are a vector
// wide, which lets the tiles read it as if it were transposed.
#pragma once

#include <atomic>
#include <vector>

#include "cpu/simd/gemm/kernels.h"
#include "cpu/simd/memory.h"
#include "cpu/simd/team.h"

namespace jaxlstm::simd {

class WeightGradient {
 public:
  struct Weight {
    float* gradient;            // [width, columns], or null if it is not wanted
    int64_t width;              // 1 for a bias
    const void* const* inputs;  // [most_rows] of [width], or null for a bias
    // If it is given, how many of a batch's first rows are all 0, and so need not be multiplied.
    const int64_t* zero_rows = nullptr;
  };

  // The most words of rows that one visit to the gradients adds. A batch of more takes several.
  static int64_t MostDepth(const GemmKernels& gemm);

  // `cotangents` is [most_rows] of operands [columns]. It and what each weight points to must
  // outlive this object. The caller fills them anew for each batch.
  WeightGradient(const GemmKernels& gemm, Type type, const std::vector<Weight>& weights,
                 const float* const* cotangents, int64_t columns, int64_t most_rows, int threads);
  WeightGradient(const WeightGradient&) = delete;

  // For each batch, all the threads gather, and after that they all add.
  void Gather(int64_t rows, int thread);
  void Add(int64_t rows, bool accumulate, int thread);

  // In place of `Add`, for a caller that has only some of the inputs or cotangents at a time. Their
  // product goes `offset` floats further into the gradients than their own positions say.
  struct Window {
    Range inputs, columns;
    int64_t offset;
  };
  void AddTo(const Window& window, int64_t rows, bool accumulate, int thread);

  // In place of all that, when there are no rows.
  void Zero();

 private:
  struct Band;  // some columns of some rows of the cotangents, packed

  Band PackBand(Range columns, Range words, int64_t rows, int thread) const;
  // Multiplies a few of the inputs by a band.
  void MultiplyBand(const Band& band, Range inputs, int64_t offset, bool accumulate) const;
  // How many of the batch's first words are 0 in all of those inputs.
  int64_t ZeroWords(Range inputs) const;

  const GemmKernels& gemm_;
  const Type type_;
  std::vector<Weight> weights_;  // those that are wanted
  const float* const* const cotangents_;
  const int64_t columns_;
  const int threads_;
  float one_;                            // holds a 1 of the inputs' type
  const std::vector<const void*> ones_;  // the inputs of a bias
  const ScratchMatrix blocks_;           // each is [rows, lanes], a vector's width of an input
  const ScratchMatrix bands_;            // packed cotangents, for each thread
  std::vector<const float*> left_;       // for each row of the gradients, its column of the inputs
  std::vector<float*> out_;
  struct alignas(128) Count {  // in cache lines of its own
    std::atomic<int64_t> value;
  };
  std::vector<Count> turns_taken_;  // at each band of columns, in this batch
};

}  // namespace jaxlstm::simd
