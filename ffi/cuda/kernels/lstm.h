// The LSTM's recurrence on CUDA. The large products on either side of it are left to XLA.
//
// Arrays are in device memory, dense and row-major. No output overlaps another array. M is the
// number of models, S is as in core/lstm.h, and `void*` arrays have the type `sizes.type`.
#pragma once

#include "core/lstm.h"
#include "cuda/plan.h"

namespace jaxlstm::cuda {

struct Recurrence {
  Sizes sizes;
  int64_t steps;
  bool time_major;
  bool tf32;                     // whether f32 products may round their operands to TF32
  const void* recurrent_kernel;  // [M, H, 4H]
  const uint8_t* flags;          // [M, S]
  const bool* reverse;           // [M]
  CellOptions cell;
  const void* peephole;  // [M, 3H], if the cell has them
  char* workspace;       // [Workspace::Bytes], aligned to 16; its contents do not matter
};

struct ForwardArrays {
  const float* projected;  // [M, S, 4H]: x times the kernel, plus the bias
  const float* c;          // [M, B, H]
  const void* h;           // [M, B, H]
  void* y;                 // [M, S, H]
  float* final_c;          // [M, B, H]
  void* final_h;           // [M, B, H]
  LstmResiduals saved;     // each with M in front, or null
};

struct BackwardArrays {
  const float* gates;     // [M, S, 4H]
  const float* old_c;     // [M, S, H]
  const void* dy;         // [M, S, H]
  const float* final_dc;  // [M, B, H]
  const void* final_dh;   // [M, B, H]
  void* dz;               // [M, S, 4H]: the gradient of the gates' pre-activations
  float* dc;              // [M, B, H]
  void* dh;               // [M, B, H]
};

// Both queue their work on `stream`, and neither allocates nor waits. They throw
// std::runtime_error if a launch fails.
void Launch(void* stream, const Device&, const Plan&, const Recurrence&, const ForwardArrays&);
void Launch(void* stream, const Device&, const Plan&, const Recurrence&, const BackwardArrays&);

}  // namespace jaxlstm::cuda
