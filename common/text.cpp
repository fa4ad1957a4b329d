#include "common/text.h"

#include <utf8.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace allstep::detail {

std::string exact_number(double value) {
  std::string digits(32, '\0');
  digits.resize(std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr -
                digits.data());
  return digits;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const auto first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

Words split(std::string_view text, std::string_view separators) {
  Words pieces;
  while (!text.empty()) {
    const auto end = std::min(text.find_first_of(separators), text.size());
    if (const auto piece = trim(text.substr(0, end)); !piece.empty()) pieces.emplace_back(piece);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return pieces;
}

std::string replace_all(std::string text, std::string_view from, std::string_view to) {
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

std::string lower_case(std::string text) {
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return text;
}

std::string to_hex(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const char byte : bytes) {
    text += kDigits[byte >> 4 & 15];
    text += kDigits[byte & 15];
  }
  return text;
}

std::string printable(std::string_view text) {
  std::string result;
  const char* invalid = text.data();
  for (const char& letter : text) {
    if (&letter >= invalid) invalid = utf8::find_invalid(&letter, text.data() + text.size());
    const auto byte = static_cast<unsigned char>(letter);
    if (&letter == invalid || ((byte < ' ' || byte == 0x7f) && byte != '\n')) {
      result += "\\x" + to_hex({&letter, 1});
    } else {
      result += letter;
    }
  }
  return result;
}

std::string without_escapes(std::string_view text) {
  std::string kept;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto letter = static_cast<unsigned char>(text[i]);
    if (text.substr(i, 2) == "\x1b[") {
      i = std::min(text.find_first_not_of("0123456789;?", i + 2), text.size());
    } else if ((letter >= ' ' && letter != 0x7f) || letter == '\n' || letter == '\t') {
      kept += text[i];
    }
  }
  return kept;
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

std::string suggest(std::string_view word, const Words& known) {
  const auto distance = [&](const std::string& other) { return edit_distance(word, other); };
  const auto nearest = std::ranges::min_element(known, {}, distance);
  if (nearest == known.end() || distance(*nearest) > 1 + word.size() / 4) return {};
  return concat("; did you mean ", *nearest, '?');
}

}  // namespace allstep::detail
