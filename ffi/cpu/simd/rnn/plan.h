// Chooses how a recurrence is divided among threads, and among how many.
//
// Each way is priced by an estimate of the cycles that its slowest thread takes. The estimate reads
// only the call's sizes and the vector's width, never a clock or the size of a cache, so one call
// on one machine always gets the same plan, and with it the same bits.
#pragma once

#include <cstdint>

#include "core/recurrence.h"
#include "cpu/simd/gemm/kernels.h"

namespace jaxlstm::simd {

enum class Split {
  kModels,  // each thread takes whole models
  kRows,    // each takes some rows: it never waits, but reads all the weights at every step
  kUnits,   // each takes some columns of the weights, and all meet at every step
};

struct Plan {
  Split split;
  int threads;
};

struct Work {
  int64_t models;  // sets of matrices
  int64_t rows;    // of each
  bool is_backward;
  bool packs;  // if not, the weights are read where they lie
};

Plan MakePlan(const GemmKernels& gemm, const RecurrenceShape& shape, const Work& work,
              int64_t most_threads);

}  // namespace jaxlstm::simd
