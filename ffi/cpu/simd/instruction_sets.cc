#include "cpu/simd/instruction_sets.h"

#include <atomic>
#include <stdexcept>

namespace jaxlstm::simd {
namespace {

std::vector<const Kernels*> Detect() {
  std::vector<const Kernels*> supported;
#if defined(__x86_64__)
  // These also check that the operating system saves the registers. Every CPU with AVX2 and FMA
  // has F16C, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    const bool has_vnni = __builtin_cpu_supports("avx512vnni");
    if (has_vnni) supported.push_back(&avx512::kVnniKernels);
    // The dot products double the peak of a Zen 4. That is not known of Intel's cores, so there
    // they come second.
    if (has_vnni && __builtin_cpu_supports("avx512bf16")) {
      supported.insert(__builtin_cpu_is("amd") ? supported.begin() : supported.end(),
                       &avx512::kBf16Kernels);
    }
    supported.push_back(&avx512::kKernels);
  }
  if (has_avx2) supported.push_back(&avx2::kKernels);
#endif
  supported.push_back(&baseline::kKernels);
  return supported;
}

std::vector<const Kernels*>& Supported() {
  static std::vector<const Kernels*> supported = Detect();
  return supported;
}

std::atomic<const Kernels*>& Active() {
  static std::atomic<const Kernels*> active{Supported().front()};
  return active;
}

}  // namespace

std::vector<std::string> SupportedInstructionSets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : Supported()) names.push_back(kernels->name);
  return names;
}

const Kernels& ActiveKernels() { return *Active().load(); }

void AddInstructionSet(const Kernels* kernels) { Supported().push_back(kernels); }

void UseInstructionSet(const std::string& name) {
  for (const Kernels* kernels : Supported()) {
    if (name == kernels->name) return Active().store(kernels);
  }
  throw std::invalid_argument("this CPU does not support the instruction set " + name);
}

}  // namespace jaxlstm::simd
