// The errors, the group and its collectives.

#include <allstep/group.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/Exceptions.h>

#include <array>
#include <csignal>
#include <map>

#include "python/core/convert.h"
#include "runtime/bootstrap/environment.h"
#include "runtime/group/group_state.h"

namespace allstep::python {
namespace {

using namespace py::literals;

/// A signal handler has raised an exception, which is set in the waiting thread.
struct Interrupted : Error {
  Interrupted() : Error("a wait was interrupted, so the group cannot be used any more") {}
};

void check_signals() {
  const py::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) throw Interrupted();
}

py::object to_text(const char* bytes) {
  return py::bytes(bytes).attr("decode")("utf-8", "replace");
}

void raise(const char* kind, const Error& error, const py::dict& fields = {}) {
  const py::object type = py::module_::import("allstep._core").attr(kind);
  const py::object instance = type(to_text(error.what()));
  for (const auto& [name, value] : fields) py::setattr(instance, name, value);
  py::set_error(type, instance);
}

void translate(std::exception_ptr exception) {  // NOLINT(performance-unnecessary-value-param)
  try {
    std::rethrow_exception(exception);
  } catch (const PeerError& error) {
    constexpr std::array kCauses{"failed", "died", "left", "timed out"};
    raise("PeerError", error,
          py::dict("rank"_a = error.rank(),
                   "cause"_a = kCauses.at(static_cast<std::size_t>(error.cause()))));
  } catch (const MismatchError& error) {
    const py::dict calls;
    for (const auto& call : error.calls())
      calls[py::int_(call.rank)] = to_text(call.description.c_str());
    raise("MismatchError", error, py::dict("calls"_a = calls));
  } catch (const Error& error) {
    if (PyErr_Occurred() == nullptr) raise("Error", error);
  } catch (const py::builtin_exception&) {
    throw;
  } catch (const py::error_already_set&) {
    throw;
  } catch (...) {
    torch::translate_exception_to_python(exception);
  }
}

/// Those of the launcher. Without one, those that torch.distributed's group stands for, if any.
detail::VariableLookup launcher_variables() {
  try {
    if (detail::read_environment(detail::environment_variable).size > 1)
      return detail::environment_variable;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): connecting reports it, if it matters.
  }
  using Table = std::map<std::string, std::string>;
  auto table =
      py::module_::import("allstep._spawned").attr("job_variables")().cast<std::optional<Table>>();
  if (!table) return detail::environment_variable;
  return [table = std::move(*table)](const std::string& name) {
    return table.contains(name) ? std::optional(table.at(name)) : std::nullopt;
  };
}

Group join(const std::string& backend, const std::string& device, std::optional<double> timeout,
           bool pin) {
  GroupOptions options{backend, device, std::optional<detail::Seconds>(timeout), pin};
  const detail::VariableLookup variables = launcher_variables();
  // Nothing can be interrupted before there is a group, so meanwhile Ctrl-C ends the process.
  const py::module_ signals = py::module_::import("signal");
  const bool by_default = signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler"));
  const auto handler = by_default ? PyOS_setsig(SIGINT, SIG_DFL) : nullptr;
  const auto restore = c10::make_scope_exit([&] {
    if (by_default) PyOS_setsig(SIGINT, handler);
  });
  const py::gil_scoped_release released;
  Group group(detail::connect(options, variables));
  group.state().set_interrupt_check(check_signals);
  return group;
}

}  // namespace

void bind_errors(py::module_& module) {
  const auto define = [&](const std::string& name, py::handle base, const char* doc) {
    module.attr(name.c_str()) = py::reinterpret_steal<py::object>(
        PyErr_NewExceptionWithDoc(("allstep." + name).c_str(), doc, base.ptr(), nullptr));
  };
  define("Error", PyExc_RuntimeError, "The base of allstep's errors.");
  define("MismatchError", module.attr("Error"), "The ranks made different `calls`.");
  define("PeerError", module.attr("Error"),
         "Rank `rank` failed, died, left or timed out: `cause` says which.");
  py::register_local_exception_translator(translate);
}

void bind_group(py::module_& module) {
  using Label = const std::string&;
  py::class_<Group>(module, "Group", "The processes of one job, or some of them.")
      .def_static("from_environment", join, py::kw_only(), "backend"_a = "auto",
                  "device"_a = "auto", "timeout"_a = py::none(), "pin"_a = false,
                  "Collective. Joins the job that allstep run, torchrun, mpirun or srun started.")
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", &Group::size)
      .def_property_readonly("local_rank", &Group::local_rank)
      .def_property_readonly("local_size", &Group::local_size)
      .def_property_readonly("device", &Group::device)
      .def_property_readonly("backend", &Group::backend)
      .def_property_readonly("time_waited",
                             [](const Group& group) { return group.time_waited().count(); })
      .def("__deepcopy__", [](const Group& group, const py::object& /*memo*/) { return group; })
      .def(
          "all_reduce",
          [](const Group& group, const at::Tensor& tensor, const std::string& name, Label label) {
            const auto op = choose<ReduceOp>(
                "op", name,
                {{"sum", ReduceOp::Sum}, {"min", ReduceOp::Min}, {"max", ReduceOp::Max}});
            collective([&](const Call& call) { group.all_reduce(tensor, op, call); }, label);
          },
          "tensor"_a, "op"_a = "sum", py::kw_only(), "label"_a = "", "Collective, in place.")
      .def(
          "broadcast",
          [](const Group& group, const at::Tensor& tensor, int root, Label label) {
            collective([&](const Call& call) { group.broadcast(tensor, root, call); }, label);
          },
          "tensor"_a, "root"_a = 0, py::kw_only(), "label"_a = "", "Collective, in place.")
      .def(
          "all_gather",
          [](const Group& group, const at::Tensor& tensor, Label label) {
            return collective([&](const Call& call) { return group.all_gather(tensor, call); },
                              label);
          },
          "tensor"_a, py::kw_only(), "label"_a = "", "Collective. Stacks tensors of one shape.")
      .def(
          "barrier",
          [](const Group& group, Label label) {
            collective([&](const Call& call) { group.barrier(call); }, label);
          },
          py::kw_only(), "label"_a = "", "Collective.")
      .def(
          "any",
          [](const Group& group, bool flag, Label label) {
            return collective([&](const Call& call) { return group.any(flag, call); }, label);
          },
          "flag"_a, py::kw_only(), "label"_a = "", "Collective. Whether some rank's flag is set.")
      .def(
          "split",
          [](const Group& group, std::optional<int> color) {
            return collective([&](const Call& call) { return group.split(color, call); });
          },
          "color"_a, "Collective. The group of the ranks that give this colour; None for None.")
      .def(
          "extend_timeout",
          [](const Group& group, double seconds) {
            group.extend_timeout(detail::Seconds(seconds));
          },
          "seconds"_a, "Call this before long work that this rank does alone.");
}

}  // namespace allstep::python
