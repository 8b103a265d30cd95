// The record of launches, from which a test can tell which kernel ran.
#include <cxxabi.h>

#include <cstdlib>
#include <fstream>

#include "cuda/kernels/device.h"

namespace jaxlstm::cuda {

// A line holds the threads of a block, the blocks of a cluster and the kernel's argument type.
void LogLaunch(const std::type_info& argument, const Grid& grid) {
  const char* const path = std::getenv("EMULATOR_LOG");
  if (!path) return;
  char* const name = abi::__cxa_demangle(argument.name(), nullptr, nullptr, nullptr);
  std::ofstream(path, std::ios::app) << grid.threads << ' ' << grid.cluster << ' ' << name << '\n';
  std::free(name);
}

}  // namespace jaxlstm::cuda
