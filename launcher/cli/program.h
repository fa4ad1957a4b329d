#pragma once

#include <optional>
#include <string>

#include "common/programs.h"
#include "launcher/cli/flags.h"

namespace allstep::launcher {

/// One of allstep's programs: beside this one, else on PATH.
std::optional<std::string> find_companion(const std::string& name);
std::string require_companion(const std::string& name);

/// The command for `allstep run`'s PROGRAM and arguments, with a Python in front if it needs one.
/// `name` is the command that errors speak of.
Words user_command(const Flags& flags, std::string_view name = "run");

}  // namespace allstep::launcher
