#pragma once

#include <allstep/error.h>

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string_view>

// Reading JSON that cannot be trusted.
namespace allstep::detail {

inline constexpr int kDeepestJson = 256;

/// Parses a JSON object, and refuses nesting that would overflow the stack of code that walks it.
/// The library's own way to limit the depth, a callback, takes quadratic time on a large object.
inline nlohmann::json parse_json(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') in_string = !in_string;
    if (in_string) {
      at += letter == '\\' ? 1 : 0;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if ((letter == '[' || letter == '{') && ++depth > kDeepestJson) {
      throw Error("its JSON is nested more than 256 levels deep");
    }
  }
  nlohmann::json json = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) throw Error("its JSON is cut off or malformed");
  return json;
}

inline const nlohmann::json& field_of(const nlohmann::json& object, const char* key,
                                      nlohmann::json::value_t type) {
  const auto found = object.find(key);
  if (found == object.end() || found->type() != type) {
    throw Error(std::string("\"") + key + "\" is missing or has the wrong type");
  }
  return *found;
}

inline std::int64_t count_in(const nlohmann::json& number) {
  if (!number.is_number_unsigned() || number.get<std::uint64_t>() > INT64_MAX) {
    throw Error("a size is negative, too large or no whole number");
  }
  return number.get<std::int64_t>();
}

inline std::int64_t count_of(const nlohmann::json& object, const char* key) {
  return count_in(field_of(object, key, nlohmann::json::value_t::number_unsigned));
}

inline std::vector<std::int64_t> counts_of(const nlohmann::json& object, const char* key) {
  std::vector<std::int64_t> counts;
  for (const auto& item : field_of(object, key, nlohmann::json::value_t::array)) {
    counts.push_back(count_in(item));
  }
  return counts;
}

}  // namespace allstep::detail
