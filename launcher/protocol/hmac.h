#pragma once

#include <string>
#include <string_view>

namespace allstep::launcher {

/// HMAC-SHA-256, as 32 raw bytes. Written out because loading a cryptography library would take
/// longer than all the rest of a launch.
std::string hmac(std::string_view key, std::string_view text);

/// Takes the same time wherever the two differ.
bool same_digest(std::string_view one, std::string_view other);

std::string to_hex(std::string_view bytes);

}  // namespace allstep::launcher
