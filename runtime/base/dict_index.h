#pragma once

#include <allstep/value.h>

#include <string_view>
#include <unordered_map>

namespace allstep::detail {

/// For many look-ups in one dict, which must outlive it. Value::find() walks the dict each time.
class DictIndex {
 public:
  explicit DictIndex(const Value& dict) {
    fields_.reserve(dict.as<Dict>().size());
    for (const auto& [key, field] : dict.as<Dict>()) fields_.emplace(key, &field);
  }

  /// Null if there is no such key.
  const Value* find(std::string_view key) const {
    const auto found = fields_.find(key);
    return found == fields_.end() ? nullptr : found->second;
  }

  std::size_t size() const { return fields_.size(); }

 private:
  std::unordered_map<std::string_view, const Value*> fields_;
};

}  // namespace allstep::detail
