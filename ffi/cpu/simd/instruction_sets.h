// Chooses among the tables of kernels.h at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/simd/kernels.h"

namespace jaxlstm::simd {

// Those that were built and that this CPU runs, fastest first.
std::vector<std::string> SupportedInstructionSets();

// The fastest, unless UseInstructionSet has named another.
const Kernels& ActiveKernels();

// For tests, which build the kernels of a CPU that they lack. Not safe to call from two threads.
void AddInstructionSet(const Kernels* kernels);

// Throws std::invalid_argument if `name` is not supported.
void UseInstructionSet(const std::string& name);

}  // namespace jaxlstm::simd
