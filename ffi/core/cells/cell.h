// What a cell has to say about itself, so that the CPU and CUDA engines can run it.
//
// An engine multiplies x by the kernel and h by the recurrent kernel. Both have a block of H
// columns for each gate. A gate's *sum* is its two products and its bias. The last few gates may be
// *separate*: the product of h then has a sum and a bias of its own, after those of all the gates.
//
// The cell turns a unit's sums and its old memory, c, into its new c and its output, h. The engine
// keeps c in float32 and never multiplies it by a matrix. It rounds h to the call's type.
//
// A cell is a class template that derives from CellBase, and has these members:
//
//   kName      The targets are named jaxlstm_<implementation>_<kName>_<pass>.
//   kGates     The number of gates.
//   Step       A CellStep of the right sizes.
//   Forward    (const Step&, squashed) -> CellState: the new c and h.
//   Backward   (const Step&, squashed, CellState d) -> Step: from the cotangents of the new c and
//              h, those of the sums as they were before Activate, of the old c and of any
//              peepholes.
//
// Its parameter, `Math`, has a type V, which is a float on CUDA and a vector of them on the CPU. It
// has the functions All, Abs, Exp, Sigmoid, Tanh, Log1p and Expm1OfNegative, and Apply(activation,
// x), which is Evaluate<Math> without inlining.
#pragma once

#include "core/cells/activations.h"

namespace jaxlstm {

// What a call may vary. Only the general cells read it.
struct CellOptions {
  bool peepholes;  // if not, those of the Step are 0
  float clip;      // infinite if there is none
  Activation gate, candidate, output;
};

// All that one unit reads in one step.
template <class Math, int kSums, int kPeepholes = 0>
struct CellStep {
  typename Math::V gates[kSums];  // the sums, and then whatever Activate has made of them
  typename Math::V old_c;
  typename Math::V peepholes[kPeepholes ? kPeepholes : 1] = {};
};

template <class Math>
struct CellState {
  typename Math::V c, h;
};

// What Forward and Backward get as `squashed`, in a cell that has no Squash of its own.
struct Nothing {};

// What a cell may leave out.
struct CellBase {
  static constexpr int kSeparateGates = 0;
  static constexpr int kPeepholes = 0;  // weights of which each unit has its own

  // The gate that scales the old c, in a cell whose saved gates are otherwise good enough in the
  // call's type. CUDA then keeps only this one in float32, since .999 is 1 in bfloat16, and builds
  // its fast kernels for the cell.
  static constexpr int kMemoryGate = -1;

  // Replaces the sums with what the forward pass saves, so that the backward pass need not redo it.
  template <class Step>
  JAXLSTM_CELL void Activate(Step&) const {}

  // A slow function of the activated gates that both passes need. It has to wait for those gates,
  // so the CPU computes it in a loop of its own, for several vectors at a time.
  template <class Step>
  JAXLSTM_CELL Nothing Squash(const Step&) const {
    return {};
  }

  const CellOptions& options;
};

template <class Cell>
constexpr int kSums = Cell::kGates + Cell::kSeparateGates;

// The sum that a gate's product of h goes to.
template <class Cell>
JAXLSTM_CELL int RecurrentSum(int gate) {
  return gate < Cell::kGates - Cell::kSeparateGates ? gate : gate + Cell::kSeparateGates;
}

}  // namespace jaxlstm
