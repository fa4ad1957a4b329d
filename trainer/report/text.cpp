#include "trainer/report/text.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>

namespace allstep::trainer {
namespace {

template <typename... Values>
std::string formatted(const char* format, Values... values) {
  std::array<char, 64> buffer{};
  std::snprintf(buffer.data(), buffer.size(), format, values...);
  return buffer.data();
}

std::string_view last_part(std::string_view key) { return key.substr(key.rfind('.') + 1); }

}  // namespace

std::string rounded_number(double value, int digits) { return formatted("%.*g", digits, value); }

std::string grouped_number(std::int64_t value) {
  std::string text = std::to_string(value);
  for (auto at = std::ssize(text) - 3; at > (value < 0 ? 1 : 0); at -= 3) text.insert(at, ",");
  return text;
}

std::string rate_text(double value) {
  return value < 100 ? rounded_number(value, 3) : grouped_number(std::llround(value));
}

std::string counted(std::int64_t count, std::string_view noun) {
  const char* plural = noun.ends_with('s') ? "es" : "s";
  return concat(grouped_number(count), " ", noun, count == 1 ? "" : plural);
}

std::string shape_text(const std::vector<std::int64_t>& shape) {
  return concat("[", join(shape), "]");
}

std::string nearest(std::string_view word, const std::vector<std::string>& candidates) {
  const std::string wanted = lower_case(std::string(word.substr(0, 100)));
  // A key in the wrong section is as near as one with a wrong letter.
  const auto distance = [&](const std::string& candidate) {
    const std::size_t whole = detail::edit_distance(wanted, candidate);
    const bool moved = last_part(wanted) == last_part(candidate);
    return std::pair(moved ? std::min<std::size_t>(whole, 1) : whole, whole);
  };
  return candidates.empty() ? "" : *std::ranges::min_element(candidates, {}, distance);
}

}  // namespace allstep::trainer
