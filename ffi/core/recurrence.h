// One call of a recurrent layer, with any cell, as the kernels see it.
//
// Arrays are dense and row-major, no output overlaps another array, and all of them outlive the
// call. `void*` arrays have the type `RecurrenceShape::type`. In their shapes, G is the cell's
// gates times H, and Z is its sums times H. cells/cell.h says what those are.
#pragma once

#include <cstdint>
#include <optional>

#include "core/cells/all.h"
#include "core/types.h"

namespace jaxlstm {

// The bits of `RecurrenceInputs::flags`, as in jaxlstm/_recurrence/types.py.
constexpr uint8_t kLive = 1;   // the step runs; otherwise its outputs are 0 and the carry is kept
constexpr uint8_t kReset = 2;  // the carry is zeroed on reaching the step, whether it runs or not

struct RecurrenceShape {
  int cell;  // its index in AllCells
  CellOptions options;
  Type type;
  int64_t steps;    // T
  int64_t batch;    // B
  int64_t inputs;   // D
  int64_t units;    // H
  int64_t outputs;  // P, the width of h, which is H unless it is projected
  bool projected;
  bool time_major;                // below, S stands for [T, B] if so, and for [B, T] if not
  bool quantized = false;         // whether the matrices are int8, which is for inference only
  bool float_kernel = false;      // whether the kernel of such a call is floats all the same
  Type matrix_type = Type::kF32;  // in float32 inference, matrices of floats may have 16 bits

  constexpr bool HasInt8Kernel() const { return quantized && !float_kernel; }
  constexpr Type MatrixType() const { return type == Type::kF32 ? matrix_type : type; }
  constexpr const CellKind& kind() const { return AllCells::kKinds[cell]; }
  constexpr int64_t gates() const { return kind().gates * units; }  // G
  constexpr int64_t sums() const { return kind().sums() * units; }  // Z
  constexpr int64_t peepholes() const { return options.peepholes ? kind().peepholes * units : 0; }

  // The index in S of one row's step.
  constexpr int64_t Position(int64_t row, int64_t t) const {
    return time_major ? t * batch + row : row * steps + t;
  }
};

struct Weights {
  const void* kernel;            // [D, G]
  const void* recurrent_kernel;  // [P, G]
  const float* bias;             // [Z]
  const float* peephole;         // [RecurrenceShape::peepholes], or null
  const void* projection;        // [H, P], or null
  // Of each column of those three, if it is int8. The two kernels have a group for each gate.
  const float *kernel_scales = nullptr, *recurrent_scales = nullptr, *projection_scales = nullptr;
};

struct RecurrenceInputs {
  const void* x;  // [S, D]
  Weights weights;
  const float* c;        // [B, H]
  const void* h;         // [B, P]
  const uint8_t* flags;  // [S], or null if every step is just live
  const bool* reverse;   // []: whether t runs from T - 1 down

  uint8_t FlagsAt(int64_t position) const { return flags ? flags[position] : kLive; }
};

// What the backward pass needs of each step, besides y; zero at skipped steps. The new c is not
// here, because it follows from these. Both are null when nothing is saved.
struct Residuals {
  float* gates;  // [S, Z], as the cell's Activate left them
  float* c;      // [S, H], as the step read it
};

// Tangents follow a recurrence of the same form, on the same matrices and flags. So a forward call
// that has one of these takes and gives tangents in the place of x, the bias, the peepholes, c, h
// and y, and saves nothing. Its x and its peepholes are null if they have no tangents.
struct Linearization {
  const void *x, *h, *y;  // those of the primal call
  const float* peephole;
  Residuals saved;                                        // read only
  const void *dkernel, *drecurrent_kernel, *dprojection;  // null if they are 0
};

struct RecurrenceForward {
  RecurrenceInputs in;
  void* y;   // [S, P], or null if only the final carry is wanted
  float* c;  // [B, H]
  void* h;   // [B, P]
  Residuals saved;
  std::optional<Linearization> linearization = {};
};

// Each has the shape of its weight, or is null if it is not wanted. Calls that have the same
// matrices may share the gradients of all of those, which then get the sum over those calls. Such
// calls may also share either of the other two.
struct WeightGradients {
  float *kernel, *recurrent_kernel, *bias, *peephole, *projection;
};

struct RecurrenceBackward {
  RecurrenceInputs in;
  Residuals saved;        // read only
  const void* y;          // [S, P]; null if nothing was saved
  const void* dy;         // [S, P]
  const float* final_dc;  // [B, H]
  const void* final_dh;   // [B, P]
  void* dx;               // [S, D], or null if it is not wanted
  WeightGradients dw;
  float* dc;  // [B, H]
  void* dh;   // [B, P], or null if it is not wanted
};

}  // namespace jaxlstm
