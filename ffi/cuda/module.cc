#include "xla/module.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cuda/devices.h"
#include "cuda/recurrent/model.h"
#include "cuda/recurrent/plan.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace jaxlstm;
using namespace jaxlstm::cuda;

namespace {

// Plans depend on the width of the type alone.
Type TypeOf(int itemsize) { return itemsize == 4 ? Type::kF32 : Type::kBF16; }

// A plan, with the call and the card that it is for, so that the model can be asked about it.
struct PlannedCall : Plan {
  Sizes sizes;
  Device device;
};

}  // namespace

NB_MODULE(_cuda, module) {
  ExportTargets(module, {RecurrenceTargets(), SoftmaxTargets()});
  module.attr("source_digest") = JAXLSTM_SOURCE_DIGEST;
  module.attr("kernels") =
      nb::cast(std::vector<std::string>(std::begin(kKernelNames), std::end(kKernelNames)));

  nb::class_<Device>(module, "Device")
      .def(
          "__init__",
          [](Device* self, int capability, int multiprocessors, int shared_bytes,
             int cluster_blocks, bool cooperative) {
            new (self) Device(WithNominalClusters(
                {capability, multiprocessors, shared_bytes, cluster_blocks, cooperative}));
          },
          "capability"_a, "multiprocessors"_a, "shared_bytes"_a, "cluster_blocks"_a,
          "cooperative"_a)
      .def_ro("capability", &Device::capability)
      .def_ro("multiprocessors", &Device::multiprocessors)
      .def_ro("shared_bytes", &Device::shared_bytes)
      .def_ro("cooperative", &Device::cooperative)
      .def_ro("clusters", &Device::clusters)
      .def_ro("cluster_error", &Device::cluster_error);
  nb::class_<Cards>(module, "Cards")
      .def_ro("devices", &Cards::devices)
      .def_ro("error", &Cards::error)
      .def_ro("driver_too_old", &Cards::driver_too_old);
  nb::class_<PlannedCall>(module, "Plan")
      .def_prop_ro("kernel",
                   [](const PlannedCall& p) { return kKernelNames[static_cast<int>(p.kernel)]; })
      .def_ro("blocks", &Plan::blocks)
      .def_ro("units", &Plan::units)
      .def_ro("rows", &Plan::rows)
      .def_ro("width", &Plan::width)
      .def_ro("groups", &Plan::groups)
      .def_prop_ro("launches", [](const PlannedCall& p) { return model::Launches(p.sizes, p); })
      .def_prop_ro("microseconds",
                   [](const PlannedCall& p) { return model::KernelTime(p.sizes, p, p.device); })
      .def_prop_ro("lean_loop_microseconds",
                   [](const PlannedCall& p) { return model::LeanLoopTime(p.sizes, p.device); })
      .def(
          "cycles",
          [](const PlannedCall& p, bool is_backward) {
            return model::FastCycles(p.sizes, p, is_backward ? Pass::kBackward : Pass::kForward);
          },
          "is_backward"_a);
  nb::class_<Workspace>(module, "Workspace")
      .def_ro("tile_rows", &Workspace::tile_rows)
      .def_ro("bytes_per_tile", &Workspace::bytes_per_tile)
      .def_ro("bytes_per_model", &Workspace::bytes_per_model)
      .def_ro("fixed_bytes", &Workspace::fixed_bytes);

  module.def("find_cards", FindCards);
  module.def("measure_card", MeasureCard, nb::call_guard<nb::gil_scoped_release>());
  module.def(
      "plan",
      [](int64_t models, int64_t batch, int64_t steps, int64_t units, int gates, int itemsize,
         bool may_be_fast, const Device& device, int forced,
         bool is_exact) -> std::optional<PlannedCall> {
        const Sizes sizes{models,           batch,       steps,   units, gates,
                          TypeOf(itemsize), may_be_fast, is_exact};
        const auto plan = Choose(sizes, device, KernelAt(forced));
        if (!plan) return {};
        return PlannedCall{*plan, sizes, device};
      },
      "models"_a, "batch"_a, "steps"_a, "units"_a, "gates"_a, "itemsize"_a, "may_be_fast"_a,
      "device"_a, "forced"_a = -1, "is_exact"_a = false);
  module.def(
      "workspace",
      [](int64_t units, int gates, int itemsize, bool may_be_fast, bool is_backward, int forced) {
        const Pass pass = is_backward ? Pass::kBackward : Pass::kForward;
        return Workspace(units, gates, TypeOf(itemsize), may_be_fast, pass, KernelAt(forced));
      },
      "units"_a, "gates"_a, "itemsize"_a, "may_be_fast"_a, "is_backward"_a, "forced"_a = -1);
}
