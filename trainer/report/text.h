#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/config/document.h"
#include "common/duration_text.h"
#include "common/text.h"
#include "common/user_file.h"

namespace allstep::trainer {

using detail::concat;
using detail::Document;
using detail::duration_text;
using detail::Entry;
using detail::exact_number;
using detail::in_quotes;
using detail::join;
using detail::Literal;
using detail::lower_case;
using detail::Numbers;
using detail::Path;
using detail::printable;
using detail::read_text;
using detail::refuse;
using detail::short_path;

/// A number for people, to this many significant digits.
std::string rounded_number(double value, int digits = 4);
/// "1,234,567".
std::string grouped_number(std::int64_t value);
/// "2.35" or "51,200".
std::string rate_text(double value);
/// "1 sample" or "10,000 samples".
std::string counted(std::int64_t count, std::string_view noun);
/// "[3, 28, 28]".
std::string shape_text(const std::vector<std::int64_t>& shape);

/// The candidate that takes the fewest edits to reach. A dotted candidate's last part counts too.
std::string nearest(std::string_view word, const std::vector<std::string>& candidates);

}  // namespace allstep::trainer
