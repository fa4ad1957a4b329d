#include "launcher/cli/program.h"

#include <unistd.h>

#include "common/file.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {
namespace {

namespace fs = std::filesystem;

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

std::string require_python() {
  try {
    return find_python();
  } catch (const Error& error) {
    throw ExitError(error.what(), kNotFoundCode);
  }
}

/// As under torchrun, everything is for Python, except what clearly is another kind of program.
bool is_for_python(const fs::path& program) {
  if (program.extension() == ".py" || is_file(program / "__main__.py")) return true;
  if (!is_file(program)) return false;
  const auto head = try_read_file(program, 256);
  if (!head || head->starts_with("\177ELF")) return false;
  if (head->starts_with("#!")) return contains(head->substr(0, head->find('\n')), "python");
  return contains(program.native(), "/") || !find_on_path(program);
}

std::string find_executable(const std::string& program) {
  const bool is_path = contains(program, "/");
  if (!is_path) {
    if (const auto found = find_on_path(program)) return *found;
  }
  if (is_executable(program)) return is_path ? program : "./" + program;
  if (!is_path) {
    if (const auto found = find_companion(program)) return *found;
  }
  if (access(program.c_str(), F_OK) == 0) {
    const char* why = is_file(program) ? "it is not executable; try chmod +x" : "it is not a file";
    throw ExitError(concat("cannot start ", program, ": ", why), kCannotExecuteCode);
  }
  throw ExitError(
      concat("cannot start ", program, ": no such file", is_path ? "" : " here or on PATH"),
      kNotFoundCode);
}

}  // namespace

std::optional<std::string> find_companion(const std::string& name) {
  const fs::path beside = own_executable().parent_path() / name;
  return is_executable(beside) ? beside.string() : find_on_path(name);
}

std::string require_companion(const std::string& name) {
  if (const auto found = find_companion(name)) return *found;
  throw ExitError(concat("cannot find ", name, " in ", own_executable().parent_path().string(),
                         " or on PATH; it is built only with LibTorch"),
                  kNotFoundCode);
}

Words user_command(const Flags& flags, std::string_view name) {
  Words command = flags.rest();
  if (command.empty() || command[0].empty()) {
    throw UsageError(concat("allstep ", name, " needs a PROGRAM; see allstep ", name, " --help"));
  }
  const std::string program = command[0];
  if (flags.on("module")) {
    if (flags.on("no-python")) throw UsageError("--module and --no-python exclude each other");
    command.insert(command.begin(), {require_python(), "-u", "-m"});
  } else if (flags.on("run-path") || (!flags.on("no-python") && is_for_python(program))) {
    if (access(program.c_str(), F_OK) == 0) {
      if (program.starts_with('-')) command[0] = "./" + program;
    } else if (!contains(program, "${local_rank}")) {
      throw ExitError(concat("cannot start ", program, ": no such file"), kNotFoundCode);
    }
    command.insert(command.begin(), {require_python(), "-u"});
  } else {
    command[0] = find_executable(program);
  }
  return command;
}

}  // namespace allstep::launcher
