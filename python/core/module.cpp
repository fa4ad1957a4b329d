// The module, and the collectives on values.

#include <allstep/allocator.h>
#include <allstep/collate.h>
#include <allstep/gather.h>
#include <allstep/trace.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "python/core/convert.h"
#include "python/core/packed_lists.h"

namespace allstep::python {
namespace {

using namespace py::literals;

py::object gather_objects(const Group& group, const py::object& object, std::optional<int> to,
                          std::int64_t dim, const std::map<std::string, std::int64_t>& dims,
                          const std::string& ragged, double padding, const py::object& indices,
                          const std::string& label) {
  const auto policy = choose<Ragged>(
      "ragged", ragged, {{"refuse", Ragged::Refuse}, {"pad", Ragged::Pad}, {"keep", Ragged::Keep}});
  const py::object plain = py::hasattr(indices, "tolist") ? indices.attr("tolist")() : indices;
  const GatherOptions options{
      to, dim, dims, policy, padding, plain.cast<std::optional<std::vector<std::int64_t>>>()};
  PackedLists packed;
  const Value value = to_value(object, options.indices ? nullptr : &packed);  // Indices sort items.
  return from_value(
      collective([&](const Call& call) { return gather(group, value, options, call); }, label),
      &packed);
}

void bind_gather(py::module_& module) {
  module.def("gather", gather_objects, "group"_a, "value"_a, py::kw_only(), "to"_a = py::none(),
             "dim"_a = 0, "dims"_a = py::dict(), "ragged"_a = "refuse", "padding"_a = 0.0,
             "indices"_a = py::none(), "label"_a = "");
  module.def(
      "gather_each",
      [](const Group& group, const py::object& object, const std::string& label) {
        PackedLists packed;
        const Value value = to_value(object, &packed);
        const auto all =
            collective([&](const Call& call) { return gather_each(group, value, call); }, label);
        return from_value(List(all.begin(), all.end()), &packed);
      },
      "group"_a, "value"_a, py::kw_only(), "label"_a = "");
  module.def(
      "broadcast",
      [](const Group& group, const py::object& object, int root, const std::string& label) {
        PackedLists packed;
        const Value value = group.rank() == root ? to_value(object, &packed) : Value();
        return from_value(
            collective([&](const Call& call) { return broadcast(group, value, root, call); },
                       label),
            &packed);
      },
      "group"_a, "value"_a, "root"_a = 0, py::kw_only(), "label"_a = "");
  module.def(
      "gather_with_grad",
      [](const Group& group, const at::Tensor& rows) {
        const GatheredRows all =
            collective([&](const Call& call) { return gather_with_grad(group, rows, call); });
        return std::pair(all.rows, all.offset);
      },
      "group"_a, "rows"_a);
  module.def(
      "pad_collate",
      [](const std::vector<at::Tensor>& sequences, double padding) {
        const PaddedBatch batch = pad_collate(sequences, padding);
        return std::pair(batch.data, batch.lengths);
      },
      "sequences"_a, "padding"_a = 0.0);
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
      "group"_a);
  module.def(
      "write_trace",
      [](const Group& group, const std::filesystem::path& file) {
        collective([&](const Call& call) { write_trace(group, file, call); });
      },
      "group"_a, "file"_a);
  py::class_<LoopTimer>(module, "LoopTimer")
      .def(py::init<Group>(), "group"_a)
      .def("pause", &LoopTimer::pause)
      .def("resume", &LoopTimer::resume)
      .def("summary", [](LoopTimer& timer) {
        return collective([&](const Call& call) { return timer.summary(call); });
      });
  py::class_<SpanBlock>(module, "Span")
      .def(py::init([](const Group& group, const std::string& name) {
             return SpanBlock{group, as_literal(name)};
           }),
           "group"_a, "name"_a)
      .def("__enter__",
           [](SpanBlock& block) { block.span = std::make_unique<Span>(block.group, block.name); })
      .def("__exit__", [](SpanBlock& block, const py::args& /*details*/) { block.span.reset(); });
}

/// A bound function's __doc__ is read-only in Python. It holds the signature, which stays.
void append_docstring(const py::function& function, const std::string& text) {
  const py::handle bound = function.cpp_function();
  if (!bound) throw py::type_error("append_docstring() takes a function of the binding");
  const char*& doc = reinterpret_cast<PyCFunctionObject*>(bound.ptr())->m_ml->ml_doc;
  // pybind11 frees a function's docstring with free().
  const char* before = std::exchange(doc, strdup((std::string(doc) + "\n" + text).c_str()));
  std::free(const_cast<char*>(before));  // NOLINT(*-no-malloc,*-const-cast)
}

/// Python never unloads an extension module.
py::handle this_module;

}  // namespace

py::object core_attribute(const char* name) { return this_module.attr(name); }

}  // namespace allstep::python

PYBIND11_MODULE(_core, module) {
  using namespace allstep::python;
  this_module = module;
  module.def(
      "set_callbacks",
      [](const py::kwargs& functions) { this_module.attr("__dict__").attr("update")(functions); },
      "Gives the binding the parts of Group that are written in Python.");
  module.def("append_docstring", append_docstring, "function"_a, "text"_a);
  module.attr("__version__") = ALLSTEP_VERSION;
  module.def("tune_allocator", allstep::tune_allocator);
  bind_errors(module);
  bind_group(module);
  bind_torch_backend(module);
  bind_gather(module);
  bind_trace(module);
  bind_batch_norm(module);
  bind_training(module);
  bind_adapter_loss(module);
  bind_module_tables(module);
  bind_sampler(module);
  bind_data(module);
  bind_checkpoints(module);
  bind_trainer(module);
  bind_verifier(module);
  serve_stacks();
}
