// Micro-batches: what cuts them, and the loops that run them.

#include <allstep/metrics.h>
#include <allstep/replica.h>

#include "python/core/convert.h"
#include "runtime/api/internal.h"

namespace allstep::python {
namespace {

using detail::MicroBatcher;
using detail::SampleRange;
using Ranges = std::vector<std::pair<std::int64_t, std::int64_t>>;
/// Pairs of a tensor and its weight, either of which may be missing.
using Weighted = std::pair<std::optional<at::Tensor>, std::optional<double>>;
using Names = std::optional<std::vector<std::string>>;

std::vector<SampleRange> to_ranges(const Ranges& pairs) {
  std::vector<SampleRange> ranges;
  for (const auto& [begin, end] : pairs) ranges.push_back({begin, end});
  return ranges;
}

detail::MicroBatch to_micro_batch(const std::vector<Weighted>& losses, const Names& names) {
  detail::MicroBatch micro_batch{.is_named = names.has_value()};
  for (const auto& [loss, weight] : losses) {
    const std::int64_t place = std::ssize(micro_batch.losses);
    micro_batch.losses.push_back(
        {loss.value_or(at::Tensor()), weight, names ? detail::label_of(names->at(place)) : place});
  }
  return micro_batch;
}

/// Autograd leaves an exception from Python in the thread's state, where a retry would meet it.
void take_python_error() {
  const py::gil_scoped_acquire held;
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
}

at::Tensor run_forward_backward(Replica& replica, const Ranges& ranges, MicroBatcher* batcher,
                                const std::vector<std::int64_t>& keys,
                                const py::function& compute) {
  const auto losses_of = [&](SampleRange samples, std::optional<std::uint64_t> seed) {
    const py::gil_scoped_acquire held;
    const auto [losses, names] =
        compute(samples.begin, samples.end, seed).cast<std::pair<std::vector<Weighted>, Names>>();
    return to_micro_batch(losses, names);
  };
  const detail::Workload work{.ranges = to_ranges(ranges),
                              .batcher = batcher,
                              .compute = losses_of,
                              .key = [&](std::int64_t sample) { return keys.at(sample); },
                              .on_failure = take_python_error};
  return collective([&](const Call& call) {
    detail::forward_backward(*replica.state(), work, call);
    return detail::global_loss(*replica.state(), call);
  });
}

void add_share(Metrics& metrics, const Group& group, const Ranges& ranges, MicroBatcher* batcher,
               const py::function& measure) {
  const Call call = caller();
  const auto add = [&](SampleRange samples) {
    Figures figures;
    for (const auto& [name, given] :
         measure(samples.begin, samples.end).cast<std::map<std::string, Weighted>>()) {
      figures.emplace(name, given.first.value_or(at::Tensor())).first->second.weight = given.second;
    }
    detail::add_figures(metrics, figures, call);
  };
  detail::for_each_micro_batch(group, to_ranges(ranges), batcher, add, call);
}

void bind_micro_batcher(py::module_& module) {
  module.attr("AUTO_MICRO_BATCH_SIZE") = kAutoMicroBatchSize;
  py::class_<MicroBatcher>(module, "MicroBatcher")
      .def(py::init<std::int64_t, std::int64_t>())
      .def("cut",
           [](const MicroBatcher& batcher, std::int64_t samples) {
             Ranges pairs;
             for (const auto& [begin, end] : batcher.cut({0, samples})) {
               pairs.emplace_back(begin, end);
             }
             return pairs;
           })
      .def("warn_of_idle_ranks", &MicroBatcher::warn_of_idle_ranks)
      .def_property_readonly("is_fixed", &MicroBatcher::is_fixed)
      // For a loader's workers that are not forked.
      .def(py::pickle(
          [](const MicroBatcher& batcher) {
            return std::array{batcher.micro_batch_size(), batcher.least(), batcher.limit()};
          },
          [](const std::array<std::int64_t, 3>& state) {
            auto batcher = std::make_unique<MicroBatcher>(state[0], state[1]);
            batcher->set_limit(state[2]);
            return batcher;
          }));
}

}  // namespace

void bind_micro_batches(py::module_& module) {
  bind_micro_batcher(module);
  module.def("forward_backward", run_forward_backward);
  module.def("backward_several", [](Replica& replica, const std::vector<Weighted>& losses,
                                    const Names& names, bool retain_graph) {
    detail::MicroBatch micro_batch = to_micro_batch(losses, names);
    micro_batch.retain_graph = retain_graph;
    collective([&](const Call& call) { replica.state()->backward(micro_batch, call); });
  });
  module.def("add_share", add_share);
}

}  // namespace allstep::python
