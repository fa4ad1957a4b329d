// Reads the dicts of a model's modules, which every step compares with what they were.

#include "python/core/convert.h"

namespace allstep::python {
namespace {

using namespace py::literals;

/// Whether `holds(object)` for each name and member in the modules' `tables`, in their order.
template <typename Predicate>
bool all_in_tables(const py::list& modules, const py::tuple& tables, const Predicate& holds) {
  for (const py::handle module : modules) {
    for (const py::handle name : tables) {
      py::object table = module.attr(name);
      // A scripted module's tables only look like dicts.
      if (PyDict_CheckExact(table.ptr()) == 0) table = py::dict(table.attr("items")());
      for (const auto& [key, member] : py::reinterpret_borrow<py::dict>(table)) {
        if (!holds(key) || !holds(member)) return false;
      }
    }
  }
  return true;
}

py::list table_contents(const py::list& modules, const py::tuple& tables) {
  py::list contents;
  all_in_tables(modules, tables, [&](py::handle object) {
    contents.append(object);
    return true;
  });
  return contents;
}

bool tables_hold(const py::list& modules, const py::tuple& tables, const py::list& contents) {
  auto next = contents.begin();
  const bool all_match = all_in_tables(modules, tables, [&](py::handle object) {
    if (next == contents.end()) return false;
    const py::handle before = *next++;
    return object.is(before) || (py::isinstance<py::str>(object) && object.equal(before));
  });
  return all_match && next == contents.end();
}

}  // namespace

void bind_module_tables(py::module_& module) {
  module.def("table_contents", &table_contents, "modules"_a, "tables"_a);
  module.def("tables_hold", &tables_hold, "modules"_a, "tables"_a, "contents"_a);
}

}  // namespace allstep::python
