#include "python/core/convert.h"

#include <unordered_set>
#include <variant>

#include "common/text.h"
#include "python/core/packed_lists.h"

namespace allstep::python {
namespace {

constexpr int kDeepest = 100;
// Keys are strings in C++. One that starts like this stands for an integer. Alone, it is the
// key of a dict that holds a packed list.
constexpr std::string_view kIntegerKey = "\x1f";

constexpr const char* kBadBytes = "surrogateescape";

/// Takes over what a function of Python's C API has returned.
py::object checked(PyObject* made) {
  if (made == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(made);
}

/// Where a part lies in a value. Only an error spells it out.
struct PartPath {
  PartPath below(std::variant<std::size_t, std::string_view> part) const {
    return {this, part, depth + 1};
  }

  std::string text() const {
    const std::string above = parent != nullptr ? parent->text() + "/" : "";
    return std::visit([&](const auto& part) { return detail::concat(above, part); }, name);
  }

  const PartPath* parent = nullptr;
  std::variant<std::size_t, std::string_view> name = "value";
  int depth = 0;
};

Value convert(py::handle object, const PartPath& path, PackedLists* packed);

template <typename Items>
Items convert_items(py::handle sequence, const PartPath& path, PackedLists* packed) {
  Items items;
  items.reserve(py::len(sequence));
  for (const py::handle item : sequence) {
    items.push_back(convert(item, path.below(items.size()), packed));
  }
  return items;
}

Dict convert_fields(py::handle mapping, const PartPath& path, PackedLists* packed) {
  Dict fields;
  for (const py::handle key : mapping.attr("keys")()) {
    if (!py::isinstance<py::str>(key) && !PyLong_CheckExact(key.ptr())) {
      throw py::type_error("the keys of " + path.text() + " must be strings or integers");
    }
    const std::string name = bytes_of(py::str(key));
    if (name.starts_with(kIntegerKey)) {
      throw py::value_error("a key of " + path.text() +
                            " starts with \\x1f, which allstep reserves");
    }
    fields.emplace_back(py::isinstance<py::str>(key) ? name : std::string(kIntegerKey) + name,
                        convert(mapping[key], path.below(name), packed));
  }
  return fields;
}

Value convert(py::handle object, const PartPath& path, PackedLists* packed) {
  if (path.depth > kDeepest)
    throw py::value_error("the value contains itself, or is nested too deeply");
  if (object.is_none()) return {};
  if (py::isinstance<py::str>(object)) return bytes_of(object);
  if (py::isinstance<py::bool_>(object)) return object.cast<bool>();
  if (py::isinstance<py::int_>(object)) return integer_of(object);
  if (py::isinstance<py::float_>(object)) return object.cast<double>();
  if (py::detail::make_caster<at::Tensor>().load(object, false)) return object.cast<at::Tensor>();
  if (auto bytes = packed != nullptr ? packed->pack(object) : std::nullopt) {
    return List{Dict{{std::string(kIntegerKey), *std::move(bytes)}}};
  }
  if (py::isinstance<py::list>(object)) return convert_items<List>(object, path, packed);
  if (py::isinstance<py::tuple>(object)) return convert_items<Tuple>(object, path, packed);
  if (py::hasattr(object, "keys")) return convert_fields(object, path, packed);
  if (py::hasattr(object, "__dataclass_fields__")) {
    const py::dict fields;
    for (const py::handle name : object.attr("__dataclass_fields__"))
      fields[name] = object.attr(name);
    return convert_fields(fields, path, packed);
  }
  if (py::hasattr(object, "__array_interface__") && py::hasattr(object, "ndim")) {
    const auto from_numpy = py::module_::import("torch").attr("from_numpy");
    const bool is_scalar = object.attr("ndim").cast<int>() == 0;
    return convert(is_scalar ? object.attr("item")() : from_numpy(object.attr("copy")()),
                   PartPath{path.parent, path.name, path.depth + 1}, packed);
  }
  throw py::type_error(path.text() + " is a " + Py_TYPE(object.ptr())->tp_name +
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
          from_value(field, packed);
    }
    return dict;
  }
  template <typename Plain>
  py::object operator()(const Plain& plain) const {
    return py::cast(plain);
  }

  py::list list_of(const std::vector<Value>& items) const {
    py::list list;
    for (const Value& item : items) {
      if (const Value* bytes =
              packed != nullptr && item.is<Dict>() ? item.find(kIntegerKey) : nullptr) {
        list.attr("extend")(packed->unpack(bytes->as<std::string>()));
      } else {
        list.append(std::visit(*this, item.variant()));
      }
    }
    return list;
  }

  const PackedLists* packed;
};

}  // namespace

std::string bytes_of(py::handle text) {
  if (PyUnicode_Check(text.ptr()) && PyUnicode_IS_ASCII(text.ptr())) {
    return {static_cast<const char*>(PyUnicode_DATA(text.ptr())),
            static_cast<std::size_t>(PyUnicode_GET_LENGTH(text.ptr()))};
  }
  return py::bytes(checked(PyUnicode_AsEncodedString(text.ptr(), "utf-8", kBadBytes)));
}

py::object text_of(std::string_view bytes) {
  return checked(
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), kBadBytes));
}

std::int64_t integer_of(py::handle number) {
  const std::int64_t integer = PyLong_AsLongLong(number.ptr());
  if (integer == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return integer;
}

Value to_value(py::handle object, PackedLists* packed) { return convert(object, {}, packed); }

py::object from_value(const Value& value, const PackedLists* packed) {
  return std::visit(ToPython{packed}, value.variant());
}

const char* as_literal(const std::string& text) {
  static auto* const literals = new std::unordered_set<std::string>();
  return literals->insert(text).first->c_str();
}

}  // namespace allstep::python
