// One LSTM call as the kernels see it. Arrays are dense and row-major, no output overlaps another
// array, and all of them outlive the call. `void*` arrays have the type `LstmShape::type`.
#pragma once

#include <cstdint>

#include "core/cell.h"
#include "core/types.h"

namespace jaxlstm {

// The bits of `LstmInputs::flags`, as in jaxlstm/_lstm/types.py.
constexpr uint8_t kLive = 1;   // the step runs; otherwise its outputs are 0 and the carry is kept
constexpr uint8_t kReset = 2;  // the carry is zeroed on reaching the step, whether it runs or not

// Which gradients the backward pass writes, besides those of the carry. The others are null.
struct WantedGradients {
  bool x = true, kernel = true, recurrent_kernel = true, vectors = true;
};

struct LstmShape {
  int64_t steps;    // T
  int64_t batch;    // B
  int64_t inputs;   // D
  int64_t units;    // H
  bool time_major;  // below, S stands for [T, B] if so, and for [B, T] if not
  Type type;
  CellOptions cell;
  WantedGradients wanted{};

  // The length of `LstmWeights::vectors`.
  constexpr int64_t vectors() const { return (kGates + cell.peepholes * kPeepholes) * units; }

  // The index in S of one row's step.
  constexpr int64_t Position(int64_t row, int64_t t) const {
    return time_major ? t * batch + row : row * steps + t;
  }
};

struct LstmWeights {
  const void* kernel;            // [D, 4H]
  const void* recurrent_kernel;  // [H, 4H]
  const void* vectors;           // [4H] or [7H]: the bias and then any peepholes

  bool operator==(const LstmWeights& other) const {
    return kernel == other.kernel && recurrent_kernel == other.recurrent_kernel &&
           vectors == other.vectors;
  }
};

struct LstmInputs {
  const void* x;  // [S, D]
  LstmWeights weights;
  const float* c;        // [B, H]
  const void* h;         // [B, H]
  const uint8_t* flags;  // [S]
  const bool* reverse;   // []: whether t runs from T - 1 down
};

// What the backward pass needs of each step, besides y; zero at skipped steps. The new c is not
// here, because it follows from these in one multiply-add. Both null when nothing is saved.
struct LstmResiduals {
  float* gates;  // [S, 4H]: activated in the standard cell, and the z of GeneralCell in others
  float* c;      // [S, H], as the step read it
};

struct LstmForward {
  LstmInputs in;
  void* y;   // [S, H]
  float* c;  // [B, H]
  void* h;   // [B, H]
  LstmResiduals saved;
};

// Calls that have the same weights may share these, which then get the sum over those calls.
struct LstmWeightGradients {
  float* kernel;            // [D, 4H]
  float* recurrent_kernel;  // [H, 4H]
  float* vectors;           // [4H] or [7H]
};

struct LstmBackward {
  LstmInputs in;
  LstmResiduals saved;    // read only
  const void* y;          // [S, H]; null if nothing was saved
  const void* dy;         // [S, H]
  const float* final_dc;  // [B, H]
  const void* final_dh;   // [B, H]
  void* dx;               // [S, D]
  LstmWeightGradients dw;
  float* dc;  // [B, H]
  void* dh;   // [B, H]
};

}  // namespace jaxlstm
