// The recurrence of any cell on CUDA. The large products on either side of it are left to XLA.
//
// Arrays are in device memory, dense and row-major. No output overlaps another array. M is the
// number of models. S, G and Z are as in core/recurrence.h, and `void*` arrays have the type
// `sizes.type`.
#pragma once

#include "core/recurrence.h"
#include "cuda/plan.h"

namespace jaxlstm::cuda {

struct Recurrence {
  Sizes sizes;
  int64_t steps;
  bool time_major;
  bool tf32;                     // whether f32 products may round their operands to TF32
  const void* recurrent_kernel;  // [M, H, G]
  const uint8_t* flags;          // [M, S]
  const bool* reverse;           // [M]
  CellOptions options;
  const float* peephole;  // [M, peepholes, H], if the call has them
  char* workspace;        // [Workspace::Bytes], aligned to 16; its contents do not matter
};

struct ForwardArrays {
  const float* from_x;         // [M, S, G]: x times the kernel, plus the bias
  const float* separate_bias;  // [M, Z - G]: that of the sums which only h feeds, if there are any
  const float* c;              // [M, B, H]
  const void* h;               // [M, B, H]
  void* y;                     // [M, S, H]
  float* final_c;              // [M, B, H]
  void* final_h;               // [M, B, H]
  Residuals saved;             // each with M in front, or null
};

struct BackwardArrays {
  const float* gates;     // [M, S, Z]
  const float* old_c;     // [M, S, H]
  const void* dy;         // [M, S, H]
  const float* final_dc;  // [M, B, H]
  const void* final_dh;   // [M, B, H]
  void* dsums;            // [M, S, Z]
  float* dc;              // [M, B, H]
  void* dh;               // [M, B, H]
};

// Both functions queue their work on `stream`, and neither allocates nor waits. They throw
// std::runtime_error if a launch fails. engine.h defines them, and the build compiles that once for
// each cell.
template <template <class> class Cell>
struct Engine {
  static void Launch(void* stream, const Device&, const Plan&, const Recurrence&,
                     const ForwardArrays&);
  static void Launch(void* stream, const Device&, const Plan&, const Recurrence&,
                     const BackwardArrays&);
};

}  // namespace jaxlstm::cuda
