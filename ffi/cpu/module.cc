#include "xla/module.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cpu/simd/instruction_sets.h"
#include "cpu/simd/loop/plan.h"
#include "cpu/simd/loop/program.h"
#include "cpu/simd/prices.h"
#include "cpu/simd/rnn/forward.h"
#include "cpu/stream_binding.h"

NB_MODULE(_simd, module) {
  using namespace jaxlstm::simd;
  using namespace jaxlstm;
  ExportTargets(module, {Int8Targets(), LoopTargets(), RecurrenceTargets(), SoftmaxTargets(),
                         OutputLayerTargets(), VecmathTargets()});
  ExportStream(module);
  module.def("describe", [] { return std::string("instruction set ") + ActiveKernels().name; });
  module.def("instruction_set", [] { return ActiveKernels().name; });
  module.def("instruction_sets", SupportedInstructionSets);
  module.def("add_instruction_set",
             [](uintptr_t table) { AddInstructionSet(reinterpret_cast<const Kernels*>(table)); });
  module.def("loop_operations", [] {
    std::vector<std::string> names;
    for (const OperationInfo& operation : Operations()) names.push_back(operation.name);
    return names;
  });
  module.def("use_instruction_set", UseInstructionSet);
  // What Python's own choices depend on.
  module.def("is_short", IsShort);
  module.attr("tile_bytes") = kTileBytes;
  module.attr("most_tile_rows") = kMostTileRows;
  module.attr("cache_bytes") = prices::kCacheBytes;
}
