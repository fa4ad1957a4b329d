#include "python/core/convert.h"

#include <unordered_set>

#include "common/text.h"

namespace allstep::python {
namespace {

constexpr int kDeepest = 100;
// Keys are strings in C++. One that starts like this stands for an integer.
constexpr std::string_view kIntegerKey = "\x1f";

py::object text_of(const std::string& bytes) {
  return py::bytes(bytes).attr("decode")("utf-8", "surrogateescape");
}

Value convert(py::handle object, const std::string& path, int depth);

template <typename Items>
Items convert_items(py::handle sequence, const std::string& path, int depth) {
  Items items;
  for (const py::handle item : sequence) {
    items.push_back(convert(item, path + "/" + std::to_string(items.size()), depth + 1));
  }
  return items;
}

Dict convert_fields(py::handle mapping, const std::string& path, int depth) {
  Dict fields;
  for (const py::handle key : mapping.attr("keys")()) {
    if (!py::isinstance<py::str>(key) && !PyLong_CheckExact(key.ptr())) {
      throw py::type_error("the keys of " + path + " must be strings or integers");
    }
    const std::string name = bytes_of(py::str(key));
    fields.emplace_back(py::isinstance<py::str>(key) ? name : std::string(kIntegerKey) + name,
                        convert(mapping[key], detail::concat(path, "/", name), depth + 1));
  }
  return fields;
}

Value convert(py::handle object, const std::string& path, int depth) {
  if (depth > kDeepest) throw py::value_error("the value contains itself, or is nested too deeply");
  if (object.is_none()) return {};
  if (py::isinstance<py::bool_>(object)) return object.cast<bool>();
  if (py::isinstance<py::int_>(object)) {
    const std::int64_t number = PyLong_AsLongLong(object.ptr());
    if (number == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
    return number;
  }
  if (py::isinstance<py::float_>(object)) return object.cast<double>();
  if (py::isinstance<py::str>(object)) return bytes_of(object);
  if (py::detail::make_caster<at::Tensor>().load(object, false)) return object.cast<at::Tensor>();
  if (py::isinstance<py::list>(object)) return convert_items<List>(object, path, depth);
  if (py::isinstance<py::tuple>(object)) return convert_items<Tuple>(object, path, depth);
  if (py::hasattr(object, "keys")) return convert_fields(object, path, depth);
  if (py::hasattr(object, "__dataclass_fields__")) {
    const py::dict fields;
    for (const py::handle name : object.attr("__dataclass_fields__"))
      fields[name] = object.attr(name);
    return convert_fields(fields, path, depth);
  }
  if (py::hasattr(object, "__array_interface__") && py::hasattr(object, "ndim")) {
    const auto from_numpy = py::module_::import("torch").attr("from_numpy");
    const bool is_scalar = object.attr("ndim").cast<int>() == 0;
    return convert(is_scalar ? object.attr("item")() : from_numpy(object.attr("copy")()), path,
                   depth + 1);
  }
  throw py::type_error(path + " is a " + Py_TYPE(object.ptr())->tp_name +
                       ", but allstep takes tensors, arrays, numbers, strings and None, in lists, "
                       "tuples, dicts and dataclasses");
}

struct ToPython {
  py::object operator()(std::monostate /*nothing*/) const { return py::none(); }
  py::object operator()(const std::string& text) const { return text_of(text); }
  py::object operator()(const List& items) const { return list_of(items); }
  py::object operator()(const Tuple& fields) const { return py::tuple(list_of(fields)); }
  py::object operator()(const Dict& fields) const {
    py::dict dict;
    for (const auto& [key, field] : fields) {
      dict[key.starts_with(kIntegerKey) ? py::int_(text_of(key.substr(1))) : text_of(key)] =
          from_value(field);
    }
    return dict;
  }
  template <typename Plain>
  py::object operator()(const Plain& plain) const {
    return py::cast(plain);
  }

  static py::list list_of(const std::vector<Value>& items) {
    py::list list;
    for (const Value& item : items) list.append(from_value(item));
    return list;
  }
};

}  // namespace

std::string bytes_of(py::handle text) {
  return py::bytes(text.attr("encode")("utf-8", "surrogateescape"));
}

Value to_value(py::handle object) { return convert(object, "value", 0); }

py::object from_value(const Value& value) { return std::visit(ToPython(), value.variant()); }

const char* as_literal(const std::string& text) {
  static auto* const literals = new std::unordered_set<std::string>();
  return literals->insert(text).first->c_str();
}

}  // namespace allstep::python
