// A model of how long a recurrence takes, by which a kernel is chosen. It is not a measurement.
//
// It takes every card to be made of an H100's multiprocessors, each with its share of that card's
// bandwidths. Times are microseconds for one step of both passes. They leave out the large products
// around the recurrence, which are the same however it runs.
#pragma once

#include "cuda/recurrent/plan.h"

namespace jaxlstm::cuda::model {

double KernelTime(const Sizes& sizes, const Plan& plan, const Device& device);

// The time of the loop in plain JAX that runs a call when no kernel does.
double LeanLoopTime(const Sizes& sizes, const Device& device);

// How many times one pass launches the plan's kernel.
int64_t Launches(const Sizes& sizes, const Plan& plan);

// The cycles that a fast kernel spends on one tile in one step, without waiting for other blocks.
int FastCycles(const Sizes& sizes, const Plan& plan, Pass pass);

}  // namespace jaxlstm::cuda::model
