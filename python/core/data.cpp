// The sampler, metrics, batch norm and buffers.

#include <allstep/metrics.h>
#include <allstep/sampler.h>

#include "python/core/convert.h"
#include "runtime/comm/comm.h"
#include "runtime/data/progress.h"
#include "runtime/nn/batch_norm.h"
#include "runtime/objects/shared_settings.h"
#include "runtime/replica/buffer_sync.h"

namespace allstep::python {
namespace {

using namespace py::literals;
using MaybeTensor = const std::optional<at::Tensor>&;
/// A step may keep the dealer while it waits for peers, and then wants the GIL to look for signals.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_sampler(py::module_& module) {
  py::class_<DistributedSampler, detail::Stateful>(module, "DistributedSampler")
      .def(py::init([](const Group& group, std::int64_t size, std::int64_t batch_size, bool shuffle,
                       std::uint64_t seed, bool drop_last, std::int64_t min_batch,
                       const std::vector<double>& shares, MaybeTensor costs, bool balance) {
             return DistributedSampler(group, size,
                                       {batch_size, shuffle, seed, drop_last, min_batch, shares,
                                        costs.value_or(at::Tensor()), balance});
           }),
           "group"_a, "size"_a, py::kw_only(), "batch_size"_a, "shuffle"_a, "seed"_a, "drop_last"_a,
           "min_batch"_a, "shares"_a, "costs"_a, "balance"_a)
      .def("epoch", &DistributedSampler::epoch, "epoch"_a, WithoutGil(),
           "This rank's share of each batch.")
      .def("seek", &DistributedSampler::seek, "steps"_a, "Leaves out the job's first batches.")
      .def("set_epoch", &DistributedSampler::set_epoch, "epoch"_a,
           "Chooses the epoch of the next pass, from which later ones count on.")
      .def("_next_position",
           [](const DistributedSampler& sampler) { return sampler.progress()->next_position(); })
      .def_property_readonly("steps_per_epoch", &DistributedSampler::steps_per_epoch)
      .def_property_readonly("shares", py::cpp_function(&DistributedSampler::shares, WithoutGil()))
      .def_property_readonly("first_epoch", &DistributedSampler::first_epoch);
  py::class_<detail::Reading>(module, "Reading")
      .def(py::init([](const DistributedSampler& sampler) {
        return std::make_unique<detail::Reading>(sampler.progress(), detail::Pass::Kind::Delivered);
      }))
      .def(
          "begin",
          [](detail::Reading& reading, const DistributedSampler& sampler, bool restored) {
            const detail::Pass& pass = reading.begin(restored);
            return std::pair(pass.epoch * sampler.steps_per_epoch() + pass.first, pass.length);
          },
          WithoutGil())
      .def("share", &detail::Reading::share, WithoutGil())
      .def("take", &detail::Reading::take)
      .def("end", &detail::Reading::end);
}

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
  py::class_<Metrics, detail::Stateful>(module, "Metrics", "Weighted means over batches and ranks.")
      .def(py::init<Group>(), "group"_a)
      .def("_add",
           [](Metrics& metrics, const std::string& name,
              const std::variant<at::Tensor, double>& mean, double weight) {
             std::visit([&](const auto& value) { metrics.add(name, value, weight); }, mean);
           })
      .def(
          "compute",
          [](const Metrics& metrics) {
            return collective([&](const Call& call) { return metrics.compute(call); });
          },
          "Collective. Everything that any rank added since the last reset().")
      .def("reset", &Metrics::reset);
}

at::Tensor batch_norm(const Group& group, const std::string& name, const at::Tensor& input,
                      MaybeTensor weight, MaybeTensor bias, MaybeTensor mean, MaybeTensor variance,
                      MaybeTensor batches, std::optional<double> momentum, double eps) {
  const at::Tensor none;
  const detail::NormLayer layer{name,
                                weight.value_or(none),
                                bias.value_or(none),
                                mean.value_or(none),
                                variance.value_or(none),
                                momentum,
                                batches.value_or(none),
                                eps};
  return collective(
      [&](const Call& call) { return detail::sync_batch_norm(group, input, layer, call); });
}

}  // namespace

void bind_data(py::module_& module) {
  bind_sampler(module);
  bind_metrics(module);
  module.def("declare_setting", [](const Group& group, const std::string& topic,
                                   const py::dict& values, const std::string& remedy) {
    detail::SharedSettings::of(group.state()).declare(topic, to_value(values).as<Dict>(), remedy);
  });
  module.def("forget_setting", [](const Group& group, const std::string& topic) {
    detail::SharedSettings::of(group.state()).forget(topic);
  });
  module.def("sync_batch_norm", batch_norm);
  module.def("name_new_layer", detail::name_new_layer);
  module.def("name_layer_of_replica", detail::name_layer_of_replica);
  module.def("broadcast_matching", [](const Group& group, const NamedTensors& buffers) {
    collective([&](const Call& call) { detail::broadcast_matching(group, buffers, call); },
               "constant buffers");
  });
}

}  // namespace allstep::python
