#include "xla/module.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cpu/simd/instruction_sets.h"

NB_MODULE(_simd, module) {
  using namespace jaxlstm::simd;
  using namespace jaxlstm;
  ExportTargets(module, {Int8Targets(), RecurrenceTargets(), SoftmaxTargets(), OutputLayerTargets(),
                         VecmathTargets()});
  module.def("describe", [] { return std::string("instruction set ") + ActiveKernels().name; });
  module.def("instruction_set", [] { return ActiveKernels().name; });
  module.def("instruction_sets", SupportedInstructionSets);
  module.def("add_instruction_set",
             [](uintptr_t table) { AddInstructionSet(reinterpret_cast<const Kernels*>(table)); });
  module.def("use_instruction_set", UseInstructionSet);
}
