#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace allstep::detail {

std::filesystem::path own_executable();

bool is_executable(const std::filesystem::path& path);

/// An executable file of this name on PATH.
std::optional<std::string> find_on_path(const std::string& name);

/// The Python that workers run in. Throws an Error if there is none.
std::string find_python();

/// Whether a task.program is FILE.py or FILE.py:CLASS, for which allstep-train is the worker.
bool names_python_file(const std::string& program);

}  // namespace allstep::detail
