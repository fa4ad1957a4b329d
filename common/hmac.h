#pragma once

#include <string>
#include <string_view>

namespace allstep::detail {

/// HMAC-SHA-256, as 32 raw bytes.
std::string hmac(std::string_view key, std::string_view text);

/// Takes the same time wherever the two differ.
bool same_digest(std::string_view one, std::string_view other);

}  // namespace allstep::detail
