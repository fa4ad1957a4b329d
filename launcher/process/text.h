#pragma once

#include <charconv>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace allstep::launcher {

using Words = std::vector<std::string>;

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return std::move(text).str();
}

template <typename Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::ostringstream text;
  std::string_view before;
  for (const auto& item : items) {
    text << before << item;
    before = separator;
  }
  return std::move(text).str();
}

/// The number that all of `text` spells.
template <typename Number>
std::optional<Number> to_number(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return number;
}

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

std::string_view trim(std::string_view text);

/// The trimmed pieces between separators, without empty ones.
Words split(std::string_view text, std::string_view separators);

std::string replace_all(std::string text, std::string_view from, std::string_view to);

/// Drops terminal escapes and control characters, other than line ends and tabs.
std::string printable(std::string_view text);

/// "; did you mean X?" if one of `known` is a few edits away from `word`, else nothing.
std::string suggest(std::string_view word, const Words& known);

}  // namespace allstep::launcher
