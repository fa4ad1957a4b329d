#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "trainer/report/table.h"

namespace allstep::trainer {

using Json = nlohmann::ordered_json;

/// JSON on one line. A number that is not finite becomes null, and a byte that is not UTF-8 U+FFFD.
inline std::string json_text(const Json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

Json json_of(const Cell& cell);

}  // namespace allstep::trainer
