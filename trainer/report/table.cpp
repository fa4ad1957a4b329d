#include "trainer/report/table.h"

#include <array>
#include <charconv>
#include <cmath>

#include "trainer/report/text.h"

namespace allstep::trainer {
namespace {

bool looks_like_formula(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return false;
  if (text[first] == '=' || text[first] == '@') return true;
  // Classes such as "-1" and "+" are harmless.
  const bool is_signed = text[first] == '+' || text[first] == '-';
  return is_signed && text.find_first_not_of("0123456789.", first + 1) != std::string_view::npos;
}

std::string csv_text(const std::string& text) {
  std::string field = looks_like_formula(text) ? "\"'" : "\"";
  for (const char letter : printable(text)) field.append(letter == '"' ? 2 : 1, letter);
  return field + '"';
}

std::string cell_text(const Cell& cell, bool json) {
  return std::visit(
      [&]<typename T>(const T& value) -> std::string {
        if constexpr (std::is_same_v<T, std::monostate>) {
          return json ? "null" : "";
        } else if constexpr (std::is_same_v<T, std::string>) {
          return json ? in_quotes(value) : csv_text(value);
        } else {
          if (json && !std::isfinite(value)) return "null";
          std::array<char, 32> digits{};
          return {digits.data(),
                  std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
        }
      },
      cell);
}

}  // namespace

std::string csv_line(const std::vector<Cell>& cells) {
  std::string line;
  for (const Cell& cell : cells)
    line += (&cell == cells.data() ? "" : ",") + cell_text(cell, false);
  return line + "\n";
}

std::string json_line(const std::vector<std::string>& names, const std::vector<Cell>& cells) {
  std::string line = "{";
  for (std::size_t i = 0; i < cells.size(); ++i) {
    line += (i == 0 ? "" : ", ") + in_quotes(names[i]) + ": " + cell_text(cells[i], true);
  }
  return line + "}\n";
}

}  // namespace allstep::trainer
