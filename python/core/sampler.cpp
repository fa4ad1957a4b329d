// The sampler, and the cursors that Python's iterators advance.

#include <allstep/sampler.h>

#include "python/core/convert.h"
#include "runtime/api/internal.h"

namespace allstep::python {
namespace {

using namespace py::literals;
using detail::Cursor;
using detail::CursorTracker;
using detail::EpochIterator;
using detail::EpochOrder;
/// A step may lock the partitioner while it waits for peers, and then wants the GIL to look for
/// signals.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_cursors(py::module_& module) {
  py::class_<Cursor>(module, "Cursor")
      .def_readonly("epoch", &Cursor::epoch)
      .def_readwrite("batch", &Cursor::batch)
      .def_readonly("at_end", &Cursor::at_end)
      .def_readwrite("checksum", &Cursor::checksum);
  py::class_<CursorTracker, std::shared_ptr<CursorTracker>>(module, "CursorTracker")
      .def(py::init([](const Group& group, bool follows_steps, bool checks_read_ahead,
                       bool has_seed, bool has_fixed_micro_batches) {
             CursorTracker::Options options{.follows_steps = follows_steps,
                                            .checks_read_ahead = checks_read_ahead,
                                            .has_fixed_micro_batches = has_fixed_micro_batches};
             if (!has_seed) {
               options.default_seed = collective([&](const Call& call) {
                 return detail::default_seed(group, /*decides_order=*/true, call);
               });
             }
             return detail::SamplersInUse::of(group.state()).add(options, nullptr, group.device());
           }),
           "group"_a, py::kw_only(), "follows_steps"_a, "checks_read_ahead"_a, "has_seed"_a,
           "has_fixed_micro_batches"_a = false)
      .def("default_seed", &CursorTracker::default_seed)
      .def("set_default_seed", &CursorTracker::set_default_seed)
      .def("set_epoch", &CursorTracker::set_epoch)
      .def("first_epoch", &CursorTracker::first_epoch)
      .def("start_of", &CursorTracker::start_of)
      .def("repeats_an_order", &CursorTracker::repeats_an_order)
      .def("track", &CursorTracker::track)
      .def("state", [](CursorTracker& tracker) { return from_value(tracker.state()); })
      .def("load_state", [](CursorTracker& tracker, const py::dict& state) {
        tracker.load_state(to_value(state));
      });
  py::class_<EpochIterator>(module, "EpochIterator")
      .def(py::init<std::shared_ptr<CursorTracker>>())
      .def("begin", &EpochIterator::begin)
      .def("begin_at", &EpochIterator::begin_at)
      .def_property("random_state", &EpochIterator::random_state, &EpochIterator::set_random_state)
      .def("begin_load", &EpochIterator::begin_load)
      .def("end_load", &EpochIterator::end_load)
      .def("advance_to", &EpochIterator::advance_to, "batch"_a, "at_end"_a,
           "checksum"_a = py::none())
      .def("end", &EpochIterator::end)
      .def("close", &EpochIterator::close)
      .def("has_used_up_epoch", &EpochIterator::has_used_up_epoch);
}

}  // namespace

void bind_sampler(py::module_& module) {
  bind_cursors(module);
  module.def("declare_checksums", [](const Group& group, const std::string& topic,
                                     const py::dict& checksums, const std::string& remedy) {
    detail::SharedSettings::of(group.state())
        .declare(topic, to_value(checksums).as<Dict>(), remedy,
                 detail::SharedSettings::Kind::SampleChecksums);
  });
  module.def("forget_checksums", [](const Group& group, const std::string& topic) {
    detail::SharedSettings::of(group.state()).forget(topic);
  });
  const py::class_<EpochOrder, std::shared_ptr<EpochOrder>> order_type(module, "EpochOrder");
  py::class_<DistributedSampler, detail::Stateful>(module, "DistributedSampler")
      .def(py::init([](const Group& group, std::int64_t size, std::int64_t batch_size, bool shuffle,
                       std::optional<std::uint64_t> seed, bool drop_last, std::int64_t min_batch,
                       const std::vector<double>& shares, const std::optional<at::Tensor>& costs,
                       bool balance, bool check_read_ahead, std::int64_t micro_batch_size) {
             const SamplerOptions options{batch_size,
                                          shuffle,
                                          seed,
                                          drop_last,
                                          min_batch,
                                          shares,
                                          costs.value_or(at::Tensor()),
                                          balance,
                                          check_read_ahead,
                                          micro_batch_size};
             return collective(
                 [&](const Call& call) { return DistributedSampler(group, size, options, call); });
           }),
           "group"_a, "size"_a, py::kw_only(), "batch_size"_a, "shuffle"_a, "seed"_a, "drop_last"_a,
           "min_batch"_a, "shares"_a, "costs"_a, "balance"_a, "check_read_ahead"_a,
           "micro_batch_size"_a)
      .def(
          "_list",
          [](const DistributedSampler& sampler, std::int64_t epoch) {
            return std::vector<DistributedSampler::Indices>(sampler.epoch(epoch));
          },
          WithoutGil())
      .def(
          "_order",
          [](const DistributedSampler& sampler, std::int64_t epoch) {
            return sampler.partitioner()->order(epoch);
          },
          WithoutGil())
      .def(
          "_share",
          [](const DistributedSampler& sampler, EpochOrder& order, std::int64_t batch) {
            return sampler.partitioner()->share(order, batch);
          },
          WithoutGil())
      .def("_state", [](const DistributedSampler& sampler) { return from_value(sampler.state()); })
      .def("_restore", [](DistributedSampler& sampler,
                          const py::dict& state) { sampler.restore(to_value(state)); })
      .def("seek", &DistributedSampler::seek, "steps"_a)
      .def("set_epoch", &DistributedSampler::set_epoch, "epoch"_a)
      .def_property_readonly("_tracker", &DistributedSampler::tracker)
      .def_property_readonly("steps_per_epoch", &DistributedSampler::steps_per_epoch)
      .def_property_readonly("shares", py::cpp_function(&DistributedSampler::shares, WithoutGil()))
      .def_property_readonly("first_epoch", &DistributedSampler::first_epoch);
}

}  // namespace allstep::python
