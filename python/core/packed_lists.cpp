#include "python/core/packed_lists.h"

#include "common/wire.h"

namespace allstep::python {
namespace {

constexpr Py_ssize_t kFewestToPack = 64;

enum class ItemKind : char { Integer, Float, String };

template <typename Content>
void append_item(std::string& bytes, ItemKind kind, const Content& content) {
  bytes.push_back(static_cast<char>(kind));
  detail::wire::append(bytes, content);
}

py::object read_item(detail::wire::Reader& in) {
  switch (in.number<ItemKind>()) {
    case ItemKind::Integer:
      return py::int_(in.number<std::int64_t>());
    case ItemKind::Float:
      return py::float_(in.number<double>());
    default:
      return text_of(in.view());
  }
}

}  // namespace

std::optional<std::string> PackedLists::pack(py::handle list) {
  if (!PyList_CheckExact(list.ptr()) || PyList_GET_SIZE(list.ptr()) < kFewestToPack) return {};
  const py::list items = list.attr("copy")();
  std::string bytes = detail::wire::pack(items.size());
  for (const py::handle item : items) {
    if (PyLong_CheckExact(item.ptr())) {
      append_item(bytes, ItemKind::Integer, integer_of(item));
    } else if (PyFloat_CheckExact(item.ptr())) {
      append_item(bytes, ItemKind::Float, PyFloat_AS_DOUBLE(item.ptr()));
    } else if (PyUnicode_CheckExact(item.ptr())) {
      append_item(bytes, ItemKind::String, bytes_of(item));
    } else {
      return {};
    }
  }
  sent_.emplace(bytes, items);
  return bytes;
}

py::list PackedLists::unpack(const std::string& bytes) const {
  if (const auto own = sent_.find(bytes); own != sent_.end()) return own->second;
  detail::wire::Reader in(bytes);
  py::list items(in.number<std::size_t>());
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(items.ptr()); ++index) {
    PyList_SET_ITEM(items.ptr(), index, read_item(in).release().ptr());
  }
  return items;
}

}  // namespace allstep::python
