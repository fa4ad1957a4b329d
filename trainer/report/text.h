#pragma once

#include <allstep/input_error.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "common/text.h"

namespace allstep::trainer {

using detail::concat;
using detail::join;
using detail::lower_case;
using detail::printable;
using Path = std::filesystem::path;

/// Throws an InputError made of the parts.
template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw InputError(concat(parts...));
}

/// The shortest text that reads back as the same number.
std::string exact_number(double value);
/// A number for people, to this many significant digits.
std::string rounded_number(double value, int digits = 4);
/// "1,234,567".
std::string grouped_number(std::int64_t value);
/// "2.35" or "51,200".
std::string rate_text(double value);
/// "1 sample" or "10,000 samples".
std::string counted(std::int64_t count, std::string_view noun);
/// "0.4 s", "3:07" or "1:02:03".
std::string duration_text(double seconds);
/// "[3, 28, 28]".
std::string shape_text(const std::vector<std::int64_t>& shape);

/// In double quotes, escaped so as to be a string in both TOML and JSON.
std::string in_quotes(std::string_view text);

/// The candidate that takes the fewest edits to reach. A dotted candidate's last part counts too.
std::string nearest(std::string_view word, const std::vector<std::string>& candidates);

}  // namespace allstep::trainer
