// Chooses among the builds of kernels.cc at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/simd/kernels.h"

namespace jaxlstm::simd {

// Those that were built and that this CPU runs, fastest first.
std::vector<std::string> SupportedInstructionSets();

// The fastest, unless UseInstructionSet has named another.
const Kernels& ActiveKernels();

// Throws std::invalid_argument if `name` is not supported.
void UseInstructionSet(const std::string& name);

}  // namespace jaxlstm::simd
