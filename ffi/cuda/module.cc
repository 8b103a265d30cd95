#include "xla/module.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <iterator>

#include "cuda/devices.h"
#include "cuda/plan.h"

namespace nb = nanobind;
using namespace jaxlstm;
using namespace jaxlstm::cuda;

namespace {

// Plans depend on the width of the type alone.
Type TypeOf(int itemsize) { return itemsize == 4 ? Type::kF32 : Type::kBF16; }

}  // namespace

NB_MODULE(_cuda, module) {
  ExportTargets(module, {RecurrenceTargets(), SoftmaxTargets()});
  module.attr("kernels") =
      nb::cast(std::vector<std::string>(std::begin(kKernelNames), std::end(kKernelNames)));

  nb::class_<Device>(module, "Device")
      .def(nb::init<int, int, int, int, bool>(), nb::arg("capability"), nb::arg("multiprocessors"),
           nb::arg("shared_bytes"), nb::arg("cluster_blocks"), nb::arg("cooperative"))
      .def_ro("capability", &Device::capability);
  nb::class_<Cards>(module, "Cards")
      .def_ro("devices", &Cards::devices)
      .def_ro("error", &Cards::error)
      .def_ro("driver_too_old", &Cards::driver_too_old);
  nb::class_<Plan>(module, "Plan")
      .def_prop_ro("kernel", [](const Plan& p) { return kKernelNames[static_cast<int>(p.kernel)]; })
      .def_ro("blocks", &Plan::blocks)
      .def_ro("units", &Plan::units)
      .def_ro("rows", &Plan::rows);
  nb::class_<Workspace>(module, "Workspace")
      .def_ro("tile_rows", &Workspace::tile_rows)
      .def_ro("bytes_per_tile", &Workspace::bytes_per_tile)
      .def_ro("bytes_per_model", &Workspace::bytes_per_model);

  module.def("find_cards", FindCards);
  module.def("plan", [](int64_t models, int64_t batch, int64_t units, int gates, int itemsize,
                        const Device& device, int forced) {
    return Choose({models, batch, units, gates, TypeOf(itemsize)}, device, KernelAt(forced));
  });
  module.def("workspace", [](int64_t units, int gates, int itemsize, bool backward) {
    return Workspace(units, gates, TypeOf(itemsize), backward ? Pass::kBackward : Pass::kForward);
  });
}
