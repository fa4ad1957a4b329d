#pragma once

#include <string>

namespace allstep::detail {

/// "12.3 s", "3:07" or "1:03:07".
std::string duration_text(double seconds);

}  // namespace allstep::detail
