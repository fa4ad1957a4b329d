// Metrics and buffers.

#include <allstep/metrics.h>

#include "python/core/convert.h"
#include "runtime/api/internal.h"

namespace allstep::python {
namespace {

using namespace py::literals;
using MaybeTensor = const std::optional<at::Tensor>&;

void bind_metrics(py::module_& module) {
  py::class_<Metrics::Mean>(module, "Mean")
      .def_readonly("value", &Metrics::Mean::value)
      .def_readonly("weight", &Metrics::Mean::weight)
      .def("__float__", [](const Metrics::Mean& mean) { return mean.value; })
      .def("__format__",
           [](const py::object& mean, const py::str& spec) -> py::object {
             return mean.attr("value").attr("__format__")(spec);
           })
      .def("__str__", [](const Metrics::Mean& mean) { return py::str(py::float_(mean.value)); })
      .def("__repr__", [](const Metrics::Mean& mean) {
        return py::str("Mean(value={}, weight={})").format(mean.value, mean.weight);
      });
  py::class_<Metrics, detail::Stateful>(module, "Metrics")
      .def(py::init<Group>(), "group"_a)
      .def("_add",
           [](Metrics& metrics, const std::string& name,
              const std::variant<at::Tensor, double>& mean, double weight) {
             std::visit([&](const auto& value) { metrics.add(name, value, weight); }, mean);
           })
      .def("compute",
           [](const Metrics& metrics) {
             return collective([&](const Call& call) { return metrics.compute(call); });
           })
      .def("reset", &Metrics::reset);
}

}  // namespace

void bind_data(py::module_& module) {
  bind_metrics(module);
  bind_micro_batches(module);
  module.def("broadcast_matching", [](const Group& group, const NamedTensors& buffers) {
    collective([&](const Call& call) { detail::broadcast_matching(group, buffers, call); },
               "constant buffers");
  });
}

}  // namespace allstep::python
