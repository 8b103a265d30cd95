// The recurrence of any cell on CUDA. The large products on either side of it are left to XLA.
//
// Arrays are in device memory, dense and row-major. No output overlaps another array. M is the
// number of models. S, G and Z are as in core/recurrence.h, and `void*` arrays have the type
// `sizes.type`.
#pragma once

#include "core/recurrence.h"
#include "cuda/recurrent/plan.h"

namespace jaxlstm::cuda {

struct Recurrence {
  Sizes sizes;
  bool time_major;
  bool tf32;                     // whether f32 products may round their operands to TF32
  const void* recurrent_kernel;  // [M, H, G]
  const uint8_t* flags;          // [M, S]
  const bool* reverse;           // [M]
  CellOptions options;
  const float* peephole;  // [M, peepholes, H], if the call has them
  char* workspace;        // [Workspace::Bytes], aligned to 16; its contents do not matter
};

constexpr int kMostSums = 8;

// The types of the arrays that go between our calls and XLA's products, or from pass to pass.
struct StoredTypes {
  constexpr StoredTypes(Type type, int cell_memory_gate)
      : from_x(cell_memory_gate < 0 ? Type::kF32 : type),
        // c has no bound, so float16 has too little range for it.
        old_c(from_x == Type::kBF16 ? Type::kBF16 : Type::kF32),
        memory_gate(cell_memory_gate) {}

  constexpr Type Gate(int sum) const { return sum == memory_gate ? Type::kF32 : from_x; }

  Type from_x, old_c;
  int memory_gate;
};

// What the backward pass needs of each step, in StoredTypes. It is zero at skipped steps.
struct Saved {
  void* gates[kMostSums];  // [M, S, H] for each sum, as the cell's Activate left them
  void* old_c;             // [M, S, H]; null if nothing is to be saved
};

struct ForwardArrays {
  const float* bias;   // [M, Z]
  const void* from_x;  // [M, S, G], in StoredTypes: x times the kernel
  const float* c;      // [M, B, H]
  const void* h;       // [M, B, H]
  void* y;             // [M, S, H]
  float* final_c;      // [M, B, H]
  void* final_h;       // [M, B, H]
  Saved saved;
};

struct BackwardArrays {
  Saved saved;            // read only
  const void* dy;         // [M, S, H]
  const float* final_dc;  // [M, B, H]
  const void* final_dh;   // [M, B, H]
  void* d_from_x;         // [M, S, G]: the cotangent of x times the kernel
  void* d_from_h;         // [M, S, G]: that of h's product, if the cell has separate gates
  float* row_dbias;       // [M, B, Z]: each row's part of the bias's gradient
  float* dc;              // [M, B, H]
  void* dh;               // [M, B, H]
};

// These functions queue their work on `stream`, and neither allocate nor wait. They throw
// std::runtime_error if a launch fails. The build compiles each engine once for each cell.
template <template <class> class Cell, class Arrays>
void LaunchGeneral(void* stream, const Device&, const Plan&, const Recurrence&, const Arrays&);

template <template <class> class Cell, class Arrays>
void LaunchFast(void* stream, const Device&, const Plan&, const Recurrence&, const Arrays&);

}  // namespace jaxlstm::cuda
