#include "trainer/commands/python_worker.h"

#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "common/programs.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

/// Finds worker.py in the package that was built with this program: in a wheel, or in the build
/// tree.
Path find_worker_script() {
  const Path root = detail::own_executable().parent_path().parent_path();
  for (const Path& packages : {root.parent_path(), root / "python"}) {
    if (Path script = packages / "_allstep_installation/worker.py"; is_present(script))
      return script;
  }
  throw Error(concat(detail::own_executable().string(),
                     " came without allstep's Python package. Install allstep with pip, or build "
                     "it with ALLSTEP_BUILD_PYTHON=ON."));
}

}  // namespace

bool names_python_task(const Document& document) {
  const Entry* entry = document.find("task.program");
  if (!entry) return false;
  std::string program;
  entry->read(program);
  return detail::names_python_file(program);
}

std::optional<std::string> key_for_python(const Config& config) {
  if (names_python_task(config.document)) return "task.program";
  if (!config.model.python.empty()) return "model.python";
  if (!config.data.tokenizer.empty()) return "data.tokenizer";
  return std::nullopt;
}

void become_python_worker(const Config& config, const std::string& key, int argc,
                          const char* const* argv) {
  try {
    const std::string python = detail::find_python();
    const Path script = find_worker_script();
    std::vector<const char*> words{python.c_str(), "-u", script.c_str()};
    words.insert(words.end(), argv + 1, argv + argc);
    words.push_back(nullptr);
    ::execv(python.c_str(), const_cast<char* const*>(words.data()));
    throw Error(concat("cannot start ", python, ": ", std::generic_category().message(errno)));
  } catch (const Error& error) {
    refuse(config.document.origin(key), ": ", key, " needs Python: ", error.what());
  }
}

}  // namespace allstep::trainer
