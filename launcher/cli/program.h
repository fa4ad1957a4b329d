#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "launcher/cli/flags.h"

namespace allstep::launcher {

std::filesystem::path own_executable();

/// An executable file of this name on PATH.
std::optional<std::string> find_on_path(const std::string& name);

/// One of allstep's programs: beside this one, else on PATH.
std::optional<std::string> find_companion(const std::string& name);
std::string require_companion(const std::string& name);

/// The command for `allstep run`'s PROGRAM and arguments, with a Python in front if it needs one.
Words user_command(const Flags& flags);

}  // namespace allstep::launcher
