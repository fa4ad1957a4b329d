// The errors, the group and its collectives.

#include <allstep/gather.h>
#include <allstep/group.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/Exceptions.h>

#include <array>
#include <csignal>
#include <map>
#include <utility>

#include "common/text.h"
#include "python/core/convert.h"
#include "python/core/signals.h"
#include "runtime/api/internal.h"

namespace allstep::python {
namespace {

using namespace py::literals;

py::object to_text(const char* bytes) {
  return py::bytes(bytes).attr("decode")("utf-8", "replace");
}

void raise(const char* kind, const Error& error, const py::dict& fields = {}) {
  const py::object type = core_attribute(kind);
  const py::object instance = type(to_text(error.what()));
  for (const auto& [name, value] : fields) py::setattr(instance, name, value);
  py::set_error(type, instance);
}

void translate(std::exception_ptr exception) {  // NOLINT(performance-unnecessary-value-param)
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    set_python_error(error);
  } catch (const py::builtin_exception&) {
    throw;
  } catch (const py::error_already_set&) {
    throw;
  } catch (...) {
    torch::translate_exception_to_python(exception);
  }
}

/// For the errors that pass through torch's bindings, as the backend's do.
void translate_ours(std::exception_ptr exception) {
  try {
    std::rethrow_exception(std::move(exception));
  } catch (const Error& error) {
    set_python_error(error);
  }
}

/// How many ranks the launcher's variables speak of. 0 if they make no sense.
int launched_size() {
  try {
    return detail::read_environment(detail::environment_variable).size;
  } catch (const Error&) {
    return 0;  // Connecting reports it, if it matters.
  }
}

/// In place of the launcher's variables.
using Variables = std::optional<std::map<std::string, std::string>>;

Group join_with(const Variables& table, const GroupOptions& options,
                decltype(&detail::connect) connect) {
  detail::VariableLookup variables = detail::environment_variable;
  if (table) {
    variables = [table = *table](const std::string& name) {
      return table.contains(name) ? std::optional(table.at(name)) : std::nullopt;
    };
  }
  // Nothing can be interrupted before there is a group, so meanwhile Ctrl-C ends the process.
  const py::module_ signals = py::module_::import("signal");
  const bool by_default = signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler"));
  const auto handler = by_default ? PyOS_setsig(SIGINT, SIG_DFL) : nullptr;
  const auto restore = c10::make_scope_exit([&] {
    if (by_default) PyOS_setsig(SIGINT, handler);
  });
  const py::gil_scoped_release released;
  Group group(connect(options, variables));
  group.state().set_interrupt_check(check_signals);
  detail::Answers::of(group.state()).size_was_read = false;  // size_of() sees each read.
  return group;
}

/// Without a launcher, it joins the processes that torch.distributed's group stands for, if any.
Group join(const std::string& backend, const std::string& device, std::optional<double> timeout,
           bool pin) {
  Variables table;
  if (launched_size() <= 1) {
    table = core_attribute("_job_variables")().cast<Variables>();
  }
  return join_with(table, {backend, device, std::optional<detail::Seconds>(timeout), pin},
                   detail::connect);
}

/// Collective among `ranks` alone, as torch's new_group() is. They agree on a new `name`.
Group part_of(const Group& whole, const std::string& name, const std::vector<int>& ranks,
              std::optional<double> timeout) {
  const py::gil_scoped_release released;
  const detail::Comm& state = whole.state();
  Group part(detail::connect_part(state.connection, name, state.global_ranks(ranks),
                                  std::optional<detail::Seconds>(timeout)));
  part.state().set_interrupt_check(check_signals);
  return part;
}

/// Collective. Throws on the ranks without a `failure`, if some other rank has one.
void share_failure(const Group& group, const std::optional<std::string>& failure,
                   const Call& call) {
  const auto first = detail::first_failure(group, failure ? Value(*failure) : Value(), call);
  if (failure) return;
  if (!first) return group.state().withdraw_blame();
  group.state().blame(first->global_rank);
  throw PeerError(first->global_rank,
                  detail::concat("at ", call.place(), ", rank ", first->global_rank,
                                 " has failed with ", first->problem.as<std::string>()));
}

void all_reduce(const Group& group, const at::Tensor& tensor, const std::string& name,
                const std::string& label) {
  const auto op = choose<ReduceOp>("op", name,
                                   {{"sum", ReduceOp::Sum},
                                    {"mean", ReduceOp::Sum},
                                    {"min", ReduceOp::Min},
                                    {"max", ReduceOp::Max}});
  if (name != "mean") {
    return single_collective([&](const Call& call) { group.all_reduce(tensor, op, call); }, label);
  }
  if (!tensor.is_floating_point()) {
    throw py::type_error(
        detail::concat("a ", tensor.scalar_type(), " tensor cannot hold a mean: convert it first"));
  }
  single_collective(
      [&](const Call& call) {
        const detail::Answers::Question question(group.state(), "all_reduce", call);
        // A sum in half precision may overflow where the mean does not.
        const at::Tensor target = tensor.detach();
        const at::Tensor sum = target.to(c10::promoteTypes(target.scalar_type(), at::kFloat));
        group.all_reduce(sum, op, call);
        question.settle_in_place(sum.div_(group.size()));
        target.copy_(sum);
      },
      label.empty() ? "mean" : "mean of " + label);
}

int size_of(const Group& group) {
  if (group.joining()) {
    const std::string module = py::str(py::globals().attr("get")("__name__"));
    if (!module.starts_with("allstep.")) detail::Answers::of(group.state()).size_was_read = true;
  }
  return group.size();
}

/// The methods that join a group to torch.distributed, or run the user's code.
void bind_python_methods(py::class_<Group>& type) {
  type.def_static(
          "from_process_group",
          [](const py::object& process_group, const std::string& device,
             std::optional<double> timeout) {
            return core_attribute("_from_process_group")(process_group, device, timeout);
          },
          "process_group"_a = py::none(), py::kw_only(), "device"_a = "auto",
          "timeout"_a = py::none())
      .def("init_process_group",
           [](const py::object& group) { core_attribute("_init_process_group")(group); })
      .def("rank_zero_first",
           [](const py::object& group) { return core_attribute("_rank_zero_first")(group); })
      // With a name for the function, pybind11 would refuse a keyword of that name for it.
      .def("on_rank_zero",
           [](const py::object& group, const py::function& function, const py::args& args,
              const py::kwargs& kwargs) {
             return core_attribute("_on_rank_zero")(group, function, args, kwargs);
           })
      .def("_part", part_of)
      .def("_describe",
           [](const Group& group, const py::dict& facts) {
             detail::Admission::describe(group, to_value(facts).as<Dict>());
           })
      .def("_share_failure",
           [](const Group& group, const std::optional<std::string>& failure,
              const std::string& label) {
             collective([&](const Call& call) { share_failure(group, failure, call); }, label);
           })
      .def("__repr__", [](const Group& group) {
        return detail::concat("Group(rank=", group.rank(), ", size=", group.size(), ", device='",
                              group.device(), "', backend='", group.backend(), "')");
      });
}

}  // namespace

