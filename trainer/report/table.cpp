#include "trainer/report/table.h"

#include <array>
#include <charconv>

#include "trainer/report/json.h"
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

std::string cell_text(const Cell& cell) {
  return std::visit(
      [&]<typename T>(const T& value) -> std::string {
        if constexpr (std::is_same_v<T, std::monostate>) {
          return "";
        } else if constexpr (std::is_same_v<T, std::string>) {
          return csv_text(value);
        } else {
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
  for (const Cell& cell : cells) line += (&cell == cells.data() ? "" : ",") + cell_text(cell);
  return line + "\n";
}

Json json_of(const Cell& cell) {
  if (const auto* text = std::get_if<std::string>(&cell)) return *text;
  if (const auto* whole = std::get_if<std::int64_t>(&cell)) return *whole;
  // Through its digits, since the float 0.1 is 0.10000000149011612 as a double.
  const std::optional<double> number = detail::to_number<double>(cell_text(cell));
  return number ? Json(*number) : Json();
}

}  // namespace allstep::trainer
