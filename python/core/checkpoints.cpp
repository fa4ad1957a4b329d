#include <allstep/checkpoints.h>
#include <allstep/stop_signal.h>

#include <algorithm>
#include <tuple>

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

/// From a list of allstep._checkpoint.dtensors.Shard.
std::vector<detail::TensorShard> shards_from(const py::handle& list) {
  using Numbers = std::vector<std::int64_t>;
  using Fields = std::tuple<std::string, at::Tensor, Numbers, Numbers, std::int64_t, at::Tensor>;
  std::vector<detail::TensorShard> shards;
  for (const auto& [key, elements, sizes, strides, begin, local] : list.cast<std::vector<Fields>>())
    shards.push_back({key, elements, {sizes, strides, begin}, local});
  return shards;
}

detail::TrackedValue::Taken take_from(const py::object& tracked) {
  const py::gil_scoped_acquire held;
  try {
    const py::tuple taken = tracked.attr("take")();
    const Value state = to_value(taken[0]);
    const auto part = [&](int index) {
      return taken[index].is(taken[0]) ? state : to_value(taken[index]);
    };
    return {state, part(1), part(2), shards_from(taken[3]), taken[4].cast<NamedTensors>()};
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const bool ours = error.matches(core_attribute("Error"));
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
  const auto keep = [tracked] {
    const py::gil_scoped_acquire held;
    return tracked.attr("keep")().cast<std::function<void()>>();
  };
  const auto open_shards = [tracked](const detail::StateSource& source, const Value& own) {
    const py::gil_scoped_acquire held;
    const auto read = [&source](const std::string& key, const std::vector<std::int64_t>& strides,
                                std::int64_t begin, std::int64_t count) {
      return source.slice(key, strides, begin, count).clone();
    };
    tracked.attr("open_shards")(py::cpp_function(read), from_value(own));
  };
  detail::TrackedValue value{.take = [tracked] { return take_from(tracked); },
                             .restore = [calling](const Value& saved) { calling("load", saved); },
                             .open_shards = open_shards,
                             .keep = keep,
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

/// The loop has ended with an exception that no change of the ranks explains, such as SystemExit.
struct LoopEnded {};

/// `attempt` gives None when it is done, the fields of a PeerError, or False for LoopEnded.
int run_attempts(BoundCheckpoints& checkpoints, const py::function& attempt) {
  const auto loop = [&] {
    const py::gil_scoped_acquire held;
    const py::object outcome = attempt();
    if (outcome.is_none()) return 0;
    if (!py::isinstance<py::tuple>(outcome)) throw LoopEnded();  // NOLINT(*-exception-baseclass)
    const auto [rank, message, cause] = outcome.cast<std::tuple<int, std::string, std::string>>();
    throw PeerError(
        rank, message,
        static_cast<PeerError::Cause>(std::ranges::find(kCauses, cause) - kCauses.begin()));
  };
  try {
    return collective([&](const Call& call) { return checkpoints.run(loop, call); });
  } catch (const LoopEnded&) {
    return 0;
  }
}

auto without_arguments(void (Checkpoints::*method)(const Call&)) {
  return [method](BoundCheckpoints& checkpoints) {
    collective([&](const Call& call) { (checkpoints.*method)(call); });
  };
}

}  // namespace

void bind_checkpoints(py::module_& module) {
  py::class_<PerSample>(module, "PerSample")
      .def_property(
          "value", [](const PerSample& state) { return state.value; },
          [](PerSample& state, const std::optional<at::Tensor>& value) {
            state.value = value.value_or(at::Tensor());
          });
  py::class_<BoundCheckpoints>(module, "Checkpoints")
      .def(py::init([](const Group& group, const std::filesystem::path& directory, int keep,
                       std::optional<bool> commit_copies) {
             return collective([&](const Call& call) {
               return std::make_unique<BoundCheckpoints>(
                   group, CheckpointOptions{directory, keep, commit_copies}, call);
             });
           }),
           "group"_a, "directory"_a, py::kw_only(), "keep"_a = 3, "commit_copies"_a = py::none())
      .def("_run", run_attempts)
      .def(
          "commit",
          [](BoundCheckpoints& checkpoints, std::int64_t step) {
            collective([&](const Call& call) { checkpoints.commit(step, call); });
          },
          "step"_a)
      .def("_track_object",
           py::overload_cast<const std::string&, detail::Stateful&>(&Checkpoints::track))
      .def("_finish_writing", [](BoundCheckpoints& checkpoints) { checkpoints.finish_writing(); })
      .def("_track_value", track_python_value)
      .def("track_per_sample", track_per_sample, "name"_a, "dim"_a, py::keep_alive<1, 0>())
      .def("resume",
           [](BoundCheckpoints& checkpoints) {
             return collective([&](const Call& call) { return checkpoints.resume(call); });
           })
      .def("_save",
           [](BoundCheckpoints& checkpoints, std::int64_t step, std::optional<double> score) {
             collective([&](const Call& call) { checkpoints.save(step, score, call); });
           })
      .def("wait", without_arguments(&Checkpoints::wait))
      .def("clear", without_arguments(&Checkpoints::clear))
      .def_property_readonly("best", &Checkpoints::best);
  module.def(
      "read_checkpoint",
      [](const std::filesystem::path& folder, const std::string& name) {
        return py::dict(py::cast(read_checkpoint(folder, name)));
      },
      "folder"_a, "name"_a);

  py::class_<StopBlock>(module, "StopSignal")
      .def(py::init(
               [](const Group& group) { return StopBlock{std::make_unique<StopSignal>(group)}; }),
           "group"_a)
      .def("requested",
           [](const StopBlock& block) {
             if (!block.signal) throw Error("the StopSignal's `with` block has ended");
             return collective([&](const Call& call) { return block.signal->requested(call); });
           })
      .def("__enter__", [](const py::object& self) { return self; })
      .def("__exit__", [](StopBlock& block, const py::args& /*details*/) { block.signal.reset(); });
}

}  // namespace allstep::python
