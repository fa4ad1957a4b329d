#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace allstep::trainer {

/// One value of a prediction. std::monostate is an empty one.
using Cell = std::variant<std::monostate, std::int64_t, float, double, std::string>;

/// Text is always in quotes, and gets a leading ' if a spreadsheet would run it as a formula.
std::string csv_line(const std::vector<Cell>& cells);

}  // namespace allstep::trainer
