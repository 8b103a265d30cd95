// An output layer's product, cross-entropy and gradients, one cache-sized tile at a time.
//
// Live rows are taken in *chunks*, and classes in *tiles*. A chunk takes two sweeps over the tiles,
// since no gradient is known before a row's whole sum is:
//
//   1. The logits of a tile are formed, and join each row's log-sum-exp.
//   2. A tile's logits become their gradient, which goes into two products before it leaves the
//      cache: those for the kernel and for x.
//
// The kernel is packed a tile at a time, so no copy of it is ever whole. Each thread's share of the
// work is fixed, and shares are added in order, so every run gives the same bits.
#pragma once

#include <vector>

#include "core/output_layer.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/team.h"

namespace jaxlstm::simd {

// The calls have the same sizes and options.
void RunOutputLayers(const Kernels& kernels, const ThreadPool& pool,
                     const std::vector<OutputLayer>& calls);

}  // namespace jaxlstm::simd
