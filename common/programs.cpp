#include "common/programs.h"

#include <allstep/error.h>
#include <unistd.h>

#include "common/host.h"
#include "common/text.h"

namespace allstep::detail {

std::filesystem::path own_executable() { return std::filesystem::read_symlink("/proc/self/exe"); }

bool is_executable(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && ::access(path.c_str(), X_OK) == 0;
}

std::optional<std::string> find_on_path(const std::string& name) {
  for (const auto& folder : split(environment_variable("PATH").value_or("/usr/bin:/bin"), ":")) {
    if (auto path = std::filesystem::path(folder) / name; is_executable(path)) return path;
  }
  return std::nullopt;
}

std::string find_python() {
  for (const char* name : {"PYTHON_EXEC", "ALLSTEP_PYTHON"}) {
    const auto python = environment_variable(name);
    if (!python) continue;
    if (const auto found = contains(*python, "/") ? python : find_on_path(*python);
        found && is_executable(*found)) {
      return *found;
    }
    throw Error(concat(name, '=', *python, " is not a program"));
  }
  if (const auto active = environment_variable("VIRTUAL_ENV");
      active && is_executable(*active + "/bin/python")) {
    return *active + "/bin/python";
  }
  for (const char* name : {"python3", "python"}) {
    if (const auto found = find_on_path(name)) return *found;
  }
  throw Error("found no Python on PATH; set PYTHON_EXEC to one");
}

bool names_python_file(const std::string& program) {
  const std::string name = std::filesystem::path(program).filename();
  return name.substr(0, name.rfind(':')).ends_with(".py");
}

}  // namespace allstep::detail
