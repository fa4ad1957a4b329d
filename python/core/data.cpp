// The sampler, metrics and batch norm.

#include <allstep/metrics.h>
#include <allstep/sampler.h>

#include "python/core/convert.h"
#include "runtime/nn/batch_norm.h"

namespace allstep::python {
namespace {

using namespace py::literals;
using MaybeTensor = const std::optional<at::Tensor>&;

void bind_sampler(py::module_& module) {
  py::class_<DistributedSampler, detail::Stateful>(module, "DistributedSampler")
      .def(py::init([](const Group& group, std::int64_t size, std::int64_t batch_size, bool shuffle,
                       std::uint64_t seed, bool drop_last, std::int64_t min_batch) {
             return DistributedSampler(group, size,
                                       {batch_size, shuffle, seed, drop_last, min_batch});
           }),
           "group"_a, "size"_a, py::kw_only(), "batch_size"_a = 1, "shuffle"_a = true, "seed"_a = 0,
           "drop_last"_a = false, "min_batch"_a = 1)
      .def("epoch", &DistributedSampler::epoch, "epoch"_a, "This rank's share of each batch.")
      .def("_next_pass",
           [](DistributedSampler& sampler) {
             std::vector<std::vector<std::size_t>> shares;
             sampler.reset();
             while (auto share = sampler.next(0)) shares.push_back(std::move(share->indices));
             return shares;
           })
      .def("seek", &DistributedSampler::seek, "steps"_a, "Leaves out the job's first batches.")
      .def_property_readonly("steps_per_epoch", &DistributedSampler::steps_per_epoch)
      .def_property_readonly("first_epoch", &DistributedSampler::first_epoch);
}

void bind_metrics(py::module_& module) {
  py::class_<Metrics::Mean>(module, "Mean")
      .def_readonly("value", &Metrics::Mean::value)
      .def_readonly("weight", &Metrics::Mean::weight)
      .def("__repr__", [](const Metrics::Mean& mean) {
        return py::str("Mean(value={}, weight={})").format(mean.value, mean.weight);
      });
  py::class_<Metrics, detail::Stateful>(module, "Metrics", "Weighted means over batches and ranks.")
      .def(py::init<Group>(), "group"_a)
      .def(
          "add",
          [](Metrics& metrics, const std::string& name,
             const std::variant<at::Tensor, double>& mean, double weight) {
            std::visit([&](const auto& value) { metrics.add(name, value, weight); }, mean);
          },
          "name"_a, "mean"_a, "weight"_a)
      .def(
          "compute",
          [](const Metrics& metrics) {
            return collective([&](const Call& call) { return metrics.compute(call); });
          },
          "Collective. Everything that any rank added since the last reset().")
      .def("reset", &Metrics::reset);
}

at::Tensor batch_norm(const Group& group, const at::Tensor& input, MaybeTensor weight,
                      MaybeTensor bias, MaybeTensor mean, MaybeTensor variance, double momentum,
                      double eps) {
  const at::Tensor none;
  return collective([&](const Call& call) {
    return detail::sync_batch_norm(group, input, weight.value_or(none), bias.value_or(none),
                                   mean.value_or(none), variance.value_or(none), momentum, eps,
                                   call);
  });
}

}  // namespace

void bind_data(py::module_& module) {
  bind_sampler(module);
  bind_metrics(module);
  module.def("sync_batch_norm", batch_norm);
}

}  // namespace allstep::python
