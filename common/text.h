#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "common/hash.h"

namespace allstep::detail {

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

/// "rank 1" or "ranks 1, 3".
template <typename Range>
std::string name_ranks(const Range& ranks) {
  return concat(ranks.size() == 1 ? "rank " : "ranks ", join(ranks));
}

/// The number that all of `text` spells.
template <typename Number>
std::optional<Number> to_number(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return number;
}

/// The shortest text that reads back as the same number.
std::string exact_number(double value);

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

std::string_view trim(std::string_view text);

/// The trimmed pieces between separators, without empty ones.
Words split(std::string_view text, std::string_view separators);

std::string replace_all(std::string text, std::string_view from, std::string_view to);

/// Changes ASCII letters only, whatever the locale.
std::string lower_case(std::string text);

std::string to_hex(std::string_view bytes);

/// The text made safe to print: control characters and bytes that are not UTF-8 become \xNN.
std::string printable(std::string_view text);

/// Drops terminal escapes and control characters, other than line ends and tabs.
std::string without_escapes(std::string_view text);

/// How many letters must be added, dropped or changed.
std::size_t edit_distance(std::string_view from, std::string_view to);

/// "; did you mean X?" if one of `known` is a few edits away from `word`, else nothing.
std::string suggest(std::string_view word, const Words& known);

}  // namespace allstep::detail
