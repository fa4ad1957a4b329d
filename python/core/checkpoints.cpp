#include <allstep/checkpoints.h>
#include <allstep/stop_signal.h>

#include "python/core/convert.h"

namespace allstep::python {
namespace {

using namespace py::literals;

struct BoundCheckpoints : Checkpoints {
  using Checkpoints::Checkpoints;
  using Checkpoints::finish_writing;
  using Checkpoints::track_value;
};

struct PerSample {
  at::Tensor value;
};

/// Handles the signals from its construction to the end of its `with` block.
struct StopBlock {
  std::unique_ptr<StopSignal> signal;
};

detail::TrackedValue::Taken take_from(const py::object& tracked) {
  const py::gil_scoped_acquire held;
  try {
    const py::tuple taken = tracked.attr("take")();
    const Value state = to_value(taken[0]);
    const auto part = [&](int index) {
      return taken[index].is(taken[0]) ? state : to_value(taken[index]);
    };
    return {state, part(1), part(2)};
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const bool ours = error.matches(py::module_::import("allstep._core").attr("Error"));
    throw Error(ours ? py::str(error.value()).cast<std::string>() : error.what());
  } catch (const py::builtin_exception& error) {
    throw Error(error.what());
  }
}

void track_python_value(BoundCheckpoints& checkpoints, const std::string& name,
                        const py::object& tracked, bool regroups, bool per_rank, bool optional) {
  const auto calling = [tracked](const char* method, const Value& saved) {
    const py::gil_scoped_acquire held;
    tracked.attr(method)(from_value(saved));
  };
  detail::TrackedValue value{.take = [tracked] { return take_from(tracked); },
                             .restore = [calling](const Value& saved) { calling("load", saved); },
                             .per_rank = per_rank,
                             .optional = optional};
  if (regroups) {
    value.restore_from_all = [calling](const std::vector<Value>& all) {
      calling("load_from_all", List(all.begin(), all.end()));
    };
  }
  checkpoints.track_value(name, std::move(value));
}

std::unique_ptr<PerSample> track_per_sample(BoundCheckpoints& checkpoints, const std::string& name,
                                            std::int64_t dim) {
  auto state = std::make_unique<PerSample>();
  checkpoints.track_per_sample(name, state->value, dim);
  return state;
}

auto without_arguments(void (Checkpoints::*method)(const Call&)) {
  return [method](BoundCheckpoints& checkpoints) {
    collective([&](const Call& call) { (checkpoints.*method)(call); });
  };
}

}  // namespace

void bind_checkpoints(py::module_& module) {
  py::class_<PerSample>(module, "PerSample",
                        "Holds state with an entry for each sample of a share.")
      .def_property(
          "value", [](const PerSample& state) { return state.value; },
          [](PerSample& state, const std::optional<at::Tensor>& value) {
            state.value = value.value_or(at::Tensor());
          });
  py::class_<BoundCheckpoints>(module, "Checkpoints")
      .def(py::init([](const Group& group, const std::filesystem::path& directory, int keep) {
             return collective([&](const Call& call) {
               return std::make_unique<BoundCheckpoints>(group, CheckpointOptions{directory, keep},
                                                         call);
             });
           }),
           "group"_a, "directory"_a, py::kw_only(), "keep"_a = 3)
      .def("_track_object",
           py::overload_cast<const std::string&, detail::Stateful&>(&Checkpoints::track))
      .def("_finish_writing", [](BoundCheckpoints& checkpoints) { checkpoints.finish_writing(); })
      .def("_track_value", track_python_value)
      .def("track_per_sample", track_per_sample, "name"_a, "dim"_a, py::keep_alive<1, 0>(),
           "Keep such state in the result's `value`. It is split anew when the job resumes.")
      .def(
          "resume",
          [](BoundCheckpoints& checkpoints) {
            return collective([&](const Call& call) { return checkpoints.resume(call); });
          },
          "Collective. Restores the latest sound checkpoint and returns its step, or None.")
      .def("_save",
           [](BoundCheckpoints& checkpoints, std::int64_t step, std::optional<double> score) {
             collective([&](const Call& call) { checkpoints.save(step, score, call); });
           })
      .def("wait", without_arguments(&Checkpoints::wait),
           "Collective. Until the last save is on disk.")
      .def("clear", without_arguments(&Checkpoints::clear), "Collective. Deletes the checkpoints.")
      .def_property_readonly("best", &Checkpoints::best);
  module.def(
      "read_checkpoint",
      [](const std::filesystem::path& folder, const std::string& name) {
        return py::dict(py::cast(read_checkpoint(folder, name)));
      },
      "folder"_a, "name"_a, "The tensors tracked as `name`: for a replica, its state dict.");

  py::class_<StopBlock>(module, "StopSignal",
                        "Makes SIGTERM, SIGINT and SIGUSR1 ask the job to stop.")
      .def(py::init(
               [](const Group& group) { return StopBlock{std::make_unique<StopSignal>(group)}; }),
           "group"_a)
      .def(
          "requested",
          [](const StopBlock& block) {
            if (!block.signal) throw Error("the StopSignal's `with` block has ended");
            return collective([&](const Call& call) { return block.signal->requested(call); });
          },
          "Collective. Whether any rank has had such a signal.")
      .def("__enter__", [](const py::object& self) { return self; })
      .def("__exit__", [](StopBlock& block, const py::args& /*details*/) { block.signal.reset(); });
}

}  // namespace allstep::python
