#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "trainer/report/table.h"

namespace allstep::trainer {

using Json = nlohmann::ordered_json;

/// JSON on one line, spaced as Python writes it, since scripts grep for `"step": 100`. A number
/// that is not finite becomes null, and a byte that is not UTF-8 U+FFFD.
inline std::string json_text(const Json& json) {
  // Only the form with a line for each value has spaces. A string's own line ends are escaped.
  std::string text = json.dump(0, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
  for (std::size_t at = 0; (at = text.find(",\n", at)) != std::string::npos;) text[++at] = ' ';
  std::erase(text, '\n');
  return text;
}

Json json_of(const Cell& cell);

}  // namespace allstep::trainer
