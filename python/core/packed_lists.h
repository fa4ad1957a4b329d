#pragma once

#include <optional>
#include <string>
#include <unordered_map>

#include "python/core/convert.h"

namespace allstep::python {

/// Turns long lists of plain numbers and strings into bytes and back, for one collective that does
/// not look at a list's items. A Value for each item would cost more than pickling them.
class PackedLists {
 public:
  /// Nothing for a short list, or one with other items.
  std::optional<std::string> pack(py::handle list);
  /// The caller must not change the result.
  py::list unpack(const std::string& bytes) const;

 private:
  /// The items cannot change, so those that come back to this rank need not be made again.
  std::unordered_map<std::string, py::list> sent_;
};

}  // namespace allstep::python
