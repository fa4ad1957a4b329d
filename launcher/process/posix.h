#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "common/file_descriptor.h"
#include "launcher/errors.h"

namespace allstep::launcher {

/// "SIGTERM" for 15, and back.
std::string signal_name(int signal);
std::optional<int> signal_number(std::string_view name);

/// Prints to stdout, and returns an exit code.
int print(std::string_view text);

/// Prints "allstep: <message>" to stderr. Not for use while workers run: it may block.
void say(std::string_view message);

}  // namespace allstep::launcher
