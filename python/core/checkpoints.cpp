#include <allstep/checkpoints.h>
#include <allstep/stop_signal.h>

#include "python/core/convert.h"

namespace allstep::python {
namespace {

using namespace py::literals;

struct BoundCheckpoints : Checkpoints {
  using Checkpoints::Checkpoints;
  using Checkpoints::finish_writing;
};

struct PerSample {
  at::Tensor value;
};

/// Handles the signals from its construction to the end of its `with` block.
struct StopBlock {
  std::unique_ptr<StopSignal> signal;
};

void track_value(BoundCheckpoints& checkpoints, const std::string& name, const py::function& save,
                 const py::function& restore) {
  checkpoints.track(
      name,
      [save] {
        const py::gil_scoped_acquire held;
        return to_value(save());
      },
      [restore](const Value& saved) {
        const py::gil_scoped_acquire held;
        restore(from_value(saved));
      });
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
      .def("_track_value", track_value)
      .def("track_per_sample", track_per_sample, "name"_a, "dim"_a, py::keep_alive<1, 0>(),
           "Keep such state in the result's `value`. It is split anew when the job resumes.")
      .def(
          "resume",
          [](BoundCheckpoints& checkpoints) {
            return collective([&](const Call& call) { return checkpoints.resume(call); });
          },
          "Collective. Restores the latest sound checkpoint and returns its step, or None.")
      .def(
          "save",
          [](BoundCheckpoints& checkpoints, std::int64_t step, std::optional<double> score) {
            collective([&](const Call& call) { checkpoints.save(step, score, call); });
          },
          "step"_a, "score"_a = py::none(),
          "Collective. Copies the state, and writes it in the background. Lower scores are better.")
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
