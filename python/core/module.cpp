// The module, its errors, the group and its collectives.

#include <allstep/allocator.h>
#include <allstep/collate.h>
#include <allstep/gather.h>
#include <allstep/trace.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/Exceptions.h>

#include <csignal>

#include "common/seconds.h"
#include "python/core/convert.h"
#include "runtime/group/interrupt.h"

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

void raise(const char* kind, const Error& error, std::optional<int> rank = std::nullopt) {
  const py::object type = py::module_::import("allstep._core").attr(kind);
  const py::object instance = type(py::bytes(error.what()).attr("decode")("utf-8", "replace"));
  if (rank) instance.attr("rank") = *rank;
  py::set_error(type, instance);
}

void translate(std::exception_ptr exception) {  // NOLINT(performance-unnecessary-value-param)
  try {
    std::rethrow_exception(exception);
  } catch (const PeerError& error) {
    raise("PeerError", error, error.rank());
  } catch (const MismatchError& error) {
    raise("MismatchError", error);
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

void bind_errors(py::module_& module) {
  const auto define = [&](const std::string& name, py::handle base, const char* doc) {
    module.attr(name.c_str()) = py::reinterpret_steal<py::object>(
        PyErr_NewExceptionWithDoc(("allstep." + name).c_str(), doc, base.ptr(), nullptr));
  };
  define("Error", PyExc_RuntimeError, "The base of allstep's errors.");
  define("MismatchError", module.attr("Error"), "The ranks called different collectives.");
  define("PeerError", module.attr("Error"), "Rank `rank` died, left, failed or was too late.");
  py::register_local_exception_translator(translate);
}

Group join(const std::string& backend, const std::string& device, std::optional<double> timeout,
           bool pin) {
  GroupOptions options{backend, device, std::optional<detail::Seconds>(timeout), pin};
  // Nothing can be interrupted before there is a group, so meanwhile Ctrl-C ends the process.
  const py::module_ signals = py::module_::import("signal");
  const bool by_default = signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler"));
  const auto handler = by_default ? PyOS_setsig(SIGINT, SIG_DFL) : nullptr;
  const auto restore = c10::make_scope_exit([&] {
    if (by_default) PyOS_setsig(SIGINT, handler);
  });
  const py::gil_scoped_release released;
  Group group = Group::from_environment(options);
  detail::set_interrupt_check(group, check_signals);
  return group;
}

void bind_group(py::module_& module) {
  using Label = const std::string&;
  py::class_<Group>(module, "Group", "The processes of one job.")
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
          "extend_timeout",
          [](const Group& group, double seconds) {
            group.extend_timeout(detail::Seconds(seconds));
          },
          "seconds"_a, "Call this before long work that this rank does alone.");
}

py::object gather_objects(const Group& group, const py::object& object, std::optional<int> to,
                          std::int64_t dim, const std::map<std::string, std::int64_t>& dims,
                          const std::string& ragged, double padding, const py::object& indices,
                          const std::string& label) {
  const auto policy = choose<Ragged>(
      "ragged", ragged, {{"refuse", Ragged::Refuse}, {"pad", Ragged::Pad}, {"keep", Ragged::Keep}});
  const py::object plain = py::hasattr(indices, "tolist") ? indices.attr("tolist")() : indices;
  const GatherOptions options{
      to, dim, dims, policy, padding, plain.cast<std::optional<std::vector<std::int64_t>>>()};
  const Value value = to_value(object);
  return from_value(
      collective([&](const Call& call) { return gather(group, value, options, call); }, label));
}

void bind_gather(py::module_& module) {
  module.def("gather", gather_objects, "group"_a, "value"_a, py::kw_only(), "to"_a = py::none(),
             "dim"_a = 0, "dims"_a = py::dict(), "ragged"_a = "refuse", "padding"_a = 0.0,
             "indices"_a = py::none(), "label"_a = "",
             "Collective. Joins the ranks' values into what one process would have got.\n\n"
             "Tensors and lists are concatenated; tuples and dicts are joined field by field.");
  module.def(
      "gather_each",
      [](const Group& group, const py::object& object, const std::string& label) {
        const Value value = to_value(object);
        const auto all =
            collective([&](const Call& call) { return gather_each(group, value, call); }, label);
        return from_value(List(all.begin(), all.end()));
      },
      "group"_a, "value"_a, py::kw_only(), "label"_a = "",
      "Collective. Every rank's value as it is, in rank order.");
  module.def(
      "broadcast",
      [](const Group& group, const py::object& object, int root, const std::string& label) {
        const Value value = group.rank() == root ? to_value(object) : Value();
        return from_value(collective(
            [&](const Call& call) { return broadcast(group, value, root, call); }, label));
      },
      "group"_a, "value"_a, "root"_a = 0, py::kw_only(), "label"_a = "",
      "Collective. The root's value.");
  module.def(
      "gather_with_grad",
      [](const Group& group, const at::Tensor& rows) {
        const GatheredRows all =
            collective([&](const Call& call) { return gather_with_grad(group, rows, call); });
        return std::pair(all.rows, all.offset);
      },
      "group"_a, "rows"_a,
      "Collective, in backward too. All ranks' rows, and where this rank's begin.");
  module.def(
      "pad_collate",
      [](const std::vector<at::Tensor>& sequences, double padding) {
        const PaddedBatch batch = pad_collate(sequences, padding);
        return std::pair(batch.data, batch.lengths);
      },
      "sequences"_a, "padding"_a = 0.0, "The sequences, padded and stacked, and their lengths.");
}

struct SpanBlock {
  Group group;
  const char* name;
  std::unique_ptr<Span> span;
};

void bind_trace(py::module_& module) {
  module.def(
      "start_trace",
      [](const Group& group) { collective([&](const Call& call) { start_trace(group, call); }); },
      "group"_a, "Collective. Starts recording spans.");
  module.def(
      "write_trace",
      [](const Group& group, const std::filesystem::path& file) {
        collective([&](const Call& call) { write_trace(group, file, call); });
      },
      "group"_a, "file"_a, "Collective. Rank 0 writes all spans as one Chrome trace.");
  py::class_<SpanBlock>(module, "Span", "Marks a `with` block in the trace.")
      .def(py::init([](const Group& group, const std::string& name) {
             return SpanBlock{group, as_literal(name)};
           }),
           "group"_a, "name"_a)
      .def("__enter__",
           [](SpanBlock& block) { block.span = std::make_unique<Span>(block.group, block.name); })
      .def("__exit__", [](SpanBlock& block, const py::args& /*details*/) { block.span.reset(); });
}

}  // namespace
}  // namespace allstep::python

PYBIND11_MODULE(_core, module) {
  using namespace allstep::python;
  module.attr("__version__") = ALLSTEP_VERSION;
  module.def("tune_allocator", allstep::tune_allocator,
             "Makes this process keep the memory that one step frees for the next.");
  bind_errors(module);
  bind_group(module);
  bind_gather(module);
  bind_trace(module);
  bind_training(module);
  bind_data(module);
  bind_checkpoints(module);
}
