// The ops whose rows or elements are independent, divided evenly among threads. Their results do
// not depend on the number of threads.
#pragma once

#include "cpu/simd/rows/kernels.h"
#include "cpu/simd/team.h"

namespace jaxlstm::simd {

void Run(const RowKernels&, const ThreadPool&, const SoftmaxForward&);
void Run(const RowKernels&, const ThreadPool&, const SoftmaxBackward&);
void Run(const RowKernels&, const ThreadPool&, const CrossEntropyForward&);
void Run(const RowKernels&, const ThreadPool&, const CrossEntropyBackward&);
void Run(const RowKernels&, const ThreadPool&, const Elementwise&);

}  // namespace jaxlstm::simd