void set_python_error(const Error& error) {
  if (const auto* peer = dynamic_cast<const PeerError*>(&error)) {
    raise("PeerError", error,
          py::dict("rank"_a = peer->rank(),
                   "cause"_a = kCauses.at(static_cast<std::size_t>(peer->cause()))));
  } else if (const auto* mismatch = dynamic_cast<const MismatchError*>(&error)) {
    const py::dict calls;
    for (const auto& call : mismatch->calls())
      calls[py::int_(call.rank)] = to_text(call.description.c_str());
    raise("MismatchError", error, py::dict("calls"_a = calls));
  } else if (PyErr_Occurred() == nullptr) {
    raise("Error", error);
  }
}

void bind_errors(py::module_& module) {
  const auto define = [&](const std::string& name, py::handle base) {
    module.attr(name.c_str()) = py::reinterpret_steal<py::object>(
        PyErr_NewException(("allstep." + name).c_str(), base.ptr(), nullptr));
  };
  define("Error", PyExc_RuntimeError);
  define("MismatchError", module.attr("Error"));
  define("PeerError", module.attr("Error"));
  py::register_local_exception_translator(translate);
  py::register_exception_translator(translate_ours);
}

void bind_group(py::module_& module) {
  using Label = const std::string&;
  module.def("launched_size", launched_size);
  module.def("join", [](const Variables& table, const std::string& device,
                        std::optional<double> timeout) {
    return join_with(table, {.device = device, .timeout = std::optional<detail::Seconds>(timeout)},
                     detail::connect_by_any_means);
  });
  py::class_<Group> type(module, "Group");
  bind_python_methods(type);
  const auto from_environment = [](const std::string& backend, const std::string& device,
                                   std::optional<double> timeout, bool pin) {
    py::object group = py::cast(join(backend, device, timeout, pin));
    core_attribute("_on_join")(group);
    return group;
  };
  type.def_static("from_environment", from_environment, py::kw_only(), "backend"_a = "auto",
                  "device"_a = "auto", "timeout"_a = py::none(), "pin"_a = false)
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", size_of)
      .def_property_readonly("local_rank", &Group::local_rank)
      .def_property_readonly("local_size", &Group::local_size)
      .def_property_readonly("device", &Group::device)
      .def_property_readonly("backend", &Group::backend)
      .def_property_readonly("joining", &Group::joining)
      .def_property_readonly("_is_elastic",
                             [](const Group& group) { return group.state().is_elastic(); })
      .def_property_readonly(
          "_calls",
          [](const Group& group) {
            return group.state().host().calls() + group.state().tensors().calls();
          },
          "A number that grows with each collective.")
      .def_property_readonly("time_waited",
                             [](const Group& group) { return group.time_waited().count(); })
      .def("__deepcopy__", [](const Group& group, const py::object& /*memo*/) { return group; })
      .def("all_reduce", all_reduce, "tensor"_a, "op"_a = "sum", py::kw_only(), "label"_a = "")
      .def(
          "broadcast",
          [](const Group& group, const at::Tensor& tensor, int root, Label label) {
            single_collective([&](const Call& call) { group.broadcast(tensor, root, call); },
                              label);
          },
          "tensor"_a, "root"_a = 0, py::kw_only(), "label"_a = "")
      .def(
          "all_gather",
          [](const Group& group, const at::Tensor& tensor, Label label) {
            return single_collective(
                [&](const Call& call) { return group.all_gather(tensor, call); }, label);
          },
          "tensor"_a, py::kw_only(), "label"_a = "")
      .def(
          "barrier",
          [](const Group& group, Label label) {
            single_collective([&](const Call& call) { group.barrier(call); }, label);
          },
          py::kw_only(), "label"_a = "")
      .def(
          "any",
          [](const Group& group, bool flag, Label label) {
            return single_collective([&](const Call& call) { return group.any(flag, call); },
                                     label);
          },
          "flag"_a, py::kw_only(), "label"_a = "")
      .def(
          "split",
          [](const Group& group, std::optional<int> color) {
            return collective([&](const Call& call) { return group.split(color, call); });
          },
          "color"_a)
      .def(
          "extend_timeout",
          [](const Group& group, double seconds) {
            group.extend_timeout(detail::Seconds(seconds));
          },
          "seconds"_a);
}

}  // namespace allstep::python
